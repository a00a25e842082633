"""Reads the headers of a model that writes its answer as several messages, as gpt-oss does.

The recipient decides first, wherever in the header it stands: gpt-oss also calls tools from its
thinking channel. A message with neither a recipient nor the thinking header is text.
"""

import re
from typing import Literal, NamedTuple

from .formats import NAME
from .markers import MARKS, Marks, pieces
from .scanner import Reading, Scanner
from .thinking import ThinkingFormat

_RECIPIENT = re.compile(rf"\bto=([^\s<{MARKS}]+)")
_NOT_TOOLS = ("assistant", "user", "self")


class Header(NamedTuple):
    """What a message is, by its header."""

    kind: Literal["thinking", "text", "call"]
    tool: str = ""
    remark: str = ""
    """What the header says beyond its markers, to be shown as text if it starts no sound call."""


class HeaderReader:
    """Reads the text from the end of one message to the start of the next."""

    def __init__(self, form: ThinkingFormat, marks: Marks) -> None:
        assert form.channels
        self._form, self._channels = form, form.channels
        end, self._start, self._role = pieces(form.closing)
        self._headers = [form.opening, *form.channels.answers, *form.channels.calls]
        self._headers += filter(None, [form.channels.preamble])
        every = dict.fromkeys(piece for header in self._headers for piece in pieces(header))
        self._markers = [piece for piece in every if marks.spell(piece).startswith("<")]
        firsts = {pieces(header)[0] for header in self._headers}
        self._firsts = [marker for marker in self._markers if marker in firsts]
        self._ends = (end, *form.channels.end_tokens)
        self.breaks = (*self._ends, self._start, *self._firsts)
        """The markers at which a message's text ends. A model may start the next without an end."""

    def read(self, scanner: Scanner) -> Reading[Header]:
        """Read the next header. If there is none, what follows is text."""
        for end in self._ends:
            yield from scanner.skips(end)
        if (yield from scanner.skips(self._start)):
            has_role = yield from scanner.skips(self._role)
            if not has_role and scanner.ends_within(self._role):
                scanner.take(len(self._role))
        gap = yield from scanner.gap()
        if not (yield from scanner.sees("to=", *self._firsts)):
            scanner.put_back(gap)
            return Header("text")
        written: list[str] = []
        yield from scanner.until(written.append, self._channels.message, self._start, *self._ends)
        text = "".join(written)
        if not (yield from scanner.skips(self._channels.message)):
            return Header("text", remark="" if self._is_cut_off(text) else self._plain(text))
        recipient = _RECIPIENT.search(text)
        if recipient and recipient[1] not in _NOT_TOOLS:
            tool = recipient[1].removeprefix(self._channels.namespace)
            return Header("call", tool, f"{recipient[0]} ")
        thinks = self._form.opening.removesuffix(self._channels.message).strip() in text
        return Header("thinking" if thinks else "text")

    def _is_cut_off(self, text: str) -> bool:
        """Whether an unfinished header is only the start of a known one, and says nothing yet."""
        known = (header.partition(NAME)[0].strip() for header in self._headers)
        return any(header.startswith(text.strip()) for header in known)

    def _plain(self, text: str) -> str:
        """An unfinished header without its markers."""
        for marker in self._markers:
            text = text.replace(marker, " ")
        return text.strip()
