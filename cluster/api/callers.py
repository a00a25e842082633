"""Who calls, and which names are theirs."""

from dataclasses import dataclass

from ..adapters.sources import Sources
from ..errors import Denied
from ..names import EVERY_NAME, shorten, unknown


@dataclass(frozen=True)
class Caller:
    base_name: str
    sources: Sources
    """The places from which it may register."""
    uses: tuple[str, ...] = EVERY_NAME
    """Prefixes, which include those of `changes`."""
    changes: tuple[str, ...] = ()
    admin: bool = False
    """It may see the whole cluster, and spend its slots on pins."""
    tenant: str | None = None
    max_requests: int | None = None

    def require_use(self, model: str) -> str:
        """Call it before any lookup, so that not even the time taken tells that a name exists."""
        if model != self.base_name and not model.startswith(self.uses):
            raise unknown(model)
        return model

    def require_change(self, name: str) -> str:
        if not name.startswith(self.uses):
            raise unknown(name)
        if not name.startswith(self.changes):
            raise Denied(f'This key may use "{shorten(name)}", but not change it.')
        return name

    def salted(self, cache_salt: str) -> str:
        """No tenant's name is empty or has a line break, so no salt reaches another's cache."""
        return f"{self.tenant or ''}\n{cache_salt}"
