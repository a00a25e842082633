"""Faults in what a user gave us. Their messages are written for that user."""

from collections.abc import Iterator
from contextlib import contextmanager


class ModelError(ValueError):
    """The base model cannot be served."""


class AdapterError(ValueError):
    """An adapter is refused."""


class AdapterTooLarge(AdapterError):
    """An adapter is refused only for its size."""


class RequestError(ValueError):
    """A request cannot be answered as it stands."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class AdapterAbsent(AdapterError):
    """The place holds no adapter, as opposed to a bad one."""


@contextmanager
def refusing(name: str) -> Iterator[None]:
    """Put the adapter's name in front of the reason."""
    try:
        yield
    except AdapterError as cause:
        raise type(cause)(f'Adapter "{name}" is refused. {cause}') from cause
