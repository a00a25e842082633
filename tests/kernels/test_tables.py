"""Embeddings and heads, where adapters bring whole tables or single rows."""

import weakref

import pytest
import torch
from kernel_cases import FORMATS, assert_only_wrote, buffer, install, low_rank, tokens, weight

from lorafleet.kernels.interface import Lookup, Part
from lorafleet.kernels.weights import AdapterWeights, Table, TableChange

VOCAB, HIDDEN = 75, 41


def whole(digest, vocab_size, form="float32"):
    return TableChange(Table(digest, weight(vocab_size, HIDDEN, form)))


def rows(*ids):
    row_ids = torch.tensor(ids, dtype=torch.int32)
    return TableChange(None, row_ids, weight(len(ids), HIDDEN), torch.randn(len(ids)))


@pytest.mark.parametrize("form", FORMATS)
def test_each_token_is_embedded_by_its_own_adapters_table(pair, form):
    base = weight(VOCAB, HIDDEN, form)
    adapters = [
        AdapterWeights({}, 100, whole("large", 100, "bfloat16")),
        AdapterWeights({}, VOCAB + 2, rows(0, 40, VOCAB, VOCAB + 1)),
        AdapterWeights({1: low_rank(HIDDEN, VOCAB, 3, gain=torch.randn(HIDDEN))}, VOCAB, rows(9)),
        AdapterWeights({1: low_rank(HIDDEN, 60, 1, "float16")}, 60, whole("small", 60)),
    ]
    sizes = [VOCAB, *(adapter.vocab_size for adapter in adapters)]
    cases = [(token, slot) for slot, size in enumerate(sizes, -1) for token in range(size)]
    batch = tokens(*zip(*cases, strict=True))

    def run(backend):
        install(backend, adapters)
        out = buffer(len(batch), HIDDEN)
        backend.embed(Part(backend.pack(base), 1), 1.5, batch, out)
        assert_only_wrote(out, len(batch))
        return out

    pair.agree(run)


def test_second_embedding_has_changes_of_its_own_and_aliases_take_anothers_row(pair):
    base, own, replaced = weight(VOCAB, HIDDEN), whole("own", VOCAB), rows(3, 9)
    adapters = [
        AdapterWeights({}, VOCAB, rows(3, 7), layer_embedding=own),
        AdapterWeights({}, VOCAB, whole("first", VOCAB), layer_embedding=replaced),
    ]
    batch = tokens([70, 71, 7] * 3, [-1] * 3 + [0] * 3 + [1] * 3)
    lookup = Lookup(aliases=((70, 3), (71, 9)), which=1)
    expected = torch.cat([base[[3, 9, 7]], own.whole.values[[3, 9, 7]], replaced.rows, base[[7]]])

    def run(backend):
        install(backend, adapters)
        out = buffer(len(batch), HIDDEN)
        backend.embed(Part(backend.pack(base), 1), 1.0, batch, out, lookup)
        assert torch.allclose(out[: len(batch)], expected, rtol=0.01, atol=1e-4)
        return out

    pair.agree(run)


def head_adapters():
    """Adapters that change the head in every way. The last outgrows a GPU's usual logits."""
    shared, gain = whole("shared", 100, "bfloat16"), torch.rand(VOCAB) + 0.5
    dora = low_rank(VOCAB, HIDDEN, 21, gain=gain, bias=torch.randn(VOCAB))
    return [
        AdapterWeights({}, 100, head=shared),
        AdapterWeights({}, VOCAB + 2, head=rows(0, *range(3, VOCAB + 2))),
        AdapterWeights({2: low_rank(100, HIDDEN, 3)}, 100, head=shared),
        AdapterWeights({}, 60, head=whole("small", 60)),
        AdapterWeights({2: dora}, VOCAB - 5, head=rows(7)),
        AdapterWeights({2: low_rank(400, HIDDEN, 260)}, 400, head=whole("large", 400)),
    ]


def assert_heads_agree(pair, form, batches, soft_cap=None):
    """Compute the logits of each batch's last tokens in turn, on one recording of the head."""
    base, adapters = weight(VOCAB, HIDDEN, form), head_adapters()
    x = torch.randn(max(len(slots) for slots, _ in batches), HIDDEN)

    def run(backend):
        install(backend, adapters)
        table = backend.pack(base)
        head, results = backend.record_head(x, Part(table, 2), soft_cap), []
        for slots, count in batches:
            batch = tokens([0] * len(slots), slots)
            backend.embed(Part(table, 1), 1.0, batch, buffer(*x.shape))  # The head follows a step.
            logits = head(batch, range(len(slots) - count, len(slots)))
            sizes = [VOCAB if slot < 0 else adapters[slot].vocab_size for slot in slots[-count:]]
            assert logits.is_contiguous() and (logits != -torch.inf).sum(1).tolist() == sizes
            results.append(logits[:, : max(sizes)].flatten().clone())
        return torch.cat(results)

    pair.agree(run, form)


@pytest.mark.parametrize("form", FORMATS)
def test_each_token_is_scored_by_its_own_adapters_head(pair, form):
    mixed = [-1, -1, 0, 1, 1, 2, 3, 4, 4, 4, 5]
    batches = [([-1], 1), ([0], 1), ([3], 1), (mixed[:-1], 9), (mixed, 11), ([-1, 1], 2)]
    assert_heads_agree(pair, form, batches)


def test_many_rows_on_one_head_are_scored_and_capped(pair):
    slots = [-1] * 3 + [0] * 40 + [1] * 2 + [2] * 35 + [4] * 17
    assert_heads_agree(pair, "float32", [(slots, 96), (slots, 20)], soft_cap=1.5)


def test_equal_tables_are_held_once_and_only_while_an_adapter_has_them(pair):
    for backend in (pair.native, pair.reference):
        first, second, other = (
            backend.pack_adapter(AdapterWeights({}, VOCAB, head=whole(digest, VOCAB))).head
            for digest in ("same", "same", "other")
        )
        if backend.name.startswith("triton"):
            first, second, other = first.matrix, second.matrix, other.matrix
        assert first is second is not other
        table = weakref.ref(first)
        del first, second
        assert table() is None
