"""The memory of a GPU's slots under churn: the arena, and the ring through which it is filled."""

import math
import random
from collections import deque
from types import SimpleNamespace

import pytest
import torch

from lorafleet.kernels.batch import BASE_SLOT
from lorafleet.kernels.triton import abi
from lorafleet.kernels.triton.adapters import arena
from lorafleet.kernels.triton.adapters.copier import Copier
from lorafleet.kernels.triton.backend import TritonBackend
from lorafleet.kernels.triton.cuda import Gpu
from lorafleet.kernels.triton.device import Copy, Device
from lorafleet.kernels.weights import (
    AdapterWeights,
    Table,
    TableChange,
    Update,
    slot_growth,
    stack_updates,
)
from lorafleet.worker.scheduler.slots import Capacity, Slots

SITES, SLOTS = 6, 8


class Lagging(Device):
    """A device whose copies happen in order, and only when kernels are told to wait for them."""

    def __init__(self):
        self.pending = deque()

    def copy_aside(self, pairs):
        copy = Copy()
        self.pending.append((copy, pairs))

        def precede():
            while any(waiting is copy for waiting, _ in self.pending):
                Device.copy_aside(self, self.pending.popleft()[1])

        copy.precede = precede
        return copy


def random_adapter(draw, tables):
    """An adapter of odd shapes, so that much of it is padding and directory."""

    def pair():
        rank, outputs, inputs = draw.choice([1, 2, 9]), draw.randint(1, 70), draw.randint(1, 70)
        a, b = torch.randn(rank, inputs), torch.randn(outputs, rank)
        return Update(a.half(), b.half(), gain=draw.choice([None, torch.randn(outputs)]))

    def change():
        ids = torch.arange(draw.randint(0, 2), dtype=torch.int32)
        whole = draw.choice([*tables, *[None] * 8])
        return TableChange(whole, ids, torch.randn(len(ids), 17), torch.randn(len(ids)))

    updates = {site: pair() for site in draw.sample(range(1, SITES), draw.randint(0, SITES - 1))}
    experts = {0: stack_updates({draw.randrange(40): pair()})} if draw.random() < 0.3 else {}
    return AdapterWeights(updates, 50, change(), change(), experts, change())


def assert_found_through_table(slots, slot, packed):
    """Follow the slot's row of addresses, as a kernel does, and compare with the host's copy."""
    memory, rows = slots._arena.memory, slots.by_embedding[:, slot - BASE_SLOT].tolist()

    def assert_at(address, values):
        start = address - memory.data_ptr()
        found = memory[start : start + values.nbytes].cpu()
        assert torch.equal(found, values.flatten().view(torch.uint8))

    for row, whole, (_, replaced) in zip(
        rows, packed.embeddings, packed.embedding_rows, strict=True
    ):
        assert_at(row[abi.ADAPTER.value], torch.cat([packed.directory.whole(), packed.values]))
        assert_at(row[abi.ROW_VALUES.value], replaced.of(packed.values))
        if whole:
            assert_at(row[abi.TABLE.value], whole.matrix.codes)
    held = slots.residents[slot]
    assert torch.equal(held.head_rows.rows.cpu(), packed.head_rows[1].of(packed.values))
    if packed.head:
        assert torch.equal(held.head.codes.cpu(), packed.head.matrix.codes)


