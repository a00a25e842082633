"""The OpenAPI page, made from each route's declaration.

Handlers read their own bodies, so FastAPI knows only their parameters. The rest is added here.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, get_type_hints

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from fastapi.routing import APIRoute
from pydantic import TypeAdapter
from starlette.routing import BaseRoute

from .routes import Access, Route

Json = dict[str, Any]
SchemaOf = Callable[[type], Json]
"""A function that returns the `$ref` to a type's schema in the OpenAPI document."""

_FAULTS = {
    400: "An invalid request, or a refused adapter.",
    401: "The key is missing or wrong.",
    403: "This key may not do that, or the source is outside the adapter roots.",
    404: "An unknown model, adapter or version.",
    408: "The body arrives too slowly.",
    409: "The version is active, there is none to roll back to, or a pin has no room.",
    413: "The body or the adapter is past a limit.",
    429: "A queue or a tenant's limit is full. Has `Retry-After`.",
    500: "The adapter's files are damaged, or its numbers overflow.",
    503: "A part of the cluster cannot be reached. Has `Retry-After`.",
}
_KEY = {"type": "http", "scheme": "bearer", "description": "Needed if the server has keys."}


def install_openapi(api: FastAPI, table: Sequence[tuple[BaseRoute, Route]]) -> None:
    """Replace FastAPI's OpenAPI document with one that is made from the `Route` declarations.

    `table` pairs each FastAPI route with its declaration.
    """
    listed = [(served, route) for served, route in table if isinstance(served, APIRoute)]
    api.openapi = cache(lambda: _document(api, listed))  # type: ignore[method-assign]


def _document(api: FastAPI, listed: Sequence[tuple[APIRoute, Route]]) -> Json:
    # All schemas are made in one call, so that two types of one name get different references.
    types = dict.fromkeys(kind for served, route in listed for kind in _types(served, route))
    references, schemas = TypeAdapter.json_schemas(
        [(kind, "validation", TypeAdapter(kind)) for kind in types],
        ref_template="#/components/schemas/{model}",
    )

    def schema_of(kind: type) -> Json:
        return references[kind, "validation"]

    document = get_openapi(title=api.title, version=api.version, routes=api.routes)
    document["components"] = {"schemas": schemas["$defs"], "securitySchemes": {"key": _KEY}}
    for served, route in listed:
        operation = document["paths"][served.path_format][route.method.lower()]
        operation["summary"] = route.summary
        operation["security"] = [] if route.access is Access.OPEN else [{"key": []}]
        operation["responses"] = _successes(served, route, schema_of) | _faults(route, schema_of)
        if route.body:
            content = _request_content(route, schema_of(route.body))
            operation["requestBody"] = {"required": True, "content": content}
    return document


def _types(served: APIRoute, route: Route) -> Iterator[type]:
    """Every type that a route's part of the page refers to."""
    return filter(None, (route.body, _reply_type(served, route), route.event, _error_type(route)))


def _reply_type(served: APIRoute, route: Route) -> type | None:
    """The type of a route's JSON reply, or None if the reply is plain text.

    The type comes from `Route.reply`, or else from the handler's return annotation.
    """
    return route.reply or served.response_model


def _error_type(route: Route) -> type:
    shape: type = get_type_hints(route.error_body)["return"]
    return shape


def _request_content(route: Route, schema: Json) -> Json:
    as_json = {"schema": schema}
    if route.example:
        as_json["example"] = dict(route.example)
    as_file = {"schema": {"type": "string", "format": "binary"}}
    return {"application/json": as_json} | dict.fromkeys(route.uploads, as_file)


def _successes(served: APIRoute, route: Route, schema_of: SchemaOf) -> Json:
    content: Json = {"text/plain": {"schema": {"type": "string"}}}
    if reply := _reply_type(served, route):
        content = {"application/json": {"schema": schema_of(reply)}}
    if route.event:
        content["text/event-stream"] = {}
    return {
        str(status): {"description": meaning, "content": content}
        for status, meaning in route.successes.items()
    }


def _faults(route: Route, schema_of: SchemaOf) -> Json:
    statuses = set(route.faults)
    if route.access is not Access.OPEN:
        statuses |= {401, 429}
    content = {"application/json": {"schema": schema_of(_error_type(route))}}
    return {
        str(status): {"description": _FAULTS[status], "content": content}
        for status in sorted(statuses)
    }
