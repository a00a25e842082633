"""`lorafleet serve`: starts every part in order, and stops them in reverse.

The order is: the checks of preflight.py, the gateway, Ray, the replicas, and any further gateways.
So all that can be refused without Ray is refused before Ray starts. HTTP answers while the replicas
load.
"""

import asyncio
import gc
import json
import logging
import shlex
import signal
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from types import FrameType
from typing import Any

import torch
import uvicorn
import uvloop
from ray import serve
from redis import RedisError

from ...models.limits import LIMITS
from ...worker.engine.memory_plan import describe_cache
from ...worker.sizes import size
from .. import heap
from ..ray_compat import LocalNode
from ..replicas.deployment import ReplicaDeployment, replica_deployment
from ..replicas.messages import ReplicaProfile
from ..replicas.serve_status import wait_until_all_run
from ..replicas.serve_transport import ServeTransport
from ..settings import Settings
from ..store.reader import remove_abandoned_copies
from .gateway import RunningGateway, describe_model, running_gateway
from .gateways.link import Setup
from .gateways.primary import Secondaries
from .http_server import dealing, listening_url, uvicorn_config
from .preflight import Cluster, Prepared, prepare
from .ray_cluster import joined_ray, private_ray
from .ray_watch import RayWatch
from .signals import STOP_SIGNALS, ignore_stop_signals

logger = logging.getLogger(__name__)


def run(settings: Settings) -> None:
    """Serve until a stop signal comes or a part fails. Call it on the main thread."""
    torch.set_num_threads(1)  # The gateway only checks adapters; the replicas need the cores.
    with (
        RayWatch() as watch,
        # The loop must outlast Ray, since Serve's handles need it in order to shut down.
        asyncio.Runner(loop_factory=uvloop.new_event_loop) as loop,
        ExitStack() as stack,
    ):
        try:
            join_ray = partial(_join_ray, settings, stack, watch) if settings.ray_address else None
            loop.run(_serve(prepare(settings, stack, join_ray), stack, watch))
        finally:
            ignore_stop_signals()
            gc.unfreeze()  # At exit, Triton would print what is frozen as leaks.


def _join_ray(settings: Settings, stack: ExitStack, watch: RayWatch, app_name: str) -> Cluster:
    address = settings.ray_address
    assert address is not None
    logger.info("Joining Ray at %s.", address)
    return stack.enter_context(joined_ray(address, app_name, settings.most_replicas, watch))


async def _serve(prepared: Prepared, stack: ExitStack, watch: RayWatch) -> None:
    secondaries = Secondaries(prepared.served.settings.gateways, prepared.keys.tenants, stack)
    async with running_gateway(
        prepared.served,
        prepared.store,
        prepared.address,
        prepared.estimate,
        keys=prepared.keys,
        redis_url=prepared.redis_url,
        app_name=prepared.name,
        gateway_id=prepared.name,
        counts=secondaries.counts,
        counted=secondaries.counted,
        holdings=secondaries.holdings,
        on_change=secondaries.announce,
    ) as running:
        # This blocks the loop, which holds nothing up: the gateway's tasks have yet to begin.
        handle = _start_replicas(prepared, stack, watch)
        secondaries.spawn(running, stack)
        running.spawn(_connect_when_loaded(running, handle, prepared, secondaries))
        config = uvicorn_config(running.app, dealing(secondaries.hand_over))
        server = _Server(config, watch, secondaries)
        running.failure.add_done_callback(server.stop)
        await server.serve([prepared.listener])
        running.check()


def _start_replicas(prepared: Prepared, stack: ExitStack, watch: RayWatch) -> Any:
    """Start Ray unless one was joined, and deploy the replicas. Returns their handle at once."""
    settings = prepared.served.settings
    stack.callback(remove_abandoned_copies)
    if prepared.cluster:
        cores = prepared.cluster.cores
    else:
        logger.info("Starting Ray.")
        cores = stack.enter_context(private_ray(watch))
    if settings.cores:
        cores = min(cores, settings.cores)
    logger.info("Loading the model.")
    per_rank = cores / (settings.most_replicas * settings.ranks)
    # Allow one attempt at starting, since a replica's first failure ends the server.
    deployment = replica_deployment(
        ReplicaDeployment,
        settings,
        per_rank,
        prepared.gpus,
        starts=1,
        planned_rows=prepared.estimate.step.sequences,
    )
    threads = settings.threads(per_rank)
    replicas = deployment.bind(settings.for_replicas, prepared.snapshot, threads, prepared.address)
    target = serve.RunTarget(replicas, name=prepared.name, route_prefix=None)
    (handle,) = serve.run_many([target], wait_for_applications_running=False)
    return handle


