"""The gateway's own admission, before a request goes to any replica."""

from contextlib import ExitStack
from dataclasses import fields
from pathlib import Path
from unittest.mock import Mock

import pytest

from lorafleet.cluster.api.gateway import Gateway
from lorafleet.models.limits import LIMITS
from lorafleet.worker.engine.request import AdapterRef, Overloaded


@pytest.fixture
def gateway():
    parts = {part.name: Mock() for part in fields(Gateway) if not part.name.startswith("_")}
    return Gateway(**parts | {"replicas": Mock(view=Mock(replicas={"one": None}))})


def test_twelve_of_the_largest_batches_for_one_embedder_are_open_together(gateway):
    embedder, inputs = AdapterRef("e", Path(), 1, 1, task="embed"), LIMITS.request.inputs
    for _ in range(2):  # All places come back.
        with ExitStack() as held:
            for _ in range(12):
                free = held.enter_context(gateway.admitted("", embedder, inputs))
            free(inputs - LIMITS.queue.open_inputs)
            with pytest.raises(Overloaded):
                held.enter_context(gateway.admitted("", embedder, 1))
            free(1)
            held.enter_context(gateway.admitted("", embedder, 1))


def test_a_flood_on_one_adapter_leaves_room_for_the_same_tenants_others(gateway):
    flooded, quarter = AdapterRef("flooded", Path(), 1, 1), LIMITS.queue.choices // 4
    with ExitStack() as held:
        for _ in range(3):
            free = held.enter_context(gateway.admitted("", flooded, quarter))
        with pytest.raises(Overloaded):
            held.enter_context(gateway.admitted("", flooded, 1))
        held.enter_context(gateway.admitted("", None, quarter))
        free(1)
        held.enter_context(gateway.admitted("", flooded, 1))
