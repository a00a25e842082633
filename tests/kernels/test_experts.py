"""The mixture of experts as one op: its routing, stacked weights and stacked updates."""

from functools import partial

import pytest
import torch
from kernel_cases import (
    FORMATS,
    assert_only_wrote,
    buffer,
    filled,
    install,
    low_rank,
    open_backend,
    weight,
)

from lorafleet.kernels.batch import Batch
from lorafleet.kernels.interface import ClampedSwiglu, Experts, Part, Routing
from lorafleet.kernels.weights import AdapterWeights, StackedUpdate, Update, stack_updates

COUNT, HIDDEN, SIZE = 5, 83, 41
GATE, UP, DOWN = 1, 2, 3
SHAPES = {GATE: (SIZE, HIDDEN), UP: (SIZE, HIDDEN), DOWN: (HIDDEN, SIZE)}
TOP_TWO = Routing(chosen=2, renormalize=True)
MIXED = [-1] * 3 + [0] * 90 + [1] * 12 + [2] * 9 + [3] + [-1] + [1] * 4
FEW = [-1] + [0] * 5 + [1] * 5 + [2] * 5 + [3]

PACKED = {
    "act-order": {"code": "int4", "group": 32, "zeros": True, "shuffled": True},
    "fp8": {"code": "fp8", "group": 9999},
    "nf4": {"code": "table4", "group": 64},
    "nvfp4": {"code": "fp4", "group": 16},
}


def stacks_of(make):
    return {site: [make(*shape) for _ in range(COUNT)] for site, shape in SHAPES.items()}


def inputs(tokens):
    """Activations, and scores that every type holds exactly and that are all different."""
    scores = torch.rand(tokens, COUNT).argsort(1) / 2 + torch.randint(4, (tokens, COUNT)) / 8
    return torch.randn(tokens, HIDDEN), scores


def adapters():
    """Four adapters: one on every expert alike, two that differ by expert, and an empty one."""

    def everywhere(outputs, inputs):
        a = weight(COUNT * 3, inputs, "bfloat16").unflatten(0, (COUNT, 3))
        b = weight(outputs, 3 * COUNT, "bfloat16").unflatten(1, (3, COUNT)).permute(2, 0, 1)
        return [StackedUpdate(tuple(range(COUNT)), a, b, 0.5)]

    def dora(lora_rank):
        vectors = {"gain": torch.rand(SIZE) + 0.5, "bias": torch.randn(SIZE)}
        return low_rank(SIZE, HIDDEN, lora_rank, **vectors)

    pair = low_rank(HIDDEN, SIZE, 2, "float16")
    rescaled = Update(pair.a, pair.b, scale=-1.5)
    by_site = [
        {site: everywhere(*shape) for site, shape in SHAPES.items()},
        {GATE: stack_updates({0: dora(17), 1: dora(1), 3: dora(17)})},
        {
            UP: stack_updates({expert: Update(bias=torch.randn(SIZE)) for expert in (2, 4)}),
            DOWN: stack_updates({1: pair, 2: rescaled}),
        },
        {},
    ]
    return [AdapterWeights({}, 1, expert_updates=stacks) for stacks in by_site]


def pack(backend, stacks, routing=TOP_TWO, activation="silu", biases=None, scales=None):
    biases = biases or {}
    parts = [Part(backend.pack_stack(iter(stacks[s])), s, biases.get(s)) for s in SHAPES]
    return Experts(*parts, activation, routing, scales)


def mix(backend, x, scores, stacks, slots, updates=(), shared=None, **options):
    install(backend, updates)
    out, experts = buffer(len(slots), HIDDEN), pack(backend, stacks, **options)
    shared = None if shared is None else filled(shared)
    backend.mix_experts(filled(x), filled(scores), experts, Batch(slots), out, shared)
    assert_only_wrote(out, len(slots))
    return out[: len(slots)]


def adapted_layer(form):
    return partial(mix, stacks=stacks_of(partial(weight, form=form)), updates=adapters())


