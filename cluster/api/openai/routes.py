"""OpenAI's routes."""

import json

from fastapi import APIRouter, Request, Response

from ...registry.records import Version
from ..gateway import Gateway
from ..generation import GenerationResponse
from ..middleware.auth import caller
from .replies import ChatReplies, CompletionReplies, Json
from .requests import ChatRequest, CompletionRequest


def routes(gateway: Gateway) -> APIRouter:
    router, base_name = APIRouter(), gateway.settings.base_name

    @router.post("/v1/completions")
    async def complete(request: Request) -> Response:
        return GenerationResponse(gateway, request, CompletionRequest, CompletionReplies)

    @router.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return GenerationResponse(gateway, request, ChatRequest, ChatReplies)

    def card(name: str, version: Version | None) -> Json:
        return {
            "id": name,
            "object": "model",
            "created": version.content.created if version else gateway.started,
            "owned_by": "lorafleet",
            "root": version.content.source if version else gateway.settings.model,
            "parent": base_name if version else None,
            "max_model_len": gateway.plan().max_model_len,
        }

    @router.get("/v1/models")
    async def list_models(request: Request) -> Response:
        cards = [json.dumps(card(base_name, None))]
        after: str | None = ""
        while after is not None:  # Encoded page by page, so that streams get their turns.
            versions, after = await gateway.catalog.registry.page(after, 1000, caller(request).uses)
            cards += (json.dumps(card(version.name, version)) for version in versions)
        body = f'{{"object": "list", "data": [{", ".join(cards)}]}}'
        return Response(body, media_type="application/json")

    @router.get("/v1/models/{model:path}")
    async def show_model(model: str, request: Request) -> Json:
        return card(model, await gateway.catalog.resolve(caller(request).require_use(model)))

    return router
