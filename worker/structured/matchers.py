"""The engine's client of the matcher processes, which compute grammars' token masks.

matcher_process.py is the program that those processes run.

- Each vocabulary in use has one process, which gets one frame for each step. Matchers that prove
  slow move to a second process, since they would hold the first one's GIL while they consume a
  token.
- The engine's thread never reads, writes or starts a process. It queues commands, and then waits
  `WAIT_SECONDS` at most. Each process has a thread that writes to it and one that reads from it.
- A matcher's tokens are kept here, so a process holds nothing that cannot be replayed.
- When a process dies, any matcher with an unanswered query may be the cause. Each of those is
  replayed alone, in a trial process, and fails only if it fails there. The other matchers lose
  nothing: their next query starts a new process, and replays their tokens in it.
- A tenant whose grammar has proved too costly is quarantined for a while: its matchers get
  processes of their own, so that it cannot end the shared ones again and again.
- One lock guards all of this state, and is never held while a process is called.
"""

import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from queue import SimpleQueue
from typing import Any, NamedTuple

from ...models.sandbox import Frame, Sandbox, SandboxEnded, SandboxPool
from . import matcher_process, trial_process
from .matcher_process import Answer
from .trial_process import TOO_COSTLY, select_vocabulary
from .vocabulary import CheckedGrammar, GrammarVocabulary

WAIT_SECONDS = 0.005
"""How long a step waits for its masks."""
KEPT_PROCESSES = 8
"""The most matcher processes that are kept. There may be more if all have running sequences."""
IDLE_SECONDS = 600.0
"""How long a matcher process outlives its last sequence."""

QUARANTINE_SECONDS = 600.0
"""How long a tenant with a too costly grammar is kept out of the shared matcher processes."""

_Command = tuple[Any, ...]


class _Lane(NamedTuple):
    """The key that assigns a matcher to a process. Matchers with equal lanes share one process."""

    vocabulary: str
    """The digest of the matchers' vocabulary."""
    slow: bool
    quarantined: str | None
    """The quarantined tenant that has the process to itself, or None if tenants share it."""


class Allowed(NamedTuple):
    """What a grammar allows next."""

    bits: bytes
    """A bit for each token, which is set if the grammar allows it. No end token's bit is set."""
    accepting: bool
    """Whether the answer may end here."""


@dataclass(eq=False)
class Matcher:
    """The engine's record of one answer's progress through its grammar."""

    id: int
    grammar: CheckedGrammar
    tokens: list[int] = field(default_factory=list)
    """The answer so far. The owner appends to it only while no query is open."""
    reply: Allowed | str | None = None
    """What may follow `tokens`, or why the grammar has failed, or None while the query is open."""
    slow: bool = False
    """Whether the matcher's masks have been so slow that a step does not wait for them."""
    process: "_Process | None" = None
    """The process that holds the matcher, which has been sent the first `sent` tokens."""
    sent: int = 0
    trial: Future[Allowed | str] | None = None
    """The matcher's replay in a trial process, after its own process has crashed."""


@dataclass(eq=False)
class _Process:
    """One matcher process, and what it holds."""

    vocabulary: GrammarVocabulary
    lane: _Lane
    send_queue: SimpleQueue[list[_Command] | None] = field(default_factory=SimpleQueue)
    """The frames of commands that wait to be written to the process. None ends the process."""
    matchers: dict[int, Matcher] = field(default_factory=dict)
    grammars: Counter[str] = field(default_factory=Counter)
    """The number of matchers that use each grammar, by its key."""
    last_use: float = field(default_factory=time.monotonic)
    sandbox: Sandbox | None = None


