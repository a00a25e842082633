"""Limits on the memory or disk space that open requests hold together.

Tenants divide each limit by the rules in worker/shares.py.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from ..worker.engine.request import Overloaded
from ..worker.shares import Shares
from ..worker.sizes import size
from .errors import TooLarge
from .holdings import Held


class Budget:
    """A limit on the bytes of one resource, such as memory or disk, that open requests hold."""

    def __init__(self, what: str, limit: int, small: int = 0, held: Held | None = None) -> None:
        """Create a budget of `limit` bytes for the resource that errors call `what`.

        Requests that hold at most `small` bytes may take the total up to 1.5 times the limit, so
        that large requests cannot shut small ones out. `held` has the counts, if other gateways
        share them.
        """
        self.what = what
        self.limit = limit
        self.small = small
        self.tenants = held or Shares()

    @property
    def used(self) -> int:
        return self.tenants.total

    @contextmanager
    def share(self, tenant: str = "") -> Iterator["Share"]:
        """Yield an empty `Share` for one request, and free all of its bytes after the block."""
        share = Share(self, tenant)
        try:
            yield share
        finally:
            share.count(-share.held)


class Share:
    """The bytes of a budget that one request holds."""

    def __init__(self, budget: Budget, tenant: str = "") -> None:
        self._budget = budget
        self._tenant = tenant
        self.held = 0

    def take(self, count: int) -> None:
        """Reserve `count` more bytes, if the budget allows.

        Raises Overloaded if the budget is full now, and TooLarge if the request could never fit.
        """
        budget, wanted = self._budget, self.held + count
        if wanted > budget.limit:
            raise TooLarge(
                f"This request needs more than the whole {budget.what} of {size(budget.limit)}; "
                "divide it, or stream its answer if it generates."
            )
        fits_as_small = wanted <= budget.small and budget.used + count <= 1.5 * budget.limit
        if not (fits_as_small or budget.tenants.admits(self._tenant, count, budget.limit)):
            raise Overloaded(f"The {budget.what} of {size(budget.limit)} is full.")
        self.count(count)

    def count(self, count: int) -> None:
        """Add `count` bytes to the share without checking the limit.

        A negative count frees bytes.
        """
        self.held += count
        self._budget.tenants.add(self._tenant, count)
