"""Failures that the cluster reports to callers and operators."""

from pydantic import ValidationError

from ..models.errors import AdapterAbsent


class StartError(RuntimeError):
    """The server cannot start. The message is the one sentence that the operator sees."""


class CommandError(RuntimeError):
    """A call from the command line to a server failed."""


class NotFound(LookupError):
    pass


class Unauthorized(ValueError):
    pass


class Denied(ValueError):
    """The key is good, but not for that."""


class Forbidden(ValueError):
    """A source that the caller may not name."""


class Conflict(ValueError):
    """The adapter's present state does not allow the change."""


class NoRoomToPin(Conflict):
    pass


class TooLarge(ValueError):
    pass


class TooSlow(RuntimeError):
    """A caller sends or reads too slowly."""


class Unavailable(RuntimeError):
    """A part of the cluster is down, and the same call may work later."""


class StoreUnavailable(Unavailable):
    pass


class SourceMissing(AdapterAbsent):
    """There is nothing at that place."""


def reason(error: OSError) -> str:
    """The cause, to end a sentence with."""
    return (error.strerror or str(error) or type(error).__name__).rstrip(".")


def first_fault(error: ValidationError) -> tuple[str, str]:
    """Its field, if it has one, and its message."""
    fault = error.errors()[0]
    return "".join(map(str, fault["loc"][:1])), fault["msg"].removeprefix("Value error, ")
