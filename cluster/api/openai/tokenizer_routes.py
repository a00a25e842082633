"""vLLM's tokenizer routes: `/tokenize`, `/detokenize` and `/tokenizer_info`."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Self

from fastapi import Request, Response
from pydantic import Field, model_validator

from ....models.errors import RequestError
from ....models.limits import LIMITS
from ....worker.engine.request import AdapterRef
from ....worker.frontend.job import Job
from ....worker.frontend.tokenizer_calls import Describe, Detokenize, Question, Tokenize
from ..bodies import Body, body_limit, read_body
from ..gateway import Gateway
from ..headers import reply_headers
from ..middleware.auth import caller, tenant
from ..middleware.memory_limit import request_memory
from ..routes import INFERENCE_FAULTS, Access, Route, Router
from ..shapes import to_json
from . import shapes
from .chats import ChatFields, Message


class TokenizeRequest(ChatFields):
    """A request for the tokens of either a `prompt` or `messages`."""

    unserved = dict.fromkeys(("chat_template", "mm_processor_kwargs", "media_io_kwargs"), ("", {}))

    model: str | None = Field(None, description="By default, the base.")
    prompt: str | None = None
    messages: list[Message] = Field([], max_length=LIMITS.request.messages, fail_fast=True)
    add_special_tokens: bool = Field(False, description="For a `prompt`, the default is true.")
    return_token_strs: bool = False

    @model_validator(mode="after")
    def _require_one_form(self) -> Self:
        if (self.prompt is None) != bool(self.messages):
            raise RequestError("The body must have either a prompt or messages.", "prompt")
        if "add_special_tokens" not in self.model_fields_set:
            self.add_special_tokens = self.prompt is not None
        return self

    def job(self, adapter: AdapterRef | None, tenant: str, media: tuple[bytes, ...]) -> Job:
        """The job whose prompt is to be tokenized."""
        return Job(
            (self.chat() if self.prompt is None else self.prompt,),
            adapter=adapter,
            media=media,
            add_special_tokens=self.add_special_tokens,
            tenant=tenant,
        )


class DetokenizeRequest(Body):
    """A request for the text of token ids."""

    model: str | None = Field(None, description="By default, the base.")
    tokens: list[int] = Field(max_length=LIMITS.request.text_tokens, fail_fast=True)


def routes(gateway: Gateway) -> Router:
    """Build the tokenizer routes.

    Each calls a replica, since only replicas open an adapter's tokenizer.
    """
    router, settings = Router("Inference"), gateway.settings

    @asynccontextmanager
    async def asking(
        request: Request, model: str | None
    ) -> AsyncIterator[tuple[AdapterRef | None, Callable[[Question], Awaitable[Response]]]]:
        """Resolve `model` and admit the request to the queue.

        Yields the adapter, and a function that sends a tokenizer call to a replica and returns the
        HTTP response.
        """
        name, warnings = settings.base_name if model is None else model, list[str]()

        async def ask(question: Question) -> Response:
            replica, value = await gateway.replicas.ask(question)
            headers = reply_headers(adapter, replica, warnings)
            return Response(to_json(value), headers=headers, media_type="application/json")

        name, who = caller(request).require_use(name), tenant(request.scope)
        async with gateway.catalog.using(name, warnings.extend, who) as adapter:
            with gateway.admitted(who, adapter, 1):
                yield adapter, ask

    @router.add(
        Route(
            "POST",
            "/tokenize",
            "Text or chat to ids",
            Access.USE,
            INFERENCE_FAULTS,
            body=TokenizeRequest,
            example={"model": settings.base_name, "prompt": "Fish live in"},
            reply=shapes.Tokens,
        )
    )
    async def tokenize(request: Request) -> Response:
        body = await read_body(request, TokenizeRequest, body_limit(gateway.media))
        async with asking(request, body.model) as (adapter, ask):
            memory = request_memory(request).share
            media = await body.read_media(gateway.media, settings.media_host, memory)
            job = body.job(adapter, tenant(request.scope), media)
            return await ask(Tokenize(job, body.return_token_strs))

    @router.add(
        Route(
            "POST",
            "/detokenize",
            "Ids to text",
            Access.USE,
            INFERENCE_FAULTS,
            body=DetokenizeRequest,
            reply=shapes.Text,
        )
    )
    async def detokenize(request: Request) -> Response:
        body = await read_body(request, DetokenizeRequest)
        async with asking(request, body.model) as (adapter, ask):
            return await ask(Detokenize(adapter, body.tokens, tenant(request.scope)))

    @router.add(
        Route(
            "GET",
            "/tokenizer_info",
            "Describe a tokenizer",
            Access.USE,
            INFERENCE_FAULTS,
            reply=shapes.TokenizerInfo,
        )
    )
    async def tokenizer_info(request: Request, model: str | None = None) -> Response:
        async with asking(request, model) as (adapter, ask):
            return await ask(Describe(adapter, tenant(request.scope)))

    return router
