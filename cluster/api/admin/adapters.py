"""Routes that list and change adapters: ours, and vLLM's load and unload."""

from typing import Annotated, Self

from fastapi import Query, Request, Response
from fastapi.responses import PlainTextResponse
from pydantic import Field, model_validator

from ....models.errors import RequestError
from ....models.limits import LIMITS
from ...errors import Denied
from ...names import name_fault, parse_model, unknown
from ...registry import rules
from ...registry.records import Record, Version
from ..gateway import Gateway
from ..middleware.auth import caller, tenant
from ..routes import INFERENCE_FAULTS, LOOKUP_FAULTS, Access, Route, Router
from ..shapes import to_json
from . import shapes
from .changes import ChangeBody, read_change, require_known_query
from .uploads import UPLOAD_TYPES, Options, Source, receiving

_ONE_ADAPTER = "/v1/adapters/{name:path}"
_CHANGE_FAULTS = (*INFERENCE_FAULTS, 403, 409)


class AdapterChange(ChangeBody):
    """Which version of an adapter is to be active, or where the adapter is to be held."""

    version: int | None = Field(None, ge=1)
    rollback: bool = False
    rollback_to: int | None = Field(None, ge=1)
    pinned: bool | None = None
    min_replicas: int | None = Field(None, ge=0, le=LIMITS.adapter.min_replicas)

    @model_validator(mode="after")
    def _check(self) -> Self:
        targets = [name for name in ("version", "rollback", "rollback_to") if getattr(self, name)]
        if len(targets) > 1:
            raise RequestError(f"Set either {targets[0]} or {targets[1]}.", targets[1])
        if not (targets or self.sets_placement):
            raise RequestError(
                "The body must set version, rollback, rollback_to, pinned or min_replicas."
            )
        return self

    @property
    def sets_placement(self) -> bool:
        return self.pinned is not None or self.min_replicas is not None

    def rule(self) -> rules.Patch:
        rollback = self.rollback or self.rollback_to is not None
        version = self.version or self.rollback_to
        return rules.Patch(version, rollback, self.pinned, self.min_replicas)


class Unload(ChangeBody):
    """vLLM's body for deleting an adapter. No field but `lora_name` changes anything here."""

    lora_name: str
    lora_int_id: int | None = None
    lora_path: str | None = None


class Load(ChangeBody):
    """vLLM's body for registering an adapter.

    `base_model_name` and `is_3d_lora_weight` are ignored, since the adapter's files tell both.
    """

    lora_name: str
    lora_path: str = Field(min_length=1)
    load_inplace: bool = False
    base_model_name: str | None = None
    is_3d_lora_weight: bool | None = None


def _describe_version(version: Version) -> shapes.Version:
    content = version.content
    return {
        "name": version.name,
        "version": version.number,
        "digest": content.digest,
        "bytes": content.bytes,
        "task": content.task,
        "features": list(content.features),
        "warnings": list(content.warnings),
        "source": content.source,
        "commit": content.commit,
        "created": content.created,
        "note": content.note,
    }


def _describe(version: Version) -> shapes.Adapter:
    return {
        **_describe_version(version),
        "pinned": version.pinned,
        "min_replicas": version.min_replicas,
    }


