"""The formats in which models write tool calls, and their detection from a chat template.

A format is data. calls.py reads calls by it, and answer_grammar.py writes a grammar from it. Its
texts are spelled as the model was trained to write them, and are read with any white space between
their markers. To add a format, define it, and give its signs in `_DETECTED`.
"""
# ruff: noqa: RUF001 (DeepSeek's markers have full-width bars.)

import re
from typing import NamedTuple

from ...models.text.template_process import Outline
from ...models.text.tokenizer import Tokenizer
from ..structured.grammar import Spelling
from .markers import pieces, token_ids

NAME = "\1"
"""Stands for the tool's name in a format's text."""
ID = "\2"
"""Stands for an id that the model gives its call. It is not passed on, as models repeat ids."""
CALL_ID_LENGTH = 9
"""The length of a tool call's id. Mistral's templates take only nine letters and digits."""


class CallFormat(NamedTuple):
    """How a model writes calls. A *block* is an opener, one or more calls, and a closer.

    A call is a head with the tool's name, the arguments, and a tail.
    """

    opener: str
    heads: tuple[str, ...]
    """The ways to write a head. They differ only between the name and their last marker."""
    tails: tuple[str, ...] = ("",)
    closer: str = ""
    spelling: Spelling | None = None
    """How the arguments are written, or None for a JSON object."""
    separator: str | None = None
    """The text between two calls of a block, or None if a block has one call."""
    between: str | None = None
    """The text between two blocks, or None if a grammar allows only one."""
    other_openers: tuple[str, ...] = ()
    """Other texts with which a model opens a block when no grammar holds it."""
    may_be_bare: bool = False
    """Whether a model may leave out the opener's marker before a call of one of its tools."""
    end_tokens: tuple[str, ...] = ()
    """Tokens with which the model waits for the calls' results, and so ends its answer."""

    @property
    def is_object(self) -> bool:
        """Whether a call is one JSON object with the name and the arguments."""
        return self.heads[0].startswith("{")

    @property
    def bare_opener(self) -> str:
        """The opener without its first marker."""
        return self.opener.removeprefix("".join(pieces(self.opener)[:1]))

    @property
    def head_start(self) -> str:
        """The first word of a call's head, without a colon, or "" if the name comes first."""
        return "".join(pieces(self.heads[0].partition(NAME)[0])[:1]).removesuffix(":")

    @property
    def last_marker(self) -> str:
        """The closer's last marker, if there is a closer."""
        return "".join(pieces(self.closer)[-1:])

    @property
    def starts(self) -> tuple[str, ...]:
        """The texts with which a block can start."""
        marked = [pieces(opener)[0] for opener in (self.opener, *self.other_openers) if opener]
        if self.may_be_bare:
            marked.append(self.bare_opener.strip() + self.head_start)
        return tuple(marked)


_PARAMETERS = (f'{{"name": "{NAME}", "parameters": ',)

BARE = CallFormat("", (f'{{"name": "{NAME}", "arguments": ',), ("}",))
"""The format that a grammar imposes on a model whose own format is unknown."""

HERMES = BARE._replace(opener="<tool_call>\n", closer="\n</tool_call>", between="\n")
"""The format of Hermes, Qwen2.5, Qwen3, Qwen3-VL, Qwen3-Next and Granite 4."""
LLAMA = BARE._replace(opener="<|python_tag|>", heads=_PARAMETERS, may_be_bare=True)
"""The format of Llama 3.1 to 3.3, whose templates refuse an earlier turn with several calls."""
INTERNLM = BARE._replace(
    opener="<|action_start|><|plugin|>\n",
    heads=(*_PARAMETERS, *BARE.heads),
    closer="<|action_end|>",
)
"""The format of InternLM2 and 2.5, which make one call at a time."""

_LIST = BARE._replace(separator=", ", closer="]")
MISTRAL_LIST = _LIST._replace(opener="[TOOL_CALLS][", tails=("}", f', "id": "{ID}"}}'))
"""The format of Mistral 7B v0.3, Nemo, Ministral 8B and Small up to 3.1."""
MISTRAL = CallFormat("[TOOL_CALLS]", (f"{NAME}[ARGS]",), between="")
"""The format of Devstral, Magistral and Ministral 3."""
MISTRAL_WITH_IDS = MISTRAL._replace(heads=(f"{NAME}[CALL_ID]{ID}[ARGS]", *MISTRAL.heads))
"""The format of Mistral Small 3.2."""
PHI = _LIST._replace(
    opener="<|tool_call|>[",
    closer="]<|/tool_call|>",
    other_openers=("functools[",),
    may_be_bare=True,
)
"""The format of Phi-4-mini."""
FUNCTOOLS = _LIST._replace(opener="functools[")
"""The format of FireFunction 2, which some templates for Phi-4-mini ask for too."""
APRIEL = MISTRAL_LIST._replace(opener="<tool_calls>[", closer="]</tool_calls>")
GRANITE = _LIST._replace(opener="<|tool_call|>[")
NEMOTRON = _LIST._replace(opener="<TOOLCALL>[", closer="]</TOOLCALL>")
FUNCTIONARY = CallFormat("<function=", (f"{NAME}>",), closer="</function>", between="")
DEEPSEEK = CallFormat(
    "<｜tool▁calls▁begin｜>",
    (f"<｜tool▁call▁begin｜>function<｜tool▁sep｜>{NAME}\n```json\n",),
    ("\n```<｜tool▁call▁end｜>",),
    "<｜tool▁calls▁end｜>",
    separator="\n",
)
"""The format of DeepSeek-R1's distillations."""

