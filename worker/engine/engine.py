"""The engine: one replica's scheduler, runner and adapter cache, and the step that joins them.

One thread drives an engine, with `execute` and `step`. Commands go in and outputs come out as plain
data. Other threads may only read: `check`, `failure`, `memory`, `status`, `vocab_size`, the stats'
events, and the adapter cache's methods for the event loop.
"""

import logging
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from functools import partial
from typing import assert_never

import torch

from ...models.checkpoint.base import BaseCheckpoint
from ...models.checkpoint.fingerprint import fingerprint_files
from ...models.collectives import Collectives
from ...models.errors import RequestError
from ...models.kv_groups import KvGroups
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
from ..runner.runner import InFlight, Runner
from ..scheduler.kv_cache import KvCache
from ..scheduler.plan import Plan
from ..scheduler.scheduler import Scheduler
from ..scheduler.slots import Slots
from ..scratch import short_temporary_folder
from ..settings import EngineSettings
from ..structured.token_mask import TokenMasks
from .commands import (
    AbortRequests,
    AddRequests,
    ApplyPlacement,
    Command,
    ForgetAdapter,
    PreloadAdapter,
)
from .media_encoder import MediaQueue
from .memory_plan import MemoryPlan, available_memory, plan_memory, room_for_tower
from .request import AdapterRef, Output, Request, require_known
from .stats import EngineStats
from .status import EngineStatus

logger = logging.getLogger(__name__)


