"""The formats in which models write tool calls, and their detection from a chat template.

A format is data. calls.py reads calls by it, and tool_grammar.py writes a grammar from it.
"""

import re
from typing import NamedTuple

from ...models.text.template_process import Outline

BARE_START = '{"name"'
"""The text with which a tool call starts if it has no opening marker."""

# Signs of Llama's format in a template. A tool's definition also has the keys "name" and
# "parameters", but with "description" between them, so it does not match.
_LLAMA_CALLS = re.compile(
    r'<\|python_tag\|>|<\|start_header_id\|>|"name":(?:(?!description).){0,80}"parameters":'
)
# Signs of formats that cannot be read. Some models put XML between Hermes's markers, or Python or a
# JSON list under Llama's headers.
_OTHER_CALLS = re.compile(
    r'<function=|<arg_key>|\[TOOL_CALLS\]|<\|START_ACTION\|>|<TOOLCALL>|\[func_name|\[\{"name'
)


class CallFormat(NamedTuple):
    """How a model writes a call: a JSON object with a name and arguments, between two markers."""

    opener: str
    closer: str
    """The marker that ends a call. If there is none, a model may leave out the opener too."""
    arguments_key: str
    """The key of the call's arguments, as the model was trained to write it."""
    several: bool
    """Whether a grammar allows more than one call in an answer."""

    @property
    def markers(self) -> tuple[str, ...]:
        """The format's opening and closing markers, without any that is empty."""
        return tuple(filter(None, (self.opener, self.closer)))

    @property
    def starts(self) -> tuple[str, ...]:
        """The texts with which a call can start."""
        return (self.opener,) if self.closer else (*self.markers, BARE_START)


HERMES = CallFormat("<tool_call>", "</tool_call>", "arguments", several=True)
"""The format of Hermes, Qwen2.5 and Qwen3."""
LLAMA = CallFormat("<|python_tag|>", "", "parameters", several=False)
"""The format of Llama 3.1 to 3.3, whose templates refuse an earlier turn with several calls."""
BARE = CallFormat("", "", "arguments", several=False)
"""The format that a grammar imposes on a model whose own format is unknown."""


def call_format(template: Outline) -> CallFormat | None:
    """Detect a template's tool call format, from the markers in its text or else in its comments.

    Returns None if the template takes no tools, or writes calls in a way that cannot be read.
    """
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