QWEN_XML = HERMES._replace(
    heads=(f"<function={NAME}>\n",),
    tails=("</function>",),
    spelling=Spelling("text", "<parameter=", ">\n", "\n</parameter>\n"),
    may_be_bare=True,
)
"""The format of Qwen3.5, Qwen3-Coder and Nemotron 3. Qwen3-Coder often leaves out the opener."""
SEED = QWEN_XML._replace(
    opener="<seed:tool_call>\n",
    closer="\n</seed:tool_call>",
    spelling=Spelling("text", "<parameter=", ">", "</parameter>\n"),
)
GLM = CallFormat(
    "<tool_call>",
    (NAME,),
    closer="</tool_call>",
    spelling=Spelling("text", "<arg_key>", "</arg_key><arg_value>", "</arg_value>"),
    between="",
)
GLM_IN_LINES = GLM._replace(
    heads=(f"{NAME}\n",),
    spelling=Spelling("text", "<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>\n"),
    between="\n",
)
GEMMA = CallFormat(
    "<|tool_call>",
    (f"call:{NAME}{{",),
    ("}",),
    "<tool_call|>",
    Spelling("quoted", after_key=":", separator=",", quote='<|"|>'),
    between="",
    end_tokens=("<|tool_response>",),
)
"""The format of Gemma 4."""
LFM = CallFormat(
    "<|tool_call_start|>[",
    (f"{NAME}(",),
    (")",),
    "]<|tool_call_end|>",
    Spelling("json", after_key="=", separator=", "),
    separator=", ",
)

# In these formats a call is a message to the tool, whose header thinking.py describes.
HARMONY = CallFormat("", ("",))
"""The format of gpt-oss, which makes one call at a time."""
MUSE = CallFormat(
    "<atem:function_calls>\n",
    (f'<atem:invoke name="{NAME}">\n',),
    ("</atem:invoke>",),
    "\n</atem:function_calls>",
    Spelling("text", '<atem:parameter name="', '">', "</atem:parameter>\n"),
    between="<|eom|><|start|>assistant",
)

_DETECTED: tuple[tuple[tuple[str, ...], CallFormat | None], ...] = (
    (("<atem:invoke",), MUSE),
    ((r"<\|(channel|message)\|>",), HARMONY),
    ((r"<\|tool_call>",), GEMMA),
    ((r"\[TOOL_CALLS\]", r"\[CALL_ID\]"), MISTRAL_WITH_IDS),
    ((r"\[TOOL_CALLS\]", r"\[ARGS\]"), MISTRAL),
    ((r"\[TOOL_CALLS\]",), MISTRAL_LIST),
    ((r"<\|action_start\|>",), INTERNLM),
    ((r"functools\[",), FUNCTOOLS),
    ((r"<\|/tool(_call)?\|>",), PHI),
    ((r"<\|tool_call\|>",), GRANITE),
    ((r"<\|tool_(call|list)_start\|>",), LFM),
    (("<TOOLCALL>",), NEMOTRON),
    ((r"<tool_calls>\[",), APRIEL),
    (("<｜tool▁calls▁begin｜>", "```json"), DEEPSEEK),
    (("<seed:tool_call>",), SEED),
    (("<tool_call>", "<function="), QWEN_XML),
    (("<tool_call>", "</arg_key>\n", "</arg_value>\n"), GLM_IN_LINES),
    (("<tool_call>", "<arg_key>"), GLM),
    (("<function=", "<parameter="), None),
    (("<function=",), FUNCTIONARY),
    # Some models put other XML between Hermes's markers, or Python or a JSON list under Llama's
    # headers.
    ((r'<invoke name=|<\|START_ACTION\|>|\[func_name|\[\{"name|>>>all',), None),
    (("<tool_call>",), HERMES),
    ((r"<\|python_tag\|>|<\|start_header_id\|>",), LLAMA),
    # A tool's definition has these two keys too, but with "description" between them.
    ((r'"name":(?:(?!description).){0,80}"parameters":',), LLAMA),
)
"""Patterns that a template's text must all match, and its format. The first entry that fits wins.

None stands for a format that cannot be read.
"""


def takes_tools(template: Outline) -> bool:
    """Whether a template shows tools. Phi-4-mini's takes them as a field of the system message."""
    return "tools" in template.variables or "tools" in template.keys or takes_functions(template)


def takes_functions(template: Outline) -> bool:
    """Whether this is FireFunction's template, which takes the tools as the text `functions`."""
    return "functions" in template.variables and FUNCTOOLS.opener in template.literals


def call_format(template: Outline, tokenizer: Tokenizer) -> CallFormat | None:
    """Detect a template's tool call format, from the markers in its text or else in its comments.

    Returns None if the template knows no tools or calls, or writes calls in an unknown way.
    """
    if has_plugin_roles(template, tokenizer):
        return INTERNLM
    if not (takes_tools(template) or "tool_calls" in template.keys):
        return None
    for text in (template.literals, template.comments):
        for signs, form in _DETECTED:
            if all(re.search(sign, text) for sign in signs):
                return form
    return None


def has_plugin_roles(template: Outline, tokenizer: Tokenizer) -> bool:
    """Whether this is InternLM2's template, which gets tools and their results as other roles.

    It is plain ChatML, so only the vocabulary tells it from that of a model without tools.
    """
    markers = pieces(INTERNLM.opener)
    is_plain = "<|im_start|>" in template.literals and not takes_tools(template)
    return is_plain and len(token_ids(markers, tokenizer)) == len(markers)
