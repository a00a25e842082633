"""The collectives between one replica's ranks, through torch.distributed.

The groups are the rank's own, not torch's global one, so that closing an engine frees them.
"""

from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .shard import Shard

TIMEOUT = timedelta(minutes=2)
"""For one collective. A stage waits this long at most for all the stages before it."""


class Peers:
    def __init__(self, shard: Shard, rendezvous: Path, device: torch.device) -> None:
        """Returns once the other ranks have come too. `rendezvous` is a folder that all can see."""
        self._shard, sizes = shard, shard.sizes
        self._stage = _join(
            rendezvous / f"stage-{shard.stage}", shard.tp_rank, sizes.tensor, device
        )
        self._line = _join(
            rendezvous / f"line-{shard.tp_rank}", shard.stage, sizes.pipeline, device
        )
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
        width = torch.tensor([x.shape[1]], device=x.device)
        if self._shard.tp_rank:
            for message in (width, x):
                self._stage.send([message], 0, 0).wait()
            return x
        parts = [x]
        for tp_rank in range(1, self._shard.sizes.tensor):
            self._stage.recv([width], tp_rank, 0).wait()
            parts.append(x.new_empty(len(x), int(width)))
            self._stage.recv([parts[-1]], tp_rank, 0).wait()
        return torch.cat(parts, 1)

    def close(self) -> None:
        self._stage = self._line = None


def _join(file: Path, rank: int, size: int, device: torch.device) -> Any:
    if size == 1:
        return None
    backends: Any = dist  # Which of them exist depends on torch's build.
    store = backends.FileStore(str(file), size)
    store.set_timeout(TIMEOUT)
    if device.type == "cuda":
        options = backends.ProcessGroupNCCL.Options()
        options._timeout = TIMEOUT
        return backends.ProcessGroupNCCL(store, rank, size, options)
    options = backends.ProcessGroupGloo._Options()
    options._timeout, options._threads = TIMEOUT, 1
    # A replica's ranks share a machine, so nothing need listen beyond loopback.
    options._devices = [backends.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
    return backends.ProcessGroupGloo(store, rank, size, options)
