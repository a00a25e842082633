"""The collectives between one replica's ranks, through torch.distributed.

The groups are the rank's own, not torch's global one, so that closing an engine frees them.
"""

import os
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .parallel import Shard

TIMEOUT = timedelta(minutes=2)
"""For one collective. A stage waits this long at most for all the stages before it."""


class Collectives:
    def __init__(self, shard: Shard, rendezvous: Path, device: torch.device) -> None:
        """Returns once the other ranks have come too. `rendezvous` is a folder that all can see."""
        self._shard, self._on_gpu, sizes = shard, device.type == "cuda", shard.sizes
        self._stage = _join(
            rendezvous / f"stage-{shard.stage}", shard.tp_rank, sizes.tensor, device
        )
        self._line = _join(
            rendezvous / f"line-{shard.tp_rank}", shard.stage, sizes.pipeline, device
        )
        self._stage_hosts = self._stage
        if self._on_gpu:  # Reading a size that came by NCCL would wait for the GPU.
            file = rendezvous / f"hosts-{shard.stage}"
            self._stage_hosts = _join(file, shard.tp_rank, sizes.tensor, torch.device("cpu"))
        # Some back ends connect only at first use, when the folder would be gone.
        probe = torch.zeros(1, 1, device=device)
        if sizes.tensor > 1:
            self.sum(probe)
            self.gather_columns(probe)
        if not shard.is_first:
            self.receive(probe)
        if not shard.is_last:
            self.send_on(probe)

    def sum(self, x: Tensor) -> None:
        """Add up `x` over the stage's ranks, in place."""
        self._stage.allreduce([x]).wait()

    def send_on(self, x: Tensor) -> None:
        self._line.send([x], self._shard.stage + 1, 0).wait()

    def receive(self, x: Tensor) -> None:
        self._line.recv([x], self._shard.stage - 1, 0).wait()

    def gather_columns(self, x: Tensor) -> Tensor:
        """Join the ranks' columns on the first rank. The others get their own back."""
        width = torch.tensor([x.shape[1]])
        if self._shard.tp_rank:
            self._stage_hosts.send([width], 0, 0).wait()
            self._stage.send([x], 0, 0).wait()
            return x
        parts = [x]
        for tp_rank in range(1, self._shard.sizes.tensor):
            self._stage_hosts.recv([width], tp_rank, 0).wait()
            parts.append(x.new_empty(len(x), int(width)))
            self._stage.recv([parts[-1]], tp_rank, 0).wait()
        return torch.cat(parts, 1)

    def abort(self) -> None:
        """On any thread. NCCL would otherwise go on waiting for a rank that is dead."""
        for group in (self._stage, self._line) if self._on_gpu else ():
            if group:
                group.abort()

    def close(self) -> None:
        self.abort()
        self._stage = self._stage_hosts = self._line = None


def _join(file: Path, rank: int, size: int, device: torch.device) -> Any:
    """A replica's ranks share a machine, so nothing need listen beyond loopback."""
    if size == 1:
        return None
    backends: Any = dist  # Which of them exist depends on torch's build.
    store = backends.FileStore(str(file), size)
    store.set_timeout(TIMEOUT)
    if device.type == "cuda":
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        os.environ["TORCH_NCCL_DUMP_ON_TIMEOUT"] = "0"  # It would poll the store, which is gone.
        options = backends.ProcessGroupNCCL.Options()
        options._timeout = TIMEOUT
        return backends.ProcessGroupNCCL(store, rank, size, options)
    options = backends.ProcessGroupGloo._Options()
    options._timeout, options._threads = TIMEOUT, 1
    options._devices = [backends.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
    return backends.ProcessGroupGloo(store, rank, size, options)
