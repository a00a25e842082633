"""`lorafleet serve`: starts every part in order, and stops them in reverse.

Whatever can be checked without Ray is checked first, so that a mistake costs seconds.
"""

import asyncio
import fcntl
import gc
import logging
import os
import signal
import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import platformdirs
import torch
import uvicorn
from ray import serve
from redis import RedisError
from redis.asyncio import BlockingConnectionPool, Redis

from ..models.adapter.files import adapter_files
from ..models.hub import locate_model
from ..worker.memory import MemoryPlan, available_memory, plan_memory
from ..worker.sizes import size
from . import app
from .api.server import create_api
from .catalog import Catalog, refusing
from .errors import StartError
from .fleet import Fleet
from .gateway import Gateway
from .local_ray import local_ray
from .local_redis import local_redis
from .registry import Registry
from .served import Served
from .settings import Settings
from .signals import STOP_SIGNALS, ignore_stop_signals
from .sources import Roots
from .store import Store

logger = logging.getLogger(__name__)

_APP = "lorafleet"
_DRAIN_SECONDS = 25


def run(settings: Settings) -> None:
    torch.set_num_threads(1)  # Here it only checks adapters, and the cores belong to the replicas.
    for variable in ("LORAFLEET_API_KEY", "LORAFLEET_ADMIN_KEY"):
        if os.environ.get(variable):  # Better no server than one that is thought to be locked.
            raise StartError(f"{variable} is set, but this release has no API keys; unset it.")
    with ExitStack() as stack:
        try:
            listener = stack.enter_context(_listen(settings.host, settings.port))
            logger.info("Reading %s.", settings.model)
            served = Served.open(settings, locate_model(settings.model, settings.revision))
            memory = _plan(served)
            data = settings.data_dir or platformdirs.user_data_path(_APP) / served.base.fingerprint
            data = data.expanduser().absolute()
            lock = stack.enter_context(_lock(data))
            store = Store(data / "store", served.base.fingerprint)
            url = settings.redis_url or stack.enter_context(local_redis(data / "redis", lock))

            loop = stack.enter_context(asyncio.Runner(loop_factory=_new_loop))
            gateway = loop.run(_open_gateway(served, memory, store, url))
            logger.info("Starting Ray.")
            cores = stack.enter_context(local_ray())
            logger.info("Loading the model.")
            replicas = app.replicas(settings, served.base.folder, cores)
            target = serve.RunTarget(replicas, name=_APP, route_prefix=None)
            (handle,) = serve.run_many([target], wait_for_applications_running=False)
            loop.run(_serve(gateway, handle, listener))
        finally:
            ignore_stop_signals()


def _new_loop() -> asyncio.AbstractEventLoop:
    with suppress(ImportError):
        import uvloop

        return uvloop.new_event_loop()
    return asyncio.new_event_loop()


def _listen(host: str, port: int) -> socket.socket:
    try:
        family, _, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address[:2], family=family, backlog=2048)
    except (OSError, UnicodeError) as cause:
        reason = getattr(cause, "strerror", None) or cause
        raise StartError(f"Cannot listen on {host} port {port}: {reason}.") from cause
    # asyncio switches Nagle's delay off only for a socket that names its protocol.
    return socket.socket(family, socket.SOCK_STREAM, protocol, listener.detach())


def _plan(served: Served) -> MemoryPlan:
    settings = served.engine_settings()
    backend = settings.backend(served.base)
    memory = plan_memory(served.base, backend, settings, available_memory())
    logger.info(
        "Kernels: %s. Each replica has %s of weights, %s of KV cache and %s for adapters.",
        backend.name,
        *map(size, (memory.weight_bytes, memory.pages * memory.page_bytes, memory.capacity.bytes)),
    )
    backend.close()
    return memory


@contextmanager
def _lock(folder: Path) -> Iterator[IO[str]]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        file = (folder / "lock").open("w")
    except OSError as cause:
        raise StartError(
            f"The data folder {folder} cannot be written: {cause.strerror}."
        ) from cause
    with file:
        for _ in range(20):  # The Redis of a server that was just killed may still be dying.
            with suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            time.sleep(0.1)
        else:
            raise StartError(f"The data folder {folder} is in use by another server.")
        yield file


async def _open_gateway(served: Served, memory: MemoryPlan, store: Store, url: str) -> Gateway:
    try:
        pool = BlockingConnectionPool.from_url(
            url, decode_responses=True, socket_timeout=10, socket_connect_timeout=5
        )
        registry = Registry(Redis.from_pool(pool), store.fleet)
        await registry.open()
    except (RedisError, ValueError) as cause:
        raise StartError(f"Redis cannot be reached: {cause}") from cause
    fleet, settings = Fleet(), served.settings
    if await registry.resolve(settings.base_name):
        raise StartError(
            f'"{settings.base_name}" is a registered adapter, whose requests the base would '
            "answer; use another --served-model-name."
        )
    catalog = Catalog(served, memory.capacity, registry, store, fleet.forget)
    for name, source in settings.startup_adapters:
        with refusing(name):
            version = await catalog.register_once(name, adapter_files(source))
        for warning in version.content.warnings if version else ():
            logger.warning('Adapter "%s": %s', name, warning)
    return Gateway(settings, memory.max_model_len, Roots(settings.adapter_root), catalog, fleet)


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Unlike uvicorn's own, this does not raise the signal again after draining."""
        for number in STOP_SIGNALS:
            signal.signal(number, self.handle_exit)
        try:
            yield
        finally:
            ignore_stop_signals()


async def _serve(gateway: Gateway, handle: Any, listener: socket.socket) -> None:
    """HTTP answers from now on; `/ready` does once the replicas have loaded."""
    config = uvicorn.Config(
        create_api(gateway),
        log_level="warning",
        lifespan="off",
        timeout_keep_alive=75,  # Longer than clients' own, so that they close first.
        timeout_graceful_shutdown=_DRAIN_SECONDS,
    )
    server = _Server(config)

    async def attend_to_replicas() -> None:
        await _wait_for_replicas()
        gateway.fleet.attach(handle)
        await gateway.fleet.statuses()
        gc.freeze()  # Or each full collection would walk through torch and transformers.
        host, port = listener.getsockname()[:2]
        url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        count = await gateway.catalog.registry.count()
        logger.info(
            'Ready at %s, with "%s" and %d adapters.', url, gateway.settings.base_name, count
        )
        await gateway.fleet.watch_forever()

    def stop(_: object) -> None:
        server.should_exit = True

    chores = [
        asyncio.create_task(c) for c in (attend_to_replicas(), gateway.catalog.collect_forever())
    ]
    for chore in chores:
        chore.add_done_callback(stop)
    await server.serve([listener])
    for chore in chores:
        if not chore.cancel():
            chore.result()  # It ended early, with the reason for stopping.


async def _wait_for_replicas() -> None:
    while True:
        status = (await asyncio.to_thread(serve.status)).applications[_APP]
        if status.status == "RUNNING":
            return
        if status.status in ("DEPLOY_FAILED", "UNHEALTHY"):
            messages = [status.message, *(each.message for each in status.deployments.values())]
            reason = "\n".join(messages).strip().rpartition("\n")[2]
            raise StartError(f"A replica could not start: {reason}")
        await asyncio.sleep(0.2)
