"""The Ray Serve application: the replicas, and a router that obeys the gateway."""

import math
from pathlib import Path
from typing import Any

from ray import serve
from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica

from ..worker.generator import MAX_OPEN_CHOICES
from .copies import StoreAddress
from .replica import Replica
from .settings import Settings

_DRAIN_SECONDS = 120  # For a replica that is scaled away. What still runs then moves to another.


class ChosenReplicaRouter(RequestRouter):
    """Sends a request to the replica that the gateway named, or to any if that one is gone."""

    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        if pending_request is None:
            return [candidate_replicas]
        pending_request.routing_context.should_backoff = True  # Or Serve spins when all are full.
        wanted = pending_request.kwargs.get("replica")
        chosen = [each for each in candidate_replicas if each.replica_id.unique_id == wanted]
        return [chosen or candidate_replicas]


def replicas(
    settings: Settings, folder: Path, cores: float, store: StoreAddress, gpus: bool
) -> Any:
    """Replicas and their ranks divide `cores`, and share them when there are too few."""
    ranks = settings.ranks
    share = cores / (settings.most_replicas * ranks)
    cpus = int(share) or math.floor(share * 1000) / 1000  # Above one, Ray takes only whole cores.
    threads = max(1, int(share * settings.pipeline_parallel_size))  # Stages take turns.
    together: dict[str, Any] = {
        "placement_group_bundles": [{"CPU": cpus} | ({"GPU": 1} if gpus else {})] * ranks,
        "placement_group_strategy": "STRICT_PACK",
    }
    deployment = serve.deployment(
        Replica,
        name="Replica",
        **_scaling(settings),
        ray_actor_options={"num_cpus": cpus, "num_gpus": int(gpus)},
        **(together if ranks > 1 else {}),
        # The engine limits admission itself. A lower limit here would hold up status calls too.
        max_ongoing_requests=2 * MAX_OPEN_CHOICES,
        request_router_config={"request_router_class": ChosenReplicaRouter},
        health_check_period_s=2,
        health_check_timeout_s=10,  # Serve replaces a replica after three in a row.
        graceful_shutdown_timeout_s=_DRAIN_SECONDS,
        max_constructor_retry_count=1,
        logging_config={"enable_access_log": False},
    )
    return deployment.bind(settings, folder, threads, store)


def _scaling(settings: Settings) -> dict[str, Any]:
    if settings.most_replicas == settings.replicas:
        return {"num_replicas": settings.replicas}
    config = {
        "min_replicas": settings.replicas,
        "max_replicas": settings.most_replicas,
        "target_ongoing_requests": settings.target_ongoing_requests,
        "look_back_period_s": 12,  # It must exceed the 10 s between Serve's reports.
        "upscale_delay_s": 2,
        "downscale_delay_s": settings.downscale_delay,
    }
    return {"autoscaling_config": config}
