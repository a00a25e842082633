"""A model's answer to a chat, without a model: its grammar, and how its tokens are parsed."""

import json
import re
from dataclasses import replace
from functools import cache

import tokenizers
from jobs import job_of

from lorafleet.cluster.api.openai.tools import Tool, tool_use
from lorafleet.models.text.template_process import outline
from lorafleet.models.text.tokenizer import Vocabulary
from lorafleet.worker.chat.answer_format import answer_format
from lorafleet.worker.chat.messages import Chat
from lorafleet.worker.engine.request import Output, Request
from lorafleet.worker.frontend.choice import Choice
from lorafleet.worker.structured.compiler import Compiler
from lorafleet.worker.structured.vocabulary import GrammarVocabulary

MARKER_KINDS = ("special", "added", "plain")
_MARKER = re.compile(r"<\|?/?[\w:\"]+\|?>|<\uff5c\S+?\uff5c>|\[/?[A-Z_]+\]")
_outline = cache(outline)


def with_markers(tokenizer, text, kind):
    """The tokenizer with each marker in `text` as a special token, an added token, or no token."""
    core = tokenizers.Tokenizer.from_str(tokenizer.vocabulary.core.to_str())
    markers = sorted(set(_MARKER.findall(text))) if kind != "plain" else []
    core.add_tokens(
        [tokenizers.AddedToken(marker, special=kind == "special") for marker in markers]
    )
    return replace(tokenizer, vocabulary=Vocabulary(core, f"{kind} {markers}"))


def tool(name, parameters, **fields):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **fields}}


class Answers:
    """The answers to one chat, whose template is `template` and whose prompt is `prompt`."""

    def __init__(
        self, tokenizer, template, tools=(), choice="auto", prompt="", grammar=None, **fields
    ):
        self.tokenizer = tokenizer
        given = [Tool.model_validate(one) for one in tools]
        use = tool_use(given, choice, fields.pop("parallel", True))
        chat = Chat(fields.pop("messages", ()), tools=use, **fields)
        self.form = answer_format(chat, prompt, _outline(template), tokenizer, grammar)
        self._matcher = None

    def encode(self, text):
        return self.tokenizer.encode(text, False)

    def deltas(self, answer, moved_after=0, **options):
        """The deltas of a text or of token ids, with each call's random id as "id"."""
        tokens = tuple(self.encode(answer) if isinstance(answer, str) else answer)
        job = job_of((5,), **options)
        request = Request(0, (5,), job.options, generated=tokens[:moved_after])
        choice = Choice(0, job, request, self.tokenizer, self.form)
        found = choice.take(Output(0, tokens[moved_after:], finish="stop"))
        return [
            delta._replace(calls=[call._replace(id=call.id and "id") for call in delta.calls])
            for delta in found
        ]

    def read(self, answer, **options):
        """The thinking, the text, and the calls as pairs of a name and parsed arguments."""
        deltas, calls = self.deltas(answer, **options), []
        for call in (call for delta in deltas for call in delta.calls):
            if call.name:
                calls.append([call.name, ""])
            calls[call.number][1] += call.arguments
        return (
            "".join(delta.reasoning for delta in deltas),
            "".join(delta.text for delta in deltas),
            [(name, json.loads(arguments)) for name, arguments in calls],
        )

    def matcher(self):
        """The grammar's matcher at the start of an answer."""
        if self._matcher is None:
            size = self.tokenizer.vocabulary.core.get_vocab_size()
            compiler = Compiler(GrammarVocabulary.of(self.tokenizer, size).data)
            grammar = self.form.grammar
            source = compiler.translate(grammar.kind, grammar.text, grammar.frame)
            self._matcher = compiler.compile(source)
        return self._matcher.deep_copy()

    def allows(self, answer):
        matcher = self.matcher()
        return all(map(matcher.consume_token, self.encode(answer))) and matcher.is_accepting()

    def draw(self, random, most=400):
        """The tokens of a random answer that the grammar allows, or None if it gets too long."""
        matcher, tokens = self.matcher(), []
        size = self.tokenizer.vocabulary.core.get_vocab_size()
        while len(tokens) < most:
            bits = int.from_bytes(matcher.compute_bitmask(), "little")
            assert not matcher.is_error(), (matcher.get_error(), self.tokenizer.pieces(tokens))
            allowed = [token for token in range(size) if bits >> token & 1]
            if matcher.is_accepting() and (not allowed or random.random() < 0.7):
                return tokens
            if not (allowed and random.random() < 0.2 and self._end_text(matcher, tokens, random)):
                tokens.append(random.choice(allowed))
                matcher.consume_token(tokens[-1])
        return None

    def _end_text(self, matcher, tokens, random):
        """Write a text that ends a value, if one is allowed. Chance alone would seldom do that."""
        for text in random.sample(_ENDINGS, len(_ENDINGS)):
            ending = self.encode(text)
            if matcher.deep_copy().try_consume_tokens(ending) == len(ending):
                tokens += ending
                return matcher.consume_tokens(ending)
        return False


_ENDINGS = ("\n</parameter>\n", "</arg_value>", '<|"|>', '"', "}", "]", ":", ">\n", "</function>")
