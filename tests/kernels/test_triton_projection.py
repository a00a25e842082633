"""The Triton back end's projections: their tiles, their launches, and the ops joined to them."""

from dataclasses import replace
from itertools import groupby

import numpy as np
import pytest
import torch
from kernel_cases import (
    ROUNDING,
    TRITON_DTYPES,
    Chunk,
    Pair,
    batch_of,
    install,
    low_rank,
    project,
    weight,
)

from benchmarks.random_model import packed
from lorafleet.kernels.batch import Batch
from lorafleet.kernels.interface import Attention, Norm, PagedCache, Part
from lorafleet.kernels.select import Sizes, choose_backend
from lorafleet.kernels.triton.linear.projection import Projection
from lorafleet.kernels.triton.linear.tiles import SLICES, TILE, TokenTiles
from lorafleet.kernels.triton.linear.tunables import PRODUCT, SHRINK, ProductCase, ShrinkCase
from lorafleet.kernels.triton.tuning import Target, Tiles
from lorafleet.kernels.weights import AdapterWeights, Update

pytestmark = pytest.mark.triton

Q, K, V, O, GATE, UP, DOWN, Q_NORM, K_NORM, MLP_NORM, LAST_NORM, SITES = range(12)  # noqa: E741
HIDDEN, CHANNELS, ROWS = 72, 88, 32


@pytest.fixture(autouse=True)
def poisoned_scratch(monkeypatch):
    """Scratch starts as NaN, or as an address that no kernel may read."""
    scratch = Projection._scratch

    def poisoned(*arguments):
        memory = scratch(*arguments)
        return memory.fill_(torch.nan if memory.is_floating_point() else 16)

    monkeypatch.setattr(Projection, "_scratch", poisoned)


@pytest.fixture
def force(monkeypatch):
    """A function that overrides fields of the tiles, by tunable. The rest are a GPU's guesses."""

    def with_fields(**fields):
        def choose(self, tunable, case):
            target = self.target
            if target.architecture == "interpreter" and tunable.name in fields:
                target = target._replace(architecture="hopper")
            return tunable.guess(target, case)._replace(**fields.get(tunable.name, {}))

        fields = {"product": {}, "shrink": {}, "finish": {}} | fields
        monkeypatch.setattr(Tiles, "choose", choose)

    return with_fields


def launches(backend, monkeypatch):
    """The name of each launch from now on."""
    device, seen = backend._device, []
    launch, matmul = device.launch, device.matmul

    def watched(kernel, grid, *arguments, **named):
        seen.append(kernel.fn.__name__)
        launch(kernel, grid, *arguments, **named)

    monkeypatch.setattr(device, "launch", watched)
    monkeypatch.setattr(device, "matmul", lambda *args: (seen.append("cublas"), matmul(*args)))
    return seen


