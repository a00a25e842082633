"""The engine: each step is plan, run, apply."""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext, suppress
from functools import partial
from itertools import chain, zip_longest

import torch

from ...kernels.weights import Footprint
from ...models.adapter.loader import read_adapter
from ...models.checkpoint.base import BaseCheckpoint
from ...models.checkpoint.fingerprint import fingerprint_files
from ...models.collectives import Collectives
from ...models.errors import AdapterError, RequestError
from ...models.media.tower import Tower
from ..adapters.host_cache import HostCache, Loaded
from ..adapters.verifying import Fetch, FilesChanged, verifying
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
from .stats import EngineStats, Event, Kind, Tier, Timing
from .status import EngineStatus, HeldAdapter


class Engine:
    """One thread drives it. Others may call `check`, `failure`, `vocab_size`, `tier`, `status`."""

    def __init__(
        self,
        base: BaseCheckpoint,
        settings: EngineSettings,
        wake: Callable[[], None] = lambda: None,
        start_rank: StartRank | None = None,
        fetch: Fetch = lambda ref: ref,
    ) -> None:
        """This process is rank 0, and `start_rank` starts each of the others.

        `wake` is called, on another thread, when a stalled engine should step again. `fetch`
        goes with each load.
        """
        self._fetch, self.meter = fetch, EngineStats()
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
            cache = HostCache(self._load, self.memory.host_bytes, 2 * capacity.slots + 2, wake)
            self._cache = stack.enter_context(closing(cache))
            slots.on_evict = partial(self._note_eviction, "device_eviction")
            cache.on_evict = partial(self._note_eviction, "host_eviction")
            self._runner = Runner(
                self._rank,
                self._followers,
                lambda d: cache.entries[d].packed,
                settings.logprobs_mode,
            )
            stack.callback(self._followers.dismiss)  # First, or a load might wait for a rank.
            self._resources = stack.pop_all()
        self._unwanted: set[str] = set()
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

    def step(self) -> list[Output]:
        failures = self._tend_adapters()
        failures += self._encoder.tend(self._cache.entries, self._scheduler.add)
        plan = self._scheduler.plan(self._cache.footprints)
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
            self._unwanted.discard(request.adapter.digest)
            self._cache.touch(request.adapter)

    def abort(self, request_id: int) -> None:
        self._encoder.remove(request_id)
        self._scheduler.remove(request_id)
        self.meter.left(request_id)

    def pause(self, request_id: int) -> None:
        self._scheduler.pause(request_id)

    def resume(self, request_id: int) -> None:
        self._scheduler.resume(request_id)

    def forget(self, digest: str) -> None:
        """Free an adapter's memory and cached pages, once its requests have ended."""
        self._unwanted.add(digest)

    def preload(self, ref: AdapterRef) -> None:
        """Bring an adapter into the host cache before any request asks for it."""
        self._unwanted.discard(ref.digest)
        self._cache.touch(ref)
        self._cache.preload(ref)

    def expect(self, ref: AdapterRef) -> None:
        """A request for it is about to come. Behind a queue, it is loaded when its turn nears."""
        if not self._scheduler.waiting:
            self.preload(ref)

    def steer(self, pinned: Collection[str], kept: Collection[str]) -> None:
        """Once they are loaded, `pinned` stay in slots, and `kept` in the host cache."""
        self._scheduler.slots.pinned, self._cache.kept = pinned, kept

    def _tend_adapters(self) -> list[Output]:
        scheduler, encoder, cache = self._scheduler, self._encoder, self._cache
        in_turns = chain.from_iterable(zip_longest(scheduler.wanted(), encoder.wanted()))
        failures = cache.refresh(filter(None, in_turns), scheduler.slots.residents, self._unwanted)
        self._unwanted = {
            d
            for d in self._unwanted
            if d in encoder.queues or not (scheduler.forget(d) and cache.discard(d))
        }
        return [
            output
            for digest, error in failures.items()
            for queue in (scheduler, encoder)
            for output in queue.fail_waiting(digest, error)
        ]

    def _load(self, ref: AdapterRef) -> Loaded:
        with self.meter.loading(ref):
            if ref.folder.is_absolute():
                with suppress(FilesChanged):
                    return self._read(ref, verifying(self._fetch, ref))
            return self._read(self._fetch(ref), nullcontext())

    def _read(self, ref: AdapterRef, check: AbstractContextManager[None]) -> Loaded:
        with self._followers.loading(ref), check:
            adapter = read_adapter(ref.folder, self._base)
            weights = adapter.weights
            if weights.vocab_size != ref.vocab_size:  # Its requests' ids were checked against this.
                raise AdapterError("Its files have changed since it was registered.")
            footprint = adapter.footprint(self._backend.dtype)
            self.memory.capacity.require_room(footprint)
            packed = self._rank.pack(weights)
        release = partial(self._followers.drop, ref.digest)
        return Loaded(ref, packed, footprint, release, adapter.tower)

    def _note_eviction(self, kind: Kind, digest: str) -> None:
        self.meter.note(Event(kind, adapter=self._cache.entries[digest].ref))

    def tier(self, digest: str) -> Tier:
        if digest in self._scheduler.slots.residents:
            return "device"
        return "host" if digest in self._cache.entries else "store"

    def status(self, since: int | None = None) -> EngineStatus:
        """`since` is the revision of an earlier status, whose adapters need no repeating."""
        scheduler, cache = self._scheduler, self._cache
        residents = scheduler.slots.residents.copy()  # Copies are atomic; iterating is not.
        changes = cache.changes(since, residents)
        adapters = tuple(
            HeldAdapter(
                digest,
                ref.name,
                ref.version,
                "device" if digest in residents else "host",
                digest in residents and residents[digest].users > 0,
            )
            for digest, ref in changes.refs.items()
            if ref
        )
        return EngineStatus(
            kernels=self._backend.name,
            rank_pids=self._followers.pids,
            running=len(scheduler.running),
            waiting=len(scheduler.waiting) + len(scheduler.paused) + len(self._encoder),
            slots_used=len(residents),
            slots_total=scheduler.slots.capacity.slots,
            pages_used=scheduler.pages.used,
            pages_total=scheduler.pages.total,
            host_bytes_used=cache.used_bytes,
            host_bytes=cache.budget,
            adapter_loads=cache.loads,
            adapter_evictions=scheduler.slots.evictions,
            preemptions=scheduler.preemptions,
            steps=self._steps,
            revision=changes.revision,
            complete=changes.complete,
            adapters=adapters,
            dropped=tuple(digest for digest, ref in changes.refs.items() if not ref),
            cached_adapters=len(cache.entries),
            slot_bytes_used=Footprint.total([each.footprint for each in residents.values()]),
            slot_bytes=scheduler.slots.capacity.bytes,
        )

    def close(self) -> None:
        """Free everything, on every rank."""
        self._resources.close()
        with suppress(AttributeError):  # It may have been closed before.
            del self._runner, self._rank
