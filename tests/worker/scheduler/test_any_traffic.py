"""Whatever happens in whatever order: nothing leaks, nothing in use goes, every request ends.

At each step the simulation checks every page that is read, every slot and every limit.
"""

from collections import Counter
from random import Random

import pytest
from engines import poolings
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)
from simulation import ADAPTERS, CONSTRAINED, OVERFLOWS, Simulation, hidden_states, states

from lorafleet.worker.engine.request import LoadError, digest_of
from lorafleet.worker.scheduler.kv_cache import most_pages
from lorafleet.worker.scheduler.states import most_sequences

STEMS = [Random(seed).choices(range(7), k=60) for seed in range(2)]
STEMS.append([*STEMS[0][:40], OVERFLOWS, *STEMS[0][41:]])
digests = st.sampled_from(list(ADAPTERS))
limits = st.fixed_dictionaries(
    {
        "tokens_a_draw": st.sampled_from([1, 1, 3]),
        "slots": st.integers(1, 4),
        "heads": st.integers(1, 2),
        "size": st.sampled_from([40, 55, 200]),
        "long_after": st.sampled_from([40, 1000]),
        "tokens": st.sampled_from([7, 16, 100, 2048]),
        "sequences": st.sampled_from([2, 10, 128]),
        "context": st.sampled_from([16, 1024]),
    }
)
requests = st.fixed_dictionaries(
    {
        "prompt": st.builds(lambda stem, n: stem[:n], st.sampled_from(STEMS), st.integers(1, 60)),
        "max_tokens": st.sampled_from([0, 1, 9, 36]),
        "digest": st.just("") | digests,
        "activation": st.sampled_from([0, 0, 0, 1, 16, 20, 21, 48, 59]),
        "tenant": st.sampled_from(["", "acme", "bolt"]),
        "cache_salt": st.sampled_from(["", "salt"]),
        "constraints": st.sampled_from([None, None, CONSTRAINED]),
        "score_prompt": st.booleans(),
        "end_ids": st.sampled_from([frozenset(), frozenset([3])]),
    }
)
while_open = precondition(lambda self: self.world.open)


