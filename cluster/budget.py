"""Bytes that open requests may take together. Tenants divide them as in worker/shares.py."""

from collections.abc import Iterator
from contextlib import contextmanager

from ..worker.engine.request import Overloaded
from ..worker.shares import Shares
from ..worker.sizes import size
from .errors import TooLarge


class Budget:
    def __init__(self, what: str, limit: int, small: int = 0) -> None:
        """Shares up to `small` may pass the limit by half, so large ones cannot shut them out."""
        self.what, self.limit, self.small, self.tenants = what, limit, small, Shares()

    @property
    def used(self) -> int:
        return self.tenants.total

    @contextmanager
    def share(self, tenant: str = "") -> Iterator["Share"]:
        share = Share(self, tenant)
        try:
            yield share
        finally:
            share.count(-share.held)


class Share:
    def __init__(self, budget: Budget, tenant: str = "") -> None:
        self._budget, self._tenant, self.held = budget, tenant, 0

    def take(self, count: int) -> None:
        budget, wanted = self._budget, self.held + count
        if wanted > budget.limit:
            raise TooLarge(
                f"This request needs more than the whole {budget.what} of {size(budget.limit)}; "
                "divide it, or stream its answer."
            )
        fits_as_small = wanted <= budget.small and budget.used + count <= 1.5 * budget.limit
        if not (fits_as_small or budget.tenants.admits(self._tenant, count, budget.limit)):
            raise Overloaded(f"The {budget.what} of {size(budget.limit)} is full.")
        self.count(count)

    def count(self, count: int) -> None:
        """Bytes that cannot be refused or, if negative, that are free again."""
        self.held += count
        self._budget.tenants.add(self._tenant, count)
