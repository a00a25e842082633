"""Bytes that open requests may take together."""

from collections.abc import Iterator
from contextlib import contextmanager

from ..worker.request import Overloaded
from ..worker.sizes import size
from .errors import TooLarge


class Budget:
    def __init__(self, what: str, limit: int, small: int = 0) -> None:
        """Shares up to `small` may go on to twice the limit, so large ones cannot shut them out."""
        self.what, self.limit, self.small, self.used = what, limit, small, 0

    @contextmanager
    def share(self) -> Iterator["Share"]:
        share = Share(self)
        try:
            yield share
        finally:
            share.count(-share.held)


class Share:
    def __init__(self, budget: Budget) -> None:
        self._budget, self.held = budget, 0

    def take(self, count: int) -> None:
        budget, wanted = self._budget, self.held + count
        if wanted > budget.limit:
            raise TooLarge(
                f"This request needs more than the whole {budget.what} of {size(budget.limit)}; "
                "divide it, or stream its answer."
            )
        if budget.used + count > budget.limit * (2 if wanted <= budget.small else 1):
            raise Overloaded(f"The {budget.what} of {size(budget.limit)} is full.")
        self.count(count)

    def count(self, count: int) -> None:
        """Bytes that cannot be refused or, if negative, that are free again."""
        self.held += count
        self._budget.used += count
