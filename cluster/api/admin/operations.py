"""The routes for operators and monitoring: health, readiness, version, cluster and metrics."""

import asyncio

from fastapi import Request, Response

from ....worker.engine.status import HeldAdapter
from ...errors import Unavailable
from ...metrics.series import CONTENT_TYPE
from ...replicas.messages import ReplicaStatus
from ...routing.listing import list_adapters
from ..gateway import Gateway
from ..middleware.auth import optional_caller
from ..routes import Access, Route, Router
from ..shapes import to_json_in_slices
from . import shapes


def routes(gateway: Gateway) -> Router:
    router = Router("Operation")

    @router.add(Route("GET", "/ping", "As /health, with a key", Access.USE))
    @router.add(Route("POST", "/ping", "As /health, with a key", Access.USE))
    @router.add(
        Route("GET", "/health", "Whether the gateway is alive", Access.OPEN, budgeted=False)
    )
    async def health() -> shapes.Status:
        return {"status": "alive"}

    @router.add(Route("GET", "/ready", "Whether a replica can generate", Access.OPEN, (429, 503)))
    async def ready(request: Request) -> shapes.Status:
        fault = _start_fault(gateway, request)
        if not gateway.replicas.ready:
            raise Unavailable(f"No replica is ready. {fault}" if fault else "No replica is ready.")
        return {"status": "ready", "warning": fault} if fault else {"status": "ready"}

    @router.add(Route("GET", "/version", "The release of lorafleet", Access.USE))
    async def show_version(request: Request) -> shapes.Release:
        return {"version": request.app.version}

    @router.add(
        Route(
            "GET",
            "/v1/cluster",
            "Describe the replicas",
            Access.CLUSTER,
            (503,),
            reply=shapes.Cluster,
        )
    )
    async def cluster() -> Response:
        statuses = await gateway.replicas.statuses(listing=True)
        held = await list_adapters(statuses, gateway.replicas.view, gateway.catalog.registry)

        def encode() -> bytes:  # On a thread, since a replica may hold 20,000 adapters.
            described = (_describe(status, held[status.id]) for status in statuses)
            return b'{"replicas":[' + b",".join(map(to_json_in_slices, described)) + b"]}"

        return Response(await asyncio.to_thread(encode), media_type="application/json")

    @router.add(
        Route("GET", "/metrics", "Prometheus series; open unless there are tenants", Access.SCRAPE)
    )
    async def metrics(request: Request) -> Response:
        may_see_names = optional_caller(request.scope) is not None
        return Response(await gateway.scrape(may_see_names), media_type=CONTENT_TYPE)

    return router


def _start_fault(gateway: Gateway, request: Request) -> str | None:
    """The message that says why a replica cannot start, or None if no start has failed.

    Only the admin gets the real cause, which may quote sensitive text.
    """
    fault = gateway.replicas.start_fault
    caller = optional_caller(request.scope)
    if fault is None or (caller and caller.admin):
        return fault
    return "A replica could not start; the log has the cause, as has /ready with the admin key."


def _describe(status: ReplicaStatus, adapters: list[HeldAdapter]) -> shapes.Replica:
    engine = status.engine
    return {
        "id": status.id,
        "node": status.node,
        "pids": list(status.pids),
        "kernels": engine.kernels,
        "running": engine.running,
        "waiting": engine.waiting,
        "slots": {"used": engine.slots_used, "total": engine.slots_total},
        "pages": {"used": engine.pages_used, "total": engine.pages_total},
        "steps": engine.steps,
        "preemptions": engine.preemptions,
        "loads": engine.adapter_loads,
        "evictions": engine.adapter_evictions,
        "adapters": [
            {"name": held.name, "version": held.version, "tier": held.tier, "in_use": held.in_use}
            for held in adapters
        ],
    }
