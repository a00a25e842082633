"""Works out the starting pairs of PiSSA and OLoRA from the base, when an adapter is registered."""

import threading
from collections import defaultdict

from ...checkpoint.base import BaseCheckpoint
from ...limits import LIMITS
from .decompose import leading_columns, principal_components
from .start import Pair, Start

_DECOMPOSITIONS = {"pissa": principal_components, "olora": leading_columns}


class StartingPairs:
    """The starting pairs of one base. The latest are kept, since other adapters need the same.

    Any thread may call its methods.
    """

    def __init__(self, base: BaseCheckpoint) -> None:
        self._base = base
        self._kept: dict[str, Pair] = {}
        """The pairs by their keys, the least recently used first."""
        self._bytes = 0
        self._lock = threading.Lock()
        self._decomposing = defaultdict[str, threading.Lock](threading.Lock)
        """A lock for each key, so that two threads never work out the same pair."""

    def known(self, start: Start, earlier: Pair | None = None) -> Pair | None:
        """A starting pair, at once, if a kept pair or the `earlier` one has at least its rank."""
        with self._lock:
            for pair in (self._kept.get(start.key), earlier):
                if pair and len(pair.a) >= start.rank:
                    self._keep(start.key, pair)
                    return Pair(pair.a[: start.rank], pair.b[:, : start.rank])
        return None

    def find(self, start: Start) -> Pair:
        """A starting pair, which takes up to seconds to work out unless it is known."""
        with self._lock:
            decomposing = self._decomposing[start.key]
        with decomposing:
            pair = self.known(start)
            if pair is None:
                pair = _DECOMPOSITIONS[start.init](self._base.weight(start.module), start.rank)
                with self._lock:
                    self._keep(start.key, pair)
        return pair

    def _keep(self, key: str, pair: Pair) -> None:
        if key in self._kept:
            self._drop(key)
        self._kept[key] = pair
        self._bytes += pair.a.nbytes + pair.b.nbytes
        while self._bytes > LIMITS.adapter.starting_pair_bytes:
            self._drop(next(iter(self._kept)))

    def _drop(self, key: str) -> None:
        a, b = self._kept.pop(key)
        self._bytes -= a.nbytes + b.nbytes
