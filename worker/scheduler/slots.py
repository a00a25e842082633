"""The table of which adapter is in which device slot, with the rules for eviction.

An adapter in a slot is *resident*, and is *busy* while a running sequence uses it. Room is limited
in three ways at once: by slots, by the slots that may carry a whole head or embedding, and by
bytes. Invariants:

- The residents always fit the `Capacity`.
- A busy adapter is never evicted. Of the others, the least recently used goes first.
- A pinned adapter is evicted only for an adapter that could never fit beside it.
- An adapter that a `Claim` names admits no new requests, so the request that made the claim cannot
  starve. The exception is the requests that were already waiting when the adapter turned busy, up
  to one batch of them.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass

from ...kernels.batch import BASE_SLOT
from ...kernels.weights import Footprint
from ...models.errors import AdapterError, AdapterTooLarge
from ..sizes import size
from .plan import Installs


@dataclass(frozen=True)
class Capacity:
    """The room that a replica's device has for adapters."""

    slots: int
    heads: int
    """How many of the slots may carry a whole head or embedding."""
    bytes: int
    remedy: str = "raise --adapter-cache-gib"
    """The advice on getting more memory, for the error that refuses an adapter as too large."""

    def holds_tables(self, adapters: Collection[Footprint]) -> bool:
        return sum(1 for adapter in adapters if adapter.table_bytes) <= self.heads

    def holds(self, adapters: Collection[Footprint]) -> bool:
        """Whether the adapters fit in slots together."""
        fit = len(adapters) <= self.slots and Footprint.total(adapters) <= self.bytes
        return fit and self.holds_tables(adapters)

    def require_room(self, adapter: Footprint) -> None:
        """Refuse an adapter that would not fit even alone."""
        if not self.holds_tables([adapter]):
            raise AdapterError("It has a whole lm_head or embedding, and --max-heads is 0.")
        if not self.holds([adapter]):
            raise AdapterTooLarge(
                f"It needs {size(Footprint.total([adapter]))}, and adapters have "
                f"{size(self.bytes)} of memory; {self.remedy}."
            )


@dataclass
class Resident:
    """An adapter in a slot."""

    slot: int
    footprint: Footprint
    users: int = 0
    """The number of running sequences that use the adapter."""
    admit_until: int = 0
    """The arrival number of the newest request at the time when the adapter turned busy.

    Requests up to this number may be admitted on the adapter even while a `Claim` drains it.
    Otherwise two adapters that compete for one slot would take turns with batches of one request.
    """
    admitted: int = 0
    """How many requests have been admitted on the adapter since it turned busy."""


@dataclass(frozen=True)
class Claim:
    """A waiting request's reservation of room for its adapter, which busy adapters still occupy."""

    footprint: Footprint
    victims: frozenset[str]
    """The digests of the busy adapters that must finish their requests to make room."""


