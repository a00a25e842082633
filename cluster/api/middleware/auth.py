"""Lets a request in by its key, before its body is read. A route is closed unless named here."""

import base64
from collections import Counter
from contextlib import suppress

from fastapi import FastAPI, Request
from starlette.routing import get_route_path  # type: ignore[attr-defined]
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ....worker.engine.request import Overloaded
from ...errors import Unauthorized
from ...metrics.request_log import RequestRecord, log_request
from ..callers import Caller
from ..errors import describe
from ..gateway import Gateway
from .request_id import request_id

_PROBES = {"/health", "/ready"}
_NAMING_ALL = {"/metrics", "/v1/cluster"}
_CHANGING = {"/v1/load_lora_adapter", "/v1/unload_lora_adapter"}
_GENERATING = {"/v1/completions", "/v1/chat/completions"}
_PAGES = {"/docs", "/redoc", "/openapi.json"}
_CALLER = "lorafleet.caller"


def caller(request: Request) -> Caller:
    found: Caller = request.scope[_CALLER]
    return found


def is_known(request: Request) -> bool:
    """Whether the caller of an open route has a key, or needs none."""
    return _CALLER in request.scope


def tenant(scope: Scope) -> str:
    """Whose share the request takes. All callers that are no tenant count as one."""
    who: Caller | None = scope.get(_CALLER)
    return (who.tenant if who else None) or ""


def changes_adapters(method: str | None, path: str) -> bool:
    return method not in ("GET", "HEAD", "OPTIONS", "POST") or path in _CHANGING


def install_access(api: FastAPI, gateway: Gateway) -> None:
    api.add_middleware(_Door, gateway)


class _Door:
    def __init__(self, app: ASGIApp, gateway: Gateway) -> None:
        self._app, self._keys, self._counts = app, gateway.keys, gateway.counts
        self._requests = Counter[str]()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or (path := get_route_path(scope)) in _PROBES:
            return await self._app(scope, receive, send)
        who = self._keys.find(key := _key(scope, path))
        if path == "/metrics" and not (who or key or self._keys.has_tenants):
            return await self._app(scope, receive, send)  # It names no adapter to a stranger.
        try:
            who = scope[_CALLER] = self._admitted(who, scope.get("method"), path)
        except (Unauthorized, Overloaded) as error:
            return await self._refuse(error, who, scope, receive, send)
        if who.tenant is None:
            return await self._app(scope, receive, send)
        await self._counted(who.tenant, scope, receive, send)

    def _admitted(self, who: Caller | None, method: str | None, path: str) -> Caller:
        if who is None:
            raise Unauthorized("The key is missing or wrong; send `Authorization: Bearer KEY`.")
        if path in _NAMING_ALL and self._keys.has_tenants and not who.admin:
            raise Unauthorized(f"{path} needs the admin key.")
        # A tenant's answer depends on the name.
        if changes_adapters(method, path) and not (who.changes or who.tenant):
            raise Unauthorized("Changing adapters needs the admin key.")
        if who.tenant and who.max_requests and self._requests[who.tenant] >= who.max_requests:
            raise Overloaded(f"This tenant is at its limit of {who.max_requests} open requests.")
        return who

    async def _counted(self, name: str, scope: Scope, receive: Receive, send: Send) -> None:
        held = 1

        def release() -> None:
            nonlocal held
            self._requests[name] -= held
            held = 0

        async def releasing(message: Message) -> None:
            # First, so that whoever has the whole answer may ask again at once.
            if message["type"] == "http.response.body" and not message.get("more_body"):
                release()
            await send(message)

        self._requests[name] += held
        try:
            await self._app(scope, receive, releasing)
        finally:
            release()

    async def _refuse(
        self, error: Exception, who: Caller | None, scope: Scope, receive: Receive, send: Send
    ) -> None:
        failure, path = describe(error), get_route_path(scope)
        if path in _GENERATING:
            receipt = RequestRecord(
                request_id(scope), outcome="client_error", status=failure.status
            )
            receipt.tenant = who.tenant if who else None
            self._counts.request(receipt)
            log_request(receipt)
        response = failure.response()
        if failure.status == 401:
            challenge = 'Basic realm="lorafleet"' if path in _PAGES else "Bearer"
            response.headers["www-authenticate"] = challenge
        await response(scope, receive, send)


def _key(scope: Scope, path: str) -> bytes:
    header: bytes = next((v for name, v in scope["headers"] if name == b"authorization"), b"")
    scheme, _, key = header.partition(b" ")
    # A browser can give only a password, and then sends it unasked. So it opens only the docs.
    if scheme.lower() == b"basic" and path in _PAGES:
        with suppress(ValueError):
            return base64.b64decode(key).partition(b":")[2]
    return key.strip() if scheme.lower() == b"bearer" else b""
