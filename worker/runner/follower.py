"""The life of a rank other than 0: it does what rank 0 says, until the link closes."""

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
from ..engine.request import AdapterRef
from ..scheduler.plan import Plan
from .protocol import (
    LOADING,
    OPENING,
    Allotment,
    Done,
    Drop,
    Heartbeat,
    RankConfig,
    RankSocket,
    Room,
)
from .rank import Rank

HEARTBEAT_SECONDS = 1.0


def follow(invitation: RankConfig) -> None:
    """Run this in the rank's own process. It frees everything before it returns."""
    with ExitStack() as stack:
        connected = stack.enter_context(socket.socket(socket.AF_UNIX))
        connected.connect(invitation.address)
        link = stack.enter_context(closing(RankSocket(connected)))
        ended = threading.Event()
        stack.callback(ended.set)
        threading.Thread(target=_beat, args=(link, ended), daemon=True).start()

        settings, base = invitation.settings, BaseCheckpoint(invitation.model)
        require_fingerprint(base, invitation.fingerprint)
        shard = settings.parallelism.shard(base.spec, invitation.rank)
        backend = stack.enter_context(closing(settings.backend(base, invitation.rank)))
        link.send(Room(backend.free_bytes()))
        link.send(Done(OPENING))
        allotment = link.receive()
        assert isinstance(allotment, Allotment)
        peers = stack.enter_context(
            closing(Collectives(shard, invitation.rendezvous, backend.device))
        )
        rank = Rank(base, backend, settings, shard, peers, allotment.pages)
        link.send(Done(LOADING))
        _obey(link, base, rank, stack.enter_context(ThreadPoolExecutor(LOADERS, "adapter-loader")))


def _beat(link: RankSocket, ended: threading.Event) -> None:
    link.send(Heartbeat(os.getpid()))
    while not ended.wait(HEARTBEAT_SECONDS):
        link.send(Heartbeat(os.getpid()))


def _obey(link: RankSocket, base: BaseCheckpoint, rank: Rank, loaders: ThreadPoolExecutor) -> None:
    adapters: dict[str, Any] = {}

    def load(ref: AdapterRef) -> None:
        try:
            adapters[ref.digest] = rank.pack(read_adapter(ref.folder, base).weights)
        except Exception as error:  # Rank 0 fails that adapter's requests, and no others.
            link.send(Done(ref.digest, str(error) or type(error).__name__))
        else:
            link.send(Done(ref.digest))

    with suppress(EOFError):
        while True:
            match link.receive():
                case Plan() as plan:
                    for _ in rank.run(plan, adapters.__getitem__):
                        pass
                case AdapterRef() as ref:
                    loaders.submit(load, ref)
                case Drop(digest):
                    adapters.pop(digest, None)