async def _connect_when_loaded(
    running: RunningGateway, handle: Any, prepared: Prepared, secondaries: Secondaries
) -> None:
    await wait_until_all_run(handle)
    profile = await running.connect(ServeTransport(handle))
    heap.settle()
    await secondaries.start(_setup(prepared, running, handle))
    adapters = "unknown, since Redis is away"
    with suppress(RedisError):
        adapters = str(await running.gateway.catalog.registry.count())
    logger.info("%s", _summary(prepared, profile, adapters))


def _setup(prepared: Prepared, running: RunningGateway, handle: Any) -> Setup:
    node = LocalNode()
    return Setup(
        settings=prepared.served.settings.for_replicas,
        keys=prepared.keys,
        redis_url=prepared.redis_url,
        snapshot=prepared.snapshot,
        address=prepared.address,
        estimate=prepared.estimate,
        started=running.gateway.started,
        ray_address=node.gcs_address,
        node_address=node.raylet_address[0],
        app_name=handle.app_name,
        deployment_name=handle.deployment_name,
    )


def _summary(prepared: Prepared, profile: ReplicaProfile, adapters: str) -> str:
    """The summary that is logged once the server is ready: URL, model, memory and an example."""
    settings, memory, url = profile.settings, profile.memory, listening_url(prepared.listener)
    most = f", up to {settings.most_replicas}" if settings.most_replicas > settings.replicas else ""
    ranks = f", each with {settings.ranks} ranks" if settings.ranks > 1 else ""
    body = json.dumps({"model": settings.base_name, "prompt": "Once upon a time"})
    key = '-H "authorization: Bearer $LORAFLEET_API_KEY" ' if prepared.keys.required else ""
    return "\n  ".join(
        [
            f"Ready at {url}",
            f"Model:    {describe_model(profile)}",
            f"Adapters: {adapters}",
            f"Kernels:  {profile.kernels}",
            f"Gateways: {settings.gateways}",
            f"Replicas: {settings.replicas}{most}{ranks}",
            f"Steps:    up to {memory.step.tokens} tokens and {memory.step.sequences} sequences",
            f"Memory of each {'GPU' if prepared.gpus else 'replica'}:",
            f"  Weights:  {size(memory.weight_bytes)}",
            f"  KV cache: {describe_cache(memory)}",
            f"  Adapters: {size(memory.capacity.bytes)}, with {memory.capacity.slots} slots",
            f"curl {shlex.quote(f'{url}/v1/completions')} -H 'content-type: application/json' "
            f"{key}-d {shlex.quote(body)}",
        ]
    )


class _Server(uvicorn.Server):
    """A uvicorn server that returns after a stop signal, and does not raise the signal again.

    If Ray has been lost, open requests get less time to finish.
    """

    def __init__(self, config: uvicorn.Config, watch: RayWatch, secondaries: Secondaries) -> None:
        super().__init__(config)
        self._watch = watch
        self._secondaries = secondaries

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        seconds = self.config.timeout_graceful_shutdown or 0
        await asyncio.gather(self._secondaries.drain(seconds), super().shutdown(sockets))

    def stop(self, _: object) -> None:
        """Begin a graceful shutdown. The unused argument lets this be a future's done callback."""
        self.should_exit = True

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self.config.timeout_graceful_shutdown = int(
            self._watch.stop_begins(LIMITS.shutdown.server_drain_seconds)
        )
        super().handle_exit(sig, frame)
        if self.force_exit:  # After a second Ctrl-C.
            asyncio.get_running_loop().call_soon_threadsafe(self._secondaries.cut_off)

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Handle stop signals while serving. uvicorn would raise them again after draining."""
        for number in STOP_SIGNALS:
            signal.signal(number, self.handle_exit)
        try:
            yield
        finally:
            ignore_stop_signals()
