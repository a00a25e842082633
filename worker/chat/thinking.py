"""Where a model's thinking begins and ends, as its chat template and its prompt show."""

import re
from typing import Literal

from ...models.text.template_process import Outline

THINK, END_THINK = "<think>", "</think>"

ThinkingStart = Literal["never", "maybe", "begun"]
"""Whether an answer starts with thinking.

With "maybe", the answer does if the model writes the opening marker first. With "begun", the prompt
already holds that marker.
"""

_MARKER_IN_SENTENCE = re.compile(r"""\w ["'`]?</?think>["'`]?(?: \w|[.,;!?])""")


def thinks(template: Outline) -> bool:
    """Whether a chat template is for a model that thinks before it answers.

    It is if the template reads `enable_thinking`, or has the markers of a thinking section. One
    marker in the middle of a sentence does not count. A comment can declare the markers of a model
    whose template never writes them.
    """
    if "enable_thinking" in template.variables:
        return True
    if THINK in template.literals and END_THINK in template.literals:
        return True
    rest = _MARKER_IN_SENTENCE.sub("", f"{template.literals}\0{template.comments}")
    return THINK in rest or END_THINK in rest


def thinking_after(prompt: str, continued: str) -> ThinkingStart:
    """Whether the answer to a rendered chat starts with thinking, for a model that can think.

    `continued` is what the prompt already holds of the answer.
    """
    if prompt.rstrip().endswith(THINK) or continued.rfind(THINK) > continued.rfind(END_THINK):
        return "begun"
    if continued.strip() or prompt.rstrip().endswith(END_THINK):
        return "never"
    return "maybe"
