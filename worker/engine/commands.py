"""What the front end may tell an engine to do. Commands are plain data, so they can be pickled."""

from collections.abc import Collection
from dataclasses import dataclass

from .request import AdapterRef, Request


@dataclass(frozen=True)
class AddRequests:
    """A command to queue requests that have passed `Engine.check`. All arrive in the same step."""

    requests: tuple[Request, ...]


@dataclass(frozen=True)
class AbortRequests:
    """A command to end requests early. Requests that have already ended are ignored."""

    request_ids: tuple[int, ...]


@dataclass(frozen=True)
class PreloadAdapter:
    """A command to load an adapter into the host cache before any request asks for it."""

    adapter: AdapterRef


@dataclass(frozen=True)
class ForgetAdapter:
    """A command to free an adapter's memory and cached pages, once its requests have ended."""

    digest: str


@dataclass(frozen=True)
class ApplyPlacement:
    """A command that sets which adapters are protected from eviction once they are loaded."""

    pinned: Collection[str]
    """The digests of the adapters that stay in slots."""
    kept: Collection[str]
    """The digests of the adapters that stay in the host cache."""


Command = AddRequests | AbortRequests | PreloadAdapter | ForgetAdapter | ApplyPlacement
