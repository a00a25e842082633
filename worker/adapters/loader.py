"""The task that loads one adapter, and the threads that run such tasks.

    find or copy the files --+-- verify them -- read the tokenizer --+-- unchanged? -- done
                             +-- read and pack the weights ----------+

- Every load verifies the files that it reads. Nothing is trusted because it was sound before.
- Verifying a stored adapter means hashing it, which takes about as long as reading it. So the two
  run side by side, and the weights are thrown away if the files turn out to be unsound.
- Damaged files may be repaired between the read and the hash. Their sizes and modification times
  (the *stamp*) show that, and the load then starts over, once.
- The tokenizer, or the reason why there is none, is given out without waiting for the weights.
"""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field

from ...models.errors import AdapterError
from ...models.text.tokenizer import Tokenizer
from ..engine.request import AdapterRef, LoadError
from ..engine.stats import EngineStats, Event
from .source import AdapterSource
from .tokenizers import TokenizerCache
from .weights import LoadedAdapter

LOADERS = 4
"""The most adapters whose weights are read at once."""
# The size of the thread pool. A load of weights takes two threads, and up to twice LOADERS loads of
# tokenizers may run beside those.
_THREADS = 4 * LOADERS


class _FilesChanged(LoadError):
    """Raised when an adapter's files change during a load, so what was read is not verified."""


@dataclass
class Load:
    """One adapter's load, under way or ended. Its two futures cannot be cancelled."""

    ref: AdapterRef
    with_weights: bool
    tokenizer: Future[Tokenizer | None] = field(default_factory=Future)
    """The future of the adapter's tokenizer. Its result is None if the engine has no tokenizers."""
    weights: Future[LoadedAdapter | None] = field(default_factory=Future)
    """The future of the adapter's weights, which completes when the whole load has ended.

    Its result is None unless `with_weights` is set.
    """
    error: Exception | None = None
    """The error that fails the load. It is set as soon as it is known, before the load ends."""


class AdapterLoader:
    """Loads adapters on a pool of threads. The caller decides which, and how many at a time."""

    def __init__(
        self,
        source: AdapterSource,
        read_weights: Callable[[AdapterRef], LoadedAdapter],
        tokenizers: TokenizerCache | None,
        stats: EngineStats,
        on_end: Callable[[], None],
    ) -> None:
        """Make a loader that reads adapters' files from `source`.

        `on_end` is called on a loading thread whenever a load has ended.
        """
        self.tokenizers = tokenizers
        self._source = source
        self._read_weights = read_weights
        self._stats = stats
        self._on_end = on_end
        self._threads = ThreadPoolExecutor(_THREADS, "adapter-loader")

    def start(self, ref: AdapterRef, with_weights: bool) -> Load:
        load = Load(ref, with_weights)
        for future in (load.tokenizer, load.weights):
            future.set_running_or_notify_cancel()
        self._threads.submit(self._run, load)
        return load

    def _run(self, load: Load) -> None:
        try:
            load.weights.set_result(self._load(load))
        except Exception as error:  # One adapter's fault must not reach the others.
            load.weights.set_exception(self._fail(load, error))
        self._on_end()

    def _load(self, load: Load) -> LoadedAdapter | None:
        began = time.monotonic()
        with self._source.local(load.ref) as ref:
            if not load.with_weights:
                self._verify_and_read_tokenizer(load, ref)
                return None
            try:
                loaded = self._read_while_verifying(load, ref)
            except _FilesChanged:
                loaded = self._read_while_verifying(load, ref)
        self._stats.note(Event("load", time.monotonic() - began, load.ref))
        return loaded

    def _read_while_verifying(self, load: Load, ref: AdapterRef) -> LoadedAdapter:
        stamp = self._source.stamp(ref)
        reading = self._threads.submit(self._read_weights, ref)
        try:
            self._verify_and_read_tokenizer(load, ref)
            wait([reading])
            if self._source.stamp(ref) != stamp:
                raise _FilesChanged("Its files changed while they were being read.")
        except Exception:
            if reading.exception() is None:  # This waits for the read to end.
                reading.result().release()
            raise
        return reading.result()

    def _verify_and_read_tokenizer(self, load: Load, ref: AdapterRef) -> None:
        try:
            self._source.verify(ref)
            if not load.tokenizer.done():
                load.tokenizer.set_result(self.tokenizers.read(ref) if self.tokenizers else None)
        except Exception as error:
            # Report the failure now, since a read from a store that hangs may never end.
            self._fail(load, error)
            raise

    def _fail(self, load: Load, error: Exception) -> Exception:
        """Record a load's first error, pass it to the tokenizer's future, and return that error."""
        if load.error is None:
            load.error = error
            if isinstance(error, AdapterError | OSError):
                load.error = LoadError(str(error))
            self._stats.note(Event("load_failure"))
            if not load.tokenizer.done():
                load.tokenizer.set_exception(load.error)
        return load.error

    def close(self) -> None:
        """Wait for the loads that are under way."""
        self._threads.shutdown()
