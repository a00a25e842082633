"""Where a model's thinking begins and ends, as its chat template and its prompt show."""

import re
from typing import Literal

from ...models.text.template_process import Outline

THINK, END_THINK = "<think>", "</think>"

ThinkingStart = Literal["never", "maybe", "begun"]
"""Whether an answer starts with thinking. It has begun if the prompt holds the opening marker."""

_MARKER_IN_SENTENCE = re.compile(r"""\w ["'`]?</?think>["'`]?(?: \w|[.,;!?])""")


def thinks(template: Outline) -> bool:
    """Whether a template has a switch for thinking, or marks a section of it.

    One marker in the middle of a sentence marks no section. A comment can declare the markers of a
    model whose template never writes them.
    """
    if "enable_thinking" in template.variables:
        return True
    if THINK in template.literals and END_THINK in template.literals:
        return True
    rest = _MARKER_IN_SENTENCE.sub("", f"{template.literals}\0{template.comments}")
    return THINK in rest or END_THINK in rest


def thinking_after(prompt: str, continued: str) -> ThinkingStart:
    """`continued` is what the prompt already holds of the answer."""
    if prompt.rstrip().endswith(THINK) or continued.rfind(THINK) > continued.rfind(END_THINK):
        return "begun"
    return "never" if continued.strip() or prompt.rstrip().endswith(END_THINK) else "maybe"
