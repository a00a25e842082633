"""Routes that list and change adapters: ours, and vLLM's load and unload."""

import asyncio
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import PlainTextResponse
from pydantic import Field

from ...models.errors import RequestError
from ..catalog import refusing, unknown
from ..gateway import Gateway
from ..names import name_fault
from ..registry import Mode, Version
from .bodies import Body, read_body
from .replies import Json


class Source(Body):
    source: str = Field(min_length=1)


class Change(Body, extra="forbid"):
    version: int = Field(ge=1)


class Unload(Body):
    lora_name: str


class Load(Unload):
    lora_path: str = Field(min_length=1)
    load_inplace: bool = False


def _describe(version: Version) -> Json:
    content = version.content.model_dump(exclude={"vocab_size"})
    return {"name": version.name, "version": version.number, **content}


def routes(gateway: Gateway) -> APIRouter:
    router, catalog, registry = APIRouter(), gateway.catalog, gateway.catalog.registry

    async def register(name: str, source: str, mode: Mode) -> tuple[Version, bool]:
        if fault := name_fault(name, gateway.settings.base_name):
            raise RequestError(fault, "name")
        with refusing(name):
            files = await asyncio.to_thread(gateway.roots.files, source)
            return await catalog.register(name, files, mode)

    @router.get("/v1/adapters")
    async def list_adapters(
        limit: Annotated[int, Query(ge=1, le=1000)] = 100, after: str = ""
    ) -> Json:
        versions, more_after = await registry.page(after, limit)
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
        source = (await read_body(request, Source)).source
        version, created = await register(name, source, "activate" if activate else "stage")
        response.status_code = 201 if created else 200
        return _describe(version)

    @router.get("/v1/adapters/{name:path}")
    async def show_adapter(name: str) -> Json:
        if (history := await registry.history(name)) is None:
            raise unknown(name)
        versions = list(map(_describe, history.versions))
        return _describe(history.active) | {
            "versions": versions,
            "last_load_error": history.load_error,
        }

    @router.patch("/v1/adapters/{name:path}")
    async def change_adapter(name: str, request: Request) -> Json:
        number = (await read_body(request, Change)).version
        if not await registry.activate(name, number):
            raise unknown(f"{name}@{number}")
        return await show_adapter(name)

    @router.delete("/v1/adapters/{name:path}")
    async def delete_adapter(name: str) -> Json:
        await catalog.delete(name)
        return {"name": name, "deleted": True}

    @router.post("/v1/load_lora_adapter")
    async def load_adapter(request: Request) -> Response:
        body = await read_body(request, Load)
        await register(
            body.lora_name, body.lora_path, "activate" if body.load_inplace else "create"
        )
        return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' added successfully.")

    @router.post("/v1/unload_lora_adapter")
    async def unload_adapter(request: Request) -> Response:
        name = (await read_body(request, Unload)).lora_name
        await catalog.delete(name)
        return PlainTextResponse(f"Success: LoRA adapter '{name}' removed successfully.")

    return router
