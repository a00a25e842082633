"""Pooled requests get the final hidden states of transformers, however their prompts are run."""

from random import Random

import numpy as np
import pytest
import tiny
import torch
from engines import driving

from lorafleet.models.decoder.decoder import Decoder
from lorafleet.models.tasks.pooled import Pooled
from lorafleet.worker.scheduler.scheduler import StepLimits

PROMPT = Random(0).choices(range(4, 300), k=45)
REDUCTIONS = {
    "each": lambda states, positions: states,
    "mean": lambda states, positions: states.mean(0),
    "weighted_mean": lambda states, positions: np.average(states, 0, positions + 1),
    "mean_sqrt_length": lambda states, positions: states.sum(0) / len(states) ** 0.5,
    "max": lambda states, positions: states.max(0),
}


@torch.no_grad()
def expected(model, prompt, pooled):
    states = model(input_ids=torch.tensor([prompt]), output_hidden_states=True).hidden_states[-1]
    positions = np.arange(pooled.start, pooled.end)
    return np.atleast_2d(REDUCTIONS[pooled.reduction](states[0].numpy()[positions], positions))


def assert_pools_as(model, driver, adapter=None, prompt=PROMPT, tolerance=2e-4):
    """Run every kind of pooling beside a stream, and compare them all."""
    end = len(prompt)
    kinds = [Pooled(end - 1, end), Pooled(0, 1), Pooled(0, end), Pooled(0, end, "mean")]
    kinds += [Pooled(5, end - 2, reduction) for reduction in REDUCTIONS]
    requests = [driver.request(prompt, adapter=adapter, pooled=pooled) for pooled in kinds]
    stream, *answers = driver.run([driver.request(prompt[:9], 4, adapter), *requests])
    assert stream.tokens == tiny.greedy(model, prompt[:9], 4)
    for pooled, answer in zip(kinds, answers, strict=True):
        assert (answer.finish, answer.tokens, answer.pooled.dtype) == ("stop", [], np.float32)
        wanted = expected(model, prompt, pooled)
        np.testing.assert_allclose(answer.pooled, wanted, 0, tolerance, err_msg=str(pooled))


@pytest.mark.parametrize(
    "settings", [{"kernels": "reference"}, {"step": StepLimits(13), "overlap": True}], ids=str
)
def test_every_reduction_gives_the_states_of_transformers(base, adapters, settings):
    model = tiny.oracle(base, adapters["plain"])
    with driving(base, threads=1, **settings) as driver:
        assert_pools_as(model, driver, driver.ref(adapters["plain"]))


def test_only_tokens_that_are_drawn_from_reach_the_vocabularys_head(base, monkeypatch):
    asked, logits = [], Decoder.logits

    def counting(self, batch, rows):
        asked.append(len(rows))
        return logits(self, batch, rows)

    monkeypatch.setattr(Decoder, "logits", counting)
    with driving(base, threads=1) as driver:
        kinds = Pooled(44, 45), Pooled(0, 45)
        driver.run([driver.request(PROMPT, score_prompt=True, pooled=each) for each in kinds])
        assert asked == []
        driver.run([driver.request(PROMPT, 1, pooled=each) for each in (*kinds, None)])
        assert asked == [1]
