"""Which adapters have series of their own. It is plain data, with time passed in."""

from collections import OrderedDict
from typing import NamedTuple

BASE, OTHER = "(base)", "(other)"  # No adapter's name has parentheses.
HIDDEN = "(hidden)"
"""All adapters together, for a caller who may not know their names."""
MAX_NAMED = 50

_HALF_LIFE_SECONDS = 300
_REMEMBERED = 4096


class _Heat(NamedTuple):
    uses: float = 0
    when: float = 0

    def at(self, now: float) -> float:
        return float(self.uses * 0.5 ** ((now - self.when) / _HALF_LIFE_SECONDS))


class Labels:
    """The first to be used get the places, and keep them until another is clearly busier."""

    def __init__(self) -> None:
        self.digests: dict[str, str] = {}
        """Of each name that has a place, as it was last used."""
        self._named: dict[str, _Heat] = {}
        self._others = OrderedDict[str, _Heat]()

    def of(self, name: str) -> str:
        return name if name in self._named else OTHER

    def use(self, name: str, digest: str, now: float) -> str | None:
        """Returns the name that has lost its place to this one, if any has."""
        earlier = self._named.get(name) or self._others.pop(name, _Heat())
        heat, loser = _Heat(earlier.at(now) + 1, now), None
        if name not in self._named and len(self._named) >= MAX_NAMED:
            loser = self._coldest_below((heat.uses - 10) / 2, now)
            if loser is None:
                self._others[name] = heat
                if len(self._others) > _REMEMBERED:
                    self._others.popitem(last=False)
                return None
            del self._named[loser], self.digests[loser]
        self._named[name], self.digests[name] = heat, digest
        return loser

    def _coldest_below(self, uses: float, now: float) -> str | None:
        if uses <= 0:
            return None
        coldest = min(self._named, key=lambda name: self._named[name].at(now))
        return coldest if self._named[coldest].at(now) < uses else None
