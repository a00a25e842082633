"""The shapes for which the Triton back end captures graphs."""

from itertools import pairwise
from random import Random

import numpy as np
import pytest

from lorafleet.kernels.batch import Batch
from lorafleet.kernels.triton.device_batch import Changes, HostBatch, Limits
from lorafleet.kernels.triton.graphs import GraphShapes, buckets

COMMON = 0b0011


def random_batch(random, limits):
    """A batch within the limits, sorted by slot, whose chunks are often just past a tile."""
    counts = []
    longest = random.choice([1, 2, 17, 65, 129, limits.tokens])
    for _ in range(random.choice([random.randint(1, limits.sequences), limits.sequences])):
        count = min(random.choice([1, longest, longest]), limits.tokens - sum(counts))
        counts += [count] if count else []
    counts = np.array(counts)
    past = np.array([random.choice([0, 15, 600, 9000, 130_000]) for _ in counts])
    slots = np.sort([random.randrange(-1, limits.slots) for _ in counts]).repeat(counts)
    starts = counts.cumsum() - counts
    positions = (np.arange(len(slots)) + (past - starts).repeat(counts)).astype(np.int32)
    chunks = np.column_stack([starts, counts, past, 0 * past]).astype(np.int32)
    return Batch(slots.tolist(), 0 * positions, positions, 0 * positions, chunks)


@pytest.mark.parametrize("limits", [Limits(8192, 512, 256), Limits(100, 7, 2), Limits(9, 9, 20)])
def test_every_batch_within_the_limits_fits_a_graph_that_was_captured_at_the_start(limits):
    shapes, random = GraphShapes(limits, COMMON, recurrent=True), Random(0)
    planned = set(shapes.largest_first())
    assert len(planned) < 400
    for _ in range(150):
        batch = random_batch(random, limits)
        sites = random.choice([0b0001, 0b0110]) if max(batch.slots) >= 0 else 0
        host = HostBatch.of(batch, Changes(sites, 256 if sites else 0), recurrent=True)
        shape = shapes.covering(host.shape, decoding=len(batch.chunks) == len(batch))
        assert shape in planned and shape.covers(host.shape)
        assert shape.changes.touches(2) == (sites == 0b0110)
        assert len(host.encode(shape)) == shape.size


def test_tensor_ranks_capture_under_half_as_many_shapes():
    limits, random = Limits(8192, 512, 256), Random(0)
    whole, cut = (GraphShapes(limits, COMMON, pieces) for pieces in (1, 65))
    assert len(cut.largest_first()) < len(whole.largest_first()) / 2
    for _ in range(30):
        batch = random_batch(random, limits)
        needed = HostBatch.of(batch, Changes(COMMON, 16)).shape
        assert cut.covering(needed, len(batch.chunks) == len(batch)) in cut.largest_first()


def test_adapters_with_whole_matrices_at_any_sites_share_one_further_graph():
    limits = Limits(100, 7, 2)
    shapes, batch = GraphShapes(limits, COMMON), random_batch(Random(0), limits)
    needed = [HostBatch.of(batch, Changes(sites, 0, sites)).shape for sites in (0b0001, 0b0110)]
    (shape,) = {shapes.covering(each, decoding=False) for each in needed}
    assert all(map(shape.covers, needed))
    assert not any(planned.changes.whole_sites for planned in shapes.largest_first())


def test_a_large_batch_is_padded_by_at_most_an_eighth():
    sizes = buckets(16, 8192)
    assert sizes[-1] == 8192
    assert all(larger <= rows * 9 / 8 for rows, larger in pairwise(sizes) if rows >= 512)
