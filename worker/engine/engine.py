"""The engine: each step is plan, run, apply."""

from collections.abc import Callable
from contextlib import ExitStack, closing, suppress

import torch

from ...models.checkpoint.base import BaseCheckpoint
from ...models.checkpoint.fingerprint import fingerprint_files
from ...models.collectives import Collectives
from ...models.errors import RequestError
from ...models.media.tower import Tower
from ...models.text.tokenizer import Tokenizers
from ..adapters.cache import AdapterCache
from ..adapters.loader import AdapterLoader
from ..adapters.source import AdapterSource
from ..adapters.tokenizers import TokenizerCache
from ..adapters.weights import WeightReader
from ..runner.leader import Followers, StartRank
from ..runner.protocol import RankConfig
from ..runner.rank import Rank
from ..runner.runner import Runner
from ..scheduler.pages import Pages
from ..scheduler.scheduler import Scheduler
from ..scheduler.slots import Slots
from ..scratch import short_temporary_folder
from ..settings import EngineSettings
from .media_encoder import MediaQueue
from .memory_plan import MemoryPlan, available_memory, plan_memory
from .request import AdapterRef, Output, Request, require_known
from .stats import EngineStats, Timing
from .status import EngineStatus


class Engine:
    """One thread drives it. Others may call `check`, `failure`, `vocab_size` and `status`."""

    def __init__(
        self,
        base: BaseCheckpoint,
        settings: EngineSettings,
        wake: Callable[[], None] = lambda: None,
        start_rank: StartRank | None = None,
        source: AdapterSource | None = None,
        tokenizers: Tokenizers | None = None,
    ) -> None:
        """This process is rank 0, and `start_rank` starts each of the others.

        `wake` is called, on another thread, when a stalled engine should step again. `source`
        has the adapters' files. With `tokenizers`, each adapter's is loaded beside its weights.
        """
        self.meter = EngineStats()
        with ExitStack() as stack:
            self._base, self._backend = base, stack.enter_context(closing(settings.backend(base)))
            self._followers = stack.enter_context(closing(Followers(wake)))
            self.memory, self._rank = self._join_ranks(settings, start_rank, stack)
            encoder = MediaQueue(self._open_tower(), settings.threads, wake)
            self._encoder = stack.enter_context(closing(encoder))

            capacity = self.memory.capacity
            copying = self._backend.is_filling if self._backend.queues else None
            pages, slots = Pages(self.memory.pages), Slots(capacity, copying)
            self._scheduler = Scheduler(pages, slots, settings.step, base.spec.rotary_set)
            adapters = self._open_adapters(source or AdapterSource(), tokenizers, wake)
            self.adapters = stack.enter_context(closing(adapters))
            self._runner = Runner(
                self._rank,
                self._followers,
                lambda digest: adapters.loaded[digest].packed,
                settings.logprobs_mode,
            )
            stack.callback(self._followers.dismiss)  # First, or a load might wait for a rank.
            self._resources = stack.pop_all()
        self._steps = 0
        self.stalled = True
        """The last step found nothing to do."""

    def _join_ranks(
        self, settings: EngineSettings, start_rank: StartRank | None, stack: ExitStack
    ) -> tuple[MemoryPlan, Rank]:
        """Plan the memory once every rank has said what it has free, and load the base."""
        base, backend = self._base, self._backend
        shard = settings.parallelism.shard(base.spec, 0)
        others = range(1, settings.parallelism.ranks)
        if not others:
            memory = self._plan(settings)
            return memory, Rank(base, backend, settings, shard, None, memory.pages)
        if start_rank is None:
            raise ValueError("An engine with several ranks needs start_rank.")
        with short_temporary_folder() as folder:
            files = fingerprint_files(base)
            invitations = [RankConfig(n, base.folder, files, settings, folder) for n in others]
            self._followers.start(invitations, start_rank)
            memory = self._plan(settings)
            self._followers.allot(memory.pages)
            peers = stack.enter_context(closing(Collectives(shard, folder, backend.device)))
            self._followers.abort = peers.abort
            rank = Rank(base, backend, settings, shard, peers, memory.pages)
            self._followers.await_base()
        return memory, rank

    def _plan(self, settings: EngineSettings) -> MemoryPlan:
        devices = (self._backend.free_bytes(), *self._followers.free_bytes)
        fullest = min((free for free in devices if free is not None), default=None)
        return plan_memory(self._base, self._backend, settings, available_memory(), fullest)

    def _open_tower(self) -> Tower | None:
        """On rank 0 alone. Most processors multiply 16-bit floats slowly."""
        device, fast = self._backend.device, self._backend.cache_dtype
        dtype = torch.float32 if device.type == "cpu" else fast
        return Tower(self._base, device, dtype) if self._base.spec.tower else None

    def _open_adapters(
        self, source: AdapterSource, tokenizers: Tokenizers | None, wake: Callable[[], None]
    ) -> AdapterCache:
        reader = WeightReader(
            self._base,
            self._backend.dtype,
            self.memory.capacity,
            lambda weights: self._rank.pack(weights),  # So that `close` can free the rank.
            self._followers,
        )
        tokenizer_cache = TokenizerCache(tokenizers) if tokenizers else None
        loader = AdapterLoader(source, reader.read, tokenizer_cache, self.meter, wake)
        slots, queues = self._scheduler.slots, (self._encoder, self._scheduler)
        return AdapterCache(loader, self.memory.host_bytes, slots, queues, self.meter)

    def step(self) -> list[Output]:
        failures = self.adapters.update()
        failures += self._encoder.update(self.adapters.loaded, self._scheduler.add)
        plan = self._scheduler.plan(self.adapters.footprints)
        self.meter.planned(plan, self._scheduler.preemptions)
        results = self._runner.run(plan)
        self._steps += bool(results)
        self.stalled = not (results or failures)
        outputs = failures + self._scheduler.apply(plan, results)
        if self._base.spec.tower:
            for output in outputs:
                self._encoder.remove(output.request_id)
        self.meter.produced(outputs)
        return outputs

    @property
    def failure(self) -> Exception | None:
        """Why another rank has stopped, if one has. It shows even while the engine is idle."""
        return self._followers.failure

    def vocab_size(self, adapter: AdapterRef | None) -> int:
        """How many logits it has, which need not be how many tokens its tokenizer has."""
        return (adapter or self._base.spec).vocab_size

    def check(self, request: Request, field: str = "prompt") -> None:
        """Raise RequestError unless the request can run. `field` is where its prompt came from."""
        limit, length = self.memory.max_model_len, len(request.prompt)
        if not length:
            raise RequestError("The prompt is empty.", field)
        if length + request.options.max_tokens > limit:
            raise RequestError(
                f"This model's maximum context length is {limit} tokens, but the prompt has "
                f"{length} and {request.options.max_tokens} more were asked for.",
                field if length >= limit else "max_tokens",
            )
        vocab_size = self.vocab_size(request.adapter)
        require_known(request.prompt, vocab_size, field)
        require_known(request.options.logit_bias, vocab_size, "logit_bias")
        if (
            request.options.min_tokens
            and sum(0 <= each < vocab_size for each in request.end_ids) == vocab_size
        ):
            raise RequestError(
                "Every token is a stop token, so min_tokens cannot be met.", "min_tokens"
            )

    def add(self, request: Request, timing: Timing | None = None) -> None:
        """It must have passed `check`."""
        self.meter.arrived(request.id, timing or Timing())
        (self._encoder if request.media else self._scheduler).add(request)
        if request.adapter:
            self.adapters.use(request.adapter)

    def abort(self, request_id: int) -> None:
        self._encoder.remove(request_id)
        self._scheduler.remove(request_id)
        self.meter.left(request_id)

    def pause(self, request_id: int) -> None:
        self._scheduler.pause(request_id)

    def resume(self, request_id: int) -> None:
        self._scheduler.resume(request_id)

    def status(self, since: int | None = None) -> EngineStatus:
        """`since` is the revision of an earlier status, whose adapters need no repeating."""
        scheduler = self._scheduler
        return EngineStatus(
            kernels=self._backend.name,
            rank_pids=self._followers.pids,
            running=len(scheduler.running),
            waiting=len(scheduler.waiting) + len(scheduler.paused) + len(self._encoder),
            pages_used=scheduler.pages.used,
            pages_total=scheduler.pages.total,
            preemptions=scheduler.preemptions,
            steps=self._steps,
            **self.adapters.status(since)._asdict(),
        )

    def close(self) -> None:
        """Free everything, on every rank."""
        self._resources.close()
        with suppress(AttributeError):  # It may have been closed before.
            del self._runner, self._rank
