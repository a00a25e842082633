"""The caller behind a key, and the adapter names that the caller may use and change."""

from dataclasses import dataclass

from ..adapters.sources import Sources
from ..errors import Denied
from ..names import EVERY_NAME, shorten, unknown


@dataclass(frozen=True)
class Caller:
    """The rights of one key."""

    base_name: str
    sources: Sources
    """The places from which the caller may register adapters."""
    uses: tuple[str, ...] = EVERY_NAME
    """The prefixes of the names that the caller may use. They include those of `changes`."""
    changes: tuple[str, ...] = ()
    """The prefixes of the names that the caller may register, change and delete."""
    admin: bool = False
    """Whether the caller may see the whole cluster, and set `pinned` and `min_replicas`."""
    tenant: str | None = None
    max_requests: int | None = None
    """The limit on the tenant's open requests. At that many, requests with this key are refused."""

    def require_use(self, model: str) -> str:
        """Return `model` if the caller may use it, and else raise NotFound, as if it were unknown.

        Call this before any lookup, so that not even the response time reveals that a name exists.
        """
        if model != self.base_name and not model.startswith(self.uses):
            raise unknown(model)
        return model

    def require_change(self, name: str) -> str:
        """Return `name` if the caller may change that adapter.

        Raises Denied if the caller may only use the adapter, and NotFound if not even that.
        """
        if not name.startswith(self.uses):
            raise unknown(name)
        if not name.startswith(self.changes):
            raise Denied(f'This key may use "{shorten(name)}", but not change it.')
        return name

    def salted(self, cache_salt: str) -> str:
        """The caller's cache salt, made distinct from every salt of every other tenant.

        That holds because no tenant's name is empty or has a line break.
        """
        return f"{self.tenant or ''}\n{cache_salt}"
