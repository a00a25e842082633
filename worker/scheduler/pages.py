"""The pool of KV pages: which are in use, and which still hold a prefix worth reusing.

A page is in one of three states. It is *used* while any sequence holds it. When the last sequence
releases it, the page becomes *idle* if it has been published (entered in the prefix cache under a
key), and *free* otherwise. An idle page is still found by its key, until the pool runs out of free
pages and takes the oldest idle one.

Recurrent states have a second such pool, in which a "page" is a whole state (states.py).
"""

from collections import OrderedDict
from collections.abc import Iterable
from typing import NamedTuple

from ...kernels.batch import PAGE_SIZE


class PageKey(NamedTuple):
    """Identifies the content of a full page in the prefix cache."""

    digest: str
    """The digest of the adapter that computed the page's last token. It is empty for the base."""
    group: int
    """The group of layers whose keys and values the page holds."""
    prefix_hash: bytes
    """The hash of the page's tokens and of all tokens before them."""


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


class PagePool:
    """Hands out page numbers, counts their users, and finds published pages by their keys."""

    def __init__(self, total: int) -> None:
        self.total = total
        self._users: dict[int, int] = {}
        self._free: list[int] = []
        # Pages from this number on have never been used. Freed pages are handed out before them,
        # since the operating system gives a page memory only when it is first written.
        self._untouched = 0
        self._idle = OrderedDict[int, None]()  # The least recently used is first.
        self._published: dict[str, dict[PageKey, int]] = {}  # By digest, for `forget`.
        self._keys: dict[int, PageKey] = {}

    @property
    def used(self) -> int:
        return len(self._users)

    def find(self, key: PageKey) -> int | None:
        pages = self._published.get(key.digest)
        return pages.get(key) if pages else None

    def can_take(self, fresh: int, cached: Iterable[int] = ()) -> bool:
        """Whether there is room to share the `cached` pages and to take `fresh` new ones."""
        return fresh + sum(page in self._idle for page in cached) <= self.total - self.used

    def share(self, pages: Iterable[int]) -> None:
        """Add one to the reference count of each page. The pages must have come from `find`."""
        for page in pages:
            self._idle.pop(page, None)
            self._users[page] = self._users.get(page, 0) + 1

    def take(self) -> int:
        """Allocate a page, with a reference count of one. `can_take` must have allowed it."""
        if self._free:
            page = self._free.pop()
        elif self._untouched < self.total:
            page = self._untouched
            self._untouched += 1
        else:
            page, _ = self._idle.popitem(last=False)
            self._unpublish(page)
        self._users[page] = 1
        return page

    def release(self, pages: Iterable[int]) -> None:
        """Subtract one from the reference count of each page.

        Pages that become unused but stay cached are later evicted in the order of `pages`.
        """
        for page in pages:
            self._users[page] -= 1
            if self._users[page] == 0:
                del self._users[page]
                if page in self._keys:
                    self._idle[page] = None
                else:
                    self._free.append(page)

    def publish(self, page: int, key: PageKey) -> None:
        """Enter a page in the prefix cache, unless another page has that key already.

        The page must be in use by a sequence.
        """
        if self._published.setdefault(key.digest, {}).setdefault(key, page) == page:
            self._keys[page] = key

    def retract(self, key: PageKey) -> None:
        """Remove the page with that key, if there is one, from the prefix cache.

        The sequences that use the page keep it.
        """
        page = self.find(key)
        if page is None:
            return
        self._unpublish(page)
        if page in self._idle:
            del self._idle[page]
            self._free.append(page)

    def forget(self, digest: str) -> None:
        """Remove all pages of an adapter from the prefix cache."""
        for key in list(self._published.get(digest, ())):
            self.retract(key)

    def _unpublish(self, page: int) -> None:
        key = self._keys.pop(page)
        del self._published[key.digest][key]
        if not self._published[key.digest]:
            del self._published[key.digest]
