"""The real scheduler, pages and slots around a model that only remembers who wrote what."""

import zlib
from collections import Counter, defaultdict
from itertools import count
from pathlib import Path

from engines import make_request

from lorafleet.kernels.batch import BASE_SLOT, PAGE_SIZE
from lorafleet.kernels.weights import Footprint
from lorafleet.worker.engine.request import AdapterRef, Score
from lorafleet.worker.scheduler.pages import Pages
from lorafleet.worker.scheduler.plan import Result
from lorafleet.worker.scheduler.scheduler import Scheduler, StepLimits
from lorafleet.worker.scheduler.slots import Capacity, Slots

PLAIN = {name: Footprint(10) for name in "abcd"}
HEADS = {name: Footprint(5, {table: 20}) for name, table in zip("xyz", "TTU", strict=True)}
ADAPTERS = PLAIN | HEADS | {"large": Footprint(40)}
OVERFLOWS = 999
"""A token that makes its whole chunk's keys NaN, as 0 * inf does in attention."""


def ref(digest, file_bytes=1):
    return AdapterRef(digest, Path(digest), 1000, file_bytes)


def digest_of(request):
    return request.adapter.digest if request.adapter else ""


def states(request, tokens, rotary_set):
    """For each token, a number that stands for it and for all that its keys depend on."""
    state = zlib.crc32(f"{digest_of(request)} {request.options.cache_salt} {rotary_set}".encode())
    return [state := hash((state, token)) for token in tokens]


class Simulation:
    def __init__(
        self,
        footprints=(),
        *,
        pages=64,
        slots=4,
        heads=4,
        size=100,
        long_after=10**6,
        copying=None,
        **limits,
    ):
        self.loaded, self.capacity = dict(footprints), Capacity(slots, heads, size)
        self.rotary_set = lambda length: int(length > long_after)
        self.limits = StepLimits(**limits)
        self.scheduler = Scheduler(
            Pages(pages), Slots(self.capacity, copying), self.limits, self.rotary_set
        )
        self._copies, self._has_tenants = copying is not None, False
        self.open, self.outputs, self.device = {}, defaultdict(list), {}
        self._footprints, self._ids, self._memory = dict(footprints), count(), {}

    def add(self, prompt, max_tokens=1, digest="", **fields):
        adapter = ref(digest) if digest else None
        request = make_request(next(self._ids), prompt, max_tokens, adapter, **fields)
        self.open[request.id] = request
        self._has_tenants |= bool(request.tenant)
        self.scheduler.add(request)
        return request

    def abort(self, request_id):
        self.open.pop(request_id, None)
        self.scheduler.remove(request_id)

    def fail(self, digest, error):
        self._take(self.scheduler.fail_waiting(digest, error))

    def tokens(self, request):
        return [token for output in self.outputs[request.id] for token in output.tokens]

    def step(self):
        plan = self.scheduler.plan(self.loaded)
        self.device = {slot: d for slot, d in (self.device | dict(plan.installs)).items() if d}
        self._check(plan)
        written = [self._write(task) for task in plan.tasks]
        results = [self._read(*pair) for pair in zip(plan.tasks, written, strict=True)]
        self._take(self.scheduler.apply(plan, results))
        return plan

    def drain(self):
        while self.open:
            assert self.step().tasks, "requests wait, and nothing runs"

    def _take(self, outputs):
        for output in outputs:
            assert output.request_id in self.open
            self.outputs[output.request_id].append(output)
            if output.finish or output.error:
                del self.open[output.request_id]

    def _check(self, plan):
        running, capacity = self.scheduler.running, self.capacity
        held = [self._footprints[digest] for digest in self.device.values()]
        assert set(self.device) <= set(range(capacity.slots))
        assert len(set(self.device.values())) == len(held)
        assert sum(bool(each.table_bytes) for each in held) <= capacity.heads
        assert Footprint.total(held) <= capacity.bytes
        for each in running:
            assert self.device[each.slot] == each.digest if each.digest else each.slot == BASE_SLOT
        users = Counter(each.digest for each in running)
        assert all(r.users == users[d] for d, r in self.scheduler.slots.residents.items())
        pages = {page for each in running for page in each.pages}
        assert len(pages) == self.scheduler.pages.used
        assert all(0 <= page < self.scheduler.pages.total for page in pages)
        assert sum(len(task.chunk.token_ids) for task in plan.tasks) <= self.limits.tokens
        assert len(plan.tasks) <= len(running) <= self.limits.sequences
        # Only a copy, or another tenant's turn at reading prompts, makes a sequence sit out a step.
        planned = {task.request_id for task in plan.tasks}
        idle = [each for each in running if each.request.id not in planned]
        assert not idle or self._copies or self._has_tenants
        assert self._copies or not any(each.generated and each.decoding for each in idle)
        slots = [task.chunk.slot for task in plan.tasks]
        assert slots == sorted(slots)

    def _write(self, task):
        request, chunk = self.open[task.request_id], task.chunk
        tokens, end = [*request.prompt, *self.tokens(request)], chunk.past + len(chunk.token_ids)
        assert list(chunk.token_ids) == tokens[chunk.past : end] != []
        assert chunk.rotary_set == self.rotary_set(len(tokens))
        assert self.device.get(chunk.slot, "") == digest_of(request)
        expected = states(request, tokens[:end], chunk.rotary_set)
        for position in range(chunk.past, end):
            state = None if OVERFLOWS in chunk.token_ids else expected[position]
            self._memory[_place(chunk, position)] = state
        return expected

    def _read(self, task, expected):
        found = [self._memory[_place(task.chunk, position)] for position in range(len(expected))]
        if None in found:
            return Result(finite=not (task.draw or task.targets))
        assert found == expected, "a page holds another prefix"
        token = expected[-1] % 7 if task.draw else None
        return Result(token, None, tuple(Score(target, ()) for target in task.targets))


def _place(chunk, position):
    return chunk.pages[position // PAGE_SIZE], position % PAGE_SIZE
