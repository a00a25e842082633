"""The real scheduler, input batch and pooler, around a model that remembers who wrote which page.

Its recurrent state is a hash of all the tokens that it has been fed, in their order.
"""

import pickle
import zlib
from collections import Counter, defaultdict
from itertools import count, product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from engines import make_request

from lorafleet.kernels.batch import BASE_SLOT, PAGE_SIZE
from lorafleet.kernels.reference import ReferenceBackend
from lorafleet.kernels.weights import Footprint
from lorafleet.worker.engine.request import AdapterRef, GenerationError, Output, Score, digest_of
from lorafleet.worker.runner.input_batch import InputBatch
from lorafleet.worker.runner.pooler import Pooler
from lorafleet.worker.runner.runner import NOT_FINITE
from lorafleet.worker.scheduler.kv_cache import KvCache
from lorafleet.worker.scheduler.scheduler import Scheduler, StepLimits
from lorafleet.worker.scheduler.slots import Capacity, Slots
from lorafleet.worker.structured.token_mask import Constraints

PLAIN = {name: Footprint(10) for name in "abcd"}
HEADS = {name: Footprint(5, {table: 20}) for name, table in zip("xyz", "TTU", strict=True)}
ADAPTERS = PLAIN | HEADS | {"large": Footprint(40)}
OVERFLOWS = 999
"""A token that makes its whole chunk's keys NaN, as 0 * inf does in attention."""
UNMASKED = 998
"""The token that a constrained request draws without its mask. No caller may get it."""
CONSTRAINED = Constraints(np.full(125, 255, np.uint8), {}, "allowed_token_ids")


def ref(digest, file_bytes=1):
    return AdapterRef(digest, Path(digest), 1000, file_bytes)


def _first_state(request, rotary_set):
    return zlib.crc32(f"{request.options.cache_salt} {rotary_set}".encode())


def _acting(request, position):
    """The digest of the adapter that must compute the token at `position`."""
    return digest_of(request.adapter) if position >= request.activation else ""


def _next_state(state, token, digest):
    return hash((state, token, zlib.crc32(digest.encode())))


def states(request, tokens, rotary_set):
    """For each token, a number that stands for it and for all that its keys depend on."""
    state = _first_state(request, rotary_set)
    return [state := _next_state(state, t, _acting(request, at)) for at, t in enumerate(tokens)]


def hidden_states(token_states):
    """Final hidden states of width 1, in small whole numbers, for the result of `states`."""
    return (np.array(token_states)[:, None] % 101).astype(np.float32)


class Chunk(NamedTuple):
    """One sequence's part of a step, as the kernels would see it."""

    request_id: int
    slot: int
    rotary_set: int
    past: int
    token_ids: list
    block_tables: list
    read_and_write: list
    """The numbers of the recurrent states that the chunk reads and writes, if there are any."""


class Masks:
    """Stands in for the grammar workers. A test says whose masks are late, or are not bits."""

    def __init__(self):
        self.late, self.given, self.held, self.fetches = set(), {}, set(), 0

    def fetch(self, queries):
        self.fetches += 1
        asked = {query.request_id for query in queries}
        self.held |= asked
        return {own: self.given.get(own, CONSTRAINED.permitted) for own in asked - self.late}

    def release(self, request_id):
        self.held.discard(request_id)


