"""The sweep of tiles: what its check notices, which candidates it keeps, and what a crash costs."""

from itertools import cycle
from typing import NamedTuple

import pytest
import torch

from benchmarks.gpu.checking import CheckedModel
from benchmarks.gpu.devices import open_device
from benchmarks.gpu.precompile import Precompiler
from benchmarks.gpu.rehearsal import TINY_SIZES
from benchmarks.gpu.tune import sweep
from benchmarks.gpu.workload import Load
from benchmarks.random_model import MISTRAL_7B, QWEN3_5_9B, RandomBase
from lorafleet.kernels.triton.tuning import Tunable

pytestmark = pytest.mark.triton

TINY = MISTRAL_7B | {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 64}
TINY |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
LOAD = Load(1, (5,), adapters=2, context=20)


class Case(NamedTuple):
    rows: int


class Tile(NamedTuple):
    kind: str = "plain"


SECONDS = {"plain": [1], "skips": [0.1], "raises": [0.1], "banned": [0.1]}
SECONDS |= {"lucky": [0.5, 0.5, 1.1], "narrow": [0.8], "better": [0.9], "good": [0.95]}
"""The modelled times that each kind of tile takes in turn. `narrow` loses elsewhere."""
TRIAL = Tunable("trial", lambda target, case: Tile(), lambda case: {"kind": list(SECONDS)})


@pytest.fixture
def device(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    torch.manual_seed(0)
    return open_device()


@pytest.fixture
def model(device):
    model = CheckedModel(device, RandomBase(TINY), [LOAD])
    model.install(16)
    return model


def test_the_check_fails_if_a_launch_is_left_out_after_a_right_run(device, model):
    """Its results would still be in the scratch or the buffer, if those were not poisoned."""
    # With adapters, later kernels would read addresses that the missing one had not written.
    check, launch = model.checker(LOAD._replace(adapters=0)), device.launch
    device.replayed = []
    for left_out in ("multiply", "attend_pages"):
        device.launch = launch
        assert check() < model.most_error
        device.launch = lambda kernel, *rest, left_out=left_out, **named: (
            kernel.fn.__name__ == left_out or launch(kernel, *rest, **named)
        )
        assert check() == torch.inf


def test_the_check_sees_a_wrong_recurrent_state_behind_right_logits(device):
    base = RandomBase(QWEN3_5_9B | TINY_SIZES | {"num_hidden_layers": 32}, layers=1)
    load, launch = LOAD._replace(adapters=0), device.launch
    model = CheckedModel(device, base, [load])
    check, device.replayed = model.checker(load), []
    assert check() < model.most_error

    def spoiling(kernel, *rest, **named):
        launch(kernel, *rest, **named)
        if kernel.fn.__name__ == "attend_pages":  # The delta net's layer has run by then.
            list(model.backend.states.values())[-1][model.first_written] *= 1.5

    device.launch = spoiling
    assert check() > 0.4


def test_only_a_right_tile_that_is_steadily_faster_is_kept_and_found_again(
    device, model, monkeypatch
):
    tiles, launch, asks = device.tiles(model.backend.cache_dtype), device.launch, sweep._Step.asks

    def kind():
        return tiles.choose(TRIAL, Case(16)).kind

    def tuned_launch(kernel, *arguments, **named):
        assert kind() not in ("raises", "banned")
        if "gather" in kernel.fn.__name__:
            named["num_stages"] = 1 + list(SECONDS).index(kind())
        if kind() != "skips" or "attend" not in kernel.fn.__name__:
            launch(kernel, *arguments, **named)

    device.launch, device.least_seconds = tuned_launch, 0
    subject, in_contrast = sweep.Subject.of(model, model, LOAD), []
    subject = subject._replace(
        run=lambda run=subject.run: (in_contrast.clear(), run()),
        run_contrast=lambda: in_contrast.append(True),
    )
    device.graph = lambda work: cycle(
        [2] if in_contrast and kind() == "narrow" else SECONDS[kind()]
    )
    device.seconds = lambda times, repeats: next(times)
    monkeypatch.setattr(
        sweep._Step, "asks", lambda *given: [ask for ask in asks(*given) if ask.tunable is TRIAL]
    )
    compiler = Precompiler(device, workers=1)
    search = sweep.Sweep(device, tiles, compiler, [{"suspect": ["trial", "kind", "banned"]}])
    messages = search.visit(sweep.Turn(1, LOAD), subject)
    records = [message for message in messages if isinstance(message, dict)]
    compiler.close()

    trials = {record["tile"]["kind"]: record for record in records if "tile" in record}
    assert list(trials) == ["skips", "raises", "lucky", "narrow", "better", "good"]
    assert "wrong" in trials["skips"] and "dropped" in trials["raises"]
    assert [name for name, trial in trials.items() if trial.get("won")] == ["better"]
    assert records[-1]["speedup"] == pytest.approx(1 / 0.9)
    assert open_device().tiles(model.backend.cache_dtype).choose(TRIAL, Case(9)).kind == "better"