class Traffic(RuleBasedStateMachine):
    def __init__(self, windows, recurrent, overlap, seen):
        super().__init__()
        self.windows, self.recurrent, self.overlap = windows, recurrent, overlap
        self.seen, self.world, self.requests, self.filling = seen, None, {}, set()
        self.digests = {}

    def some_open(self, index):
        return list(self.world.open)[index % len(self.world.open)]

    @initialize(
        limits=limits,
        spare_pages=st.sampled_from([0, 3, 24]),
        states=st.sampled_from([40, 8, 5, 2]),
        copies=st.booleans(),
    )
    def start(self, limits, spare_pages, states, copies):
        if self.recurrent:
            sequences = min(limits["sequences"], most_sequences(states))
            limits |= {"recurrent_states": states, "sequences": sequences}
        if self.overlap:
            limits |= {"overlap": True, "tokens_a_draw": 1}
        self.draws_one = limits["tokens_a_draw"] == 1
        copying = self.filling.__contains__ if copies else None
        pages = most_pages(self.windows, limits["tokens"], 60 + 36) + spare_pages
        self.world = Simulation(
            ADAPTERS, pages=pages, windows=self.windows, copying=copying, **limits
        )
        self.scheduler = self.world.scheduler

    @rule(arrivals=st.lists(requests, min_size=1, max_size=5))
    def arrive(self, arrivals):
        for fields in arrivals:
            length = fields["pooled"].end if "pooled" in fields else len(fields["prompt"])
            latest = length - 1 if fields["digest"] else 0
            request = self.world.add(**fields | {"activation": min(fields["activation"], latest)})
            self.requests[request.id], self.digests[request.id] = request, fields["digest"]

    @precondition(lambda self: not self.requests)
    @rule(fields=requests)
    def outgrow_the_pages(self, fields):
        """Requests that hypothesis draws are seldom long enough to preempt each other."""
        fields |= {"prompt": STEMS[0][:27], "max_tokens": 9, "digest": ""}
        self.arrive([fields | {"cache_salt": str(salt)} for salt in range(4)])
        self.step(8)

    @precondition(lambda self: self.recurrent)
    @rule(fields=requests, stem=st.sampled_from(STEMS))
    def repeat_a_long_prompt(self, fields, stem):
        """Requests that hypothesis draws are seldom long enough for a snapshot."""
        self.arrive([fields | {"prompt": stem[:60], "score_prompt": False}] * 2)

    @rule(fields=requests, stem=st.sampled_from(STEMS), adapters=st.lists(digests, max_size=3))
    def share_a_document(self, fields, stem, adapters):
        fields |= {"prompt": stem, "activation": 50, "score_prompt": False}
        self.arrive([fields | {"digest": digest} for digest in adapters])

    @rule(fields=requests, stem=st.sampled_from(STEMS), kind=st.integers(0, 5))
    def pool(self, fields, stem, kind):
        """One prompt in any way, and then a long one whose prefix the next can reuse."""
        kinds = [(fields["prompt"], kind), (stem, kind), (stem, 0)]
        for prompt, which in kinds:
            pooled = poolings(len(prompt))[which]
            self.arrive([fields | {"prompt": prompt, "constraints": None, "pooled": pooled}])

    @rule(fields=requests, kind=st.sampled_from([2, 4]))
    def preempt_a_pooling(self, fields, kind):
        """Requests that hypothesis draws are seldom preempted with a part of their result."""
        fields |= {"prompt": STEMS[1], "digest": "", "constraints": None}
        self.arrive([fields | {"pooled": poolings(len(STEMS[1]))[kind]}])
        self.step(1)
        for sequence in list(self.scheduler.running):
            if sequence.request.pooled and sequence.computed < sequence.final_length:
                self.scheduler._preempt(sequence)
                self.seen["preempted in the middle of pooling"] += 1
                self.seen["preempted"] -= 1  # That counts the scheduler's own choices.

    @rule(count=st.integers(1, 12))
    def step(self, count):
        for _ in range(count):
            earlier = {chunk.request_id for chunk in self.world.in_flight}
            self.world.step()
            waiting = {sequence.id for sequence in self.scheduler.waiting.heads()}
            self.seen["preempted in flight"] += bool(earlier & waiting)
            tables = [table for one in self.scheduler.running for table in one.block_tables]
            self.seen["slid"] += any(table.first for table in tables)

    @while_open
    @rule(index=st.integers(0, 20))
    def abort(self, index):
        self.world.abort(self.requests.pop(self.some_open(index)).id)

    @while_open
    @rule(index=st.integers(0, 20))
    def abort_while_a_step_runs(self, index):
        request = self.requests.pop(self.some_open(index))
        chunks = self.world.step(meanwhile=lambda: self.world.abort(request.id))
        self.seen["aborted in flight"] += any(chunk.request_id == request.id for chunk in chunks)

    @while_open
    @rule(index=st.integers(0, 20))
    def delay_or_deliver_masks(self, index):
        request = self.world.open[self.some_open(index)]
        if request.constraints:
            self.world.masks.late ^= {request.id}

    @rule(digest=digests)
    def forget(self, digest):
        needed = digest in (digest_of(request.adapter) for request in self.world.open.values())
        needed |= digest in (self.digests[chunk.request_id] for chunk in self.world.in_flight)
        assert self.scheduler.forget(digest) != needed

    @rule(pinned=st.sets(digests, max_size=2))
    def pin(self, pinned):
        self.scheduler.slots.pinned = sorted(pinned)

    @rule(slot=st.integers(0, 3))
    def begin_or_end_a_copy(self, slot):
        self.filling.symmetric_difference_update({slot})

    @rule(digest=digests)
    def leave_the_host_cache(self, digest):
        if digest not in self.scheduler.slots.residents:
            self.world.loaded.pop(digest, None)

    @rule(fields=requests)
    def fail_to_load(self, fields):
        self.arrive([fields])
        if (digest := fields["digest"]) and digest not in self.scheduler.slots.residents:
            self.world.loaded.pop(digest, None)
            self.world.fail(digest, LoadError())

    @rule(digest=digests)
    def load(self, digest):
        self.world.loaded[digest] = ADAPTERS[digest]

    def teardown(self):
        if world := self.world:
            world.loaded = dict(ADAPTERS)
            world.masks.late.clear()
            world.drain()
            for request in self.requests.values():
                self.assert_ended_rightly(request)
            self.assert_nothing_leaks()

    def assert_ended_rightly(self, request):
        outputs, tokens = self.world.outputs[request.id], self.world.tokens(request)
        if outputs[-1].error:
            overflowed = not isinstance(outputs[-1].error, LoadError)
            assert OVERFLOWS in request.prompt or not overflowed
            self.seen["overflowed" if overflowed else "failed"] += 1
            return
        if request.pooled:
            self.assert_pooled_rightly(request)
            return
        text = [*request.prompt, *tokens]
        if self.draws_one:
            for length in range(len(request.prompt), len(text)):
                state = states(request, text[:length], self.world.rotary_set(length))[-1]
                assert text[length] == state % 7
        scored = tuple(score.logprob for each in outputs for score in each.prompt_scores)
        assert scored == (request.prompt[1:] if request.options.prompt_logprobs == 0 else ())
        assert not request.end_ids & set(tokens[:-1])
        if request.end_ids & set(tokens):
            assert outputs[-1].finish == "stop" and len(tokens) <= request.options.max_tokens
        else:
            assert outputs[-1].finish == "length" and len(tokens) == request.options.max_tokens
        self.seen["cached"] += bool(outputs[0].cached_tokens)
        self.seen["activated on cached pages"] += 0 < outputs[0].cached_tokens <= request.activation

    def assert_pooled_rightly(self, request):
        [output], pooled = self.world.outputs[request.id], request.pooled
        assert (output.finish, output.tokens, output.prompt_scores) == ("stop", (), ())
        assert output.cached_tokens <= pooled.start
        rotary_set = self.world.rotary_set(len(request.prompt))
        rows = hidden_states(states(request, request.prompt, rotary_set)[pooled.start : pooled.end])
        wanted = rows if pooled.reduction == "each" else rows.mean(0, keepdims=True)
        assert output.pooled == pytest.approx(wanted, abs=1e-4)
        self.seen["pooled on cached pages"] += bool(output.cached_tokens)

    def assert_nothing_leaks(self):
        world, scheduler, pages = self.world, self.scheduler, self.scheduler.cache.pool
        self.seen.update(preempted=scheduler.preemptions, evicted=scheduler.slots.evictions)
        scheduler.slots.pinned = ()
        assert all(scheduler.forget(digest) for digest in ADAPTERS)
        assert not (world.step() or world.device or scheduler.waiting or pages.used)
        assert sorted(pages.take() for _ in range(pages.total)) == list(range(pages.total))
        assert not self.recurrent or not scheduler.cache.states.pool.used


@pytest.mark.slow
@pytest.mark.fuzz
@pytest.mark.parametrize("overlap", [False, True], ids=["serial", "overlapped"])
@pytest.mark.parametrize(
    ("windows", "recurrent"),
    [([None], False), ([5], False), ([1, 33, None], False), ([None], True)],
    ids=str,
)
def test_under_any_traffic_every_request_ends_rightly_and_nothing_leaks(
    windows, recurrent, overlap
):
    seen, steps = Counter(), settings(stateful_step_count=60)
    run_state_machine_as_test(lambda: Traffic(windows, recurrent, overlap, seen), settings=steps)
    events = "failed", "overflowed", "cached", "preempted", "evicted", "aborted in flight"
    assert all(seen[event] > 5 for event in events), seen
    assert seen["activated on cached pages"] > 5, seen
    assert seen["pooled on cached pages"] > 5, seen
    assert seen["preempted in the middle of pooling"] > 5, seen
    assert (seen["slid"] > 5) == any(windows), seen
    assert (seen["preempted in flight"] > 5) == overlap, seen