class Simulation:
    """Each step checks every page that is read, every slot and every limit."""

    def __init__(
        self,
        footprints=(),
        *,
        pages=64,
        windows=(None,),
        recurrent_states=0,
        slots=4,
        heads=4,
        size=100,
        long_after=10**6,
        copying=None,
        tokens_a_draw=1,
        overlap=False,
        **limits,
    ):
        self.loaded, self.capacity = dict(footprints), Capacity(slots, heads, size)
        self.rotary_set = lambda length: int(length > long_after)
        self.limits, self.masks = StepLimits(**limits), Masks()
        cache = KvCache(pages, windows, self.limits.tokens, recurrent_states)
        slots = Slots(self.capacity, copying)
        self.scheduler = Scheduler(cache, slots, self.masks, self.limits, long_after)
        ops = ReferenceBackend("float32", 0)
        strides = [1] * (len(windows) + bool(recurrent_states))
        self._inputs = InputBatch(ops, self.limits.sequences, strides, max_length=4096)
        self._pooler = Pooler(ops, lambda digest: None)
        self._recurrent, self.computed_tokens = {}, 0
        self._windows, self._tokens_a_draw = windows, tokens_a_draw
        self.overlap, self.in_flight, self._results, self._drawn = overlap, [], None, []
        self._copies, self._has_tenants, self._was_cut = copying is not None, False, False
        self._passed_by, self._preemptions = {}, 0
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

    def step(self, meanwhile=lambda: None):
        """Call the scheduler as the engine does, and return the new step's chunks.

        `meanwhile` is called while that step is in flight. With `overlap`, the step runs only after
        the one before has been applied, on the pages that its plan gave it.
        """
        self.plan = plan = self.scheduler.plan(self.loaded)
        self.device = {slot: d for slot, d in (self.device | dict(plan.installs)).items() if d}
        chunks = self._chunks(plan)
        self._check(chunks)
        self._apply()
        self.scheduler.settle(plan)
        self.computed_tokens += sum(len(chunk.token_ids) for chunk in chunks)
        if self.scheduler.cache.states:
            self._recur(chunks)
        written = [self._write(chunk) for chunk in chunks]
        self._results = [self._read(index, chunks[index], own) for index, own in enumerate(written)]
        self._drawn = [(*self._results[index].tokens, OVERFLOWS)[0] for index in plan.drawing]
        self.in_flight = chunks
        meanwhile()
        if not self.overlap:
            self._apply()
        return chunks

    def _apply(self):
        if self._results is not None:
            self._take(self.scheduler.apply(self._results))
        self.in_flight, self._results = [], None

    def drain(self):
        while self.open or self.in_flight:
            was_busy = self.in_flight
            assert self.step() or was_busy, "requests wait, and nothing runs"

    def _chunks(self, plan):
        """Built from what a follower would get, so the plan must say every change."""
        sent = pickle.loads(pickle.dumps(plan.for_followers()))
        self._inputs.update(sent)
        batch, tables = self._inputs.next_batch(sent), self._inputs.block_tables.flatten(1).numpy()
        chunks = []
        for request_id, entry in zip(plan.request_ids, batch.chunks.tolist(), strict=True):
            start, length, past, first = entry
            assert batch.positions[start:][:length].tolist() == list(range(past, past + length))
            tokens = batch.token_ids[start:][:length].tolist()
            if tokens[0] < 0:
                assert self.overlap and sent.earlier_draws == len(self._drawn)
                tokens[0] = self._drawn[-1 - tokens[0]]
            groups = len(self._windows)
            states = tables[groups:, first : first + 2].flatten().tolist()
            pages = tables[:groups, first : first + (past + length - 1) // PAGE_SIZE + 1].tolist()
            slot, rotary_set = batch.slots[start], batch.rotary_sets[start]
            chunks.append(Chunk(request_id, slot, rotary_set, past, tokens, pages, states))
        return chunks

    def _take(self, outputs):
        for output in outputs:
            assert output.request_id in self.open and UNMASKED not in output.tokens
            self.outputs[output.request_id].append(output)
            if output.finish or output.error:
                del self.open[output.request_id]

    def _check(self, chunks):
        running, capacity, pool = self.scheduler.running, self.capacity, self.scheduler.cache.pool
        held = [self._footprints[digest] for digest in self.device.values()]
        assert set(self.device) <= set(range(capacity.slots))
        assert len(set(self.device.values())) == len(held)
        assert sum(bool(footprint.table_bytes) for footprint in held) <= capacity.heads
        assert Footprint.total(held) <= capacity.bytes
        for sequence in running:
            acting = _acting(sequence.request, sequence.computed)
            assert self.device.get(sequence.slot, "") == acting
            assert acting or sequence.slot == BASE_SLOT
            assert sequence.held_pages <= self.scheduler.cache.most_pages(sequence)
        users = Counter(sequence.digest for sequence in running)
        assert all(r.users == users[d] for d, r in self.scheduler.slots.residents.items())
        pages = {page for one in running for table in one.block_tables for page in table.pages}
        assert len(pages) == pool.used
        assert all(0 <= page < pool.total for page in pages)
        states = self.scheduler.cache.states
        assert not states or len(running) <= states.pool.used <= 2 * len(running)
        assert all(request.id in self.open for request in self.plan.new_requests.values())
        assert self.masks.held <= {sequence.request.id for sequence in running}
        assert sum(len(chunk.token_ids) for chunk in chunks) <= self.limits.tokens
        assert len(chunks) <= len({one.row for one in running}) == len(running)
        assert len(running) <= self.limits.sequences
        slots = [chunk.slot for chunk in chunks]
        assert slots == sorted(slots)
        if not (self._copies or self._tokens_a_draw > 1 or states):
            self._check_turns(chunks)

    def _check_turns(self, chunks):
        """Only a late mask, or another prompt's turn, makes a sequence sit out a step.

        One tenant has two prefills under way only after an activation has cut a chunk short.
        """
        running = self.scheduler.running
        excused = {chunk.request_id for chunk in chunks} | self.masks.late
        idle = [sequence for sequence in running if sequence.id not in excused]
        assert not idle or self._has_tenants or self._was_cut or self.masks.late
        assert not any(sequence.generated and sequence.decoding for sequence in idle)
        prefilling = [one for one in running if one.computed < len(one.tokens)]
        is_cut = any(one.computed == one.activation for one in prefilling)
        self._was_cut = is_cut or (self._was_cut and bool(prefilling))
        # No prompt has two turns while another sits out, unless it is admitted again.
        if self.scheduler.preemptions > self._preemptions:
            self._passed_by, self._preemptions = {}, self.scheduler.preemptions
        prompts = {chunk.request_id for chunk in chunks if len(chunk.token_ids) > 1}
        earlier = {one.id: self._passed_by.get(one.id, set()) for one in idle}
        assert all(prompts.isdisjoint(passers) for passers in earlier.values())
        self._passed_by = {own: passers | prompts for own, passers in earlier.items()}

    def _recur(self, chunks):
        """Feed each chunk to the state that it reads, as kernels do: in no order."""
        writes = [chunk.read_and_write[1] for chunk in chunks]
        assert len(set(writes)) == len(writes)
        for chunk in chunks:
            read, write = chunk.read_and_write
            assert 0 <= write < self.scheduler.cache.states.pool.total
            assert read == write or read not in writes
            request = self.open.get(chunk.request_id)
            state = _first_state(request, chunk.rotary_set) if request else "extra"
            if chunk.past:
                state = self._recurrent[read]
            digest = self.device.get(chunk.slot, "")
            for token in chunk.token_ids:
                is_spoiled = state is None or token == OVERFLOWS
                state = None if is_spoiled else _next_state(state, token, digest)
            self._recurrent[write] = state

    def _write(self, chunk):
        request, end = self.open.get(chunk.request_id), chunk.past + len(chunk.token_ids)
        tokens = [*request.prompt, *self.tokens(request)] if request else []
        if end > len(tokens):  # The last step has ended or failed the request.
            assert self.overlap
            for table, position in product(chunk.block_tables, range(chunk.past, end)):
                self._memory[_place(table, position)] = None if request else "extra"
            return None
        assert chunk.token_ids == tokens[chunk.past : end] != []
        assert chunk.rotary_set == self.rotary_set(len(tokens))
        digest = self.device.get(chunk.slot, "")
        assert digest == _acting(request, chunk.past) == _acting(request, end - 1)
        expected = states(request, tokens[:end], chunk.rotary_set)
        for group, table in enumerate(chunk.block_tables):
            for position in range(chunk.past, end):
                state = None if OVERFLOWS in chunk.token_ids else (group, expected[position])
                self._memory[_place(table, position)] = state
        return expected

    def _read(self, index, chunk, expected):
        output = Output(chunk.request_id)
        if expected is None:
            return Output(chunk.request_id, (UNMASKED,))
        targets = [token for run in self.plan.scored if run.chunk == index for token in run.targets]
        draws = index in self.plan.drawing
        is_finite = self._reads_finite_history(chunk, expected)
        for run in self.plan.pooled:
            if run.chunk == index:
                assert run.first - self.plan.counts[:index].sum() == run.position - chunk.past >= 0
                hidden = hidden_states(expected[run.position :][: run.length])
                hidden += 0 if is_finite else np.inf
                [table] = self._pooler.pool([run], torch.from_numpy(hidden))
                if table.isnan().any():
                    return Output(chunk.request_id, error=GenerationError(NOT_FINITE))
                output.pooled = table.numpy() if len(table) else None
        if not is_finite:
            output.error = GenerationError(NOT_FINITE) if draws or targets else None
            return output
        if draws:
            output.tokens = tuple((expected[-1] + more) % 7 for more in range(self._tokens_a_draw))
            is_constrained = self.open[chunk.request_id].constraints is not None
            if (self.plan.rows[index] in self.plan.masks) != is_constrained:
                assert self.overlap and is_constrained
                output.tokens = (UNMASKED,)
        output.prompt_scores = tuple(Score(target, ()) for target in targets)
        return output

    def _reads_finite_history(self, chunk, expected):
        """Whether all that the chunk reads is finite. If so, it must be the sequence's own."""
        if chunk.read_and_write:
            state = self._recurrent[chunk.read_and_write[1]]
            if state is None:
                return False
            assert state == expected[-1], "a recurrent state has another history"
        for group, (window, table) in enumerate(
            zip(self._windows, chunk.block_tables, strict=True)
        ):
            visible = range(max(0, chunk.past + 1 - window) if window else 0, len(expected))
            found = [self._memory[_place(table, position)] for position in visible]
            if None in found:
                return False
            assert found == [(group, expected[at]) for at in visible], "a page holds another prefix"
        return True


def _place(table, position):
    return table[position // PAGE_SIZE], position % PAGE_SIZE
