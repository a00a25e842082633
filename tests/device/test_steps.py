"""What each kind of step asks of a GPU: launches, transfers, and programs that have no work."""

from itertools import product

import pytest
import torch

from benchmarks.gpu import steps
from benchmarks.gpu.workload import ALL_LINEAR, Load
from benchmarks.random_model import MISTRAL_7B, MODELS, QWEN3_30B_A3B, RandomBase
from lorafleet.kernels import select
from lorafleet.kernels.triton.backend import TritonBackend
from lorafleet.models.tasks.pooled import PooledRange
from lorafleet.worker.scheduler.scheduler import StepLimits

tiny = pytest.importorskip("tiny", exc_type=ModuleNotFoundError)
layer_kinds = pytest.importorskip("layer_kinds")
task_adapters = pytest.importorskip("task_adapters")
pytestmark = pytest.mark.slow


@pytest.fixture
def device(monkeypatch):
    device = steps.Counting()
    device.free_bytes = lambda: 2**32  # So that the engine reserves its slots, as on a GPU.

    def backend(dtype, sizes, *_):
        return TritonBackend(device, dtype, sizes.slots, sizes.sites, sizes.tokens, sizes.sequences)

    monkeypatch.setattr(select, "_triton", backend)
    return device


def test_the_counts_see_a_torch_op_and_an_upload(device):
    x = torch.ones(4, 4, device="meta")
    with device.watching() as counts:
        x[:2].new_empty(3).add_(1)
        x.copy_(torch.ones(4, 4))
    assert counts == {"eager launches": 1, "uploads": 1}


@pytest.mark.parametrize("family", ["gemma2", *layer_kinds.FIELDS])
def test_a_greedy_step_launches_nothing_eagerly_and_downloads_once(device, tmp_path, family):
    """Prompts keep coming, so every step is mixed, and writes to the block tables."""
    base = layer_kinds.make_base(tmp_path / "base", family, head_dim=16)
    tails = family == "gemma4_text"  # A tail has a graph and a batch of its own.
    kinds = [{}, {"modules_to_save": tiny.TABLES, "vocab_size": 333}]
    kinds += [{"trainable_token_indices": [5]}]
    with tiny.driving(base, kernels="triton", dtype="auto", step=StepLimits(600, 16)) as driver:
        folders = [tiny.make_adapter(tmp_path / str(i), base, **k) for i, k in enumerate(kinds)]
        refs = [None, *map(driver.ref, folders)]
        for ref in refs:
            driver.load(ref)
        for length, ref in product((1, 17, 300), refs):
            driver.engine.add(driver.request([length] * length, 30, ref, logprobs=None))
            with device.watching() as counts:
                driver.engine.step()
            assert (counts["eager launches"], counts["captures"], counts["downloads"]) == (0, 0, 1)
            assert counts["replays"] == 3 + tails
            assert counts["uploads"] == 2 + tails or length == 1  # At first, adapters are copied.
        assert driver.engine.status().running == 12


@pytest.mark.parametrize("family", ["llama", "gemma4_text"])
def test_a_pooled_step_captures_nothing_and_downloads_once(device, tmp_path, family):
    """The device's tensors hold no data, so any other read of one would raise."""
    base = layer_kinds.make_base(tmp_path / "base", family, head_dim=16)
    kinds = [(None, PooledRange(0, 150, reduction)) for reduction in ("weighted_mean", "max")]
    with tiny.driving(base, kernels="triton", dtype="auto", step=StepLimits(600, 64)) as driver:
        if family == "llama":
            task_adapters.make(tmp_path / "tagger", base, "TOKEN_CLS")
            driver.load(tagger := driver.ref(tmp_path / "tagger"))
            kinds.append((tagger, PooledRange(0, 150)))
        for ref, pooled in kinds:
            driver.engine.add(driver.request([5] * 150, 1, ref, pooled=pooled))
            with device.watching() as counts:
                driver.engine.step()
            assert (counts["captures"], counts["downloads"]) == (0, 1)
            assert counts["replays"] == (1 if family == "llama" else 1 + 3)  # None is the head's.
        [output] = driver.engine.step()
        assert output.pooled.shape == ((150, 3) if family == "llama" else (1, 64))


def launches_a_layer(config, load, roles):
    one, two = (
        steps.count_launches(config | {"num_hidden_layers": layers}, load, roles)
        for layers in (1, 2)
    )
    return two["launches in graphs"] - one["launches in graphs"]


@pytest.mark.parametrize(
    ("step", "dense", "with_experts"),
    [
        ("32 decoding, base", 9, 12),
        ("32 decoding, adapters on attention", 9, 12),
        ("32 decoding, 32 adapters", 9, 16),
        ("120 decoding and a prompt, 32 adapters", 18, 23),
    ],
)
def test_a_layer_takes_no_more_launches_than_these(step, dense, with_experts):
    counts = [
        launches_a_layer(config, *steps.STEPS[step]) for config in (MISTRAL_7B, QWEN3_30B_A3B)
    ]
    assert counts[0] <= dense and counts[1] <= with_experts


@pytest.mark.parametrize(("model", "most"), [("qwen3.5-9b", 23), ("gemma-4-e2b", 75)])
def test_one_layer_of_each_kind_takes_no_more_kernels_than_these(model, most):
    base = RandomBase(MODELS[model] | {"vocab_size": 1024}, hollow=True, layers=1)
    device, names = steps.Counting(), []
    step = steps.prepare(device, base, *steps.STEPS["32 decoding, 32 adapters"])
    device.launch = lambda kernel, *_, **__: names.append(kernel.fn.__name__)
    step()
    assert not {"rotate_heads", "write_heads", "activate_gates"} & set(names)
    assert names.index("gather_rows") - names.index("multiply") <= most


@pytest.mark.triton
@pytest.mark.skipif(torch.cuda.is_available(), reason="Only the interpreter shows its programs")
def test_a_small_step_in_a_large_servers_graph_launches_at_most_one_wave_of_empty_programs():
    """A grid may fill the GPU once whatever the step, but must not grow with the graph's room."""
    load = Load(11, (6,), adapters=3, context=40)
    launches = steps.count_programs(steps.narrowed(MISTRAL_7B, 32), load, ALL_LINEAR)
    assert 0 < max(launch.empty for launch in launches) <= 4 * steps.Interpreting.processors


@pytest.mark.triton
@pytest.mark.exhaustive
@pytest.mark.skipif(torch.cuda.is_available(), reason="Only the interpreter shows its programs")
def test_most_programs_of_a_mixed_step_have_work():
    step = steps.STEPS["120 decoding and a prompt, 32 adapters"]
    assert steps.empty_share(steps.count_programs(steps.narrowed(MISTRAL_7B, 8), *step)) < 0.5
