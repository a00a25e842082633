"""The main loop of a follower rank, which obeys rank 0's orders until their socket closes."""

import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from typing import Any

from ...models.adapter.loader import read_adapter
from ...models.checkpoint.base import BaseCheckpoint
from ...models.checkpoint.fingerprint import require_fingerprint
from ...models.collectives import Collectives
from ..adapters.loader import LOADERS
from ..engine.memory_plan import MemoryPlan
from ..engine.request import AdapterRef
from ..scheduler.plan import Plan
from .protocol import (
    LOADING,
    OPENING,
    Done,
    DropAdapter,
    FreeMemory,
    Heartbeat,
    RankConfig,
    RankSocket,
)
from .rank import Rank

_HEARTBEAT_SECONDS = 1.0


def follow(config: RankConfig) -> None:
    """Run one follower rank in this process until rank 0 disconnects, and then free everything."""
    with ExitStack() as stack:
        connected = stack.enter_context(socket.socket(socket.AF_UNIX))
        connected.connect(config.address)
        link = stack.enter_context(closing(RankSocket(connected)))
        ended = threading.Event()
        stack.callback(ended.set)
        threading.Thread(target=_beat, args=(link, ended), daemon=True).start()

        settings, base = config.settings, BaseCheckpoint(config.model)
        require_fingerprint(base, config.fingerprint)
        shard = settings.parallelism.shard(base.spec, config.rank)
        with closing(settings.probe(base, config.rank)) as probe:
            link.send(FreeMemory(probe.free_bytes()))
        link.send(Done(OPENING))
        memory = link.receive()
        assert isinstance(memory, MemoryPlan)
        settings = memory.applied_to(settings)
        backend = stack.enter_context(closing(settings.backend(base, config.rank)))
        collectives = stack.enter_context(
            closing(Collectives(shard, config.rendezvous, backend.device))
        )
        rank = Rank(base, backend, settings, shard, collectives, memory)
        link.send(Done(LOADING))
        _serve_orders(
            link, base, rank, stack.enter_context(ThreadPoolExecutor(LOADERS, "adapter-loader"))
        )


def _beat(link: RankSocket, ended: threading.Event) -> None:
    link.send(Heartbeat(os.getpid()))
    while not ended.wait(_HEARTBEAT_SECONDS):
        link.send(Heartbeat(os.getpid()))


def _serve_orders(
    link: RankSocket, base: BaseCheckpoint, rank: Rank, loaders: ThreadPoolExecutor
) -> None:
    adapters: dict[str, Any] = {}

    def load(ref: AdapterRef) -> None:
        try:
            adapters[ref.digest] = rank.pack(
                read_adapter(ref.folder, base, ref.starts_file).weights
            )
        except Exception as error:  # Rank 0 fails that adapter's requests, and no others.
            link.send(Done(ref.digest, str(error) or type(error).__name__))
        else:
            link.send(Done(ref.digest))

    with suppress(EOFError):
        while True:
            match link.receive():
                case Plan() as plan:
                    rank.follow(plan, adapters.__getitem__)
                case AdapterRef() as ref:
                    loaders.submit(load, ref)
                case DropAdapter(digest):
                    adapters.pop(digest, None)
