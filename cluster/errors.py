"""Failures that the cluster reports to callers and operators."""

from ..models.errors import AdapterError


class StartError(RuntimeError):
    """The server cannot start. The message is the one sentence that the operator sees."""


class NotFound(LookupError):
    pass


class Forbidden(ValueError):
    pass


class Conflict(ValueError):
    pass


class TooLarge(ValueError):
    pass


class Unavailable(RuntimeError):
    """A part of the cluster is down, and the same call may work later."""


class SourceMissing(AdapterError):
    """There is no adapter at that place."""
