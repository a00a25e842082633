"""Every failure as an HTTP status and OpenAI's error body."""

import json
import logging
from typing import Any, NamedTuple

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from redis import RedisError
from starlette.exceptions import HTTPException

from ...models.errors import AdapterError, AdapterTooLarge, RequestError
from ...worker.engine.request import GenerationError, Overloaded, StoreUnreachable
from ..errors import (
    Conflict,
    Denied,
    Forbidden,
    NoRoomToPin,
    NotFound,
    StoreUnavailable,
    TooLarge,
    TooSlow,
    Unauthorized,
    Unavailable,
)

logger = logging.getLogger(__name__)

_INVALID, _SERVER = "invalid_request_error", "server_error"
# The first class that fits gives the status, the type and the code.
_KINDS: dict[type[Exception], tuple[int, str, str | None]] = {
    RequestError: (400, _INVALID, None),
    AdapterTooLarge: (413, _INVALID, "too_large"),
    AdapterError: (400, _INVALID, "adapter_refused"),
    Unauthorized: (401, "authentication_error", "invalid_api_key"),
    Denied: (403, "permission_error", "permission_denied"),
    Forbidden: (403, "permission_error", "source_forbidden"),
    NotFound: (404, _INVALID, "model_not_found"),
    TooSlow: (408, _INVALID, "too_slow"),
    NoRoomToPin: (409, _INVALID, "no_room_to_pin"),
    Conflict: (409, _INVALID, "version_conflict"),
    TooLarge: (413, _INVALID, "too_large"),
    Overloaded: (429, "rate_limit_error", "overloaded"),
    StoreUnavailable: (503, _SERVER, "store_unavailable"),
    Unavailable: (503, _SERVER, "unavailable"),
    RedisError: (503, _SERVER, "registry_unavailable"),
    StoreUnreachable: (503, _SERVER, "store_unavailable"),
    GenerationError: (500, _SERVER, "generation_failed"),
    OSError: (500, _SERVER, "storage_failed"),
}


class Failure(NamedTuple):
    status: int
    body: dict[str, Any]

    def response(self) -> Response:
        headers = {"retry-after": "1"} if self.status in (429, 503) else None
        # Escaped to ASCII, since a message may quote text that is not valid Unicode.
        return Response(json.dumps(self.body), self.status, headers, "application/json")


def describe(error: Exception) -> Failure:
    if isinstance(error, RequestValidationError):
        fault = error.errors()[0]
        error = RequestError(f"{fault['loc'][-1]}: {fault['msg']}.", str(fault["loc"][-1]))
    message = (
        f"The registry is unavailable: {error}" if isinstance(error, RedisError) else str(error)
    )
    known = next((kind for cause, kind in _KINDS.items() if isinstance(error, cause)), None)
    if isinstance(error, HTTPException):
        message, known = error.detail, (error.status_code, _INVALID, None)
    if known is None:
        logger.error("A request failed unexpectedly.", exc_info=error)
        message, known = "Internal error; the server's log has the details.", (500, _SERVER, None)
    status, kind, code = known
    param = error.param if isinstance(error, RequestError) else None
    return Failure(
        status, {"error": {"message": message, "type": kind, "param": param, "code": code}}
    )


def install_error_handlers(api: FastAPI) -> None:
    async def handle(_: Request, error: Exception) -> Response:
        return describe(error).response()

    for kind in (*_KINDS, RequestValidationError, HTTPException, Exception):
        api.add_exception_handler(kind, handle)
