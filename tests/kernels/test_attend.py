from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from kernel_cases import (
    UNTOUCHED,
    Chunk,
    Pair,
    assert_only_wrote,
    attend_chunks,
    batch_of,
    buffer,
    filled,
    install,
    open_backend,
    poison_scratch,
    with_tiles_of,
)
from torch.nn.functional import scaled_dot_product_attention

from lorafleet.kernels.batch import PAGE_SIZE
from lorafleet.kernels.interface import NO_SITE, Attention, PagedCache, Part
from lorafleet.kernels.weights import AdapterWeights, Update

PAGES = 32
LENGTHS = (300, 37, 1)
STEPS = [(70, 16, 1), (1, 1, 0), (185, 19, 0), (1, 0, 0), (1, 1, 0), (42, 0, 0)]
SHAPES = {
    "plain": Attention(2, 2, 64, 0.125),
    "grouped": Attention(6, 2, 24, 0.2),
    "one wide group": Attention(50, 1, 6, 0.4),
    "short window": Attention(4, 2, 10, 0.3, window=5),
    "long window": Attention(3, 1, 16, 0.25, window=140),
    "soft cap": Attention(2, 1, 34, 1.0, soft_cap=3.0),
}


def sequences(shape):
    width = (shape.heads + 2 * shape.kv_heads) * shape.head_size
    return [torch.randn(length, width) for length in LENGTHS]


def stale_cache(backend, shape):
    cache = backend.new_cache(shape, PAGES)
    assert cache.nbytes == PAGES * backend.page_bytes(shape)
    cache.view(torch.uint8).fill_(255)  # A NaN in every float format.
    return cache


def step(backend, shape, cache, chunks, qkv):
    out = buffer(len(qkv), shape.heads * shape.head_size)
    attend_chunks(backend, qkv, shape, cache, chunks, out)
    assert_only_wrote(out, len(qkv))
    return out[: len(qkv)]


def attend(backend, shape, inputs, steps=STEPS):
    """Each sequence's outputs. A step says how many tokens of each it takes."""
    cache = stale_cache(backend, shape)
    scattered = torch.randperm(PAGES, generator=torch.Generator().manual_seed(1)).tolist()
    pages = [scattered[:19], scattered[19:22], scattered[22:23]]

    def visible(table, past):
        """Pages behind the window have been freed, and their entries name a page of NaN."""
        freed = max(0, past + 1 - shape.window) // PAGE_SIZE if shape.window else 0
        return [scattered[-1]] * freed + table[freed:]

    outputs = [torch.empty(0, shape.heads * shape.head_size)] * len(inputs)
    for counts in steps:
        active = [(i, len(outputs[i]), count) for i, count in enumerate(counts) if count]
        chunks = [Chunk([0] * count, past, visible(pages[i], past)) for i, past, count in active]
        qkv = torch.cat([inputs[i][past : past + count] for i, past, count in active])
        for i, rows in enumerate(step(backend, shape, cache, chunks, qkv).split(counts)):
            outputs[i] = torch.cat([outputs[i], rows])
    return outputs


SPANS = [(0, 3), (20, 150), (150, 170), (171, 200)]
"""Runs of tokens that see each other. One crosses a block of keys, and is longer than a window."""


def attend_in_spans(backend, shape, qkv, sinks):
    """Attend over two steps, and then once more with the last step's queries alone.

    The sinks are an adapter's, in place of the base's zeros.
    """
    install(backend, [AdapterWeights({1: Update(gain=sinks)}, 1)])
    replaced = Part(torch.zeros_like(sinks), 1)
    ahead = np.zeros(len(qkv), np.int32)
    for start, end in SPANS:
        ahead[start:end] = np.arange(end - start)[::-1]
    pages = torch.arange(PAGES, dtype=torch.int32, device=backend.device)
    cache, outputs = PagedCache(stale_cache(backend, shape), pages), []
    for start, end, width in (0, 10, None), (10, 203, None), (10, 203, shape.query_width):
        chunk = Chunk([0] * (end - start), start, slot=0)
        batch = replace(batch_of([chunk]), lookahead=ahead[start:end])
        out = buffer(end - start, shape.query_width)
        backend.attend(filled(qkv[start:end, :width]), shape, cache, batch, out, replaced)
        outputs.append(out[: end - start])
    assert torch.equal(outputs[1], outputs[2])
    return torch.cat(outputs[:2])