@pytest.mark.parametrize(
    ("seed", "dtype"),
    [(0, "float16"), (1, "float32"), pytest.param(2, "float16", marks=pytest.mark.triton)],
)
def test_whatever_the_scheduler_installs_fits_the_reserved_memory_and_stays_whole(
    seed, dtype, monkeypatch
):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    monkeypatch.setattr(arena, "_MOVE_BYTES", 1024)
    device = Gpu(0) if torch.cuda.is_available() else Lagging()
    backend = TritonBackend(device, dtype, SLOTS, SITES, 1, 1)
    scheduler = Slots(Capacity(SLOTS, 3, bytes=24_000))
    backend.reserve_slots(math.ceil(scheduler.capacity.bytes * slot_growth(dtype)))
    slots, memory = backend._slots, backend._slots._arena.memory

    tables = [Table(str(rows), torch.randn(rows, 17).half()) for rows in (20, 33, 50)]
    adapters = {str(number): random_adapter(draw, tables) for number in range(30)}
    packed = {digest: backend.pack_adapter(weights) for digest, weights in adapters.items()}
    sizes = {d: backend.slot_footprint(w, w.footprint(dtype)) for d, w in adapters.items()}
    addresses, moves = {}, 0
    for _ in range(150):
        running = []
        for digest in draw.sample(sorted(adapters), 3):
            if scheduler.admits(digest, sizes[digest], 0, None, SLOTS):
                scheduler.acquire(digest, sizes[digest], 0)
                running.append((scheduler.number(digest), digest))
        for slot, digest in scheduler.take_installs():
            backend.install(slot, digest and packed[digest])
            addresses.pop(slot, None)
        assert slots._arena.memory is memory
        for slot, digest in running:
            if draw.random() < 0.6:  # Otherwise its copy is still under way at the next install.
                slots.use(SimpleNamespace(segments=[SimpleNamespace(slot=slot)]))
                assert_found_through_table(slots, slot, packed[digest])
                address = int(slots.table[slot - BASE_SLOT, abi.ADAPTER.value])
                moves += addresses.get(slot, address) != address
                addresses[slot] = address
            scheduler.release(digest)
    assert moves and scheduler.evictions > 100
    backend.close()


def test_an_ordinary_adapter_counts_as_no_more_than_registration_found():
    backend = TritonBackend(Lagging(), "float16", 1, 300, 1, 1)
    backend.reserve_slots(1)
    pair = Update(torch.empty(8, 4096, device="meta"), torch.empty(1024, 8, device="meta"))
    head = TableChange(Table("head", torch.empty(32001, 4096, device="meta")))
    weights = AdapterWeights(dict.fromkeys(range(64), pair), 32001, head=head)
    footprint = weights.footprint("float16")
    assert backend.slot_footprint(weights, footprint) == footprint


def test_only_the_cheapest_neighbours_move_to_make_room():
    blocks = arena.Arena(torch.device("cpu"), lambda: None)
    blocks.resize(256 * 16)
    for key, size in enumerate([1, 8, 1, 2, 1, 3]):
        blocks.allocate(key, 256 * size)
    for key in (0, 2, 4):
        blocks.free(key)
    assert blocks.allocate("two gaps", 512) == [3]
    assert blocks.allocate("one gap", 256) == []


class Stream:
    """A CUDA stream that does its work as late as it may: only when an event is waited for."""

    device = None

    def __init__(self):
        self.work, self.done = [], 0

    def run(self, until):
        while self.done < until:
            self.done += 1
            self.work[self.done - 1]()

    def synchronize(self):
        self.run(len(self.work))

    def record_event(self):
        event = Event()
        event.record(self)
        return event

    def wait_event(self, event):
        self.work.append(lambda stream=event.stream, place=event.place: stream.run(place))


class Event:
    def __init__(self, blocking=False):
        self.record(Stream())

    def record(self, stream):
        self.stream, self.place = stream, len(stream.work)

    def query(self):
        return self.stream.done >= self.place

    def synchronize(self):
        self.stream.run(self.place)


class Queued:
    """Device memory, which a copy reads and writes only when its stream gets to it."""

    def __init__(self, values, stream):
        self.values, self.stream = values, stream

    def __getitem__(self, index):
        return Queued(self.values[index], self.stream)

    def copy_(self, source, non_blocking):
        self.stream.work.append(lambda: self.values.copy_(source))


def test_a_copy_passes_through_the_ring_whole_and_between_the_right_kernels(monkeypatch):
    main, side = Stream(), Stream()
    monkeypatch.setattr(torch.cuda, "Stream", lambda: side)
    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: main)
    for name in ("set_device", "set_stream"):
        monkeypatch.setattr(torch.cuda, name, lambda _: None)
    copier = Copier([torch.empty(16, dtype=torch.uint8) for _ in range(3)])
    memory, seen = torch.zeros(200, dtype=torch.uint8), []
    source, target = torch.arange(200, dtype=torch.uint8), Queued(memory, side)

    main.work.append(lambda: seen.append(memory.clone()))
    copy = copier.start([(target[:5], source[:5]), (target[5:], source[5:])])
    copy.precede()
    assert not copy.done()
    main.work.append(lambda: seen.append(memory.clone()))
    main.synchronize()
    assert copy.done() and not seen[0].any() and torch.equal(seen[1], source)
    copier.close()
