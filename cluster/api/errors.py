"""Maps exceptions to HTTP errors, and defines OpenAI's error body, which routes use by default."""

import logging
from typing import NamedTuple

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
from .shapes import Shape

logger = logging.getLogger(__name__)

_INVALID, _SERVER = "invalid_request_error", "server_error"
# The first class that an error is an instance of gives its status, its type and its code.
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
KNOWN_ERRORS = (*_KINDS, RequestValidationError, HTTPException)
"""The exceptions whose messages a caller may see. Any other is a fault of ours, and is logged."""


class Failure(NamedTuple):
    """A request's error, in a form that each protocol turns into its own error body."""

    status: int
    message: str
    type: str
    code: str | None = None
    param: str | None = None
    """The field of the request that is at fault."""


def describe(error: Exception) -> Failure:
    """The failure to report for an exception."""
    if isinstance(error, HTTPException):
        return Failure(error.status_code, error.detail, _INVALID)
    if isinstance(error, RequestValidationError):  # FastAPI's, about a query parameter.
        fault = error.errors()[0]
        name = str(fault["loc"][-1])
        return Failure(400, f"{name}: {fault['msg']}.", _INVALID, param=name)
    for cause, (status, kind, code) in _KINDS.items():
        if isinstance(error, cause):
            message = f"The registry is unavailable: {error}" if cause is RedisError else str(error)
            param = error.param if isinstance(error, RequestError) else None
            return Failure(status, message, kind, code, param)
    logger.error("A request failed unexpectedly.", exc_info=error)
    return Failure(500, "Internal error; the server's log has the details.", _SERVER)


class Fault(Shape):
    """What went wrong, and in which field of the request."""

    message: str
    type: str
    param: str | None
    code: str | None


class Error(Shape):
    """The body of an error, or the event that ends a stream which has failed."""

    error: Fault


def error_body(failure: Failure) -> Error:
    return {
        "error": {
            "message": failure.message,
            "type": failure.type,
            "param": failure.param,
            "code": failure.code,
        }
    }
