"""How a model marks its thinking and its tool calls, as its chat template shows."""

import re
from typing import Literal, NamedTuple

THINK, END_THINK = "<think>", "</think>"
BARE_START = '{"name"'
"""How a call starts that has no marker."""

_TAG = re.compile(r"\{[{%].*?(?:[%}]\}|\Z)", re.DOTALL)
# A tool's definition has Llama's two keys too, but with its description between them.
_LLAMA_CALLS = re.compile(
    r'<\|python_tag\|>|<\|start_header_id\|>|"name\\?":(?:(?!description).){0,80}"parameters\\?":'
)
# Some models put XML between Hermes's markers, or Python or a JSON list under Llama's headers.
_OTHER_CALLS = re.compile(
    r'<function=|<arg_key>|\[TOOL_CALLS\]|<\|START_ACTION\|>|<TOOLCALL>|\[func_name|\[\{\\?"name'
)

Thinking = Literal["never", "maybe", "begun"]
"""Whether an answer starts with thinking. It has begun if the prompt holds the opening marker."""


class CallFormat(NamedTuple):
    """A call is a JSON object with a name and arguments, between two markers."""

    opener: str
    closer: str
    """Without one, the opener may be left out too."""
    arguments_key: str
    several: bool
    """Whether a grammar allows more than one call in an answer."""

    @property
    def markers(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.opener, self.closer)))


HERMES = CallFormat("<tool_call>", "</tool_call>", "arguments", several=True)
LLAMA = CallFormat("<|python_tag|>", "", "parameters", several=False)
"""Its templates refuse a turn with several calls, so the next request would fail."""
BARE = CallFormat("", "", "arguments", several=False)
"""What a grammar makes a model write whose own format is unknown."""


class Dialect(NamedTuple):
    thinking: Thinking
    calls: CallFormat | None
    constrained: bool = False
    """A grammar shapes what follows the thinking."""


PLAIN = Dialect("never", None)


class Template(NamedTuple):
    text: str

    def reads(self, name: str) -> bool:
        """Whether its code has that word. The prose between the tags does not count."""
        code = (tag[0] for tag in _TAG.finditer(self.text))
        return name in self.text and any(re.search(rf"\b{name}\b", each) for each in code)

    @property
    def thinks(self) -> bool:
        return any(sign in self.text for sign in (THINK, END_THINK, "enable_thinking"))

    @property
    def call_format(self) -> CallFormat | None:
        if not self.reads("tools") or _OTHER_CALLS.search(self.text):
            return None
        if HERMES.opener in self.text:
            return HERMES
        return LLAMA if _LLAMA_CALLS.search(self.text) else None


def thinking_after(prompt: str, continued: str) -> Thinking:
    """`continued` is what the prompt already holds of the answer."""
    if prompt.rstrip().endswith(THINK) or continued.rfind(THINK) > continued.rfind(END_THINK):
        return "begun"
    return "never" if continued.strip() or prompt.rstrip().endswith(END_THINK) else "maybe"
