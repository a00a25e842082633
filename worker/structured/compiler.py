"""Turns a request's grammar into an llguidance matcher. This runs only in a sandbox."""

import json
import re

import llguidance
from llguidance import LLMatcher
from llguidance.gbnf_to_lark import gbnf_to_lark

from ...models.limits import LIMITS
from .grammar import Spelling
from .schemas import narrow
from .spelled import SpelledRules

_LONGEST_ERROR = 500

# Finds a token's name or the start of a schema in a Lark grammar. Strings, comments and patterns
# match too, so that what lies within them is skipped.
_LARK_PARTS = re.compile(
    r'"(?:\\.|[^"\\])*"|(?:#|//)[^\n]*|/(?:\\.|[^/\\])+/'
    r"|(?P<token><[^<>\s]+>)|(?P<schema>%json\s*(?=\{))|(?P<spelled>%spelled (?=\[))"
)
_GBNF_RULE = re.compile(r"^[ \t]*[\w-]+\s*::=", re.MULTILINE)
# Our advice for some of llguidance's errors, by a text in the error. llguidance's own advice names
# options that would leave these keywords unenforced.
_WAYS_OUT = {
    "oneOf constraints": "a value may fit several branches of a oneOf; use anyOf",
    '["uniqueItems"]': (
        "Unimplemented: uniqueItems on more than a few enum values; use a list, not a set, and "
        "remove repeats afterwards"
    ),
}


class _Tokens:
    """A vocabulary in the form that `llguidance.TokenizerWrapper` takes.

    Its end token is an extra one, whose id lies past the model's logits.
    """

    bos_token_id = None

    def __init__(self, spellings: list[str | None]) -> None:
        self.eos_token_id = len(spellings)
        self.tokens: list[bytes] = []
        self.special_token_ids: list[int] = []
        for token, spelling in enumerate([*spellings, None]):
            if spelling is None:
                self.special_token_ids.append(token)
                self.tokens.append(b"<[%d]>" % token)
            else:
                self.tokens.append(spelling.encode("latin-1"))

    def __call__(self, text: bytes) -> list[int]:
        return []  # Tokenizing is needed only to force tokens.


class Compiler:
    """Compiles grammars for one vocabulary."""

    def __init__(self, vocabulary: bytes) -> None:
        """Build llguidance's tokenizer from `vocabulary`, the `data` of a `GrammarVocabulary`."""
        fields = json.loads(vocabulary)
        tokens = _Tokens(fields["tokens"])
        self._added: dict[str, int] = fields["added"]
        self._tokenizer = llguidance.LLTokenizer(llguidance.TokenizerWrapper(tokens))

    def translate(self, kind: str, text: str, frame: str = "") -> str:
        """Translate a `Grammar`'s fields to llguidance's format, the input of `compile`."""
        if kind == "json":
            answer = {"json_schema": narrow(json.loads(text))}
        else:
            answer = {"lark_grammar": self._rewrite(_as_lark(kind, text))}
        rules = self._rewrite(frame) if frame else "start: @answer"
        # llguidance's token forcing allows only one tokenization of fixed text, which an adapter
        # may not have been trained on.
        outer = {"lark_grammar": f'%llguidance {{"no_forcing": true}}\n{rules}'}
        source = json.dumps({"grammars": [outer, {"name": "answer", **answer}]}, ensure_ascii=False)
        source.encode()  # Refuses a lone surrogate, which an escape in the grammar may spell.
        if len(source) > LIMITS.grammar.expanded_characters:
            raise ValueError(
                f"it expands to more than {LIMITS.grammar.expanded_characters} characters"
            )
        return source

    def compile(self, source: str) -> LLMatcher:
        """Compile a translated grammar, and return a matcher at the start of an answer.

        Most of the work is done without the GIL.
        """
        limits = llguidance.LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._tokenizer, source, log_level=0, limits=limits)
        if not matcher.is_error() and (warnings := matcher.get_grammar_warnings()):
            raise ValueError(warnings[0])  # Each warning is about a part that would be ignored.
        advance(matcher, [])
        return matcher

    def _rewrite(self, lark: str) -> str:
        """Rewrite a Lark grammar for llguidance.

        Token names become ids, schemas go through `narrow`, and `%spelled` becomes plain rules.
        """
        pieces, at, rules = [], 0, SpelledRules()
        while part := _LARK_PARTS.search(lark, at):
            pieces.append(lark[at : part.start()])
            at = part.end()
            if part["schema"]:
                schema, at = json.JSONDecoder().raw_decode(lark, at)
                pieces += [part[0], json.dumps(narrow(schema), ensure_ascii=False)]
            elif part["spelled"]:
                (schema, spelling, special), at = json.JSONDecoder().raw_decode(lark, at)
                pieces.append(rules.arguments(narrow(schema), Spelling(*spelling), special))
            else:
                pieces.append(self._number(part[0]) if part["token"] else part[0])
        return "\n".join(["".join(pieces) + lark[at:], *rules.lines])

    def _number(self, name: str) -> str:
        """Replace a token's name with its id, as llguidance knows only special tokens by name."""
        if name.startswith("<["):
            return name
        if name not in self._added:
            raise ValueError(f"this model has no token {name}")
        return f"<[{self._added[name]}]>"


def advance(matcher: LLMatcher, tokens: list[int]) -> tuple[bytes, bool]:
    """Feed tokens to a matcher, and return what its grammar allows next.

    The result is a bit for each token that may follow, and whether the answer may end here.
    """
    for token in tokens:  # One by one, since llguidance holds the GIL while it consumes.
        matcher.consume_token(token)
    bits = matcher.compute_bitmask()
    if error := matcher.get_error():
        raise ValueError("no text matches it" if error.startswith("NoExtension") else error)
    return bits, matcher.is_accepting()


def explain(error: BaseException) -> str:
    """Why a grammar failed, in a short phrase for its author."""
    cause = str(error).partition("<non-verbose/>")[0].strip() or type(error).__name__
    cause = cause.encode(errors="replace").decode()  # It may quote a lone surrogate.
    for sign, way_out in _WAYS_OUT.items():
        if sign in cause:
            return way_out
    if len(cause) <= _LONGEST_ERROR:
        return cause
    half = _LONGEST_ERROR // 2  # The middle of a long one only quotes the grammar.
    return f"{cause[:half]} ... {cause[-half:]}"


def _as_lark(kind: str, text: str) -> str:
    if kind == "regex":
        # Make \d and \w match only ASCII, as they do in a schema.
        pattern = llguidance.regex_to_lark(text, "dw")
        return f"start: /{pattern}/" if pattern else 'start: ""'
    if kind == "choice":
        choices = json.loads(text)
        if not choices:
            raise ValueError("it has no choices")
        words = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in choices)
        return f"start: CHOICE\nCHOICE: {words}"
    return gbnf_to_lark(text) if _GBNF_RULE.search(text) else text
