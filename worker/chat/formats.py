"""How a model marks its thinking and its tool calls, as its chat template shows."""

import re
from typing import NamedTuple

from ...models.text.template_process import Outline
from .thinking import ThinkingStart

BARE_START = '{"name"'
"""How a call starts that has no marker."""

# A tool's definition has Llama's two keys too, but with its description between them.
_LLAMA_CALLS = re.compile(
    r'<\|python_tag\|>|<\|start_header_id\|>|"name":(?:(?!description).){0,80}"parameters":'
)
# Some models put XML between Hermes's markers, or Python or a JSON list under Llama's headers.
_OTHER_CALLS = re.compile(
    r'<function=|<arg_key>|\[TOOL_CALLS\]|<\|START_ACTION\|>|<TOOLCALL>|\[func_name|\[\{"name'
)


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

    @property
    def starts(self) -> tuple[str, ...]:
        """The texts with which a call can start."""
        return (self.opener,) if self.closer else (*self.markers, BARE_START)


HERMES = CallFormat("<tool_call>", "</tool_call>", "arguments", several=True)
LLAMA = CallFormat("<|python_tag|>", "", "parameters", several=False)
"""Its templates refuse a turn with several calls, so the next request would fail."""
BARE = CallFormat("", "", "arguments", several=False)
"""What a grammar makes a model write whose own format is unknown."""


class Dialect(NamedTuple):
    thinking: ThinkingStart
    calls: CallFormat | None
    constrained: bool = False
    """A grammar shapes what follows the thinking."""


PLAIN = Dialect("never", None)


def call_format(template: Outline) -> CallFormat | None:
    """The format whose markers a template writes, or else declares in a comment."""
    if "tools" not in template.variables:
        return None
    for text in (template.literals, template.comments):
        if _OTHER_CALLS.search(text):
            return None
        if HERMES.opener in text:
            return HERMES
        if _LLAMA_CALLS.search(text):
            return LLAMA
    return None
