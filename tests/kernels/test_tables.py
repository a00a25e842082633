"""Embeddings and heads, where adapters bring whole tables or single rows."""

import weakref

import pytest
import torch
from kernel_cases import FORMATS, assert_only_wrote, buffer, install, low_rank, tokens, weight

from lorafleet.kernels.batch import Batch
from lorafleet.kernels.interface import Part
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


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("slots", [[-1], [0], [3], [-1, -1, 0, 1, 1, 2, 3, 4, 4, 4, 5]], ids=str)
def test_each_token_is_scored_by_its_own_adapters_head(pair, form, slots):
    base, shared = weight(VOCAB, HIDDEN, form), whole("shared", 100, "bfloat16")
    adapters = [
        AdapterWeights({}, 100, head=shared),
        AdapterWeights({}, VOCAB + 2, head=rows(0, 40, VOCAB, VOCAB + 1)),
        AdapterWeights({2: low_rank(100, HIDDEN, 3)}, 100, head=shared),
        AdapterWeights({}, 60, head=whole("small", 60)),
        AdapterWeights({2: low_rank(VOCAB, HIDDEN, 5, bias=torch.randn(VOCAB))}, VOCAB),
        AdapterWeights({}, VOCAB - 5),
    ]
    x = torch.randn(len(slots), HIDDEN)

    def run(backend):
        install(backend, adapters)
        logits = backend.logits(x, Part(backend.pack(base), 2), Batch(slots))
        sizes = [VOCAB if slot < 0 else adapters[slot].vocab_size for slot in slots]
        assert logits.isfinite().sum(1).tolist() == sizes
        return logits

    pair.agree(run, form)


def test_equal_tables_are_held_once_and_only_while_an_adapter_has_them(pair):
    for backend in (pair.native, pair.reference):
        first, second, other = (
            backend.pack_adapter(AdapterWeights({}, VOCAB, head=whole(digest, VOCAB)))
            for digest in ("same", "same", "other")
        )
        assert first.head is second.head is not other.head
        table = weakref.ref(first.head)
        del first, second
        assert table() is None
