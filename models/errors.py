"""The errors for faults in a user's input. Each message is written for that user."""

from collections.abc import Iterator
from contextlib import contextmanager


class ModelError(ValueError):
    """The base model cannot be served."""


class AdapterError(ValueError):
    """An adapter is refused."""


class AdapterTooLarge(AdapterError):
    """An adapter is refused only for its size."""


class RequestError(ValueError):
    """A request is invalid, and cannot be answered unless the caller changes it."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        """The request's field that is at fault, if one is."""


class AdapterAbsent(AdapterError):
    """A source is missing, or lacks an adapter's config or weights file.

    At a start, an adapter that was already registered from that source then stays as it is.
    """


@contextmanager
def refusing(name: str) -> Iterator[None]:
    """Put the adapter's name in front of the reason of any AdapterError raised within."""
    try:
        yield
    except AdapterError as cause:
        raise type(cause)(f'Adapter "{name}" is refused. {cause}') from cause
