"""Which adapter sits in which device slot. Only one that no request holds is ever evicted."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass

from ...kernels.weights import Footprint
from ...models.errors import AdapterError, AdapterTooLarge
from ..sizes import size


@dataclass(frozen=True)
class Capacity:
    slots: int
    heads: int
    """How many of the slots may carry whole tables."""
    bytes: int
    remedy: str = "raise --adapter-cache-gib"
    """The way to more bytes."""

    def holds_tables(self, adapters: Collection[Footprint]) -> bool:
        return sum(bool(adapter.table_bytes) for adapter in adapters) <= self.heads

    def holds(self, adapters: Collection[Footprint]) -> bool:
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
    slot: int
    footprint: Footprint
    users: int = 0
    gate: int = 0
    """The last arrival that was already waiting when this adapter turned busy."""
    admitted: int = 0
    """Requests since then."""


@dataclass(frozen=True)
class Claim:
    """One waiter's hold on room that is still in use: its victims admit nothing new."""

    footprint: Footprint
    victims: frozenset[str]


class Slots:
    def __init__(self, capacity: Capacity, copying: Callable[[int], bool] | None = None) -> None:
        """`copying` tells whether a slot's copy is under way, where a slot is a copy."""
        self.capacity, self._copying = capacity, copying
        self.residents: dict[str, Resident] = {}
        """By digest, the least recently used first."""
        self.pinned: Collection[str] = ()
        """These give way only to an adapter that could never fit beside them."""
        self.evictions = 0
        self.on_evict: Callable[[str], None] = lambda digest: None
        self._free = list(reversed(range(capacity.slots)))
        self._installs: dict[int, str | None] = {}

    def is_filling(self, digest: str) -> bool:
        if not (self._copying and (resident := self.residents.get(digest))):
            return False
        return resident.slot in self._installs or self._copying(resident.slot)

    def _busy(self) -> dict[str, Footprint]:
        return {digest: each.footprint for digest, each in self.residents.items() if each.users}

    def _pins_beside(self, newcomer: Footprint) -> dict[str, Footprint]:
        staying: dict[str, Footprint] = {}
        if self.pinned:
            pins = {d: each.footprint for d, each in self.residents.items() if d in self.pinned}
            if self.capacity.holds([*pins.values(), newcomer]):
                return pins
            for digest in sorted(pins):
                if self.capacity.holds([*staying.values(), pins[digest], newcomer]):
                    staying[digest] = pins[digest]
        return staying

    def admits(
        self, digest: str, footprint: Footprint, arrival: int, claim: Claim | None, batch: int
    ) -> bool:
        resident = self.residents.get(digest)
        if resident and resident.users:
            # Requests that waited together run together, or one slot would mean batches of one.
            together = arrival <= resident.gate and resident.admitted < batch
            return claim is None or digest not in claim.victims or together
        if not resident:
            staying = self._busy() | self._pins_beside(footprint)
            if not self.capacity.holds([*staying.values(), footprint]):
                return False
        if claim is None:
            return True
        staying = {
            other: each for other, each in self._busy().items() if other not in claim.victims
        }
        staying |= self._pins_beside(claim.footprint) | {digest: footprint}
        return self.capacity.holds([*staying.values(), claim.footprint])

    def claim(self, footprint: Footprint, order: Callable[[Iterable[str]], list[str]]) -> Claim:
        """`order` gets the busy adapters, the least recently used first, and says who drains."""
        busy, pins = self._busy(), self._pins_beside(footprint)
        unpinned = order(digest for digest in busy if digest not in pins)
        return Claim(footprint, frozenset(self._choose(busy | pins, unpinned, footprint)))

    def _choose(
        self, present: dict[str, Footprint], candidates: Iterable[str], newcomer: Footprint
    ) -> list[str]:
        """The first of `candidates` whose leaving makes room for the newcomer."""
        staying, left, chosen = dict(present), list(candidates), []
        while not self.capacity.holds(together := [*staying.values(), newcomer]):
            anyone = self.capacity.holds_tables(together)  # Else only one with tables makes room.
            digest = next(each for each in left if anyone or staying[each].table_bytes)
            left.remove(digest)
            del staying[digest]
            chosen.append(digest)
        return chosen

    def acquire(self, digest: str, footprint: Footprint, last_arrival: int) -> int:
        """Hold a slot for one request, which `admits` has allowed."""
        resident = self.residents.pop(digest, None) or self._install(digest, footprint)
        if not resident.users:
            resident.gate, resident.admitted = last_arrival, 0
        resident.users += 1
        resident.admitted += 1
        self.residents[digest] = resident
        return resident.slot

    def seat_pins(self, loaded: Mapping[str, Footprint]) -> None:
        """Give pinned adapters their slots without waiting for a request, where there is room."""
        for digest in self.pinned:
            if digest not in self.residents and (footprint := loaded.get(digest)):
                residents = self.residents.items()
                staying = [
                    each.footprint for d, each in residents if each.users or d in self.pinned
                ]
                if self.capacity.holds([*staying, footprint]):
                    self.residents[digest] = self._install(digest, footprint)

    def _install(self, digest: str, footprint: Footprint) -> Resident:
        present = {other: each.footprint for other, each in self.residents.items()}
        pins = self._pins_beside(footprint)
        idle = [d for d, each in self.residents.items() if not (each.users or d in pins)]
        for victim in self._choose(present, idle, footprint):
            self.on_evict(victim)
            self.remove(victim)
            self.evictions += 1
        slot = self._free.pop()
        self._installs[slot] = digest
        return Resident(slot, footprint)

    def release(self, digest: str) -> None:
        resident = self.residents[digest]
        resident.users -= 1
        if not resident.users:
            self.residents[digest] = self.residents.pop(digest)

    def remove(self, digest: str) -> None:
        if resident := self.residents.pop(digest, None):
            assert not resident.users
            self._free.append(resident.slot)
            self._installs[resident.slot] = None

    def take_installs(self) -> tuple[tuple[int, str | None], ...]:
        installs, self._installs = tuple(self._installs.items()), {}
        return installs
