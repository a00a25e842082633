"""The Ray Serve application: its deployments, and their builder for `serve deploy`."""

import logging
import math
import os
from pathlib import Path
from typing import Any

import ray
from pydantic import ValidationError
from ray import serve
from ray.serve.exceptions import RayServeException

from ..kernels.choose import wants_gpu
from ..worker.generator import MAX_OPEN_CHOICES
from .copies import StoreAddress
from .deployed import DeployedGateway, DeployedReplica
from .replica import Replica
from .serve_router import ChosenReplicaRouter
from .settings import SECRETS, Settings

logger = logging.getLogger(__name__)

_TOKEN = 0.25  # Cores that a rank reserves by default, so that more replicas always find room.
_DRAIN_SECONDS = 120  # For a replica that is scaled away. What still runs then moves to another.


class BadArguments(RayServeException, ValueError):
    """Serve shows an exception of its own kind as it is, without a traceback or a retry."""


def build(args: dict[str, Any]) -> Any:
    """The builder for `serve deploy`. It reads and writes nothing, since any node may run it."""
    settings = _read_arguments(args)
    if not (settings.redis_url or os.environ.get(variable := SECRETS["redis_url"])):
        raise BadArguments(f"redis_url is required, unless every node has {variable}.")
    for name in sorted(settings.model_fields_set & {"host", "port", "ray_address"}):
        logger.warning("%s has no effect here; see http_options in Serve's config.", name)
    for name in ("api_key", "admin_key"):
        if args.get(name):
            logger.warning("Serve shows and logs args; move %s to %s.", name, SECRETS[name])
    # With `triton`, an autoscaler may have yet to bring the GPUs.
    present = ray.is_initialized() and ray.cluster_resources().get("GPU", 0) > 0
    gpus = wants_gpu(settings.kernels, settings.cpu_isa) and (
        present or settings.kernels == "triton"
    )
    share = settings.cores / (settings.most_replicas * settings.ranks) if settings.cores else _TOKEN
    gateway = serve.deployment(
        serve.ingress()(DeployedGateway),
        name="Gateway",
        ray_actor_options={"num_cpus": 0},
        max_ongoing_requests=100_000,  # Engines limit admission, and answer with a 429.
        graceful_shutdown_timeout_s=_DRAIN_SECONDS,
        logging_config={"enable_access_log": False},
    )
    engines = _replica_deployment(DeployedReplica, settings, share, gpus)
    return gateway.bind(settings, engines.bind(settings.for_replicas))


def _read_arguments(args: dict[str, Any]) -> Settings:
    """One value may stand for a list of one, since `serve deploy KEY=VALUE` has no lists."""
    lists = {name for name, field in Settings.model_fields.items() if field.default == []}
    fields = {k: [v] if k in lists and isinstance(v, str) else v for k, v in args.items()}
    # They travel with the gateway, or it would be open on a node that lacks the variables.
    keys = {name: value for name, value in os.environ.items() if name != SECRETS["redis_url"]}
    try:
        return Settings.model_validate(fields).with_secrets(keys)
    except ValidationError as error:
        fault = error.errors()[0]
        place = f"{fault['loc'][0]}: " if fault["loc"] else ""
        raise BadArguments(place + fault["msg"].removeprefix("Value error, ")) from None


def replicas(
    settings: Settings, folder: Path, cores: float, store: StoreAddress, gpus: bool
) -> Any:
    """For `lorafleet serve`. Replicas and their ranks divide `cores`, or share too few."""
    share = cores / (settings.most_replicas * settings.ranks)
    deployment = _replica_deployment(Replica, settings, share, gpus)
    return deployment.bind(settings, folder, settings.threads(share), store)


def _replica_deployment(kind: type[Replica], settings: Settings, share: float, gpus: bool) -> Any:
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
        # The engine limits admission itself. A lower limit here would hold up status calls too.
        max_ongoing_requests=2 * MAX_OPEN_CHOICES,
        request_router_config={"request_router_class": ChosenReplicaRouter},
        health_check_period_s=2,
        health_check_timeout_s=10,  # Serve replaces a replica after three in a row.
        graceful_shutdown_timeout_s=_DRAIN_SECONDS,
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