def routes(gateway: Gateway) -> Router:
    router = Router("Adapters")
    catalog, registry = gateway.catalog, gateway.catalog.registry

    def require_valid(name: str) -> None:
        if fault := name_fault(name, gateway.settings.base_name):
            raise RequestError(fault, "name")

    @router.add(
        Route("GET", "/v1/adapters", "List adapters", Access.USE, (400, 503), reply=shapes.Adapters)
    )
    async def list_adapters(
        request: Request,
        limit: Annotated[int, Query(ge=1, le=LIMITS.adapter.page_entries)] = 100,
        after: str = "",
    ) -> Response:
        parts, has_more, last_id = [], False, None
        async for versions, more_after in registry.pages(after, limit, caller(request).uses):
            has_more = more_after is not None
            if versions:
                parts.append(to_json(list(map(_describe, versions)))[1:-1])
                last_id = versions[-1].name
        ending = f'"has_more":{to_json(has_more)},"last_id":{to_json(last_id)}'
        body = f'{{"object":"list","data":[{",".join(parts)}],{ending}}}'
        return Response(body, media_type="application/json")

    async def describe_history(record: Record) -> shapes.AdapterHistory:
        if record.active is None:
            raise unknown(record.name)
        versions: list[shapes.KeptVersion] = []
        for number, content in sorted(record.versions.items()):
            described = _describe_version(Version(record.name, number, content))
            versions.append({**described, "staged": number in record.staged})
        return {
            **_describe(record.active),
            "versions": versions,
            "rollback_version": record.rollback_target,
            "last_load_error": await registry.load_error(record),
        }

    @router.add(Route("GET", _ONE_ADAPTER, "Show an adapter", Access.USE, LOOKUP_FAULTS))
    async def show_adapter(name: str, request: Request) -> shapes.AdapterHistory:
        return await describe_history(await registry.record(caller(request).require_use(name)))

    @router.add(
        Route(
            "PUT",
            _ONE_ADAPTER,
            "Register a version",
            Access.CHANGE,
            _CHANGE_FAULTS,
            body=Source,
            uploads=UPLOAD_TYPES,
            successes={200: "The name existed.", 201: "The name is new."},
        )
    )
    async def put_adapter(
        name: str,
        request: Request,
        response: Response,
        activate: bool | None = None,
        note: Annotated[str | None, Query(max_length=LIMITS.adapter.note_characters)] = None,
    ) -> shapes.Registration:
        require_valid(caller(request).require_change(name))
        require_known_query(request, "activate", "note")
        in_query = Options(activate=activate, note=note)
        async with receiving(request, catalog) as (fetch, in_body):
            options = in_query.joined(in_body)
            mode: rules.Mode = "stage" if options.activate is False else "activate"
            registration = await catalog.register(
                name, fetch, mode, options.note, tenant(request.scope), request.is_disconnected
            )
        assert registration is not None
        response.status_code = 201 if registration.change.created else 200
        return {**_describe(registration.version), "dropped": list(registration.change.dropped)}

    @router.add(
        Route(
            "PATCH",
            _ONE_ADAPTER,
            "Activate a version, roll back or set placement",
            Access.CHANGE,
            _CHANGE_FAULTS,
            body=AdapterChange,
        )
    )
    async def change_adapter(name: str, request: Request) -> shapes.AdapterHistory:
        caller(request).require_change(name)
        body = await read_change(request, AdapterChange)
        if body.sets_placement and not caller(request).admin:
            raise Denied("pinned and min_replicas need the admin key, since all share the slots.")
        return await describe_history(await catalog.patch(name, body.rule()))

    @router.add(
        Route("DELETE", _ONE_ADAPTER, "Delete an adapter, or NAME@N", Access.CHANGE, _CHANGE_FAULTS)
    )
    async def delete_adapter(name: str, request: Request) -> shapes.Deletion:
        parsed = parse_model(caller(request).require_change(name))
        if parsed is None:
            raise unknown(name)
        await read_change(request, ChangeBody)
        bare_name, number = parsed
        await catalog.delete(bare_name, number)
        if number:
            return {"name": bare_name, "deleted": True, "version": number}
        return {"name": bare_name, "deleted": True}

    @router.add(
        Route(
            "POST",
            "/v1/load_lora_adapter",
            "Register, as in vLLM",
            Access.CHANGE,
            _CHANGE_FAULTS,
            body=Load,
        )
    )
    async def load_adapter(request: Request) -> Response:
        body = await read_change(request, Load)
        name = caller(request).require_change(body.lora_name)
        require_valid(name)
        mode: rules.Mode = "activate" if body.load_inplace else "create"
        fetch = caller(request).sources.fetch(body.lora_path, bare_hub_names=True)
        registration = await catalog.register(
            name, fetch, mode, tenant=tenant(request.scope), has_hung_up=request.is_disconnected
        )
        if registration is None:
            message = (
                f'The adapter "{name}" has already been loaded. Set load_inplace to replace it.'
            )
            raise RequestError(message, "lora_name")
        warnings = (f"\nWarning: {text}" for text in registration.version.content.warnings)
        success = f"Success: LoRA adapter '{name}' added successfully."
        return PlainTextResponse(success + "".join(warnings))

    @router.add(
        Route(
            "POST",
            "/v1/unload_lora_adapter",
            "Delete, as in vLLM",
            Access.CHANGE,
            _CHANGE_FAULTS,
            body=Unload,
        )
    )
    async def unload_adapter(request: Request) -> Response:
        name = caller(request).require_change((await read_change(request, Unload)).lora_name)
        if name_fault(name, ""):
            raise unknown(name)
        await catalog.delete(name)
        return PlainTextResponse(f"Success: LoRA adapter '{name}' removed successfully.")

    return router