class Layer:
    """Random weights of a decoder layer, and three adapters that change it in different ways."""

    def __init__(self, head_size=16, turned=None, head_norms=False):
        self.attention = Attention(3, 1, head_size, 0.2)
        self.head_norms, self.turned = head_norms, turned or head_size
        shapes = {Q: (3 * head_size, HIDDEN), K: (head_size, HIDDEN), V: (head_size, HIDDEN)}
        shapes |= {O: shapes[Q][::-1], GATE: (CHANNELS, HIDDEN), UP: (CHANNELS, HIDDEN)}
        shapes[DOWN] = HIDDEN, CHANNELS
        self.weights = {site: weight(*shape) for site, shape in shapes.items()}
        self.biases = {site: torch.randn(shapes[site][0]) / 4 for site in (Q, V, UP)}
        sizes = {Q_NORM: head_size, K_NORM: head_size, MLP_NORM: HIDDEN, LAST_NORM: HIDDEN}
        self.norms = {site: torch.rand(size) + 0.5 for site, size in sizes.items()}
        self.x, self.residual = torch.randn(2, ROWS, HIDDEN)

        def dora(site):
            gain, bias = torch.rand(2, shapes[site][0]) + 0.25
            return low_rank(*shapes[site], 17, gain=gain, bias=bias)

        updates = [
            {site: low_rank(*shape, 3) for site, shape in shapes.items()},
            {site: dora(site) for site in (K, UP, DOWN)},
            {site: Update(gain=torch.rand(sizes[site]) + 0.5) for site in (K_NORM, LAST_NORM)},
        ]
        self.adapters = [AdapterWeights(by_site, 1) for by_site in updates]

    def record(self, kernels, dtype):
        """Return a back end, and a function that replays the layer on it, with NaN for padding."""
        ops = choose_backend(kernels, "auto", dtype, Sizes(3, SITES, 1, ROWS, 8))
        install(ops, self.adapters)
        size = self.attention.head_size
        widths = HIDDEN, HIDDEN, HIDDEN, 5 * size, 3 * size, 2 * CHANNELS, CHANNELS
        buffers = [ops.buffer(ROWS, width) for width in widths]
        x, residual, delta, qkv, attended, expanded, activated = buffers
        angles = ops.buffer(ROWS, self.turned, exact=True)
        frequencies = torch.linspace(0.1, 1, self.turned // 2, device=ops.device)[None]
        pages = torch.arange(16, dtype=torch.int32, device=ops.device).flip(0)
        cache = PagedCache(ops.new_cache(self.attention, 16), pages)
        biases = {site: bias.to(ops.device) for site, bias in self.biases.items()}
        parts = {s: Part(ops.pack(w), s, biases.get(s)) for s, w in self.weights.items()}
        norms = {site: Norm(w.to(ops.device), site, 1e-5) for site, w in self.norms.items()}

        def step(batch):
            ops.angles(frequencies, 1.0, batch, angles)
            ops.project(x, [parts[Q], parts[K], parts[V]], batch, qkv)
            if self.head_norms:
                for site, heads in (Q_NORM, qkv[:, : 3 * size]), (K_NORM, qkv[:, 3 * size : -size]):
                    ops.normalize(heads, norms[site], batch, heads)
            ops.rotate(qkv[:, :-size], angles, size, batch)
            ops.attend(qkv, self.attention, cache, batch, attended)
            ops.project(attended, [parts[O]], batch, delta)
            ops.normalize(residual, norms[MLP_NORM], batch, x, add=delta)
            ops.project(x, [parts[GATE], parts[UP]], batch, expanded)
            ops.activate(expanded, "silu", batch, activated)
            ops.project(activated, [parts[DOWN]], batch, delta)
            ops.normalize(delta, norms[LAST_NORM], batch, delta)

        replay = ops.record(step)

        def run(chunks):
            batch = batch_of(chunks)
            for values in buffers:
                values.fill_(torch.nan)
            cache.pages.zero_()
            x[: len(batch)], residual[: len(batch)] = (
                self.x[: len(batch)],
                self.residual[: len(batch)],
            )
            replay(batch)
            assert not cache.pages.isnan().any()
            return torch.cat([residual, delta], 1)[: len(batch)].float().cpu()

        return ops, run


def chunks_of(*slots_and_lengths):
    """Chunks after two earlier tokens. Each takes two entries of the layer's own block table."""
    return [Chunk([0] * length, 2, [0, 0], slot) for slot, length in slots_and_lengths]


def assert_layer_agrees(layer, dtype, *batches):
    (backend, ours), (_, expected) = (layer.record(name, dtype) for name in ("triton", "reference"))
    tolerance = max(2e-5, 2 * ROUNDING[dtype])
    for chunks in batches:
        torch.testing.assert_close(ours(chunks), expected(chunks), atol=tolerance, rtol=tolerance)
    backend.close()


DECODING = chunks_of((-1, 1), (1, 1), (2, 1))
MIXED = chunks_of((-1, 4), (0, 18), (1, 1), (2, 1))
BASE = chunks_of((-1, 2), (-1, 3))
NARROW = {"columns": 32, "slice": 16, "warps": 1}
TILES = {
    "by token": ({"finish": NARROW, "product": {"splits": 2}}, [DECODING, DECODING[1:]]),
    "listed": ({"finish": NARROW | {"listed": True, "programs": 0}}, [MIXED]),
    "base": ({"finish": NARROW | {"rows": 4}, "product": {"splits": 3}}, [BASE]),
    "forked": ({"shrink": {"forked": True, "splits": 4, "depth": 32}}, [DECODING]),
    "cublas": ({"product": {"cublas": True}, "finish": {"listed": True}}, [MIXED, BASE]),
    "apart": ({"finish": {"fused": False}}, [DECODING]),
}


@pytest.mark.parametrize("name", TILES)
@pytest.mark.parametrize(
    "dtype",
    [d if d == "float16" else pytest.param(d, marks=pytest.mark.exhaustive) for d in TRITON_DTYPES],
)
def test_a_fused_layer_matches_the_reference_beside_padding_of_nan(force, name, dtype):
    fields, batches = TILES[name]
    force(**fields)
    layer = Layer(head_size=24, head_norms=True) if name in ("listed", "by token") else Layer()
    assert_layer_agrees(layer, dtype, *batches)


@pytest.mark.parametrize("name", ["by token", pytest.param("cublas", marks=pytest.mark.exhaustive)])
def test_whole_matrices_replace_every_split_of_a_fused_layers_products(force, name):
    fields, batches = TILES[name]
    force(**fields)
    layer = Layer()
    wholes = {site: Update(whole=weight(*layer.weights[site].shape)) for site in (V, UP, DOWN)}
    layer.adapters[1] = AdapterWeights(wholes, 1)
    assert_layer_agrees(layer, "float16", batches[0])


HEAD_FORMS = {
    "gates and partial RoPE": ("qkvg", ["qq", "kk"], 8),
    "a norm of the values": ("qkv", ["qq", "kk", "vv"], 24),
    "values from keys": ("qk", ["kv", "qq", "kk"], 6),
    "queries alone": ("q", ["qq"], 24),
}
"""A projection's parts, the input and the output of each norm, and the values that RoPE turns."""


@pytest.mark.parametrize("form", HEAD_FORMS)
@pytest.mark.parametrize("tiles", ["listed", "apart"])
def test_each_form_of_attention_is_joined_to_its_projection(force, monkeypatch, form, tiles):
    force(**TILES[tiles][0])
    (roles, norms, turned), chunks = HEAD_FORMS[form], chunks_of((-1, 1), (0, 5))
    shape, widths = Attention(2, 2, 24, 0.2), dict.fromkeys("qkvg", 48)
    weights, gains = [weight(48, HIDDEN) for _ in roles], torch.rand(4, 24) + 0.5
    updates = {site: low_rank(48, HIDDEN, 3) for site in range(len(roles))}
    adapter, inputs = (
        AdapterWeights(updates | {4: Update(gain=gains[3])}, 1),
        torch.randn(6, HIDDEN),
    )

    def run(kernels):
        ops = choose_backend(kernels, "auto", "float32", Sizes(1, SITES, 1, 16, 2))
        install(ops, [adapter])
        x, y, out = (ops.buffer(16, width) for width in (HIDDEN, sum(widths.values()), 48))
        heads, angles = dict(zip(widths, y.split(48, 1), strict=True)), ops.buffer(16, turned, True)
        pages = ops.new_cache(shape, 4).fill_(0.5)
        cache = PagedCache(pages, torch.arange(4, dtype=torch.int32, device=ops.device))
        parts = [Part(ops.pack(matrix), site) for site, matrix in enumerate(weights)]
        frequencies = torch.linspace(0.1, 1, turned // 2, device=ops.device)[None]
        own_norms = [Norm(gain.to(ops.device), 4 + i, 1e-5) for i, gain in enumerate(gains)]

        def step(batch):
            ops.angles(frequencies, 1.0, batch, angles)
            ops.project(x, parts, batch, y[:, : 48 * len(parts)])
            for (source, target), norm in zip(norms, own_norms, strict=False):
                ops.normalize(heads[source], norm, batch, heads[target])
            ops.rotate(y[:, : 48 * len(parts[:2])], angles, 24, batch)
            ops.attend(y[:, : 48 if roles == "q" else 144], shape, cache, batch, out)

        replay = ops.record(step)
        x[:6] = inputs
        seen = launches(ops, monkeypatch) if kernels == "triton" else []
        replay(batch_of(chunks))
        return torch.cat([y, out], 1)[:6].cpu(), seen

    (ours, seen), (expected, _) = run("triton"), run("reference")
    torch.testing.assert_close(ours, expected, atol=2e-5, rtol=2e-5)
    if not torch.cuda.is_available():  # A GPU replays its graphs, and launches nothing.
        assert ("rotate_heads" in seen) == ("normalize_rows" in seen) == (tiles == "apart")


def test_a_norm_takes_in_the_sum_before_it_and_the_gate_after_it(monkeypatch):
    values, gain = torch.randn(3, 2, 24), torch.rand(12) + 0.5

    def run(kernels):
        ops = choose_backend(kernels, "auto", "float32", Sizes(1, SITES, 1, 2, 2))
        x, y, gates, out = *values.to(ops.device, copy=True), ops.buffer(2, 24)
        norm = Norm(gain.to(ops.device), 0, 1e-5)

        def step(batch):
            ops.add(x, y, 0.5, batch)
            ops.normalize(x, norm, batch, out)
            ops.normalize(out, norm, batch, out)
            ops.gate(out, gates, "silu", batch)

        replay = ops.record(step)
        seen = launches(ops, monkeypatch) if kernels == "triton" else []
        replay(batch_of(chunks_of((-1, 1), (-1, 1))))
        return torch.cat([x, out], 1).cpu(), seen

    (ours, seen), (expected, _) = run("triton"), run("reference")
    torch.testing.assert_close(ours, expected, atol=2e-5, rtol=2e-5)
    assert torch.cuda.is_available() or seen == ["begin_step", "normalize_rows", "normalize_rows"]


@pytest.mark.parametrize("head_norms", [False, True])
def test_a_decoding_layer_takes_two_launches_for_each_projection(monkeypatch, force, head_norms):
    force(product={"splits": 2})
    backend, run = Layer(head_norms=head_norms).record("triton", "float16")
    seen = []
    monkeypatch.setattr(backend._device, "launch", lambda kernel, *_, **__: seen.append(kernel))
    monkeypatch.setattr(backend._device, "capture", lambda work: work)
    for chunks in (DECODING, DECODING[:1]):
        backend._recordings[0]._graphs.clear()
        seen.clear()
        run(chunks)
        ours = [kernel.fn.__name__ for kernel in seen if _is_linear_or_rowwise(kernel)]
        assert ours == ["multiply", "finish"] * 4


def _is_linear_or_rowwise(kernel):
    return ".linear." in kernel.fn.__module__ or kernel.fn.__module__.endswith(".rowwise")


def test_a_site_that_no_adapter_of_the_batch_touches_takes_one_launch(monkeypatch):
    pair = Pair("triton", "float16")
    adapters = [AdapterWeights({site: low_rank(16, 32, 2)}, 1) for site in (0, 1)]
    x, weights, seen = torch.randn(2, 32), [weight(16, 32)], launches(pair.backend, monkeypatch)
    for slots, expected in ([-1, 1], ["multiply"]), ([0, 1], ["multiply", "finish"]):
        seen.clear()
        pair.agree(lambda backend: project(backend, x, weights, slots, adapters))  # noqa: B023
        assert seen == expected


@pytest.mark.parametrize("listed", [False, True])
def test_split_inputs_add_up_under_gains_and_biases(triton_pair, force, listed):
    force(product={"splits": 3}, shrink={"splits": 2}, finish={"listed": listed})
    inputs, slots = 300, [-1, 0] + [1] * (5 if listed else 1)
    dora = low_rank(20, inputs, 17, gain=torch.rand(20) + 0.5, bias=torch.randn(20))
    adapters = [AdapterWeights({0: low_rank(20, inputs, 1)}, 1), AdapterWeights({1: dora}, 1)]
    weights = [packed(20, inputs, "int4", 128), weight(20, inputs)]
    x, bias = torch.randn(len(slots), inputs), torch.randn(20)
    triton_pair.agree(lambda backend: project(backend, x, weights, slots, adapters, bias))


def test_the_largest_tile_matches_the_reference(triton_pair, force):
    force(product={"rows": 256, "outputs": 128, "warps": 8, "stages": 2})
    x, weights = torch.randn(261, 40), [weight(48, 40, "int4")]
    triton_pair.agree(lambda backend: project(backend, x, weights, [-1] * len(x)))


def test_cublas_takes_packed_and_reordered_weights_but_never_float32(
    triton_pair, force, monkeypatch
):
    force(product={"cublas": True})
    weights = [packed(20, 75, "int4", 32, shuffled=True), packed(9, 75, "fp8", 99), weight(7, 75)]
    x, seen = torch.randn(3, 75), launches(triton_pair.backend, monkeypatch)
    triton_pair.agree(lambda backend: project(backend, x, weights, [-1] * 3))
    assert seen.count("cublas") == (0 if triton_pair.dtype == "float32" else 3)


@pytest.mark.parametrize("product", [{"cublas": True}, {"splits": 1}, {"splits": 2}], ids=str)
def test_a_wide_float32_output_is_not_rounded(force, product):
    force(product=product)
    backend = Pair("triton", "float16").backend
    x, matrix = torch.randn(3, 200).half(), weight(37, 200, "float16")
    out = torch.zeros(3, 48, device=backend.device)
    backend.project(x.to(backend.device), [Part(backend.pack(matrix), 0)], Batch([-1] * 3), out)
    expected = torch.nn.functional.pad(x.float() @ matrix.float().T, (0, 11))
    torch.testing.assert_close(out.cpu(), expected, atol=2e-5, rtol=2e-5)


@pytest.mark.parametrize("listed", [False, True])
def test_an_update_survives_in_float16_when_its_low_rank_values_would_overflow(force, listed):
    force(finish={"listed": listed})
    update = low_rank(16, 32, 4)
    adapters = [AdapterWeights({0: replace(update, b=update.b / 1e3, scale=1e3)}, 1)]
    x, weights = 300 * torch.randn(SLICES, 32), [weight(16, 32)]
    assert (1e3 * x @ update.a.T).abs().max() > torch.finfo(torch.float16).max
    Pair("triton", "float16").agree(
        lambda backend: project(backend, x, weights, [0] * SLICES, adapters) / 300
    )


def test_an_update_that_cancels_the_base_is_added_before_any_rounding(force):
    force()
    x, base = torch.randn(1, 16).half().float(), 64 * torch.randn(16, 16).half().float()
    adapters = [AdapterWeights({0: Update(bias=-(x @ base.T)[0])}, 1)]
    ours = project(Pair("triton", "float16").native, x, [base], [0], adapters)
    assert ours.abs().max() < 1e-3  # A product in float16 would be off by up to an eighth.


def test_an_op_on_another_buffer_is_not_joined_to_the_projection(force):
    force()
    backend = Pair("triton", "float32").backend
    x, out, other, activated = (backend.buffer(2, width) for width in (8, 32, 32, 16))
    matrix = weight(16, 8)
    parts = [Part(backend.pack(matrix), site) for site in (0, 1)]

    def step(batch):
        backend.project(x, parts, batch, out)
        backend.activate(other, "silu", batch, activated)

    replay = backend.record(step)
    x.fill_(1)
    replay(batch_of(DECODING[:1]))
    torch.testing.assert_close(out[0].cpu(), matrix.sum(1).repeat(2))
    assert not activated.any()


@pytest.mark.parametrize("architecture", ["ampere", "hopper", "blackwell", "amd"])
def test_the_numbers_of_splits_do_not_follow_the_rows_up_to_64(architecture):
    target, sizes = Target(architecture, 132, 2), range(1, 65)
    for code, inputs in ("dense", 4096), ("int4", 14336):
        products = [ProductCase(rows, inputs, 6144, 3, code) for rows in sizes]
        shrinks = [ShrinkCase(rows, inputs, 3, code != "dense") for rows in sizes]
        for tunable, cases in (PRODUCT, products), (SHRINK, shrinks):
            assert len({tunable.guess(target, case).splits for case in cases}) == 1


def test_the_lists_hold_each_token_once_and_fit_the_room_of_a_graph():
    random = np.random.default_rng(0)
    for _ in range(100):
        lengths = random.choice([0, 1, 2, SLICES - 1, SLICES, TILE, TILE + 1, 50], 6)
        slots = np.repeat(np.arange(-1, 5), lengths).tolist()
        needed, lists = TokenTiles.of(Batch(slots))
        tiles, tasks = (entries.reshape(-1, 4).tolist() for entries in lists)
        assert TokenTiles.for_graphs(len(slots), False, 5)[-1].covers(needed)
        assert [is_base for is_base, _ in groupby(t[0] == 0 for t in tiles)] != [True, False]

        in_tiles, in_tasks = np.zeros(len(slots)), np.zeros((len(slots), SLICES))
        for row, first, count, _ in tiles:
            assert count <= TILE and set(slots[first : first + count]) == {row - 1}
            in_tiles[first : first + count] += 1
        for first, count, index, _ in tasks:
            assert count <= TILE and len(set(slots[first : first + count])) == 1
            in_tasks[first : first + count, slice(None) if count == 1 else index] += 1
        assert (in_tiles == 1).all() and (in_tasks == 1).all()