@pytest.mark.parametrize("renormalize", [False, True])
def test_the_reference_equals_transformers_with_each_adapter_merged(renormalize):
    qwen = pytest.importorskip("transformers.models.qwen3_moe.modeling_qwen3_moe")
    config = qwen.Qwen3MoeConfig(
        hidden_size=HIDDEN,
        moe_intermediate_size=SIZE,
        num_experts=COUNT,
        num_experts_per_tok=2,
        norm_topk_prob=renormalize,
        experts_implementation="eager",
    )
    block = qwen.Qwen3MoeSparseMoeBlock(config).requires_grad_(False)
    stacks, adapter, x = stacks_of(weight), adapters()[0], torch.randn(9, HIDDEN)
    merged = {}
    for site, (stack,) in adapter.expert_updates.items():
        merged[site] = torch.stack(stacks[site]) + stack.scale * stack.b.float() @ stack.a.float()
    block.gate.weight.copy_(weight(COUNT, HIDDEN))
    block.experts.gate_up_proj.copy_(torch.cat([merged[GATE], merged[UP]], 1))
    block.experts.down_proj.copy_(merged[DOWN])
    reference, scores = open_backend("reference", "float32"), x @ block.gate.weight.T
    ours = mix(reference, x, scores, stacks, [0] * 9, [adapter], routing=Routing(2, renormalize))
    torch.testing.assert_close(ours, block(x[None])[0])


def test_stacking_keeps_every_update_and_joins_those_that_are_alike():
    updates = {7: low_rank(4, 5, 2), 0: low_rank(4, 5, 2), 3: low_rank(4, 5, 1)}
    updates[4] = Update(updates[3].a, updates[3].b, scale=2.0)
    stacks = stack_updates(updates)
    assert [stack.experts for stack in stacks] == [(0, 7), (3,), (4,)]
    for expert, update in (entry for stack in stacks for entry in stack.unstack()):
        assert update.scale == updates[expert].scale
        assert torch.equal(update.b @ update.a, updates[expert].b @ updates[expert].a)


def test_whole_experts_take_the_place_of_the_bases(pair):
    def wholes(site, *experts):
        return stack_updates({expert: Update(whole=weight(*SHAPES[site])) for expert in experts})

    by_site = [
        {UP: wholes(UP, 0, 1, 3)},
        {GATE: wholes(GATE, 2), DOWN: wholes(DOWN, *range(COUNT))},
    ]
    updates = [AdapterWeights({}, 1, expert_updates=stacks) for stacks in by_site]
    biases = {site: torch.randn(COUNT, shape[0]) / 4 for site, shape in SHAPES.items()}
    slots, (x, scores) = [-1, 0, 0, 0, 1, 1, 1], inputs(7)
    run = partial(mix, x=x / 2, scores=scores, stacks=stacks_of(weight), slots=slots, biases=biases)
    pair.agree(partial(run, updates=updates), "float32")


@pytest.mark.parametrize("form", FORMATS)
def test_mixed_adapters_on_experts_match_the_reference(cpu_pair, form):
    x, scores = inputs(len(MIXED))
    run = partial(adapted_layer(form), x=x / 2, scores=scores, slots=MIXED)
    cpu_pair.agree(run, form)


def test_mixed_adapters_on_biased_experts_match_the_reference(pair):
    x, scores = inputs(len(FEW))
    biases = {UP: torch.randn(COUNT, SIZE), DOWN: torch.randn(COUNT, HIDDEN)}
    pair.agree(partial(adapted_layer("float16"), x=x / 2, scores=scores, slots=FEW, biases=biases))


@pytest.mark.parametrize("size", [1, 2**-20])
def test_a_factor_that_experts_share_acts_as_a_copy_for_each(pair, size):
    def adapter(copies):
        stacks = {}
        for site, (outputs, width) in SHAPES.items():
            torch.manual_seed(site)
            a, b = torch.randn(COUNT, 3, width) / 9, torch.randn(COUNT, outputs, 3) / 2
            if site == DOWN:
                b = b[:1].repeat(copies, 1, 1)
            else:
                a = a[:1].repeat(copies, 1, 1)
            stacks[site] = [StackedUpdate(tuple(range(COUNT)), a / size, b * size)]
        return AdapterWeights({}, 1, expert_updates=stacks)

    x, scores = inputs(4)
    run = partial(mix, x=x / 2, scores=scores, stacks=stacks_of(weight), slots=[0] * 4)
    shared, copied = adapter(1), adapter(COUNT)
    torch.testing.assert_close(
        run(pair.reference, updates=[shared]), run(pair.reference, updates=[copied])
    )
    pair.agree(partial(run, updates=[shared]))


@pytest.mark.parametrize("slots", [[-1] * 3, [-1, 0, 0, 1]])
def test_the_clamped_activation_matches_the_reference(pair, slots):
    x, scores = inputs(len(slots))
    run = partial(adapted_layer("float16"), x=x, scores=scores, slots=slots)
    pair.agree(partial(run, activation=ClampedSwiglu(alpha=1.3, limit=0.75)))


