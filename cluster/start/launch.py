"""`lorafleet serve`: starts every part in order, and stops them in reverse.

Whatever can be checked without Ray is checked first, so that a mistake costs seconds.
"""

import asyncio
import gc
import logging
import signal
import socket
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from types import FrameType
from typing import Any

import torch
import uvicorn
from ray import serve
from redis import RedisError

from ..api.gateway import Gateway
from ..api.middleware.connection_limits import Connection
from ..api.middleware.keys import Keys, require_key_beyond_loopback
from ..api.middleware.request_id import with_request_ids
from ..api.server import create_api
from ..base_model import ServedModel, locate_base
from ..errors import StartError
from ..registry.connection import RedisConnection
from ..registry.opening import rebuildable
from ..replicas.origin import Origin
from ..replicas.starts import deployment_details, failed_start, unplaced_start
from ..routing.placement_loop import place_forever
from ..settings import Settings
from ..store.reader import remove_abandoned_copies
from .data_folder import announce, gateway_id, locked
from .deployment import launched_replicas
from .estimate import confirm_startup_adapters, estimate_plan, require_room_here
from .gpus import gpu_bytes
from .joined_ray import joined_ray
from .local_ray import local_ray
from .local_redis import local_redis
from .ray_watch import RayWatch
from .signals import STOP_SIGNALS, ignore_stop_signals
from .startup import first_profile, locate_data, open_gateway, open_storage
from .summary import summary

logger = logging.getLogger(__name__)

_DRAIN_SECONDS = 25
_PROGRESS_SECONDS = 20


def run(settings: Settings) -> None:
    torch.set_num_threads(1)  # Here it only checks adapters, and the cores belong to the replicas.
    with RayWatch() as watch, ExitStack() as stack:
        try:
            keys = Keys(settings)
            listener = stack.enter_context(_listen(settings, keys))
            if settings.redis_url:  # Before a download that may take an hour.
                asyncio.run(_try_redis(settings.redis_url))
            logger.info("Reading %s.", settings.model)
            served = ServedModel.open(
                settings, locate_base(settings, require_room=require_room_here)
            )
            origin = Origin.of(settings, served.base)
            data = locate_data(settings, served.base)
            lock = stack.enter_context(locked(data))
            name = f"lorafleet-{gateway_id(data)}"
            # It must outlast Ray, since Serve's handles need it in order to shut down.
            loop = stack.enter_context(asyncio.Runner(loop_factory=_new_loop))
            cores = stack.enter_context(_join_ray(settings, name, watch))
            gpu = gpu_bytes(settings)
            memory = estimate_plan(served, gpu)
            storage = open_storage(stack, served)
            announce(data, settings.model, storage.store.url, served.base.fingerprint)
            embedded = local_redis(data / "redis", lock, partial(rebuildable, storage.store))
            link = RedisConnection(settings.redis_url or stack.enter_context(embedded))

            loop.run(link.open())
            gateway = loop.run(
                open_gateway(served, keys, storage, link, memory, app=name, holder=name)
            )
            stack.callback(remove_abandoned_copies)
            if cores is None:
                logger.info("Starting Ray.")
                cores = stack.enter_context(local_ray(watch))
            logger.info("Loading the model.")
            cores, gpus = min(cores, settings.cores or cores), gpu is not None
            replicas = launched_replicas(
                settings.for_replicas, origin, cores, storage.address, gpus
            )
            target = serve.RunTarget(replicas, name=name, route_prefix=None)
            (handle,) = serve.run_many([target], wait_for_applications_running=False)
            loop.run(_serve(gateway, handle, listener, gpus, watch))
        finally:
            ignore_stop_signals()
            gc.unfreeze()  # At exit, Triton would print what is frozen as leaks.


async def _try_redis(url: str) -> None:
    link = RedisConnection(url)
    try:
        await link.reach()
    finally:
        await link.close()