class Engine:
    """Turns requests into tokens, on one base with any number of adapters."""

    def __init__(
        self,
        base: BaseCheckpoint,
        settings: EngineSettings,
        wake: Callable[[], None] = lambda: None,
        start_rank: StartRank | None = None,
        source: AdapterSource | None = None,
        tokenizers: Tokenizers | None = None,
    ) -> None:
        """Load the base. This process is rank 0, and `start_rank` starts each of the others.

        `wake` is called, on another thread, when a stalled engine should step again. `source` has
        the adapters' files. If `tokenizers` is given, each adapter's tokenizer is loaded beside its
        weights.
        """
        self.stats = EngineStats()
        with ExitStack() as stack:
            self._base = base
            self._followers = stack.enter_context(closing(Followers(wake)))
            self.memory, self._rank = self._join_ranks(settings, start_rank, stack)
            settings, self._backend = self.memory.applied_to(settings), self._rank.backend
            room = partial(room_for_tower, self.memory, settings)
            media = MediaQueue(self._open_tower(), room, settings.threads, wake)
            self._media = stack.enter_context(closing(media))
            masks = stack.enter_context(closing(TokenMasks(wake)))
            self._scheduler = self._open_scheduler(settings, masks)
            adapters = self._open_adapters(source or AdapterSource(), tokenizers, wake)
            self.adapters = stack.enter_context(closing(adapters))
            self._runner = Runner(
                self._rank,
                self._followers,
                lambda digest: adapters.loaded[digest].packed,
                lambda digest: adapters.loaded[digest].task_head,
                settings.logprobs_mode,
            )
            # On closing, dismiss the followers first, or a load might wait for one of them.
            stack.callback(self._followers.dismiss)
            self._resources = stack.pop_all()
        self._in_flight: InFlight | None = None
        self.stalled = True
        """Whether the last step found nothing to do. Only a command or `wake` can change that."""

    def _join_ranks(
        self, settings: EngineSettings, start_rank: StartRank | None, stack: ExitStack
    ) -> tuple[MemoryPlan, Rank]:
        """Start the other ranks, plan the memory from what each has free, and load the base."""
        base = self._base
        shard = settings.parallelism.shard(base.spec, 0)
        others = range(1, settings.parallelism.ranks)
        if not others:
            memory = self._plan_memory(settings)
            backend = stack.enter_context(closing(memory.applied_to(settings).backend(base)))
            return memory, Rank(base, backend, settings, shard, None, memory)
        if start_rank is None:
            raise ValueError("An engine with several ranks needs start_rank.")
        with short_temporary_folder() as folder:
            files = fingerprint_files(base)
            configs = [RankConfig(n, base.folder, files, settings, folder) for n in others]
            self._followers.start(configs, start_rank)
            memory = self._plan_memory(settings)
            self._followers.load_base(memory)
            backend = stack.enter_context(closing(memory.applied_to(settings).backend(base)))
            collectives = stack.enter_context(closing(Collectives(shard, folder, backend.device)))
            self._followers.abort = collectives.abort
            rank = Rank(base, backend, settings, shard, collectives, memory)
            self._followers.await_base()
        return memory, rank

    def _plan_memory(self, settings: EngineSettings) -> MemoryPlan:
        with closing(settings.probe(self._base)) as probe:
            devices = (probe.free_bytes(), *self._followers.free_bytes)
            fullest = min((free for free in devices if free is not None), default=None)
            return plan_memory(self._base, probe, settings, available_memory(), fullest)

    def _open_tower(self) -> Tower | None:
        """Load the base's image or audio encoder, if it has one and that fits in memory.

        On the CPU the encoder runs in float32, which is fastest there.
        """
        if self.memory.why_text_only:
            logger.warning("Only text is served, and no images. %s", self.memory.why_text_only)
            return None
        device, fast = self._backend.device, self._backend.cache_dtype
        dtype = torch.float32 if device.type == "cpu" else fast
        return Tower(self._base, device, dtype) if self._base.spec.tower else None

    def _open_scheduler(self, settings: EngineSettings, masks: TokenMasks) -> Scheduler:
        spec, backend = self._base.spec, self._backend
        windows = KvGroups.of(spec, settings.parallelism.tensor).windows
        cache = KvCache(self.memory.pages, windows, settings.step.tokens, self.memory.states)
        slots = Slots(self.memory.capacity, backend.is_filling if backend.queues else None)
        return Scheduler(cache, slots, masks, settings.step, spec.long_rope_after)

    def _open_adapters(
        self, source: AdapterSource, tokenizers: Tokenizers | None, wake: Callable[[], None]
    ) -> AdapterCache:
        reader = WeightReader(
            self._base,
            self._backend,
            self.memory.capacity,
            # A lambda holds no reference to the rank itself, so that `close` can free the rank.
            lambda weights: self._rank.pack(weights),
            self._followers,
        )
        tokenizer_cache = TokenizerCache(tokenizers) if tokenizers else None
        loader = AdapterLoader(source, reader.read, tokenizer_cache, self.stats, wake)
        slots, queues = self._scheduler.slots, (self._media, self._scheduler)
        return AdapterCache(loader, self.memory.host_bytes, slots, queues, self.stats)

    def step(self) -> list[Output]:
        """Launch the next step before reading the last, so that the device never waits for Python.

        Returns the requests' new outputs. A back end that queues nothing has run a step once it is
        launched, so there the outputs are the new step's own.
        """
        outputs = self._update_queues()
        plan = self._scheduler.plan(self.adapters.footprints)
        self._note_plan(plan, any_failed=bool(outputs))
        forward = self._runner.launch(plan)
        outputs += self._finish_in_flight()
        self._scheduler.settle(plan)
        self._in_flight = self._runner.sample(forward)
        if not self._backend.queues:
            outputs += self._finish_in_flight()
        self._note_outputs(outputs)
        return outputs

    def _finish_in_flight(self) -> list[Output]:
        """Wait for the step in flight, if there is one, and apply its outputs to the sequences."""
        step, self._in_flight = self._in_flight, None
        return self._scheduler.apply(self._runner.collect(step)) if step else []

    def _update_queues(self) -> list[Output]:
        """Collect the adapters and media embeddings that other threads have finished.

        Returns the last outputs of the requests whose adapter or media failed.
        """
        failures = self.adapters.update()
        return failures + self._media.update(self.adapters.loaded, self._scheduler.add)

    def _note_plan(self, plan: Plan, any_failed: bool) -> None:
        self.stats.planned(plan, self._scheduler.preemptions)
        # The step in flight, like a failure, may free what a waiting request needs.
        is_busy = self._in_flight and self._in_flight.plan.request_ids
        self.stalled = not (plan.request_ids or is_busy or any_failed)

    def _note_outputs(self, outputs: list[Output]) -> None:
        if self._base.spec.tower:
            # A request with an output has computed its prompt, so its embeddings can make room.
            for output in outputs:
                self._media.remove(output.request_id)
        self.stats.produced(outputs)

    def execute(self, command: Command) -> None:
        """Carry out one of the front end's commands, between two steps."""
        match command:
            case AddRequests(requests):
                for request in requests:
                    self.add(request)
            case AbortRequests(request_ids):
                for request_id in request_ids:
                    self.abort(request_id)
            case PreloadAdapter(adapter):
                self.adapters.preload(adapter)
            case ForgetAdapter(digest):
                self.adapters.forget(digest)
            case ApplyPlacement(pinned, kept):
                self.adapters.set_retention(pinned, kept)
            case _:
                assert_never(command)

    def add(self, request: Request) -> None:
        """Queue a request that has passed `check`."""
        if request.media:
            self._media.add(request)
        else:
            self._scheduler.add(request)
        if request.adapter:
            self.adapters.use(request.adapter)

    def abort(self, request_id: int) -> None:
        """End a request wherever it is. One that has already ended is ignored."""
        self._media.remove(request_id)
        self._scheduler.remove(request_id)
        self.stats.forget(request_id)

    @property
    def failure(self) -> Exception | None:
        """The error that stopped another rank, or None. It is set even while the engine is idle."""
        return self._followers.failure

    def vocab_size(self, adapter: AdapterRef | None) -> int:
        """How many logits an adapter or the base has. Its tokenizer may have fewer tokens."""
        return (adapter or self._base.spec).vocab_size

    def check(self, request: Request, field: str = "prompt") -> None:
        """Raise RequestError unless the request can run.

        `field` is the API field that the prompt came from, which an error names.
        """
        limit, length = self.memory.max_model_len, len(request.prompt)
        if not length:
            raise RequestError("The prompt is empty.", field)
        if request.media and self.memory.why_text_only:
            raise RequestError(f"Only text is served. {self.memory.why_text_only}", field)
        room, context = limit - request.virtual_tokens, f"{limit} tokens"
        if request.virtual_tokens:
            context += f", of which the adapter's virtual tokens take {request.virtual_tokens}"
        more = 0 if request.pooled else request.options.max_tokens
        if length + more > room:
            asked = "" if request.pooled else f" and {more} more were asked for"
            raise RequestError(
                f"This model's maximum context length is {context}, but the prompt has "
                f"{length}{asked}.",
                field if length >= room else "max_tokens",
            )
        pooled = request.pooled
        if pooled and not 0 <= pooled.start < pooled.end <= request.virtual_tokens + length:
            raise RequestError("The input has no tokens to pool.", field)
        vocab_size = self.vocab_size(request.adapter)
        require_known(request.prompt, vocab_size, field)
        require_known(request.options.logit_bias, vocab_size, "logit_bias")
        end_ids = [token for token in request.end_ids if 0 <= token < vocab_size]
        if request.options.min_tokens and len(end_ids) == vocab_size:
            message = "Every token is a stop token, so min_tokens cannot be met."
            raise RequestError(message, "min_tokens")

    def status(self, since: int | None = None) -> EngineStatus:
        """Return a snapshot of the engine's load, memory and adapters.

        Given an earlier snapshot's revision as `since`, it leaves out the adapters that are
        unchanged and not in a slot.
        """
        scheduler, states = self._scheduler, self._scheduler.cache.states
        return EngineStatus(
            kernels=self._backend.name,
            rank_pids=self._followers.pids,
            running=len(scheduler.running),
            waiting=len(scheduler.waiting) + len(self._media),
            pages_used=scheduler.cache.pool.used,
            pages_total=scheduler.cache.pool.total,
            states_used=states.pool.used if states else 0,
            states_total=self.memory.states,
            preemptions=scheduler.preemptions,
            steps=self.stats.steps,
            **self.adapters.status(since)._asdict(),
        )

    def close(self) -> None:
        """Free everything, on every rank."""
        self._in_flight = None
        self._resources.close()
        with suppress(AttributeError):  # It may have been closed before.
            del self._runner, self._rank
