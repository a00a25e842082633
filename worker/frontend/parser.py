"""Splits one choice's text into thinking, answer and tool calls, and ends it at a stop string.

The text passes three stages, and each holds back only text that may be the start of what the stage
looks for:

1. The thinking is split off: a leading section, or the messages whose header says so.
2. Stop strings are looked for in what follows, so they never end the thinking.
3. Tool calls are read from what the stop strings have let through.

The result is the same wherever the text was cut. So a stream joins to the unstreamed reply, and a
request that has moved to another replica restores its parser by replaying its earlier tokens.
"""

from functools import partial

from ..chat.answer_format import AnswerFormat
from ..chat.calls import CallDelta, CallReader
from ..chat.channels import Header, HeaderReader
from ..chat.markers import pieces
from ..chat.scanner import Reading, Scanner, Sink
from ..chat.thinking import ThinkingFormat
from .detokenize import StopFilter


class AnswerParser:
    """Splits one choice's streamed text into thinking, answer and tool calls, up to a stop string.

    A plain completion has no thinking and no calls, so only its stop strings are looked for.
    """

    def __init__(
        self, form: AnswerFormat, stops: StopFilter, split: bool = True, hide_marks: bool = True
    ) -> None:
        """Make a parser for an answer of the format `form`.

        `split` says whether thinking and calls, with their markers, are taken out of the text.
        `hide_marks` says whether special tokens that are then left in it are dropped, or spelled.
        """
        self._form = form
        self._stops = stops
        self._split = split
        self._show = form.marks.hide if hide_marks else form.marks.spell
        self._armed = True
        self._reasoning = ""
        self._text = ""
        self._calls: CallReader | None = None
        if split and form.calls and form.tools:
            self._calls = CallReader(form.calls, form.tools, form.marks)
        self._thinking: Scanner | None = None
        """The first stage, until it has passed all that it can take out."""
        self._answer: Scanner | None = None
        """The third stage. With channels, it reads one message."""
        channels = form.thinking and form.thinking.channels
        if form.thinking:
            read = self._read_messages if channels else self._read_thinking
            self._thinking = Scanner(partial(read, thinking=form.thinking))
        if self._calls and not channels:
            self._answer = Scanner(partial(self._calls.read_answer, on_text=self._add_text))

    @property
    def called(self) -> bool:
        """Whether the answer has at least one tool call, and no call was cut off."""
        return self._calls is not None and self._calls.called

    @property
    def is_idle(self) -> bool:
        """Whether nothing is left to look for, so that `add` would return all text as it is."""
        return not (self._thinking or self._answer or self._stops.strings)

    def add(
        self, text: str, armed: bool = True, last: bool = False
    ) -> tuple[str, str, tuple[CallDelta, ...]]:
        """Read more text, and return the new reasoning, the new answer text and the new calls.

        Unless `armed`, a stop string that this text completes is ordinary text.
        """
        self._armed = armed
        if self._thinking and self._thinking.feed(text, last):
            text, self._thinking = self._thinking.unread, None
        if not self._thinking:
            self._add_answer(text, last)
        new = self._reasoning, self._text, self._calls.take() if self._calls else ()
        self._reasoning = self._text = ""
        return new

    def _add_answer(self, text: str, last: bool = False) -> None:
        """Pass text through the second and third stages. With `last`, they hold nothing back."""
        if self._stops.stopped:
            return
        text = self._stops.add(text, armed=self._armed, last=last)
        if self._answer:
            self._answer.feed(text, last or self._stops.stopped is not None)
        else:
            self._add_text(text)

    def _read_thinking(self, scanner: Scanner, thinking: ThinkingFormat) -> Reading[None]:
        """Read the thinking, if there is any, and leave the start of the answer unread."""
        form, (closing,) = self._form, pieces(thinking.closing)
        gap = yield from scanner.gap()
        is_open = yield from self._read_opening(scanner, thinking.opening, gap)
        if not (is_open or form.start == "begun"):
            return
        on_thought = self._add_reasoning if self._split else self._add_text
        while True:
            if self._calls and not form.grammar:  # A grammar does not check calls in the thinking.
                yield from self._calls.read_thinking(scanner, on_thought, closing)
            else:
                yield from scanner.until(on_thought, closing)
            if (yield from scanner.skips(closing)):
                self._add_marker(closing)
            if form.grammar or not (yield from self._read_opening(scanner, thinking.opening)):
                break

        line_breaks = yield from scanner.gap("\n")
        if any(stop in line_breaks for stop in self._stops.strings):
            # Drop these line breaks, or a stop string such as a newline would end the answer before
            # it began.
            return
        # The grammar allows two line breaks before the structured output. Drop them.
        if form.grammar and self._split:
            line_breaks = line_breaks[2:]
        scanner.put_back(line_breaks)

    def _read_opening(self, scanner: Scanner, opening: str, gap: str = "") -> Reading[bool]:
        """Read the thinking's opening if it comes next, or else put back the `gap` before it."""
        marker = opening.rstrip()
        if not (yield from scanner.skips(marker)):
            scanner.put_back(gap)
            return False
        is_whole = yield from scanner.skips(opening.removeprefix(marker))
        self._add_marker(gap + (opening if is_whole else marker))
        return True

    def _read_messages(self, scanner: Scanner, thinking: ThinkingFormat) -> Reading[None]:
        """Read an answer that is a series of messages. A line break joins two of one kind."""
        headers = HeaderReader(thinking, self._form.marks)
        header = {"begun": Header("thinking"), "never": Header("text")}.get(self._form.start)
        written: set[Sink] = set()
        while (yield from scanner.has_more()):
            if header is None:
                scanner.record()
                header = yield from headers.read(scanner)
                self._add_marker(scanner.recorded())
            if header.kind == "thinking":
                on_thought = self._add_reasoning if self._split else self._add_text
                yield from scanner.until(self._joined(on_thought, written), *headers.breaks)
            else:
                on_text = self._joined(self._add_text, written)
                self._answer = Scanner(partial(self._read_body, header=header, on_text=on_text))
                yield from scanner.until(self._add_answer, *headers.breaks)
                self._add_answer("", last=True)
            if self._stops.stopped:
                return
            header = None

    def _read_body(self, scanner: Scanner, header: Header, on_text: Sink) -> Reading[None]:
        """Read a message that is not thinking. One to a tool is text unless calls are read."""
        if self._calls and header.kind == "call":
            yield from self._calls.read_message(scanner, on_text, header.tool, header.remark)
        else:
            on_text(header.remark if self._split else "")
            yield from scanner.until(on_text)

    def _joined(self, sink: Sink, written: set[Sink]) -> Sink:
        """A sink for one message, which starts a new line if `sink` is among those `written` to."""
        joint = "\n" if self._split and sink in written else ""

        def add(text: str) -> None:
            nonlocal joint
            if text:
                sink(joint + text)
                joint = ""
                written.add(sink)

        return add

    def _add_marker(self, marker: str) -> None:
        if not self._split:
            self._add_text(marker)

    def _add_reasoning(self, text: str) -> None:
        self._reasoning += text if text.isascii() else self._show(text)

    def _add_text(self, text: str) -> None:
        self._text += text if text.isascii() else self._show(text)
