"""An image whose tokens see each other both ways is computed in one chunk."""

from dataclasses import asdict
from random import Random
from types import SimpleNamespace

import numpy as np
import pytest
from simulation import Simulation

from lorafleet.models.media.placeholders import Item, Span
from lorafleet.worker.scheduler.scheduler import StepLimits

LENGTH = 40
STEP = StepLimits(tokens=12, sequences=6).fitting(LENGTH)
_MODALITY = SimpleNamespace(spec=SimpleNamespace(bidirectional_tokens=LENGTH, rotary_axes=()))


def images_at(*starts):
    item = Item("image", b"", _MODALITY, LENGTH)
    return tuple(Span(start, item, np.zeros((LENGTH, 1), np.float32)) for start in starts)


@pytest.mark.parametrize("overlap", [False, True])
def test_no_chunk_starts_or_ends_inside_an_image_under_preemption_and_reuse(overlap):
    world, random = (
        Simulation(pages=30, windows=(None, 8), overlap=overlap, **asdict(STEP)),
        Random(0),
    )
    requests = {}
    for _ in range(20):
        start = random.choice([0, 5, 16])
        prompt = [start] * (start + 2 * LENGTH + 3) + [random.randrange(3)] * random.randrange(20)
        media = random.choice([(), images_at(start), images_at(start, start + LENGTH + 1)])
        request = world.add(prompt, 60, media=media, cache_salt=str(len(media)), tenant="one")
        requests[request.id] = request
    while world.open:
        chunks = world.step()
        for chunk in chunks:
            for span in requests[chunk.request_id].media:
                ends = chunk.past, chunk.past + len(chunk.token_ids)
                assert not any(span.start < end < span.end for end in ends)
        if sum(len(chunk.token_ids) for chunk in chunks) > STEP.budget:
            assert [len(c.token_ids) for c in chunks if len(c.token_ids) > 1] == [LENGTH]
    assert world.scheduler.preemptions
    assert any(outputs[0].cached_tokens for outputs in world.outputs.values())


@pytest.mark.parametrize("tenant", ["", "other"])
def test_an_image_does_not_starve_under_an_endless_flood_of_prompts(tenant):
    world, random = Simulation(**asdict(STEP)), Random(0)
    request = world.add(range(LENGTH + 9), 2, media=images_at(7))
    for _ in range(20):
        while len(world.open) < 12:
            world.add([random.randrange(99) for _ in range(5)], 2, tenant=tenant)
        world.step()
    assert len(world.tokens(request)) == 2