@pytest.mark.parametrize(("window", "looks_ahead"), [(None, True), (9, True), (9, False)])
def test_sinks_spans_and_shared_pages_give_the_plain_softmax(pair, window, looks_ahead):
    shape = Attention(4, 2, 10, 0.3, window, looks_ahead=looks_ahead)
    qkv, sinks = torch.randn(203, 80), torch.tensor([-90.0, 0.5, 2.0, 4.0])
    run = partial(attend_in_spans, shape=shape, qkv=qkv, sinks=sinks)
    pair.agree(run)

    seen = torch.ones(203, 203, dtype=torch.bool).tril()
    for start, end in SPANS:
        seen[start:end, start:end] |= looks_ahead
    q, k, v = qkv.view(203, 8, 10).transpose(0, 1).split([4, 2, 2])
    scores = 0.3 * q @ k.repeat_interleave(2, 0).mT
    weights = scores.exp() * seen.triu(1 - (window or 203))
    weights /= weights.sum(-1, keepdim=True) + sinks.exp()[:, None, None]
    expected = (weights @ v.repeat_interleave(2, 0)).transpose(0, 1).flatten(1)
    torch.testing.assert_close(run(open_backend("reference", "float32")), expected)


def test_the_reference_is_torchs_causal_attention():
    shape = SHAPES["grouped"]
    inputs = sequences(shape)
    q, k, v = inputs[0].unflatten(1, (-1, shape.head_size)).transpose(0, 1).split([6, 2, 2])
    options = {"is_causal": True, "scale": shape.scale, "enable_gqa": True}
    expected = scaled_dot_product_attention(q, k, v, **options).transpose(0, 1).flatten(1)
    ours = attend(open_backend("reference", "float32"), shape, inputs)[0]
    torch.testing.assert_close(ours, expected)


@pytest.mark.parametrize("name", SHAPES)
def test_attention_over_scattered_stale_pages_matches_the_reference(cpu_pair, name):
    cpu_pair.agree(partial(attend, shape=SHAPES[name], inputs=sequences(SHAPES[name])))


@pytest.mark.parametrize(
    ("name", "steps"),
    [
        *((name, 2 if name == "one wide group" else len(STEPS)) for name in SHAPES),
        pytest.param("one wide group", len(STEPS), marks=pytest.mark.exhaustive),
    ],
)
def test_tritons_attention_matches_the_reference(triton_pair, name, steps):
    shape = SHAPES[name]
    triton_pair.agree(partial(attend, shape=shape, inputs=sequences(shape), steps=STEPS[:steps]))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_narrow_cache_rounds_values_as_torch_does(isa, dtype):
    shape, pair = Attention(1, 1, 2048, 1.0), Pair(isa, dtype)
    values = torch.randn(2048) * torch.logspace(-9, 6, 2048)
    qkv = torch.cat([torch.zeros(4096), values])[None]
    out = step(pair.native, shape, stale_cache(pair.native, shape), [Chunk([0], 0, [3])], qkv)
    assert torch.equal(out[0], values.to(getattr(torch, dtype)).float())


@pytest.mark.parametrize("name", ["grouped", "long window"])
def test_chunking_and_threads_change_no_bit(isa, name):
    shape = SHAPES[name]
    inputs = sequences(shape)
    whole = attend(open_backend(isa, "auto", threads=1), shape, inputs, [LENGTHS])
    chunked = attend(open_backend(isa, "auto", threads=3), shape, inputs)
    assert torch.equal(torch.cat(whole), torch.cat(chunked))


def test_a_nan_stays_in_its_own_sequence(pair):
    shape = SHAPES["grouped"]
    inputs = sequences(shape)
    clean = attend(pair.native, shape, inputs, STEPS[:2])
    inputs[1][3] = torch.nan
    first, spoiled, last = attend(pair.native, shape, inputs, STEPS[:2])
    assert spoiled[3:].isnan().all()
    assert torch.equal(first, clean[0]) and torch.equal(last, clean[2])


def test_a_chunk_reads_pages_that_a_later_chunk_fills_in_the_same_step(pair):
    shape = SHAPES["grouped"]
    qkv = sequences(shape)[0][: PAGE_SIZE + 4]
    chunks = [Chunk([0] * 4, PAGE_SIZE, [7, 2]), Chunk([0] * len(qkv), 0, [7, 5])]
    for backend in (pair.native, pair.reference):
        out = step(backend, shape, stale_cache(backend, shape), chunks, torch.cat([qkv[-4:], qkv]))
        torch.testing.assert_close(out[:4], out[-4:])


