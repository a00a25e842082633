"""The sandboxed program that holds the matchers of running sequences, for one vocabulary.

llguidance compiles and masks without the GIL, so threads keep one grammar from delaying others:

- One thread works through a step's queries. While some still wait, another thread joins it at each
  *tick*, which is every 2 ms.
- A grammar whose masks have been slow runs on a small separate pool of threads, and so do slow
  compilations. That bounds how much of the machine they take from the model.
- Each sequence has a budget of processor time, its *credit*. A mask that takes longer than the
  credit fails that sequence.
- A thread cannot be stopped, so if such a mask also does not return, the whole process ends.

The first frame's data are the vocabulary. Each later frame is a list of commands, which are named
after the methods of `_Matchers`. Every `advance` gets one `Answer`, in any order, unless its
sequence is released. A frame of answers may be empty, to show that the process is not frozen.
"""

import os
import resource
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from llguidance import LLMatcher

from ...models.limits import LIMITS
from ...models.sandbox import Channel, Frame, set_limits
from .compiler import Compiler, advance, explain
from .trial_process import TOO_COSTLY

_GRACE_SECONDS = 1.0  # How long a mask may run past its credit before the process ends.
_TICK_SECONDS = 0.002
_HEARTBEAT_SECONDS = 1.0
_QUICK_THREADS = 32
_SLOW_THREADS = max(2, len(os.sched_getaffinity(0)) // 4)
# The time by which a grammar's masks exceed _QUICK_MASK_SECONDS adds up as its debt. Past
# _SLOW_DEBT_SECONDS of debt, the grammar counts as slow.
_QUICK_MASK_SECONDS = 0.004
_SLOW_DEBT_SECONDS = 0.1


class Answer(NamedTuple):
    """The reply to one `advance` command.

    The masks of a frame's answers are not in the answers, but in the frame's data, in order.
    """

    sequence: int
    length: int
    """The number of bytes that this answer's mask takes in the frame's data."""
    accepting: bool
    slow: bool
    """Whether the grammar's recent masks have been slow."""
    error: str | None = None


@dataclass
class _Grammar:
    """A compiled grammar, which all sequences that follow it share."""

    compiled: Future[LLMatcher]
    debt: float = 0.0
    """The total seconds by which the grammar's recent masks exceeded `_QUICK_MASK_SECONDS`."""

    @property
    def slow(self) -> bool:
        return self.debt > _SLOW_DEBT_SECONDS


@dataclass
class _Sequence:
    """The state of one sequence in its grammar: its matcher, and its budget of processor time."""

    id: int
    grammar: _Grammar
    matcher: LLMatcher | None = None
    credit: float = field(default_factory=lambda: LIMITS.grammar.mask_seconds)
    """The seconds of processor time that the sequence's next mask may take."""
    released: bool = False


class _Query(NamedTuple):
    """Asks for the mask after some more tokens of a sequence."""

    sequence: _Sequence
    tokens: list[int]


class _Call(NamedTuple):
    """A call into llguidance that is running."""

    deadline: float
    """The time by which the call must end, on its thread's processor clock."""
    sequence: _Sequence | None


class _Matchers:
    """The grammars and matchers that this process holds, and the commands that act on them.

    The main thread runs the commands, and never calls llguidance.
    """

    def __init__(self, channel: Channel, compiler: Compiler) -> None:
        self._channel, self._compiler = channel, compiler
        self._grammars: dict[str, _Grammar] = {}
        self._sequences: dict[int, _Sequence] = {}
        self._ready: deque[_Query] = deque()
        self._calls: dict[int, _Call] = {}
        """The running calls, by the id of their thread's processor clock."""
        self._answers: deque[tuple[Answer, bytes]] = deque()
        self._sending = threading.Lock()
        self._busy = threading.Event()
        self._quick_threads = ThreadPoolExecutor(_QUICK_THREADS)
        self._slow_threads = ThreadPoolExecutor(_SLOW_THREADS)
        self._heavy_compile_threads = ThreadPoolExecutor(_SLOW_THREADS)

    def serve(self) -> None:
        threading.Thread(target=self._supervise, daemon=True).start()
        commands = {f.__name__: f for f in (self.compile, self.drop, self.advance, self.release)}
        while True:
            for name, *arguments in self._channel.receive().fields:
                commands[name](*arguments)
            if self._ready:
                self._quick_threads.submit(self._drain)
                self._busy.set()

    def compile(self, key: str, source: str, heavy: bool) -> None:
        """Start to compile a grammar, which `advance` may then name by its key."""
        threads = self._heavy_compile_threads if heavy else self._quick_threads
        self._grammars[key] = _Grammar(threads.submit(self._compile, source))

    def drop(self, key: str) -> None:
        """Forget a grammar whose last sequence has been released."""
        self._grammars.pop(key).compiled.cancel()

    def advance(self, sequence_id: int, key: str, tokens: list[int]) -> None:
        """Ask for a sequence's mask after more tokens. An unknown id starts a new sequence."""
        if sequence_id not in self._sequences:
            self._sequences[sequence_id] = _Sequence(sequence_id, self._grammars[key])
        query = _Query(self._sequences[sequence_id], tokens)
        compiled = query.sequence.grammar.compiled
        if compiled.done():
            self._ready.append(query)
        else:
            compiled.add_done_callback(lambda _: self._queue_after_compiling(query))

    def release(self, sequence_id: int) -> None:
        self._sequences.pop(sequence_id).released = True

    def _compile(self, source: str) -> LLMatcher:
        with self._watched(2 * LIMITS.grammar.compile_seconds, None):
            return self._compiler.compile(source)

    def _queue_after_compiling(self, query: _Query) -> None:
        self._ready.append(query)
        self._busy.set()

    def _drain(self) -> None:
        """Answer queries until none is ready. Several threads may do so at once."""
        with suppress(IndexError):
            while True:
                query = self._ready.popleft()
                if query.sequence.grammar.slow:
                    self._slow_threads.submit(self._answer_and_send, query)
                else:
                    self._answer(query)
        self._send_answers()

    def _answer_and_send(self, query: _Query) -> None:
        self._answer(query)
        self._send_answers()

    def _answer(self, query: _Query) -> None:
        sequence, grammar = query.sequence, query.sequence.grammar
        if sequence.released:
            return
        replay_seconds = len(query.tokens) * LIMITS.grammar.replayed_token_seconds
        began = time.thread_time()
        try:
            with self._watched(sequence.credit + replay_seconds + _GRACE_SECONDS, sequence):
                if sequence.matcher is None:
                    sequence.matcher = grammar.compiled.result().deep_copy()
                bits, accepting = advance(sequence.matcher, query.tokens)
        except BaseException as error:  # A panic in Rust arrives as a BaseException.
            self._fail(sequence, explain(error))
            return
        spent = max(0.0, time.thread_time() - began - replay_seconds)
        # The cap lets a grammar that has turned quick again recover soon.
        debt = grammar.debt + spent - _QUICK_MASK_SECONDS
        grammar.debt = min(max(0.0, debt), 2 * _SLOW_DEBT_SECONDS)
        if spent > sequence.credit:
            self._fail(sequence, TOO_COSTLY)
            return
        sequence.credit = min(
            sequence.credit - spent + LIMITS.grammar.mean_mask_seconds, LIMITS.grammar.mask_seconds
        )
        self._answers.append((Answer(sequence.id, len(bits), accepting, grammar.slow), bits))

    def _fail(self, sequence: _Sequence, cause: str) -> None:
        self._answers.append((Answer(sequence.id, 0, False, False, cause), b""))

    @contextmanager
    def _watched(self, seconds: float, sequence: _Sequence | None) -> Iterator[None]:
        """Limit the `with` block to `seconds` of processor time.

        If the block takes longer, the supervising thread fails `sequence` and ends the process.
        """
        clock = time.pthread_getcpuclockid(threading.get_ident())
        self._calls[clock] = _Call(time.clock_gettime(clock) + seconds, sequence)
        self._busy.set()
        try:
            yield
        finally:
            del self._calls[clock]

    def _send_answers(self, even_if_none: bool = False) -> None:
        with self._sending:
            taken = [self._answers.popleft() for _ in range(len(self._answers))]
            if taken or even_if_none:
                answers = [answer for answer, _ in taken]
                self._channel.send(Frame(answers, b"".join(bits for _, bits in taken)))

    def _supervise(self) -> None:
        """Call `_tick` every few milliseconds while there is work, and else send heartbeats."""
        try:
            while True:
                if self._busy.wait(_HEARTBEAT_SECONDS):
                    time.sleep(_TICK_SECONDS)
                    self._tick()
                else:
                    self._send_answers(even_if_none=True)
        finally:
            os._exit(1)

    def _tick(self) -> None:
        """Add a thread if queries wait, and send the finished answers.

        If a call into llguidance is past its deadline, this ends the process.
        """
        self._busy.clear()
        if self._ready:
            self._quick_threads.submit(self._drain)
        if self._ready or self._calls:
            self._busy.set()
        for clock, call in self._calls.copy().items():
            if time.clock_gettime(clock) > call.deadline:
                if call.sequence:
                    self._fail(call.sequence, TOO_COSTLY)
                self._send_answers()
                os._exit(1)
        self._send_answers()


def main(channel: Channel) -> None:
    set_limits({resource.RLIMIT_DATA: LIMITS.grammar.matcher_memory_bytes})
    sys.setswitchinterval(_TICK_SECONDS / 4)  # A long replay would hold the GIL for 5 ms at a time.
    # With twice the trial process's stack, any grammar that has passed its trial fits here too.
    threading.stack_size(2 * LIMITS.grammar.compile_stack_bytes)
    _Matchers(channel, Compiler(channel.receive().data)).serve()
