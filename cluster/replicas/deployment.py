"""The Ray Serve deployment of the replicas: a thin wrapper around `Replica`, and its options."""

import logging
import math
import sys
from collections import deque
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any

import ray
from ray import serve

from ...models.limits import LIMITS
from ...worker.scheduler.scheduler import StepLimits
from ...worker.settings import GPU_STEP
from .. import heap, ray_compat
from ..settings import Settings
from ..store.reader import StoreAddress
from .agreement import Agreement
from .base_snapshot import BaseSnapshot
from .ranks import RayRanks
from .replica import Replica
from .sizing import sized_engine

_GPU_SWITCH_SECONDS = 0.0002
"""How long the engine's thread waits for the GIL before it interrupts the event loop.

Python's default of 5 ms is a whole step of a GPU, which would run out of queued work meanwhile.
"""

# Serve makes its gRPC server after it has imported this module, and before it builds the class.
ray_compat.lift_message_limit()


class _RecentWarnings(logging.Handler):
    """A log handler that buffers recent warnings, until a poll carries them to a gateway."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._lines = deque[str](maxlen=100)

    def emit(self, record: logging.LogRecord) -> None:
        self._lines.append(self.format(record))

    def take(self) -> tuple[str, ...]:
        return tuple(self._lines.popleft() for _ in range(len(self._lines)))


class ReplicaDeployment:
    """The class that Serve runs. It builds a `Replica`, and passes `ServeTransport`'s calls on."""

    def __init__(
        self,
        settings: Settings,
        snapshot: BaseSnapshot,
        threads: int,
        store: StoreAddress,
        agreement: Agreement | None = None,
    ) -> None:
        ray_compat.bind_grpc_to_node_address()
        served = snapshot.open(settings)
        # Added only now, since the gateway has already logged the warnings from opening the model.
        warnings = _RecentWarnings()
        logging.getLogger("lorafleet").addHandler(warnings)
        self._ranks = RayRanks()
        engine = sized_engine(settings, threads, agreement or Agreement.of_this_replica())
        if engine.may_use_gpu or engine.kernels == "triton":
            sys.setswitchinterval(_GPU_SWITCH_SECONDS)
        self._replica = Replica(
            served,
            store,
            engine,
            replica_id=serve.get_replica_context().replica_id.unique_id,
            node_id=ray.get_runtime_context().get_node_id(),
            commit=snapshot.commit,
            start_rank=self._ranks.start,
            take_log=warnings.take,
        )
        heap.settle()

    async def call(self, method: str, *arguments: object) -> Any:
        return await getattr(self._replica, method)(*arguments)

    async def stream(self, method: str, *arguments: object) -> AsyncIterator[Any]:
        async with aclosing(getattr(self._replica, method)(*arguments)) as replies:
            async for reply in replies:
                yield reply

    async def check_health(self) -> None:
        if failure := self._replica.failure():
            raise RuntimeError("The engine stopped.") from failure

    def __del__(self) -> None:
        """Remove the replica's local copies of stored files.

        Serve calls this before it ends the process, even after a failed start.
        """
        if hasattr(self, "_replica"):
            self._replica.close_store()  # The engine may be stuck, and ends with the process.


def replica_deployment(
    kind: type[ReplicaDeployment],
    settings: Settings,
    cores: float,
    gpus: bool,
    starts: int = 3,
    planned_rows: int | None = None,
) -> Any:
    """The Serve deployment of `kind`, whose ranks each reserve `cores` and, with `gpus`, a GPU.

    Serve gives up on a deployment once that many `starts` of a replica have failed in a row.
    `planned_rows` is how many sequences a replica's memory will allow, where that is known.
    """
    # Above one core, Ray takes only whole numbers.
    cpus = int(cores) if cores >= 1 else math.floor(cores * 1000) / 1000
    options = _scaling(settings, gpus, planned_rows)
    if settings.ranks > 1:
        bundle = {"CPU": cpus, "GPU": 1} if gpus else {"CPU": cpus}
        options["placement_group_bundles"] = [bundle] * settings.ranks
        options["placement_group_strategy"] = "STRICT_PACK"
    return serve.deployment(
        kind,
        name="Replica",
        ray_actor_options={"num_cpus": cpus, "num_gpus": 1 if gpus else 0},
        max_ongoing_requests=100_000,  # These are feeds and polls. The engine limits the jobs.
        health_check_period_s=2,
        health_check_timeout_s=LIMITS.process.replica_health_seconds,
        graceful_shutdown_timeout_s=LIMITS.shutdown.replica_drain_seconds,
        max_constructor_retry_count=starts,
        logging_config={"enable_access_log": False},
        **options,
    )


def _scaling(settings: Settings, gpus: bool, planned_rows: int | None) -> dict[str, Any]:
    """The deployment options for a fixed number of replicas, or for autoscaling."""
    if settings.most_replicas == settings.replicas:
        return {"num_replicas": settings.replicas}
    # Unless a plan allows less, the target on GPUs is for a default batch of middle size.
    batch = settings.max_num_seqs or (GPU_STEP.sequences // 2 if gpus else StepLimits().sequences)
    batch = min(batch, planned_rows or batch)
    config = {
        "min_replicas": settings.replicas,
        "max_replicas": settings.most_replicas,
        "target_ongoing_requests": settings.target_ongoing_requests or math.ceil(batch / 4),
        "look_back_period_s": 12,  # It must exceed the 10 s between Serve's reports.
        "upscale_delay_s": 2,
        "downscale_delay_s": settings.downscale_delay,
    }
    return {"autoscaling_config": config}