class LongContexts:
    """A step of chunks, each a (past, count), behind random keys on scattered pages.

    All that the step must not read is NaN: unwritten keys, freed pages and padding rows.
    """

    sinks = None
    ROWS = 144

    def __init__(self, shape, sizes):
        self.shape, self.chunks = shape, []
        lengths = [-(-(past + count) // PAGE_SIZE) for past, count in sizes]
        tables = (1 + torch.randperm(sum(lengths))).split(lengths)
        page = PAGE_SIZE, 2 * shape.kv_heads, shape.head_size
        self.keys = torch.full((1 + sum(lengths), *page), torch.nan)
        for (past, count), table in zip(sizes, tables, strict=True):
            oldest = max(0, past + 1 - shape.window) if shape.window else 0
            seen = torch.arange(oldest, past)
            random = torch.randn(len(seen), *self.keys.shape[2:])
            self.keys[table[seen // PAGE_SIZE], seen % PAGE_SIZE] = random
            table[: oldest // PAGE_SIZE] = 0
            self.chunks.append(Chunk([0] * count, past, table.tolist()))
        width = (shape.heads + 2 * shape.kv_heads) * shape.head_size
        self.inputs = [torch.randn(count, width).half().float() for _, count in sizes]

    def run(self, backend, which=slice(None), recorded=False):
        """The outputs of some of the chunks, run as one step."""
        shape, chunks, inputs = self.shape, self.chunks[which], torch.cat(self.inputs[which])
        qkv = backend.buffer(self.ROWS, inputs.shape[1]).fill_(torch.nan)
        out = backend.buffer(self.ROWS, shape.heads * shape.head_size).fill_(UNTOUCHED)
        qkv[: len(inputs)] = inputs
        pages = backend.new_cache(shape, len(self.keys))
        keys = self.keys if backend.name == "reference" else self.keys.transpose(1, 2)
        pages.copy_(keys.reshape(pages.shape))
        table = [page for chunk in chunks for page in chunk.pages]
        cache = PagedCache(pages, torch.tensor(table, dtype=torch.int32, device=backend.device))
        sinks = None if self.sinks is None else Part(self.sinks.to(backend.device), NO_SITE)
        step = partial(backend.attend, qkv, shape, cache, out=out, sinks=sinks)
        (backend.record(step) if recorded else step)(batch_of(chunks))
        assert (out[len(inputs) :] == UNTOUCHED).all()
        return out[: len(inputs)].float().cpu()


def launch_names(backend, monkeypatch):
    """The names of attention's launches from now on."""
    device, names = backend._device, []
    launch = device.launch

    def watched(kernel, *arguments, **named):
        if kernel.fn.__module__.endswith("attention.paged"):
            names.append(kernel.fn.__name__)
        launch(kernel, *arguments, **named)

    monkeypatch.setattr(device, "launch", watched)
    return names


MIXED = [(1100, 1), (1030, 131), (2, 1), (1600, 3), (40, 6)]


@pytest.mark.triton
@pytest.mark.parametrize(
    ("architecture", "window"),
    [
        ("hopper", None),
        ("hopper", 1030),
        ("interpreter", 530),
        *(
            pytest.param(architecture, 1030, marks=pytest.mark.exhaustive)
            for architecture in ("ampere", "blackwell", "amd")
        ),
    ],
)
def test_a_mixed_step_of_split_contexts_matches_the_reference(monkeypatch, architecture, window):
    pair = Pair("triton", "float16")
    with_tiles_of(pair.backend, architecture)
    poison_scratch(monkeypatch)
    step = LongContexts(Attention(3, 1, 80, 0.3, window, window and 5.0), MIXED)
    step.sinks = window and torch.tensor([8.0, 6.0, -2.0])
    names = launch_names(pair.backend, monkeypatch)
    pair.agree(step.run)
    assert names == ["attend_pages"] * 2 + ["join_splits"] * (window != 530)


@pytest.mark.triton
def test_a_chunks_bits_are_the_same_alone_in_a_batch_and_in_a_padded_graph(monkeypatch):
    backend = open_backend("triton", "float32")
    poison_scratch(monkeypatch)
    sizes = [(1100, 1), (300, 1), (1600, 2), (1030, 5)]
    step = LongContexts(Attention(10, 2, 16, 0.3), sizes)
    alone = torch.cat([step.run(backend, slice(i, i + 1)) for i in range(len(sizes))])
    assert torch.equal(step.run(backend, recorded=True), alone)
    assert torch.equal(step.run(backend, slice(2), recorded=True), alone[:2])
    names = launch_names(backend, monkeypatch)
    step.run(backend, slice(1, 2))
    assert names == ["attend_pages"]


@pytest.mark.triton
def test_pages_past_two_billion_elements_are_addressed_rightly():
    pair, shape = Pair("triton", "float16"), Attention(2, 1, 64, 0.1)
    last = 2**31 // (2 * PAGE_SIZE * 64) + 1
    qkv = torch.randn(20, 4 * 64)

    def run(backend):
        pages = [0, 1] if backend.name == "reference" else [last, last - 1]
        out, cache = buffer(20, 128), backend.new_cache(shape, max(pages) + 1)
        attend_chunks(backend, qkv, shape, cache, [Chunk([0] * 20, 0, pages)], out)
        return out._base

    pair.agree(run)
