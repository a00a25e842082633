"""Routes that list and change adapters: ours, and vLLM's load and unload."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import PlainTextResponse
from pydantic import Field

from ...models.errors import RequestError
from ..adapters.records import Version
from ..adapters.registry import Mode
from ..errors import Denied
from ..names import name_fault, unknown
from .access import caller
from .bodies import Body, read_body
from .gateway import Gateway
from .replies import Json
from .uploads import receiving

_SHOWN = {"digest", "bytes", "features", "warnings", "source", "commit", "created"}


class Steering(Body, extra="forbid"):
    version: int | None = Field(None, ge=1)
    pinned: bool | None = None
    min_replicas: int | None = Field(None, ge=0, le=10_000)


class Unload(Body):
    lora_name: str


class Load(Unload):
    lora_path: str = Field(min_length=1)
    load_inplace: bool = False


def _describe_version(version: Version) -> Json:
    content = version.content.model_dump(include=_SHOWN)
    return {"name": version.name, "version": version.number, **content}


def _describe(version: Version) -> Json:
    steering = {"pinned": version.pinned, "min_replicas": version.min_replicas}
    return _describe_version(version) | steering


def routes(gateway: Gateway) -> APIRouter:
    router, catalog, registry = APIRouter(), gateway.catalog, gateway.catalog.registry

    def require_valid(name: str) -> None:
        if fault := name_fault(name, gateway.settings.base_name):
            raise RequestError(fault, "name")

    @router.get("/v1/adapters")
    async def list_adapters(
        request: Request, limit: Annotated[int, Query(ge=1, le=1000)] = 100, after: str = ""
    ) -> Json:
        versions, more_after = await registry.page(after, limit, caller(request).uses)
        return {
            "object": "list",
            "data": list(map(_describe, versions)),
            "has_more": more_after is not None,
            "last_id": more_after or (versions[-1].name if versions else None),
        }

    @router.put("/v1/adapters/{name:path}")
    async def put_adapter(
        name: str, request: Request, response: Response, activate: bool = True
    ) -> Json:
        require_valid(caller(request).require_change(name))
        async with receiving(request, caller(request).sources, catalog.staging) as fetch:
            change = await catalog.register(name, fetch, "activate" if activate else "stage")
        assert change is not None
        response.status_code = 201 if change.created else 200
        return _describe(change.version)

    @router.get("/v1/adapters/{name:path}")
    async def show_adapter(name: str, request: Request) -> Json:
        if (history := await registry.history(caller(request).require_use(name))) is None:
            raise unknown(name)
        versions = [
            _describe_version(each) | {"staged": each.number in history.staged}
            for each in history.versions
        ]
        return _describe(history.active) | {
            "versions": versions,
            "last_load_error": history.load_error,
        }

    @router.patch("/v1/adapters/{name:path}")
    async def change_adapter(name: str, request: Request) -> Json:
        caller(request).require_change(name)
        body = await read_body(request, Steering)
        if body.model_fields_set - {"version"} and not caller(request).admin:
            raise Denied("pinned and min_replicas need the admin key, since all share the slots.")
        if not body.model_fields_set:
            raise RequestError("The body must set version, pinned or min_replicas.")
        await catalog.steer(name, body.version, body.pinned, body.min_replicas)
        return await show_adapter(name, request)

    @router.delete("/v1/adapters/{name:path}")
    async def delete_adapter(name: str, request: Request) -> Json:
        await catalog.delete(caller(request).require_change(name))
        return {"name": name, "deleted": True}

    @router.post("/v1/load_lora_adapter")
    async def load_adapter(request: Request) -> Response:
        body = await read_body(request, Load)
        require_valid(name := caller(request).require_change(body.lora_name))
        mode: Mode = "activate" if body.load_inplace else "create"
        fetch = caller(request).sources.fetch(body.lora_path, bare_hub_names=True)
        if not await catalog.register(name, fetch, mode):
            message = (
                f'The adapter "{name}" has already been loaded. Set load_inplace to replace it.'
            )
            raise RequestError(message, "lora_name")
        return PlainTextResponse(f"Success: LoRA adapter '{name}' added successfully.")

    @router.post("/v1/unload_lora_adapter")
    async def unload_adapter(request: Request) -> Response:
        name = (await read_body(request, Unload)).lora_name
        await catalog.delete(caller(request).require_change(name))
        return PlainTextResponse(f"Success: LoRA adapter '{name}' removed successfully.")

    return router
