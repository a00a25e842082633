"""The builder of the Ray Serve application, for `serve deploy`."""

import logging
import os
import uuid
from typing import Any

import ray
from pydantic import ValidationError
from ray import serve
from ray.serve.exceptions import RayServeException

from ..kernels.select import wants_gpu
from .errors import first_fault
from .replicas.deployment import DRAIN_SECONDS, replica_deployment
from .settings import SECRETS, Settings
from .start.deployed import DeployedGateway, DeployedReplica

logger = logging.getLogger(__name__)

_TOKEN = 0.25  # Cores that a rank reserves by default, so that more replicas always find room.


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
        graceful_shutdown_timeout_s=DRAIN_SECONDS,
        logging_config={"enable_access_log": False},
    )
    engines = replica_deployment(DeployedReplica, settings, share, gpus)
    return gateway.bind(settings, engines.bind(settings.for_replicas, uuid.uuid4().hex))


def _read_arguments(args: dict[str, Any]) -> Settings:
    """One value may stand for a list of one, since `serve deploy KEY=VALUE` has no lists."""
    lists = {name for name, field in Settings.model_fields.items() if field.default == []}
    fields = {k: [v] if k in lists and isinstance(v, str) else v for k, v in args.items()}
    # They travel with the gateway, or it would be open on a node that lacks the variables.
    keys = {name: value for name, value in os.environ.items() if name != SECRETS["redis_url"]}
    try:
        return Settings.model_validate(fields).with_secrets(keys)
    except ValidationError as error:
        field, fault = first_fault(error)
        raise BadArguments(f"{field}: {fault}" if field else fault) from None
