"""`lorafleet serve`: starts every part in order, and stops them in reverse.

Whatever can be checked without Ray is checked first, so that a mistake costs seconds.
"""

import asyncio
import gc
import logging
import os
import signal
import socket
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import platformdirs
import torch
import uvicorn
from ray import serve
from redis import RedisError

from ..models.hub import locate_model
from ..worker.memory import MemoryPlan, available_memory, plan_memory
from ..worker.sizes import GIB, size
from . import app
from .api.server import create_api
from .catalog import Catalog
from .claims import claimed_folder
from .copies import StoreAddress, remove_abandoned_copies
from .data_folder import gateway_id, locked, note_store
from .errors import Conflict, StartError, Unavailable, reason
from .fleet import Fleet
from .gateway import Gateway
from .gpus import gpu_bytes
from .intake import Intake
from .joined_ray import joined_ray
from .local_ray import local_ray
from .local_redis import local_redis
from .placer import place_forever
from .redis_link import Link
from .registry import Registry
from .served import Served
from .settings import Settings
from .signals import STOP_SIGNALS, ignore_stop_signals
from .sources import Sources
from .store import Store, locate_store

logger = logging.getLogger(__name__)

_DRAIN_SECONDS = 25


def run(settings: Settings) -> None:
    torch.set_num_threads(1)  # Here it only checks adapters, and the cores belong to the replicas.
    for variable in ("LORAFLEET_API_KEY", "LORAFLEET_ADMIN_KEY"):
        if os.environ.get(variable):  # Better no server than one that is thought to be locked.
            raise StartError(f"{variable} is set, but this release has no API keys; unset it.")
    with ExitStack() as stack:
        try:
            listener = stack.enter_context(_listen(settings.host, settings.port))
            sources = Sources(settings.adapter_root)
            logger.info("Reading %s.", settings.model)
            served = Served.open(settings, locate_model(settings.model, settings.revision))
            base = served.base.fingerprint
            data = settings.data_dir or platformdirs.user_data_path("lorafleet") / base
            data = data.expanduser().absolute()
            lock = stack.enter_context(locked(data))
            name = f"lorafleet-{gateway_id(data)}"
            # It must outlast Ray, since Serve's handles need it in order to shut down.
            loop = stack.enter_context(asyncio.Runner(loop_factory=_new_loop))
            cores = stack.enter_context(_join_ray(settings, name))
            gpu = gpu_bytes(settings)
            memory = _plan(served, gpu)
            store = locate_store(settings.store_url or str(data / "store"))
            address = StoreAddress(store.url, store.open(base), int(settings.store_cache_gib * GIB))
            note_store(data, address.fleet, store.url)
            intake = Intake(served, memory.capacity, _staging(stack, store, data))
            link = Link(
                settings.redis_url or stack.enter_context(local_redis(data / "redis", lock))
            )

            registry = Registry(link, address.fleet, memory.capacity, settings.keep_versions, name)
            fleet = Fleet()
            catalog = Catalog(settings, intake, registry, store, fleet, name)
            loop.run(_open_catalog(catalog, served, store))
            stack.callback(remove_abandoned_copies)
            if cores is None:
                logger.info("Starting Ray.")
                cores = stack.enter_context(local_ray())
            logger.info("Loading the model.")
            shared = settings.model_copy(update={"redis_url": None})  # It may hold a password.
            cores = min(cores, settings.cores or cores)
            replicas = app.replicas(shared, served.base.folder, cores, address, gpu is not None)
            target = serve.RunTarget(replicas, name=name, route_prefix=None)
            (handle,) = serve.run_many([target], wait_for_applications_running=False)
            gateway = Gateway(settings, memory.max_model_len, sources, catalog, fleet)
            loop.run(_serve(gateway, handle, name, listener))
        finally:
            ignore_stop_signals()
            gc.unfreeze()  # At exit, Triton would print what is frozen as leaks.


def _join_ray(settings: Settings, name: str) -> AbstractContextManager[float | None]:
    """This comes early, since the other nodes' GPUs decide how much memory adapters have."""
    if not settings.ray_address:
        return nullcontext()
    logger.info("Joining Ray at %s.", settings.ray_address)
    return joined_ray(settings.ray_address, name, settings.most_replicas)


