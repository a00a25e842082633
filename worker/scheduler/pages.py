"""Which KV pages are in use, and which still hold a prefix worth reusing."""

import hashlib
from array import array
from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ...kernels.batch import PAGE_SIZE


class PageKey(NamedTuple):
    """Stands for a full page and every token before it, under one adapter's digest."""

    owner: str
    chain: bytes

    @staticmethod
    def root(owner: str, salt: str) -> "PageKey":
        return PageKey(owner, hashlib.sha256(salt.encode(errors="surrogatepass")).digest())

    def next(self, tokens: Sequence[int], media: str = "") -> "PageKey":
        """`media` tells apart the images or clips that begin among equal tokens."""
        content = self.chain + array("i", tokens).tobytes() + media.encode()
        return PageKey(self.owner, hashlib.sha256(content).digest())


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


class Pages:
    """A new page is a freed one, else an untouched one, else the least recently used prefix."""

    def __init__(self, total: int) -> None:
        self.total = total
        self._users: Counter[int] = Counter()
        self._freed: list[int] = []
        self._untouched = 0
        self._idle = OrderedDict[int, None]()  # Cached and unused, oldest first.
        self._cached: dict[str, dict[bytes, int]] = {}  # By owner, then chain.
        self._keys: dict[int, PageKey] = {}

    @property
    def used(self) -> int:
        return len(self._users)

    def find(self, keys: Iterable[PageKey]) -> list[int]:
        """The pages of the longest cached prefix."""
        found = []
        for key in keys:
            if (page := self._cached.get(key.owner, {}).get(key.chain)) is None:
                break
            found.append(page)
        return found

    def can_take(self, fresh: int, cached: Sequence[int] = ()) -> bool:
        return fresh + sum(page in self._idle for page in cached) <= self.total - self.used

    def take(self, fresh: int, cached: Sequence[int] = ()) -> list[int]:
        for page in cached:
            self._idle.pop(page, None)
        pages = [*cached, *(self._fresh() for _ in range(fresh))]
        self._users.update(pages)
        return pages

    def _fresh(self) -> int:
        if self._freed:
            return self._freed.pop()
        if self._untouched < self.total:
            self._untouched += 1
            return self._untouched - 1
        page, _ = self._idle.popitem(last=False)
        self.retract([page])
        return page

    def publish(self, page: int, key: PageKey) -> None:
        if self._cached.setdefault(key.owner, {}).setdefault(key.chain, page) == page:
            self._keys[page] = key

    def retract(self, pages: Sequence[int]) -> None:
        """Stop offering pages. None of them is idle."""
        for page in pages:
            if key := self._keys.pop(page, None):
                del self._cached[key.owner][key.chain]
                if not self._cached[key.owner]:
                    del self._cached[key.owner]

    def release(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):  # So that a prefix loses its end first.
            self._users[page] -= 1
            if self._users[page] == 0:
                del self._users[page]
                if page in self._keys:
                    self._idle[page] = None
                else:
                    self._freed.append(page)

    def forget(self, owner: str) -> None:
        """No sequence of that owner is running."""
        for page in self._cached.pop(owner, {}).values():
            del self._idle[page], self._keys[page]
            self._freed.append(page)
