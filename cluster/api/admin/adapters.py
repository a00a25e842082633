"""Routes that list and change adapters: ours, and vLLM's load and unload."""

from typing import Annotated, Self

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import PlainTextResponse
from pydantic import Field, model_validator

from ....models.errors import RequestError
from ...errors import Denied
from ...names import name_fault, parse_model, unknown
from ...registry import rules
from ...registry.records import Record, Version
from ..gateway import Gateway
from ..middleware.auth import caller, tenant
from ..openai.replies import Json
from .changes import ChangeBody, read_change, require_known_query
from .uploads import MAX_NOTE_LENGTH, Options, receiving

_SHOWN = {"digest", "bytes", "features", "warnings", "source", "commit", "created", "note"}


class Steering(ChangeBody):
    version: int | None = Field(None, ge=1)
    rollback: bool = False
    rollback_to: int | None = Field(None, ge=1)
    pinned: bool | None = None
    min_replicas: int | None = Field(None, ge=0, le=10_000)

    @model_validator(mode="after")
    def _check(self) -> Self:
        targets = [name for name in ("version", "rollback", "rollback_to") if getattr(self, name)]
        if len(targets) > 1:
            raise RequestError(f"Set either {targets[0]} or {targets[1]}.", targets[1])
        if not (targets or self.places):
            raise RequestError(
                "The body must set version, rollback, rollback_to, pinned or min_replicas."
            )
        return self

    @property
    def places(self) -> bool:
        return self.pinned is not None or self.min_replicas is not None

    def rule(self) -> rules.Steering:
        rollback = self.rollback or self.rollback_to is not None
        version = self.version or self.rollback_to
        return rules.Steering(version, rollback, self.pinned, self.min_replicas)


class Unload(ChangeBody):
    """Beside `lora_name`, it takes what vLLM's clients send, which changes nothing here."""

    lora_name: str
    lora_int_id: int | None = None
    lora_path: str | None = None


class Load(ChangeBody):
    """The last two fields are hints from vLLM's clients. The adapter's own files tell both."""

    lora_name: str
    lora_path: str = Field(min_length=1)
    load_inplace: bool = False
    base_model_name: str | None = None
    is_3d_lora_weight: bool | None = None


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

    async def describe_history(record: Record) -> Json:
        if record.active is None:
            raise unknown(record.name)
        versions = [
            _describe_version(Version(record.name, number, content))
            | {"staged": number in record.staged}
            for number, content in sorted(record.versions.items())
        ]
        return _describe(record.active) | {
            "versions": versions,
            "rollback_version": record.rollback_target,
            "last_load_error": await registry.load_error(record),
        }

    @router.put("/v1/adapters/{name:path}")
    async def put_adapter(
        name: str,
        request: Request,
        response: Response,
        activate: bool | None = None,
        note: Annotated[str | None, Query(max_length=MAX_NOTE_LENGTH)] = None,
    ) -> Json:
        require_valid(caller(request).require_change(name))
        require_known_query(request, "activate", "note")
        in_query = Options(activate=activate, note=note)
        async with receiving(request, caller(request).sources, catalog.staging) as (fetch, in_body):
            options = in_query.joined(in_body)
            mode: rules.Mode = "stage" if options.activate is False else "activate"
            registration = await catalog.register(
                name, fetch, mode, options.note, tenant(request.scope)
            )
        assert registration is not None
        response.status_code = 201 if registration.change.created else 200
        return _describe(registration.version) | {"dropped": registration.change.dropped}

    @router.get("/v1/adapters/{name:path}")
    async def show_adapter(name: str, request: Request) -> Json:
        return await describe_history(await registry.record(caller(request).require_use(name)))

    @router.patch("/v1/adapters/{name:path}")
    async def change_adapter(name: str, request: Request) -> Json:
        caller(request).require_change(name)
        body = await read_change(request, Steering)
        if body.places and not caller(request).admin:
            raise Denied("pinned and min_replicas need the admin key, since all share the slots.")
        return await describe_history(await catalog.steer(name, body.rule()))

    @router.delete("/v1/adapters/{name:path}")
    async def delete_adapter(name: str, request: Request) -> Json:
        if (parsed := parse_model(caller(request).require_change(name))) is None:
            raise unknown(name)
        await read_change(request, ChangeBody)
        await catalog.delete(*parsed)
        return {"name": parsed[0], "deleted": True} | ({"version": parsed[1]} if parsed[1] else {})

    @router.post("/v1/load_lora_adapter")
    async def load_adapter(request: Request) -> Response:
        body = await read_change(request, Load)
        require_valid(name := caller(request).require_change(body.lora_name))
        mode: rules.Mode = "activate" if body.load_inplace else "create"
        fetch = caller(request).sources.fetch(body.lora_path, bare_hub_names=True)
        registration = await catalog.register(name, fetch, mode, tenant=tenant(request.scope))
        if registration is None:
            message = (
                f'The adapter "{name}" has already been loaded. Set load_inplace to replace it.'
            )
            raise RequestError(message, "lora_name")
        warnings = (f"\nWarning: {text}" for text in registration.version.content.warnings)
        success = f"Success: LoRA adapter '{name}' added successfully."
        return PlainTextResponse(success + "".join(warnings))

    @router.post("/v1/unload_lora_adapter")
    async def unload_adapter(request: Request) -> Response:
        name = caller(request).require_change((await read_change(request, Unload)).lora_name)
        if name_fault(name, ""):
            raise unknown(name)
        await catalog.delete(name)
        return PlainTextResponse(f"Success: LoRA adapter '{name}' removed successfully.")

    return router