def _staging(stack: ExitStack, store: Store, data: Path) -> Path:
    try:
        (parent := store.staging(data)).mkdir(exist_ok=True)
        return stack.enter_context(claimed_folder(parent, "gateway-"))
    except OSError as cause:
        raise StartError(f"The store in {store.url} cannot be written: {reason(cause)}.") from cause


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
        why = getattr(cause, "strerror", None) or cause
        raise StartError(f"Cannot listen on {host} port {port}: {why}.") from cause
    # asyncio switches Nagle's delay off only for a socket that names its protocol.
    return socket.socket(family, socket.SOCK_STREAM, protocol, listener.detach())


def _plan(served: Served, gpu: int | None) -> MemoryPlan:
    settings = served.engine_settings(gpu=gpu is not None)
    # The reference's pages are as large as Triton's, and it takes nothing of a GPU.
    backend = (settings if gpu is None else replace(settings, kernels="reference")).backend(
        served.base
    )
    memory = plan_memory(served.base, backend, settings, available_memory(), gpu)
    logger.info(
        "Kernels: %s. Each %s has %s of weights, %s of KV cache and %s for adapters.",
        *((backend.name, "replica") if gpu is None else ("triton", "GPU")),
        *map(size, (memory.weight_bytes, memory.pages * memory.page_bytes, memory.capacity.bytes)),
    )
    backend.close()
    return memory


async def _open_catalog(catalog: Catalog, served: Served, store: Store) -> None:
    settings, registry = served.settings, catalog.registry
    await registry.link.open()
    try:
        new = await registry.open(served.base.fingerprint, served.layers_fingerprint())
        with suppress(OSError):
            if new and store.has_adapters():
                logger.warning(
                    "The store in %s holds adapters of which this registry knows nothing. They "
                    "stay, but are not served; is --redis-url right?",
                    store.url,
                )
        if await registry.resolve(settings.base_name):
            raise StartError(
                f'"{settings.base_name}" is a registered adapter, whose requests the base would '
                "answer; use another --served-model-name."
            )
        async with catalog.collector.leased():
            for name, source in settings.startup_adapters:
                await catalog.register_at_start(name, source)
    except RedisError as cause:
        raise StartError(f"Redis cannot be used: {cause}") from cause
    except (Unavailable, Conflict, OSError) as cause:
        raise StartError(f"--adapter: {cause}") from cause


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


async def _serve(gateway: Gateway, handle: Any, name: str, listener: socket.socket) -> None:
    """HTTP answers from now on; `/ready` does once the replicas have loaded."""
    config = uvicorn.Config(
        create_api(gateway),
        log_level="warning",
        lifespan="off",
        timeout_keep_alive=75,  # Longer than clients' own, so that they close first.
        timeout_graceful_shutdown=_DRAIN_SECONDS,
    )
    server, catalog, fleet = _Server(config), gateway.catalog, gateway.fleet

    async def attend_to_replicas() -> None:
        await _wait_for_replicas(name)
        fleet.attach(handle)
        await fleet.statuses()
        gc.freeze()  # Or each full collection would walk through torch and transformers.
        host, port = listener.getsockname()[:2]
        url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        count = "its"
        with suppress(RedisError):
            count = str(await catalog.registry.count())
        logger.info(
            'Ready at %s, with "%s" and %s adapters.', url, gateway.settings.base_name, count
        )
        await fleet.watch_forever()

    def stop(_: object) -> None:
        server.should_exit = True

    async with catalog.collector.leased() as collecting:
        placing = place_forever(catalog.registry, catalog, fleet)
        chores = [asyncio.create_task(each) for each in (attend_to_replicas(), placing)]
        for chore in (*chores, collecting):
            chore.add_done_callback(stop)
        await server.serve([listener])
    for chore in chores:
        if not chore.cancel():
            chore.result()  # It ended early, with the reason for stopping.


async def _wait_for_replicas(name: str) -> None:
    while True:
        status = (await asyncio.to_thread(serve.status)).applications[name]
        if status.status == "RUNNING":
            return
        if status.status in ("DEPLOY_FAILED", "UNHEALTHY"):
            messages = [status.message, *(each.message for each in status.deployments.values())]
            last = "\n".join(messages).strip().rpartition("\n")[2]
            last = last.rpartition(f"{StartError.__name__}: ")[2]
            raise StartError(f"A replica could not start: {last}")
        await asyncio.sleep(0.2)
