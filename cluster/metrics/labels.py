"""Chooses the limited number of adapters that get Prometheus series under their own names.

This module reads no clock: callers pass the time in.
"""

from collections import OrderedDict
from typing import NamedTuple

from ...models.limits import LIMITS

# No adapter's name has parentheses, so none can be taken for these three labels.
BASE = "(base)"
OTHER = "(other)"
"""The label of the adapters that have no series of their own."""
HIDDEN = "(hidden)"
"""The label of all adapters together, for a caller who may not know their names."""

_HALF_LIFE_SECONDS = 300
_REMEMBERED = 4096
"""The most adapters without series whose recent uses are kept track of."""
_MARGIN = 10
"""The lead in recent uses that an adapter needs in order to take over another's series.

The adapter must exceed twice the other's recent uses by more than this number.
"""


class _RecentUses(NamedTuple):
    """A count of uses that halves every `_HALF_LIFE_SECONDS`."""

    uses: float = 0
    when: float = 0

    def at(self, now: float) -> float:
        return float(self.uses * 0.5 ** ((now - self.when) / _HALF_LIFE_SECONDS))


class Labels:
    """Tracks which adapters have their own series.

    The first adapters to be used get them, and each keeps its series until another adapter is
    clearly busier.
    """

    def __init__(self) -> None:
        self.digests: dict[str, str] = {}
        """The digest with which each name was last used, for the names that have series."""
        self._named: dict[str, _RecentUses] = {}
        self._others = OrderedDict[str, _RecentUses]()

    def of(self, name: str) -> str:
        """The label under which an adapter is counted."""
        return name if name in self._named else OTHER

    def use(self, name: str, digest: str, now: float) -> str | None:
        """Record one use of an adapter.

        Returns the name of the adapter that it displaced, if any.
        """
        earlier = self._named.get(name) or self._others.pop(name, _RecentUses())
        recent = _RecentUses(earlier.at(now) + 1, now)
        displaced = None
        if name not in self._named and len(self._named) >= LIMITS.gateway.adapters_in_metrics:
            displaced = self._least_used_below((recent.uses - _MARGIN) / 2, now)
            if displaced is None:
                self._others[name] = recent
                if len(self._others) > _REMEMBERED:
                    self._others.popitem(last=False)
                return None
            del self._named[displaced], self.digests[displaced]
        self._named[name] = recent
        self.digests[name] = digest
        return displaced

    def _least_used_below(self, count: float, now: float) -> str | None:
        if count <= 0:
            return None
        name = min(self._named, key=lambda name: self._named[name].at(now))
        return name if self._named[name].at(now) < count else None
