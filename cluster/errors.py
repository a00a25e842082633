"""Failures that the cluster reports to callers and operators."""

from pydantic import ValidationError

from ..models.errors import AdapterAbsent


class StartError(RuntimeError):
    """The server cannot start. The message is the one sentence that the operator sees."""


class CommandError(RuntimeError):
    """A call from the command line to a server failed."""


class NotFound(LookupError):
    """The model, adapter or version that a caller named does not exist."""


class Unauthorized(ValueError):
    """The caller's key is missing or wrong, or the route needs the admin key."""


class Denied(ValueError):
    """The caller's key is valid, but does not allow this request."""


class Forbidden(ValueError):
    """The caller has named an adapter's source that it may not use."""


class Conflict(ValueError):
    """The adapter's present state does not allow the change."""


class NoRoomToPin(Conflict):
    """A pin would leave a replica no slot or memory for other adapters."""


class TooLarge(ValueError):
    """A request is over a limit of size."""


class TooSlow(RuntimeError):
    """A caller sends or reads too slowly."""


class Unavailable(RuntimeError):
    """A part of the cluster is down, and the same call may work later."""


class StoreUnavailable(Unavailable):
    """The store cannot be read or written at present."""


class SourceMissing(AdapterAbsent):
    """An adapter's source does not exist."""


def reason(error: OSError) -> str:
    """An OSError's message without its full stop, for use at the end of a sentence."""
    return (error.strerror or str(error) or type(error).__name__).rstrip(".")


def first_fault(error: ValidationError) -> tuple[str, str]:
    """The field name and the message of pydantic's first error.

    The name is empty if the error concerns several fields.
    """
    fault = error.errors()[0]
    return "".join(map(str, fault["loc"][:1])), fault["msg"].removeprefix("Value error, ")
