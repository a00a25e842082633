"""OpenAI's routes: completions, chats and the list of models."""

import asyncio

from fastapi import Request, Response

from ...registry.records import Version
from ..gateway import Gateway
from ..inference import add_inference_route
from ..middleware.auth import caller
from ..middleware.memory_limit import request_memory
from ..routes import LOOKUP_FAULTS, Access, Route, Router
from ..shapes import to_json
from .replies import ChatTranslator, CompletionTranslator
from .shapes import Card, Cards

_COPIES = 2
"""The number of copies of a list of models in memory before it is sent: in parts, and whole."""


def routes(gateway: Gateway) -> Router:
    router, base_name = Router("Inference"), gateway.settings.base_name

    example = {"model": base_name, "prompt": "Fish live in"}
    add_inference_route(
        router, gateway, "/v1/completions", "Continue prompts", CompletionTranslator, example
    )
    question = {"role": "user", "content": "Where do fish live?"}
    chat_example = {"model": base_name, "messages": [question], "max_tokens": 32}
    add_inference_route(
        router, gateway, "/v1/chat/completions", "Answer a chat", ChatTranslator, chat_example
    )

    def card(name: str, version: Version | None) -> Card:
        return {
            "id": name,
            "object": "model",
            "created": version.content.created if version else gateway.started,
            "owned_by": "lorafleet",
            "root": version.content.source if version else gateway.settings.model,
            "parent": base_name if version else None,
            "max_model_len": gateway.plan().max_model_len,
            "task": version.content.task if version else "generate",
        }

    @router.add(
        Route(
            "GET", "/v1/models", "List the base and its adapters", Access.USE, (503,), reply=Cards
        )
    )
    async def list_models(request: Request) -> Response:
        registry, prefixes = gateway.catalog.registry, caller(request).uses
        memory = request_memory(request).share
        parts = [b'{"object":"list","data":[', to_json(card(base_name, None)).encode()]
        async for versions, _ in registry.pages("", None, prefixes):
            if versions:
                cards = to_json([card(version.name, version) for version in versions])
                memory.take(_COPIES * len(cards))
                parts.append(f",{cards[1:-1]}".encode())
        body = await asyncio.to_thread(b"".join, [*parts, b"]}"])  # A long join frees the GIL.
        return Response(body, media_type="application/json")

    @router.add(
        Route("GET", "/v1/models/{model:path}", "Show one model", Access.USE, LOOKUP_FAULTS)
    )
    async def show_model(model: str, request: Request) -> Card:
        return card(model, await gateway.catalog.resolve(caller(request).require_use(model)))

    return router
