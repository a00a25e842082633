"""The `x-request-id` header of each request and its reply: the caller's own, or a new one."""

import uuid

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ...names import shorten

_HEADER = b"x-request-id"


def _given(scope: Scope) -> bytes:
    return next((value for name, value in scope["headers"] if name == _HEADER), b"")


def request_id(scope: Scope) -> str:
    """A request's id, as the log shows it."""
    return shorten(_given(scope).decode(errors="backslashreplace"))


def with_request_ids(api: ASGIApp) -> ASGIApp:
    """Give every request an id, and repeat it in the reply, as Ray Serve's proxy would."""

    async def call(scope: Scope, receive: Receive, send: Send) -> None:
        header = _HEADER, _given(scope) or str(uuid.uuid4()).encode()

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], header]
            await send(message)

        scope["headers"] = [header, *scope["headers"]]
        await api(scope, receive, send_with_id)

    return call
