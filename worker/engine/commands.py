"""What the front end may tell an engine to do. Commands are plain data, so they can be pickled."""

from collections.abc import Collection
from dataclasses import dataclass

from .request import AdapterRef, Request


@dataclass(frozen=True)
class AddRequests:
    """Queue requests that have passed `Engine.check`. They arrive in the same step."""

    requests: tuple[Request, ...]


@dataclass(frozen=True)
class AbortRequests:
    """End requests early. Those that have already ended are ignored."""

    request_ids: tuple[int, ...]


@dataclass(frozen=True)
class PreloadAdapter:
    """Bring an adapter into the host cache before any request asks for it."""

    adapter: AdapterRef


@dataclass(frozen=True)
class ForgetAdapter:
    """Free an adapter's memory and cached pages, once its requests have ended."""

    digest: str


@dataclass(frozen=True)
class ApplyPlacement:
    """Say which adapters should stay, once they are loaded. Both are sets of digests."""

    pinned: Collection[str]
    """The adapters that stay in slots."""
    kept: Collection[str]
    """The adapters that stay in the host cache."""


Command = AddRequests | AbortRequests | PreloadAdapter | ForgetAdapter | ApplyPlacement