def _join_ray(
    settings: Settings, name: str, watch: RayWatch
) -> AbstractContextManager[float | None]:
    """This comes early, since the other nodes' GPUs decide how much memory adapters have."""
    if not settings.ray_address:
        return nullcontext()
    logger.info("Joining Ray at %s.", settings.ray_address)
    return joined_ray(settings.ray_address, name, settings.most_replicas, watch)


def _new_loop() -> asyncio.AbstractEventLoop:
    with suppress(ImportError):
        import uvloop

        return uvloop.new_event_loop()
    return asyncio.new_event_loop()


def _listen(settings: Settings, keys: Keys) -> socket.socket:
    host, port = settings.host, settings.port
    try:
        family, _, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        require_key_beyond_loopback(str(address[0]), keys, settings)
        listener = socket.create_server(address[:2], family=family, backlog=2048)
    except (OSError, UnicodeError) as cause:
        why = str(getattr(cause, "strerror", None) or cause).partition(" (while")[0]
        raise StartError(f"Cannot listen on {host} port {port}: {why}.") from cause
    # asyncio switches Nagle's delay off only for a socket that names its protocol.
    return socket.socket(family, socket.SOCK_STREAM, protocol, listener.detach())


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, watch: RayWatch) -> None:
        super().__init__(config)
        self._watch = watch

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self.config.timeout_graceful_shutdown = int(self._watch.stop_begins(_DRAIN_SECONDS))
        super().handle_exit(sig, frame)

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Unlike uvicorn's own, this does not raise the signal again after draining."""
        for number in STOP_SIGNALS:
            signal.signal(number, self.handle_exit)
        try:
            yield
        finally:
            ignore_stop_signals()


async def _serve(
    gateway: Gateway, handle: Any, listener: socket.socket, gpus: bool, watch: RayWatch
) -> None:
    """HTTP answers from now on; `/ready` does once the replicas have loaded."""
    config = uvicorn.Config(
        with_request_ids(create_api(gateway)),
        http=Connection,
        ws="none",
        log_config=None,
        access_log=False,
        lifespan="off",
        timeout_keep_alive=75,  # Longer than clients' own, so that they close first.
        timeout_graceful_shutdown=_DRAIN_SECONDS,
    )
    server, catalog, fleet = _Server(config, watch), gateway.catalog, gateway.fleet

    async def attend_to_replicas() -> None:
        await _wait_for_replicas(handle)
        profile, adapters = await first_profile(handle, gateway.settings), None
        with suppress(RedisError):
            room = profile.memory.capacity
            await confirm_startup_adapters(gateway.settings, catalog.registry, room)
            adapters = await catalog.registry.count()
        gc.freeze()  # Or each full collection would walk through torch and transformers.
        fleet.attach(handle)
        await fleet.statuses()
        host, port = listener.getsockname()[:2]
        url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        logger.info("%s", summary(url, profile, adapters, gpus, gateway.keys.required))
        await fleet.watch_forever()

    def stop(_: object) -> None:
        server.should_exit = True

    async with catalog.collector.leased() as collecting:
        work = attend_to_replicas(), place_forever(catalog, fleet), catalog.learn_names_forever()
        chores = list(map(asyncio.create_task, work))
        for chore in (*chores, collecting):
            chore.add_done_callback(stop)
        await server.serve([listener])
    for chore in chores:
        if not chore.cancel():
            chore.result()  # It ended early, with the reason for stopping.


async def _wait_for_replicas(handle: Any) -> None:
    began = said = time.monotonic()
    while True:
        unplaced = None
        if details := await deployment_details(handle):
            if details.status == "HEALTHY":
                return
            # Once one replica has started, Serve retries the others forever, and only says so.
            if failure := failed_start(details):
                raise StartError(failure)
            if details.status in ("DEPLOY_FAILED", "UNHEALTHY"):
                last = details.message.strip().rpartition("\n")[2]
                raise StartError(f"A replica could not start: {last}")
            unplaced = unplaced_start(details)
        if (now := time.monotonic()) > said + _PROGRESS_SECONDS:
            said = now
            logger.info("%s", unplaced or f"Still loading, after {now - began:.0f} s.")
        await asyncio.sleep(0.2)
