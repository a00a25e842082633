"""How many of a pooling job's inputs are in the engine at once."""

import pytest

from lorafleet.worker.engine.request import Request
from lorafleet.worker.frontend.pooling.window import Window
from lorafleet.worker.options import GenerationOptions


@pytest.mark.parametrize(("tokens", "at_once"), [(128, 8), (5000, 2), (1, 256)])
def test_a_few_steps_of_inputs_run_at_once_and_each_goes_once_in_order(tokens, at_once):
    prompt, options = (1,) * tokens, GenerationOptions()
    window = Window((Request(number, prompt, options) for number in range(300)), 256)
    sent = window.fill()
    for finished in range(300):
        assert len(sent) == min(finished + at_once, 300)
        window.remove(sent[finished])
        sent += window.fill()
    assert [request.id for request in sent] == list(range(300))
