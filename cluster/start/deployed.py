"""The gateway and the replica under `serve deploy`, where no launcher has prepared their way."""

import asyncio
import gc
import logging
import socket
from contextlib import AsyncExitStack, ExitStack
from typing import Any

import ray
import torch
from fastapi import FastAPI
from prometheus_client import Metric
from ray import serve
from ray.serve.context import _get_global_client

from ...models.checkpoint.hub import locate_configs
from ...worker.cores import own_cores
from .. import logs
from ..api.middleware.keys import Keys, require_key_beyond_loopback
from ..api.server import create_api
from ..base_model import ServedModel, locate_base
from ..errors import StartError
from ..registry.connection import RedisConnection
from ..replicas.agreement import Agreement
from ..replicas.calls import bind_grpc_to_node_address, broadcast, direct
from ..replicas.lending import BorrowedBase, Lenders, Outline, read_piece
from ..replicas.origin import Origin
from ..replicas.replica import Replica
from ..replicas.sizing import neighbours
from ..routing.placement_loop import place_forever
from ..settings import Settings, take_secrets
from .data_folder import announce
from .startup import first_profile, locate_data, open_gateway, open_storage, open_store
from .summary import model_line

logger = logging.getLogger(__name__)


class DeployedReplica(Replica):
    """A replica that sizes itself, since the operator may override its number and resources."""

    def __init__(self, settings: Settings, build: str) -> None:
        """`build` is new each time that the application is built."""
        take_secrets()
        agreement = Agreement.of_this_replica(build)
        origin = Origin.agreed(agreement, lambda: _first_origin(settings))
        # Before the store is opened, which would take a changed base for a new fleet's.
        self._lent, self._commit = origin.open(settings).base, origin.commit
        _, store = open_store(settings, self._lent)
        threads = settings.threads(_cores(settings))
        super().__init__(settings, origin, threads, store, agreement)

    async def outline(self, settings: Settings, *, replica: str) -> Outline | None:
        """This and `read_piece` are what `Lenders` calls."""
        if settings.model_dump() != self._settings.model_dump():
            return None
        return await asyncio.to_thread(Outline.of, self._lent, self._commit)

    async def read_piece(
        self, settings: Settings, name: str, start: int, *, replica: str
    ) -> bytes | None:
        if settings.model_dump() != self._settings.model_dump():
            return None
        return await asyncio.to_thread(read_piece, self._lent, name, start)


def _first_origin(settings: Settings) -> Origin:
    """The base as it is now. One that is refused must bind no later replica to its files."""
    base = ServedModel.open(settings, locate_base(settings)).base
    open_store(settings, base)
    return Origin.of(settings, base)


def _cores(settings: Settings) -> float:
    """The cores of each rank: those that it has reserved, or else an even share of its node's."""
    context = ray.get_runtime_context()
    reserved = float(context.get_assigned_resources().get("CPU", 0))
    if reserved >= 1 or settings.cores:
        return reserved
    (own,) = (each for each in ray.nodes() if each["NodeID"] == context.get_node_id())
    usable = min(float(own["Resources"].get("CPU", 1)), own_cores())
    return usable / (neighbours(settings.ranks) * settings.ranks)


def proxy_addresses() -> list[str]:
    """Those on which Serve takes HTTP requests."""
    client = _get_global_client()
    assert client is not None
    if (host := client.http_config.host) is None:
        return []
    found = socket.getaddrinfo(host or None, 0, flags=socket.AI_PASSIVE)
    return [str(address[0]) for *_, address in found]


async def _borrow_base(settings: Settings, lenders: Lenders) -> ServedModel:
    outline = await lenders.outline()
    folder = await asyncio.to_thread(locate_configs, settings.model, outline.commit)
    return ServedModel.of(settings, BorrowedBase(folder, outline, lenders.read_piece))


class DeployedGateway:
    """A gateway whose node may be small, so it takes the plan and the weights from replicas."""

    def __init__(self, settings: Settings, replicas: Any) -> None:
        logs.configure(settings.log_format)
        logs.include_libraries()
        bind_grpc_to_node_address()
        torch.set_num_threads(1)
        self._settings = settings.with_secrets(take_secrets())
        self._replicas, self._stack = replicas, AsyncExitStack()
        self._id = serve.get_replica_context().replica_id.unique_id
        self._chores: list[asyncio.Task[None]] = []

    async def __serve_build_asgi_app__(self) -> FastAPI:
        settings, stack, context = self._settings, self._stack, serve.get_replica_context()
        keys = Keys(settings)
        for address in proxy_addresses():
            require_key_beyond_loopback(address, keys, settings)
        link = RedisConnection(settings.redis_url or "")
        stack.push_async_callback(link.close)
        await link.open()

        replicas = direct(self._replicas)
        profile = await first_profile(replicas, settings)
        served = await _borrow_base(settings, Lenders(replicas, settings))
        storage = open_storage(stack.enter_context(ExitStack()), served)
        if not settings.store_url:  # Otherwise it holds nothing that lasts.
            data = locate_data(settings, served.base)
            announce(data, settings.model, storage.store.url, served.base.fingerprint)
        if profile.fleet != storage.address.fleet:
            raise StartError(
                f"The gateway and a replica find different stores in {storage.store.url}; set "
                "store_url to an s3:// prefix, or to a folder that every node sees."
            )
        self._gateways = direct(serve.get_deployment_handle(context.deployment, context.app_name))
        # During an upgrade, two Ray clusters may run this application on one registry.
        app = f"{ray.get_runtime_context().get_session_name()}/{context.app_name}"
        gateway = self._gateway = await open_gateway(
            *(served, keys, storage, link, profile.memory),
            app=app,
            holder=self._id,
            all_counts=self._all_counts,
        )
        catalog, fleet = gateway.catalog, gateway.fleet
        fleet.attach(replicas)
        await fleet.statuses()
        self._chores.append(await stack.enter_async_context(catalog.collector.leased()))
        placing = place_forever(catalog, fleet)
        for chore in (fleet.watch_forever(), placing, catalog.learn_names_forever()):
            self._chores.append(task := asyncio.create_task(chore))
            stack.callback(task.cancel)
        gc.freeze()  # Or each full collection would walk through torch and transformers.
        logger.info("Serving on %s kernels: %s.", profile.kernels, model_line(profile))
        return create_api(gateway)

    async def counts(self) -> tuple[str, list[Metric]]:
        return self._id, self._gateway.counts.families()

    async def _all_counts(self) -> dict[str, list[Metric]]:
        answers = await broadcast(self._gateways, "counts")
        return dict([*(each for each in answers if isinstance(each, tuple)), await self.counts()])

    async def check_health(self) -> None:
        for chore in self._chores:
            if chore.done():
                raise RuntimeError("A task of the gateway stopped.") from chore.exception()

    async def __del__(self) -> None:
        await self._stack.aclose()
