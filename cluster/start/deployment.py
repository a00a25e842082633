"""The replicas as a Ray Serve deployment."""

import math
from typing import Any

from ray import serve

from ...worker.frontend.admission import MAX_OPEN_CHOICES
from ..replicas.origin import Origin
from ..replicas.replica import Replica
from ..replicas.serve_router import ChosenReplicaRouter
from ..settings import Settings
from ..store.reader import StoreAddress

DRAIN_SECONDS = 120  # For a replica that is scaled away. What still runs then moves to another.


def launched_replicas(
    settings: Settings, origin: Origin, cores: float, store: StoreAddress, gpus: bool
) -> Any:
    """For `lorafleet serve`. Replicas and their ranks divide `cores`, or share too few."""
    share = cores / (settings.most_replicas * settings.ranks)
    deployment = replica_deployment(Replica, settings, share, gpus)
    return deployment.bind(settings, origin, settings.threads(share), store)


def replica_deployment(kind: type[Replica], settings: Settings, share: float, gpus: bool) -> Any:
    """`share` is the cores of each rank."""
    cpus = int(share) or math.floor(share * 1000) / 1000  # Above one, Ray takes only whole cores.
    together: dict[str, Any] = {
        "placement_group_bundles": [{"CPU": cpus} | ({"GPU": 1} if gpus else {})] * settings.ranks,
        "placement_group_strategy": "STRICT_PACK",
    }
    return serve.deployment(
        kind,
        name="Replica",
        **_scaling(settings),
        ray_actor_options={"num_cpus": cpus, "num_gpus": int(gpus)},
        **(together if settings.ranks > 1 else {}),
        # Above the engine's own limit and its reserve, or status calls would be held up too.
        max_ongoing_requests=3 * MAX_OPEN_CHOICES,
        request_router_config={"request_router_class": ChosenReplicaRouter},
        health_check_period_s=2,
        health_check_timeout_s=10,  # Serve replaces a replica after three in a row.
        graceful_shutdown_timeout_s=DRAIN_SECONDS,
        # `lorafleet serve` ends with the first failure. In an update, Serve would add no more.
        max_constructor_retry_count=1 if kind is Replica else 3,
        logging_config={"enable_access_log": False},
    )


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