def test_a_shared_expert_and_scaled_shares_match_the_reference(pair):
    x, scores = inputs(4)
    scores, scales = torch.cat([scores, torch.randn(4, 1)], 1), Part(torch.rand(COUNT) + 0.5, 0)
    updates = [AdapterWeights({0: Update(gain=torch.rand(COUNT))}, 1), AdapterWeights({}, 1)]
    run = partial(mix, x=x, scores=scores, stacks=stacks_of(weight), slots=[-1, 0, 0, 1])
    pair.agree(partial(run, updates=updates, shared=torch.randn(4, HIDDEN), scales=scales))


@pytest.mark.parametrize("name", PACKED)
def test_experts_in_a_checkpoints_format_match_the_reference(pair, name):
    """Each expert has an act-order of its own."""
    packed = pytest.importorskip("benchmarks.random_model", exc_type=ModuleNotFoundError).packed
    stacks = stacks_of(partial(packed, **PACKED[name]))
    x, scores = inputs(3)
    x = x / (100 if name == "fp8" else 2)
    run = partial(mix, x=x, scores=scores, stacks=stacks, slots=[-1] * 3)
    pair.agree(run, "int4")


@pytest.mark.parametrize("routing", [Routing(1, False), Routing(3, False), Routing(COUNT, True)])
def test_each_routing_matches_the_reference(pair, routing):
    x, scores = inputs(7)
    run = partial(mix, x=x, scores=50 + scores, stacks=stacks_of(weight), slots=[-1] * 7)
    pair.agree(partial(run, routing=routing, activation="gelu_tanh"))


@pytest.mark.parametrize("form", ["bfloat16", "int4"])
def test_a_token_has_the_same_bits_in_any_batch_and_on_any_threads(isa, form):
    run, (x, scores) = adapted_layer(form), inputs(len(MIXED))
    whole = run(open_backend(isa, "auto", threads=1), x, scores, slots=MIXED)
    backend = open_backend(isa, "auto", threads=3)
    for count in (1, 2, 7, 30, len(MIXED)):
        some = run(backend, x[-count:], scores[-count:], slots=MIXED[-count:])
        assert torch.equal(some, whole[-count:])


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_bad_scores_spoil_their_own_token_and_no_other(cpu_pair, bad):
    run, (x, scores) = adapted_layer("int4"), inputs(len(FEW))
    clean = run(cpu_pair.native, x, scores, slots=FEW)
    scores[0, 0] = scores[3] = scores[9, -1] = bad
    spoiled, others = run(cpu_pair.native, x, scores, slots=FEW), scores.isfinite().all(1)
    assert spoiled[~others].isnan().all()
    assert torch.equal(spoiled[others], clean[others])


def test_scores_that_do_not_fit_the_experts_are_refused(pair):
    x, scores = inputs(1)
    run = partial(mix, pair.native, x, stacks=stacks_of(weight), slots=[-1])
    with pytest.raises(ValueError, match="one score for each expert"):
        run(scores.repeat(1, 2))
    with pytest.raises(ValueError, match="enough to choose from"):
        run(scores, routing=Routing(COUNT + 1, False))


def record_layer(backend, stacks, rows):
    """Return a recording of the op, and its three buffers."""
    experts = pack(backend, stacks)
    x, scores, out = (backend.buffer(rows, width) for width in (HIDDEN, COUNT, HIDDEN))
    replay = backend.record(lambda batch: backend.mix_experts(x, scores, experts, batch, out))
    return replay, x, scores, out


def test_a_recording_routes_each_batch_afresh_with_the_adapters_of_the_moment(pair):
    stacks = stacks_of(weight)
    replay, x, scores, out = record_layer(pair.backend, stacks, 12)
    for slots in ([1], [-1, 0, 2]):
        count, updates = len(slots), adapters()
        new_x, new_scores = inputs(count)
        x[:count], scores[:count] = new_x / 2, new_scores
        install(pair.backend, updates)
        replay(Batch(slots))
        expected = mix(pair.reference, new_x / 2, new_scores, stacks, slots, updates)
        tolerance = max(2e-5, pair.rounding)
        got = out[:count].float().cpu()
        torch.testing.assert_close(got, expected, atol=tolerance, rtol=tolerance)


def test_the_cpu_replays_experts_in_one_native_call(isa, monkeypatch):
    backend, calls = open_backend(isa, "auto"), []
    replay, *_ = record_layer(backend, stacks_of(weight), 12)
    run = backend._library.lf_run
    monkeypatch.setattr(backend._library, "lf_run", lambda *given: calls.append(1) or run(*given))
    replay(Batch([-1] * 12))
    assert len(calls) == 1
