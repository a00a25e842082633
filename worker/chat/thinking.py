"""The formats in which models mark their thinking, and where a prompt leaves the answer in one.

Most models think once, between two markers at the start of the answer. gpt-oss writes a series of
messages instead, and each one's header says whether it is thinking, text or a call.
"""

import re
from typing import Literal, NamedTuple

from ...models.text.template_process import Outline
from .formats import NAME
from .markers import pieces

ThinkingStart = Literal["never", "maybe", "begun"]
"""Whether an answer starts with thinking.

With "maybe", the answer does if the model writes the opening marker first. With "begun", the prompt
already holds that marker. With channels, "never" means that the prompt has begun the answer's text.
"""


class Channels(NamedTuple):
    """The headers of a model that writes its answer as several messages."""

    message: str
    """The marker that ends a header."""
    answers: tuple[str, ...]
    """The ways to write the header of the answer's text."""
    calls: tuple[str, ...]
    """The ways to write the header of a call, which a grammar allows."""
    namespace: str = ""
    """What stands before a tool's name in a recipient."""
    preamble: str = ""
    """The header of a text that announces a call."""
    end_tokens: tuple[str, ...] = ()
    """The markers that end a message and the whole answer with it."""


class ThinkingFormat(NamedTuple):
    """The texts around a model's thinking."""

    opening: str
    closing: str
    channels: Channels | None = None
    """The other headers, if `opening` is one. `closing` then leads from any message to the next."""
    efforts: tuple[tuple[str, str], ...] = ()
    """Values of `reasoning_effort` that the model does not know, each with the nearest it does."""
    marks_empty: bool = False
    """Whether the model may write an empty section although its thinking is switched off."""


THINK = ThinkingFormat("<think>", "</think>")
MISTRAL = ThinkingFormat("[THINK]", "[/THINK]")
SEED = ThinkingFormat("<seed:think>", "</seed:think>")
GEMMA = ThinkingFormat("<|channel>thought\n", "<channel|>", marks_empty=True)
HARMONY = ThinkingFormat(
    "<|channel|>analysis<|message|>",
    "<|end|><|start|>assistant",
    Channels(
        "<|message|>",
        answers=("<|channel|>final<|message|>", "<|channel|>final <|constrain|>json<|message|>"),
        calls=tuple(
            f"{address}{kind}<|message|>"
            for address in (
                f"<|channel|>commentary to=functions.{NAME}",
                f" to=functions.{NAME}<|channel|>commentary",
            )
            for kind in (" <|constrain|>json", " <|constrain|> json", " json", "")
        ),
        namespace="functions.",
        preamble="<|channel|>commentary<|message|>",
        end_tokens=("<|return|>", "<|call|>"),
    ),
    efforts=(("none", "low"), ("minimal", "low"), ("xhigh", "high"), ("max", "high")),
)
MUSE = ThinkingFormat(
    " to=self<|message|>",
    "<|eom|><|start|>assistant",
    Channels(
        "<|message|>",
        answers=(" to=user<|message|>", "<|message|>"),
        calls=(f" to={NAME}<|message|>",),
        end_tokens=("<|eot|>",),
    ),
)

_DETECTED = (
    ("<|channel|>", HARMONY),
    (" to=self", MUSE),
    ("<|message|>", HARMONY),
    ("<|channel>", GEMMA),
    ("<|turn>", GEMMA),
    ("[THINK]", MISTRAL),
    ("<seed:think>", SEED),
)
"""A sign in a template's text, and the format that it shows."""
_MARKER_IN_SENTENCE = re.compile(r"""\w ["'`]?</?think>["'`]?(?: \w|[.,;!?])""")


def thinking_format(template: Outline) -> ThinkingFormat | None:
    """How the model of a chat template marks its thinking, or None if it does not think.

    It does if the template has the markers of a thinking section, or reads `enable_thinking`. One
    `<think>` in the middle of a sentence does not count. A comment can declare the markers of a
    model whose template never writes them.
    """
    for text in (template.literals, template.comments):
        for sign, form in _DETECTED:
            if sign in text:
                return form
    markers = THINK.opening, THINK.closing
    if "enable_thinking" in template.variables or all(m in template.literals for m in markers):
        return THINK
    rest = _MARKER_IN_SENTENCE.sub("", f"{template.literals}\0{template.comments}")
    return THINK if any(marker in rest for marker in markers) else None


def thinking_after(form: ThinkingFormat, prompt: str, continued: str) -> ThinkingStart:
    """Whether the answer to a rendered chat starts with thinking.

    `continued` is what the prompt already holds of the answer.
    """
    end, opening = prompt.rstrip(), form.opening.rstrip()
    if end.endswith(opening) or continued.rfind(opening) > continued.rfind(pieces(form.closing)[0]):
        return "begun"
    before_answer = form.channels.answers if form.channels else form.closing
    return "never" if continued.strip() or end.endswith(before_answer) else "maybe"
