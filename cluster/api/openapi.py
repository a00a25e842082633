"""The OpenAPI page. The routes read their own bodies, so FastAPI knows only their parameters."""

from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from . import shapes
from .admin.adapters import Load, Steering, Unload
from .admin.uploads import Source
from .openai.replies import Json
from .openai.requests import ChatRequest, CompletionRequest
from .openai.tokenizer_routes import DetokenizeRequest, TokenizeRequest

_REF = "#/components/schemas/{model}"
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
_KEYED = (401, 429)
_LOOKUP = (*_KEYED, 400, 404, 503)
_INFERENCE = (*_LOOKUP, 408, 413, 500)
_CHANGE = (*_INFERENCE, 403, 409)


class _Route(NamedTuple):
    summary: str
    reply: type[BaseModel] | None
    """None is plain text."""
    faults: tuple[int, ...]
    body: type[BaseModel] | None = None
    event: type[BaseModel] | None = None


_GROUPS: Mapping[str, Mapping[str, _Route]] = {
    "Inference": {
        "post /v1/completions": _Route(
            "Continue prompts", shapes.Completion, _INFERENCE, CompletionRequest, shapes.Completion
        ),
        "post /v1/chat/completions": _Route(
            "Answer a chat", shapes.ChatCompletion, _INFERENCE, ChatRequest, shapes.ChatChunk
        ),
        "get /v1/models": _Route("List the base and its adapters", shapes.Cards, (*_KEYED, 503)),
        "get /v1/models/{model}": _Route("Show one model", shapes.Card, _LOOKUP),
        "post /tokenize": _Route("Text or chat to ids", shapes.Tokens, _INFERENCE, TokenizeRequest),
        "post /detokenize": _Route("Ids to text", shapes.Text, _INFERENCE, DetokenizeRequest),
        "get /tokenizer_info": _Route("Describe a tokenizer", shapes.TokenizerInfo, _INFERENCE),
    },
    "Adapters": {
        "get /v1/adapters": _Route("List adapters", shapes.Adapters, (*_KEYED, 400, 503)),
        "put /v1/adapters/{name}": _Route(
            "Register a version", shapes.Registration, _CHANGE, Source
        ),
        "get /v1/adapters/{name}": _Route("Show an adapter", shapes.AdapterHistory, _LOOKUP),
        "patch /v1/adapters/{name}": _Route(
            "Activate, roll back or steer placement", shapes.AdapterHistory, _CHANGE, Steering
        ),
        "delete /v1/adapters/{name}": _Route(
            "Delete an adapter, or NAME@N", shapes.Deletion, _CHANGE
        ),
        "post /v1/load_lora_adapter": _Route("Register, as in vLLM", None, _CHANGE, Load),
        "post /v1/unload_lora_adapter": _Route("Delete, as in vLLM", None, _CHANGE, Unload),
    },
    "Operation": {
        "get /health": _Route("Whether the gateway is alive", shapes.Status, ()),
        "get /ready": _Route("Whether a replica can generate", shapes.Status, (429, 503)),
        "get /v1/cluster": _Route("Describe the replicas", shapes.Cluster, (*_KEYED, 503)),
        "get /metrics": _Route("Prometheus series; open unless there are tenants", None, _KEYED),
        "get /version": _Route("The release of lorafleet", shapes.Release, _KEYED),
        "get /ping": _Route("As /health, with a key", shapes.Status, _KEYED),
        "post /ping": _Route("As /health, with a key", shapes.Status, _KEYED),
    },
}


def install_openapi(api: FastAPI, base_name: str) -> None:
    vars(api)["openapi"] = cache(lambda: _document(api, base_name))


def _document(api: FastAPI, base_name: str) -> Json:
    document = get_openapi(title=api.title, version=api.version, routes=api.routes)
    routes = {key: (tag, each) for tag, group in _GROUPS.items() for key, each in group.items()}
    chat = {"messages": [{"role": "user", "content": "Where do fish live?"}], "max_tokens": 32}
    examples: Mapping[Any, Json] = {
        ChatRequest: {"model": base_name, **chat},
        CompletionRequest: {"model": base_name, "prompt": "Fish live in"},
        TokenizeRequest: {"model": base_name, "prompt": "Fish live in"},
    }
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            tag, route = routes[f"{method} {path}"]
            operation |= {"summary": route.summary, "tags": [tag], "responses": _responses(route)}
            operation["security"] = [{"key": []}] if 401 in route.faults else []
            if route.body:
                content = _json(route.body)
                if route.body in examples:
                    content["application/json"]["example"] = examples[route.body]
                operation["requestBody"] = {"required": True, "content": content}
    _add_uploads(document["paths"]["/v1/adapters/{name}"]["put"])
    used = [kind for _, r in routes.values() for kind in (r.reply, r.body, r.event) if kind]
    used.append(shapes.Error)
    _, schemas = models_json_schema([(kind, "validation") for kind in used], ref_template=_REF)
    key = {"type": "http", "scheme": "bearer", "description": "Needed if the server has keys."}
    document["components"] = {"schemas": schemas["$defs"], "securitySchemes": {"key": key}}
    return document


def _responses(route: _Route) -> Json:
    content = _json(route.reply) if route.reply else {"text/plain": {"schema": {"type": "string"}}}
    description = "The reply."
    if route.event:
        content["text/event-stream"] = {}
        description += (
            f" With `stream`, each event's data is a `{route.event.__name__}` or an `Error`, and "
            "the last is `[DONE]`."
        )
    faults = {
        str(status): {"description": _FAULTS[status], "content": _json(shapes.Error)}
        for status in sorted(route.faults)
    }
    return {"200": {"description": description, "content": content}, **faults}


def _add_uploads(operation: Json) -> None:
    archive = {"schema": {"type": "string", "format": "binary"}}
    kinds = ("application/zip", "application/x-tar")
    operation["requestBody"]["content"] |= dict.fromkeys(kinds, archive)
    responses = operation["responses"]
    responses["201"] = responses["200"] | {"description": "The name is new."}


def _json(kind: type[BaseModel]) -> Json:
    return {"application/json": {"schema": {"$ref": _REF.format(model=kind.__name__)}}}