class Matchers:
    """The grammar matchers of an engine's sequences, and the processes that run them.

    Only the engine's thread may call the public methods.
    """

    def __init__(self, wake: Callable[[], None]) -> None:
        """Make an empty set of matchers. Processes start when they are first needed.

        `wake` is called from another thread when a reply comes that `advance` did not wait for.
        """
        self._wake = wake
        self._ids = count()
        self._lock = threading.Condition()
        self._processes: dict[_Lane, _Process] = {}
        self._quarantined_until: dict[str, float] = {}
        """The monotonic time at which each tenant's quarantine ends."""
        self._awaited: set[Matcher] = set()
        self._readers: list[threading.Thread] = []
        self._trials = SandboxPool(trial_process.__name__, "grammar")

    def open(self, grammar: CheckedGrammar) -> Matcher:
        return Matcher(next(self._ids), grammar)

    def advance(self, matchers: Sequence[Matcher]) -> None:
        """Ask what may follow each matcher's tokens, and wait briefly for the replies."""
        with self._lock:
            frames: dict[_Process, list[_Command]] = {}
            for matcher in matchers:
                if self._must_move(matcher):
                    self._remove(matcher)
                process = matcher.process or self._process_for(matcher)
                frames.setdefault(process, []).extend(self._query(matcher, process))
            for process, commands in frames.items():
                process.send_queue.put(commands)
            self._awaited = {matcher for matcher in matchers if not matcher.slow}
            self._lock.wait_for(lambda: not self._awaited, WAIT_SECONDS)
            self._awaited = set()

    def release(self, matcher: Matcher) -> None:
        with self._lock:
            self._remove(matcher)
        if matcher.trial:
            matcher.trial.cancel()

    def close(self) -> None:
        with self._lock:
            for process in list(self._processes.values()):
                self._retire(process)
                if process.sandbox:
                    # If the process is frozen, its writer thread may be stuck.
                    process.sandbox.kill()
        for reader in self._readers:
            reader.join()
        self._trials.close()

    def _lane_for(self, matcher: Matcher) -> _Lane:
        grammar = matcher.grammar
        quarantined = self._quarantined_until.get(grammar.tenant, 0.0) > time.monotonic()
        tenant = grammar.tenant if quarantined else None
        return _Lane(grammar.vocabulary.digest, matcher.slow, tenant)

    def _must_move(self, matcher: Matcher) -> bool:
        """Whether a matcher has turned slow, or its tenant is quarantined, since it was placed."""
        if matcher.process is None:
            return False
        lane = matcher.process.lane
        if matcher.slow and not lane.slow:
            return True
        if lane.quarantined is None and matcher.grammar.tenant in self._quarantined_until:
            return self._lane_for(matcher).quarantined is not None
        return False

    def _settle(self, matcher: Matcher, reply: Allowed | str) -> None:
        """Store a matcher's reply, and quarantine its tenant if the grammar was too costly."""
        if reply == TOO_COSTLY:
            self._quarantined_until[matcher.grammar.tenant] = time.monotonic() + QUARANTINE_SECONDS
        matcher.reply = reply

    def _query(self, matcher: Matcher, process: _Process) -> list[_Command]:
        """The commands that bring a matcher up to date in a process, which may not hold it yet."""
        grammar = matcher.grammar
        commands: list[_Command] = []
        if matcher.process is None:
            if grammar.key not in process.grammars:
                commands.append(("compile", grammar.key, grammar.source, grammar.heavy))
            process.grammars[grammar.key] += 1
            process.matchers[matcher.id] = matcher
            matcher.process, matcher.sent = process, 0
        commands.append(("advance", matcher.id, grammar.key, matcher.tokens[matcher.sent :]))
        matcher.sent, matcher.reply = len(matcher.tokens), None
        return commands

    def _remove(self, matcher: Matcher) -> None:
        """Take a matcher out of its process, with its grammar if no other uses that."""
        process, key = matcher.process, matcher.grammar.key
        if process is None:
            return
        commands: list[_Command] = [("release", matcher.id)]
        del process.matchers[matcher.id]
        process.grammars[key] -= 1
        if not process.grammars[key]:
            del process.grammars[key]
            commands.append(("drop", key))
        process.send_queue.put(commands)
        process.last_use = time.monotonic()
        matcher.process = None

    def _process_for(self, matcher: Matcher) -> _Process:
        """Find or start the process for a matcher.

        If there are too many processes, a new one replaces those that have been idle longest.
        """
        lane = self._lane_for(matcher)
        if lane not in self._processes:
            idle = [process for process in self._processes.values() if not process.matchers]
            idle.sort(key=lambda process: process.last_use, reverse=True)
            while idle and len(self._processes) >= KEPT_PROCESSES:
                self._retire(idle.pop())
            process = self._processes[lane] = _Process(matcher.grammar.vocabulary, lane)
            reader = threading.Thread(None, self._run, "grammar-reader", [process], daemon=True)
            self._readers = [*filter(threading.Thread.is_alive, self._readers), reader]
            reader.start()
        return self._processes[lane]

    def _retire(self, process: _Process) -> list[Matcher]:
        """End a process and give it no more work. Returns its matchers with unanswered queries."""
        if self._processes.get(process.lane) is process:
            del self._processes[process.lane]
        process.send_queue.put(None)
        matchers, process.matchers = process.matchers.values(), {}
        for matcher in matchers:
            matcher.process = None
        return [matcher for matcher in matchers if matcher.reply is None]

    # The methods below run on other threads than the engine's.

    def _run(self, process: _Process) -> None:
        """Start a matcher process, and read its replies until it ends.

        Each matcher that it left unanswered is then replayed in a trial process.
        """
        try:
            with suppress(OSError, SandboxEnded):
                self._read(process)
        finally:
            with self._lock:
                suspects = self._retire(process)
            for matcher in suspects:
                self._start_trial(matcher)

    def _read(self, process: _Process) -> None:
        sandbox = process.sandbox = Sandbox(matcher_process.__name__)
        writer = threading.Thread(None, _write, "grammar-writer", [process, sandbox], daemon=True)
        writer.start()
        try:
            while True:
                self._take_answers(process, sandbox.receive())
        finally:
            sandbox.kill()
            process.send_queue.put(None)
            writer.join()
            sandbox.close()

    def _take_answers(self, process: _Process, frame: Frame) -> None:
        late, start = False, 0
        with self._lock:
            for answer in map(Answer._make, frame.fields):
                bits = frame.data[start : start + answer.length]
                start += answer.length
                matcher = process.matchers.get(answer.sequence)
                if matcher:  # Or else it has been released meanwhile.
                    matcher.slow = answer.slow
                    self._settle(matcher, answer.error or Allowed(bits, answer.accepting))
                    late = late or matcher not in self._awaited
                    self._awaited.discard(matcher)
            if not self._awaited:
                self._lock.notify()
            if not process.matchers and time.monotonic() - process.last_use > IDLE_SECONDS:
                self._retire(process)
        if late:
            self._wake()

    def _start_trial(self, matcher: Matcher) -> None:
        grammar = matcher.grammar
        replay = partial(_replay, grammar, list(matcher.tokens))
        matcher.trial = self._trials.submit(grammar.tenant, grammar.key, replay)
        matcher.trial.add_done_callback(partial(self._end_trial, matcher))

    def _end_trial(self, matcher: Matcher, trial: Future[Allowed | str]) -> None:
        if not trial.cancelled():
            error = trial.exception()
            with self._lock:
                self._settle(matcher, f"its process failed: {error}" if error else trial.result())
            self._wake()


def _write(process: _Process, sandbox: Sandbox) -> None:
    with suppress(SandboxEnded):
        sandbox.send(Frame(None, process.vocabulary.data))
        for commands in iter(process.send_queue.get, None):
            sandbox.send(Frame(commands))
    sandbox.kill()


def _replay(grammar: CheckedGrammar, tokens: list[int], sandbox: Sandbox) -> Allowed | str:
    """Replay one answer in a trial process, which runs nothing else.

    Returns what the grammar allows after the tokens, or the reason that it failed.
    """
    select_vocabulary(sandbox, grammar.vocabulary.digest, grammar.vocabulary.data)
    try:
        fields, bits = sandbox.call(Frame(["replay", grammar.source, tokens]))
    except SandboxEnded:
        return TOO_COSTLY
    return fields.get("error") or Allowed(bits, fields["accepting"])
