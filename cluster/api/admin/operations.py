"""Routes for operators and their tools."""

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from ....worker.engine.status import HeldAdapter
from ...errors import Unavailable
from ...replicas.messages import ReplicaStatus
from ...routing.listing import list_adapters
from ..gateway import Gateway
from ..middleware.auth import is_known
from ..openai.replies import Json


def _describe(status: ReplicaStatus, adapters: list[HeldAdapter]) -> Json:
    engine = status.engine
    return {
        "id": status.id,
        "node": status.node,
        "pids": status.pids,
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
            {"name": each.name, "version": each.version, "tier": each.tier, "in_use": each.in_use}
            for each in adapters
        ],
    }


def _start_fault(gateway: Gateway, request: Request) -> str | None:
    """`/ready` needs no key, but the cause may quote anything, so only an operator sees it."""
    if (fault := gateway.fleet.start_fault) is None:
        return None
    scheme, _, key = request.headers.get("authorization", "").encode("latin-1").partition(b" ")
    who = gateway.keys.find(key.strip() if scheme.lower() == b"bearer" else b"")
    if who is None or not who.admin:
        return "A replica could not start; the log has the cause, as has /ready with the admin key."
    return fault


def routes(gateway: Gateway) -> APIRouter:
    router = APIRouter()

    @router.get("/health")
    async def health() -> Json:
        return {"status": "alive"}

    @router.get("/ping")
    @router.post("/ping")
    async def ping() -> Json:
        return await health()

    @router.get("/version")
    async def show_version(request: Request) -> Json:
        return {"version": request.app.version}

    @router.get("/ready")
    async def ready(request: Request) -> Json:
        fault = _start_fault(gateway, request)
        if not gateway.fleet.ready:
            raise Unavailable(f"No replica is ready. {fault}" if fault else "No replica is ready.")
        return {"status": "ready", "warning": fault} if fault else {"status": "ready"}

    @router.get("/v1/cluster")
    async def cluster() -> Json:
        statuses = await gateway.fleet.statuses(listing=True)
        rows = await list_adapters(statuses, gateway.fleet.view, gateway.catalog.registry)
        return {"replicas": [_describe(status, rows[status.id]) for status in statuses]}

    @router.get("/metrics")
    async def metrics(request: Request) -> Response:
        text = await gateway.scraper.text(names=is_known(request))
        return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return router
