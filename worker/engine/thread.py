"""Runs an engine on a thread of its own, so that an event loop stays free."""

import logging
import threading
import time
from collections.abc import Callable
from enum import Enum, auto
from functools import partial
from queue import SimpleQueue

from ...models.checkpoint.base import BaseCheckpoint
from ...models.text.tokenizer import Tokenizers
from ..adapters.source import AdapterSource
from ..runner.leader import StartRank
from ..settings import EngineSettings
from .commands import Command
from .engine import Engine
from .request import Output

logger = logging.getLogger(__name__)


class _Signal(Enum):
    """A message to the engine's thread that is not a command: to wake up, or to stop."""

    WAKE = auto()
    STOP = auto()


class EngineThread:
    """An engine, and the thread that steps it. The thread sleeps while there is no work."""

    def __init__(
        self,
        base: BaseCheckpoint,
        settings: EngineSettings,
        start_rank: StartRank | None,
        source: AdapterSource | None,
        tokenizers: Tokenizers,
    ) -> None:
        self._inbox = SimpleQueue[Command | _Signal]()
        wake = partial(self._inbox.put, _Signal.WAKE)
        self.engine = Engine(base, settings, wake, start_rank, source, tokenizers)
        self._thread: threading.Thread | None = None
        self._step_began: float | None = None

    @property
    def step_seconds(self) -> float:
        """How long the step that is running has taken so far."""
        began = self._step_began
        return 0.0 if began is None else time.monotonic() - began

    @property
    def started(self) -> bool:
        return self._thread is not None

    def start(
        self, deliver: Callable[[list[Output]], None], fail: Callable[[Exception], None]
    ) -> None:
        """Start the thread, which calls `deliver` with each step's outputs.

        When the thread ends, for whatever reason, it calls `fail` with that reason.
        """

        def run() -> None:
            try:
                while self._execute_commands():
                    self._step_began = time.monotonic()
                    outputs = self.engine.step()
                    self._step_began = None
                    if outputs:
                        deliver(outputs)
            except Exception as error:
                # If a rank has failed, this error is only a consequence of that.
                if not self.engine.failure:
                    logger.exception("The engine stopped.")
                fail(error)
            else:
                fail(RuntimeError("It was closed."))

        self._thread = threading.Thread(target=run, name="engine", daemon=True)
        self._thread.start()

    def send(self, command: Command) -> None:
        """Have the command carried out before the next step. Any thread may call this."""
        self._inbox.put(command)

    def _execute_commands(self) -> bool:
        """Execute all queued commands, and return False if the thread must stop.

        If the engine is stalled, this first blocks until a message comes.
        """
        must_wait = self.engine.stalled
        while must_wait or not self._inbox.empty():
            message = self._inbox.get()
            must_wait = False
            if message is _Signal.STOP:
                return False
            if message is not _Signal.WAKE:
                self.engine.execute(message)
        return True

    def close(self) -> None:
        self._inbox.put(_Signal.STOP)
        if self._thread:
            self._thread.join()
        self.engine.close()