class Slots:
    """The table of the adapters that are in device slots.

    The table only records changes. The runner makes them on the device.
    """

    def __init__(self, capacity: Capacity, copying: Callable[[int], bool] | None = None) -> None:
        """Make a table of empty slots.

        `copying` tells whether an adapter is still being copied into a given slot. Only a device
        with memory of its own needs it.
        """
        self.capacity, self._copying = capacity, copying
        self.residents: dict[str, Resident] = {}
        """The adapters that are in slots, by digest, the least recently used first."""
        self.pinned: Collection[str] = ()
        self.evictions = 0
        self.on_evict: Callable[[str], None] = lambda digest: None
        self._free = list(reversed(range(capacity.slots)))
        self._installs: dict[int, str | None] = {}

    def number(self, digest: str) -> int:
        """The slot of a resident adapter, or that of the base for an empty digest."""
        return self.residents[digest].slot if digest else BASE_SLOT

    def is_filling(self, digest: str) -> bool:
        """Whether the adapter's copy to the device is unfinished, so a step would wait for it."""
        resident = self.residents.get(digest)
        if self._copying is None or resident is None:
            return False
        return resident.slot in self._installs or self._copying(resident.slot)

    def _footprints(self, wanted: Callable[[str, Resident], object]) -> dict[str, Footprint]:
        residents = self.residents.items()
        return {digest: held.footprint for digest, held in residents if wanted(digest, held)}

    def _busy(self) -> dict[str, Footprint]:
        return self._footprints(lambda _, resident: resident.users)

    def _pins_beside(self, newcomer: Footprint) -> dict[str, Footprint]:
        """The pinned adapters in slots that still fit if the adapter `newcomer` gets a slot too."""
        if not self.pinned:
            return {}
        pins = self._footprints(lambda digest, _: digest in self.pinned)
        if self.capacity.holds([*pins.values(), newcomer]):
            return pins
        staying: dict[str, Footprint] = {}
        for digest in sorted(pins):
            if self.capacity.holds([*staying.values(), pins[digest], newcomer]):
                staying[digest] = pins[digest]
        return staying

    def admits(
        self, digest: str, footprint: Footprint, arrival: int, claim: Claim | None, batch: int
    ) -> bool:
        """Whether a request can have its adapter's slot now, and leave room for the claim.

        `arrival` is the request's number in the order of arrival, and `batch` is the most sequences
        in a step.
        """
        resident = self.residents.get(digest)
        if resident and resident.users:
            waited_together = arrival <= resident.admit_until and resident.admitted < batch
            return claim is None or digest not in claim.victims or waited_together
        if not resident:
            staying = self._busy() | self._pins_beside(footprint)
            if not self.capacity.holds([*staying.values(), footprint]):
                return False
        if claim is None:
            return True
        staying = self._footprints(lambda other, held: held.users and other not in claim.victims)
        staying |= self._pins_beside(claim.footprint) | {digest: footprint}
        return self.capacity.holds([*staying.values(), claim.footprint])

    def claim(self, footprint: Footprint, order: Callable[[Iterable[str]], list[str]]) -> Claim:
        """Choose the busy adapters that must drain to make room for an adapter of that footprint.

        `order` gets the busy adapters' digests, the least recently used first, and sorts them so
        that the first to give up its slot comes first.
        """
        busy, pins = self._busy(), self._pins_beside(footprint)
        unpinned = order(digest for digest in busy if digest not in pins)
        return Claim(footprint, frozenset(self._victims(busy | pins, unpinned, footprint)))

    def _victims(
        self, present: dict[str, Footprint], candidates: Iterable[str], newcomer: Footprint
    ) -> list[str]:
        """Choose the adapters to evict from `present` so that `newcomer` fits.

        They are taken from `candidates` in order. While too many adapters have a whole head or
        embedding, only such adapters are taken.
        """
        staying, remaining, victims = dict(present), list(candidates), []
        while not self.capacity.holds([*staying.values(), newcomer]):
            if self.capacity.holds_tables([*staying.values(), newcomer]):
                victim = remaining[0]
            else:
                victim = next(digest for digest in remaining if staying[digest].table_bytes)
            remaining.remove(victim)
            del staying[victim]
            victims.append(victim)
        return victims

    def acquire(self, digest: str, footprint: Footprint, last_arrival: int) -> None:
        """Hold the adapter's slot for one more sequence, which `admits` must have allowed."""
        resident = self.residents.pop(digest, None) or self._install(digest, footprint)
        if not resident.users:
            resident.admit_until, resident.admitted = last_arrival, 0
        resident.users += 1
        resident.admitted += 1
        self.residents[digest] = resident

    def release(self, digest: str) -> None:
        """End one sequence's hold on the adapter's slot."""
        resident = self.residents[digest]
        resident.users -= 1
        if not resident.users:
            self.residents[digest] = self.residents.pop(digest)  # Now the most recently used.

    def install_pins(self, loaded: Mapping[str, Footprint]) -> None:
        """Give pinned adapters their slots without waiting for a request, where there is room."""
        for digest in self.pinned:
            if digest in loaded and digest not in self.residents:
                staying = self._footprints(lambda other, held: held.users or other in self.pinned)
                if self.capacity.holds([*staying.values(), loaded[digest]]):
                    self.residents[digest] = self._install(digest, loaded[digest])

    def _install(self, digest: str, footprint: Footprint) -> Resident:
        """Evict idle adapters until this one fits, and give it a slot."""
        present = {other: resident.footprint for other, resident in self.residents.items()}
        pins = self._pins_beside(footprint)
        idle = self._footprints(lambda other, held: not held.users and other not in pins)
        for victim in self._victims(present, idle, footprint):
            self.on_evict(victim)
            self.remove(victim)
            self.evictions += 1
        slot = self._free.pop()
        self._installs[slot] = digest
        return Resident(slot, footprint)

    def remove(self, digest: str) -> None:
        """Empty the slot of an adapter that is not busy, if it has one."""
        resident = self.residents.pop(digest, None)
        if resident:
            assert not resident.users
            self._free.append(resident.slot)
            self._installs[resident.slot] = None

    def take_installs(self) -> Installs:
        """Return the slots that have changed since the last call, each with its new adapter.

        All of them are emptied before any is filled, so that the adapters fit at every moment.
        """
        changed, self._installs = self._installs, {}
        if not changed:
            return ()
        filled = [(slot, digest) for slot, digest in changed.items() if digest]
        return (*((slot, None) for slot in changed), *filled)
