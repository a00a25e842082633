"""Routes for operators and their tools."""

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from ..errors import Unavailable
from ..gateway import Gateway
from ..messages import ReplicaStatus
from .replies import Json


def _describe(status: ReplicaStatus) -> Json:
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
            for each in engine.adapters
        ],
    }


def routes(gateway: Gateway) -> APIRouter:
    router = APIRouter()

    @router.get("/health")
    async def health() -> Json:
        return {"status": "alive"}

    @router.get("/ready")
    async def ready() -> Json:
        if not gateway.fleet.ready:
            raise Unavailable("No replica is ready.")
        return {"status": "ready"}

    @router.get("/v1/cluster")
    async def cluster() -> Json:
        return {"replicas": list(map(_describe, await gateway.fleet.statuses(listing=True)))}

    @router.get("/metrics")
    async def metrics() -> Response:
        return Response(await gateway.scraper.text(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return router
