"""Round-robin queues of requests: tenants take turns, and so do each tenant's adapters."""

from collections import Counter, OrderedDict, deque
from collections.abc import Iterator
from itertools import chain, zip_longest
from typing import Generic, Protocol, TypeVar

from ..engine.request import AdapterRef, Request, digest_of


class _Queued(Protocol):
    """An item that `Queues` can hold: any object with a `request` attribute."""

    request: Request


T = TypeVar("T", bound=_Queued)


class Queues(Generic[T]):
    """A first-in, first-out queue of requests for each adapter of each tenant.

    The base counts as an adapter.
    """

    def __init__(self) -> None:
        self.tenants: OrderedDict[str, OrderedDict[str, deque[T]]] = OrderedDict()
        """The queues by tenant, then by adapter digest.

        At both levels, the entry that was served longest ago comes first.
        """
        self._digests, self._count = Counter[str](), 0

    def __len__(self) -> int:
        return self._count

    def __contains__(self, digest: str) -> bool:
        return digest in self._digests

    def add(self, item: T) -> None:
        self._enter(item).append(item)

    def _enter(self, item: T) -> deque[T]:
        """Count an item, and return the queue that it must go into."""
        tenant, digest = _key(item)
        self._digests[digest] += 1
        self._count += 1
        return self.tenants.setdefault(tenant, OrderedDict()).setdefault(digest, deque())

    def remove(self, item: T) -> None:
        tenant, digest = _key(item)
        queues = self.tenants[tenant]
        queues[digest].remove(item)
        self._count -= 1
        self._digests[digest] -= 1
        if not self._digests[digest]:
            del self._digests[digest]
        if not queues[digest]:
            del queues[digest]
        if not queues:
            del self.tenants[tenant]

    def take_turn(self, item: T) -> None:
        """Remove a served item, and move its tenant and adapter to the back of the round robin."""
        tenant, digest = _key(item)
        self.tenants.move_to_end(tenant)
        self.tenants[tenant].move_to_end(digest)
        self.remove(item)

    def first(self, tenant: str, digest: str) -> T | None:
        queues = self.tenants.get(tenant)
        return queues[digest][0] if queues and digest in queues else None

    def heads(self) -> Iterator[T]:
        """The first item of every queue, in round-robin order."""
        rounds = zip_longest(*(queues.values() for queues in self.tenants.values()))
        return (queue[0] for queue in chain.from_iterable(rounds) if queue)

    def wanted(self) -> Iterator[AdapterRef]:
        """The adapters that the queued requests need, in the order in which they will be served."""
        return filter(None, (item.request.adapter for item in self.heads()))

    def of_adapter(self, digest: str) -> list[T]:
        return [item for queues in self.tenants.values() for item in queues.get(digest, ())]


def _key(item: _Queued) -> tuple[str, str]:
    return item.request.tenant, digest_of(item.request.adapter)
