"""The `Gateway` object, which gives route handlers the catalog, the replicas and the metrics."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from ...models.limits import LIMITS
from ...models.spec import MediaKind
from ...worker.engine.memory_plan import MemoryPlan
from ...worker.engine.request import AdapterRef, Overloaded, digest_of
from ...worker.frontend.admission import Tally, places
from ..adapters.catalog import Catalog
from ..holdings import Holdings
from ..metrics.counts import Recorder
from ..metrics.scrape import Scrape
from ..routing.client import ReplicaClient
from ..settings import Settings
from .middleware.keys import Keys


@dataclass(frozen=True)
class Gateway:
    """The parts of one gateway process, which every route's handler can reach."""

    settings: Settings
    plan: Callable[[], MemoryPlan]
    """A function that returns the memory plan of the replica with the least room for adapters."""
    keys: Keys
    catalog: Catalog
    replicas: ReplicaClient
    counts: Recorder
    scrape: Scrape
    media: MediaKind | None
    """The kind of media that the base accepts, or None for a text-only base."""
    holdings: Holdings
    started: int
    """The time at which the server started, in Unix seconds."""
    _open_choices: Tally = field(default_factory=Tally)

    @contextmanager
    def admitted(
        self, tenant: str, adapter: AdapterRef | None, choices: int
    ) -> Iterator[Callable[[int], None]]:
        """Hold places in the fleet's queue for a request's choices, until the block ends.

        Raises Overloaded if the choices exceed the tenant's or the adapter's share of the queue. A
        replica would refuse them too, but only after their media had been fetched and sent there.
        Yields a function that takes a number of finished choices, and frees their places early.
        """
        held = self._open_choices
        limit = LIMITS.queue.choices * max(len(self.replicas.view.replicas), 1)
        owner = tenant, digest_of(adapter)
        if not held.admits(owner, places(adapter, choices), limit):
            raise Overloaded(f"The queue is full, with {held.total} choices.")

        def free(ended: int) -> None:
            nonlocal choices
            held.add(owner, places(adapter, choices - ended) - places(adapter, choices))
            choices -= ended

        held.add(owner, places(adapter, choices))
        try:
            yield free
        finally:
            free(choices)
