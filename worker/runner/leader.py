"""Rank 0's side of its other ranks: it starts them, gives them orders and notices their end."""

import socket
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from queue import Empty, SimpleQueue
from typing import Any

import psutil

from ...models import collectives as peers
from ...models.errors import AdapterError
from ..engine.request import AdapterRef
from ..scheduler.plan import Plan
from .protocol import (
    LOADING,
    OPENING,
    Allotment,
    Done,
    Drop,
    Heartbeat,
    Order,
    RankConfig,
    RankSocket,
    Room,
)

StartRank = Callable[[RankConfig], Future[Any]]
"""Runs `follower.follow` somewhere on this machine. The future ends when that call does."""

SILENCE_SECONDS = 15.0
"""A rank whose heartbeat stays away for this long is killed."""
_START_SECONDS = 300.0
_NOTICE_SECONDS = 3.0


class RankFailed(RuntimeError):
    pass


class Followers:
    """With one rank there are none, and every method does nothing."""

    def __init__(self, wake: Callable[[], None]) -> None:
        self.failure: RankFailed | None = None
        self.abort: Callable[[], None] = lambda: None
        """Breaks a collective that the end of the other ranks would not."""
        self.free_bytes: list[int | None] = []
        """What each rank's device had free when it started."""
        self._wake = wake
        self._failed = threading.Event()
        self._links: list[RankSocket] = []
        self._lives: list[Future[Any]] = []
        self._watchers: list[threading.Thread] = []
        self._processes: dict[int, psutil.Process] = {}
        self._answers: dict[str, SimpleQueue[Done]] = {
            OPENING: SimpleQueue(),
            LOADING: SimpleQueue(),
        }
        self._closing = False

    @property
    def pids(self) -> tuple[int, ...]:
        return tuple(process.pid for _, process in sorted(self._processes.items()))

    def start(self, invitations: list[RankConfig], start_rank: StartRank) -> None:
        listeners = [
            socket.create_server(each.address, family=socket.AF_UNIX) for each in invitations
        ]
        try:
            self._lives = [start_rank(each) for each in invitations]
            for each, listener, life in zip(invitations, listeners, self._lives, strict=True):
                self._links.append(_accept(each.rank, listener, life))
                arguments = each.rank, self._links[-1], life
                self._watchers.append(
                    threading.Thread(target=self._watch, args=arguments, daemon=True)
                )
                self._watchers[-1].start()
        finally:
            for listener in listeners:
                listener.close()
        self._await(OPENING, _START_SECONDS)
        self.check()

    def allot(self, pages: int) -> None:
        """Let the ranks load the base, with that many KV pages."""
        self._send(Allotment(pages))

    def await_base(self) -> None:
        self._await(LOADING, None)
        self.check()

    def check(self) -> None:
        if self.failure:
            raise self.failure

    @contextmanager
    def running(self, plan: Plan) -> Iterator[None]:
        """The others run a plan while the block does. Raises RankFailed if one ended meanwhile.

        A broken collective need not raise: on a GPU it returns whatever was in its buffers. So
        the block must include the wait for the device, and nothing of it counts until it is left.
        """
        self.check()
        if self._links and (plan.tasks or plan.installs):
            self._send(plan.without_sampling())
        try:
            yield
        except Exception:
            # A rank's end breaks the collectives a moment before its watcher knows the reason.
            if self._links and self._failed.wait(_NOTICE_SECONDS):
                self.check()
            raise
        if not self._closing and any(link.is_hung_up() for link in self._links):
            self._failed.wait(_NOTICE_SECONDS)
            raise self.failure or RankFailed("A rank has stopped.")
        self.check()

    @contextmanager
    def loading(self, ref: AdapterRef) -> Iterator[None]:
        """The others load an adapter while the block does. In the end all hold it, or none."""
        self._answers[ref.digest] = SimpleQueue()
        self._send(ref)
        try:
            try:
                yield
            finally:
                error = self._await(ref.digest, peers.TIMEOUT.total_seconds())
            if error:
                raise AdapterError(error)
        except BaseException:
            self.drop(ref.digest)
            raise

    def drop(self, digest: str) -> None:
        self._send(Drop(digest))

    def _send(self, order: Order) -> None:
        for link in self._links:
            link.send(order)

    def _await(self, task: str, seconds: float | None) -> str | None:
        """Wait for every rank's answer, and return the first error."""
        errors = []
        for _ in self._links:
            try:
                errors += [] if self.failure else [self._answers[task].get(timeout=seconds).error]
            except Empty:
                self._fail(f"A rank has not answered for {seconds:g} s.")
        del self._answers[task]
        return str(self.failure) if self.failure else next(filter(None, errors), None)

    def _watch(self, rank: int, link: RankSocket, life: Future[Any]) -> None:
        try:
            while True:
                match link.receive(SILENCE_SECONDS):
                    case Heartbeat(pid) if rank not in self._processes:
                        self._processes[rank] = psutil.Process(pid)
                    case Room(free_bytes):
                        self.free_bytes.append(free_bytes)
                    case Done() as done if answers := self._answers.get(done.task):
                        answers.put(done)
        except TimeoutError:
            self._fail(f"Rank {rank} has been silent for {SILENCE_SECONDS:g} s.")
        except (EOFError, psutil.Error):
            self._fail(f"Rank {rank} has stopped{'.' if self._closing else _reason(life)}")

    def _fail(self, message: str) -> None:
        """Ending the other ranks breaks any collective that this one is waiting in."""
        self.failure = self.failure or RankFailed(message)
        self._failed.set()
        for answers in list(self._answers.values()):
            answers.put(Done("", message))
        if not self._closing:
            self._kill()
            self.abort()
            self._wake()

    def _kill(self) -> None:
        for link in self._links:
            link.hang_up()
        for process in list(self._processes.values()):
            with suppress(psutil.Error):
                if process != psutil.Process():  # A rank may be a thread of this process.
                    process.kill()

    def dismiss(self) -> None:
        """Tell the ranks to end, which also releases every thread that waits for one."""
        self._closing = True
        for link in self._links:
            link.hang_up()

    def close(self) -> None:
        self.dismiss()
        if wait(self._lives, SILENCE_SECONDS).not_done:
            self._kill()
        for watcher in self._watchers:
            watcher.join()
        for link in self._links:
            link.close()


def _accept(rank: int, listener: socket.socket, life: Future[Any]) -> RankSocket:
    listener.settimeout(0.2)
    deadline = time.monotonic() + _START_SECONDS
    while not life.done() and time.monotonic() < deadline:
        with suppress(TimeoutError):
            return RankSocket(listener.accept()[0])
    raise RankFailed(f"Rank {rank} did not start{_reason(life)}")


def _reason(life: Future[Any]) -> str:
    """The end of a sentence, with the last line of what the rank raised, if that comes soon."""
    if wait([life], 0.5).done and not life.cancelled() and (error := life.exception()):
        return ": " + (str(error).strip().rpartition("\n")[2] or type(error).__name__)
    return "."
