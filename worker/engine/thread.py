"""Runs an engine on a thread of its own, so that an event loop stays free."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue

from ...models.checkpoint.base import BaseCheckpoint
from ...models.text.tokenizer import Tokenizers
from ..adapters.source import AdapterSource
from ..runner.leader import StartRank
from ..settings import EngineSettings
from .engine import Engine
from .request import Output

logger = logging.getLogger(__name__)

Change = Callable[[Engine], None]


class EngineThread:
    def __init__(
        self,
        base: BaseCheckpoint,
        settings: EngineSettings,
        start_rank: StartRank | None,
        source: AdapterSource | None,
        tokenizers: Tokenizers,
    ) -> None:
        inbox = self._inbox = SimpleQueue[Change | None]()
        self.engine = Engine(
            base, settings, lambda: inbox.put(lambda _: None), start_rank, source, tokenizers
        )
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
        """Both callbacks run on the engine's thread. `fail` is the last, even after `close`."""

        def run() -> None:
            try:
                while self._apply_changes():
                    self._step_began = time.monotonic()
                    outputs = self.engine.step()
                    self._step_began = None
                    if outputs:
                        deliver(outputs)
            except Exception as error:
                if not self.engine.failure:  # Else this is only what a rank's end led to.
                    logger.exception("The engine stopped.")
                fail(error)
            else:
                fail(RuntimeError("It was closed."))

        self._thread = threading.Thread(target=run, name="engine", daemon=True)
        self._thread.start()

    def send(self, change: Change) -> None:
        """Have `change` called before the next step."""
        self._inbox.put(change)

    def _apply_changes(self) -> bool:
        block = self.engine.stalled
        with suppress(Empty):
            while change := self._inbox.get(block):
                change(self.engine)
                block = False
            return False
        return True

    def close(self) -> None:
        self._inbox.put(None)
        if self._thread:
            self._thread.join()
        self.engine.close()
