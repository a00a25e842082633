"""Released models are accepted at their real sizes, and get a sane plan on a small and a large GPU.

No weight has data, and no GPU runs. As a script, this module prints the table in docs/gpu.md.
"""

import gc
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from devices import Meta
from released import CONFIGS, open_released

from lorafleet.kernels.triton.backend import TritonBackend
from lorafleet.models.errors import ModelError
from lorafleet.models.kv_groups import KvGroups
from lorafleet.models.media.tower import tower_bytes
from lorafleet.models.parallel import Parallelism
from lorafleet.worker.engine.memory_plan import _activation_bytes, plan_memory
from lorafleet.worker.runner.rank import Rank
from lorafleet.worker.scheduler.kv_cache import most_pages
from lorafleet.worker.settings import EngineSettings
from lorafleet.worker.sizes import GIB

pytestmark = pytest.mark.slow

FREE = {24: 22 * GIB, 80: 79 * GIB}
"""About what a GPU of so many gigabytes has free."""
TYPICAL_LENGTH = 2048
FEWER_BITS = {"none": "int8", "int8": "int4"}
PUBLISHED_BYTES = {
    "Qwen3.5-9B": 19_306_216_416,
    "Gemma 4 E4B": 15_992_314_836,
    "Gemma 4 12B": 23_919_460_448,
    "Gemma 4 31B": 62_546_177_752,
}
"""The total sizes of the hub's tensors, which confirm the configs and the lists of tensors."""


@pytest.fixture(scope="module", params=CONFIGS)
def released(request, tmp_path_factory):
    return request.param, *open_released(request.param, tmp_path_factory.mktemp("released"))


def plan_as_advised(base, free, **fields):
    """Plan with the default settings, and follow each refusal's advice until the plan succeeds."""
    flags = dict.fromkeys(["max_num_seqs", "max_num_batched_tokens"])
    flags |= dict.fromkeys(["kv_cache_gib", "adapter_cache_gib"])
    settings = EngineSettings.build(gpu=True, **flags, **fields)
    probe = TritonBackend(Meta(), "auto", 1, len(base.site_map.sites), 1, 1)
    while True:
        try:
            return settings, plan_memory(base, probe, settings, 512 * GIB, free)
        except ModelError as refusal:
            if "quantize the weights" in str(refusal):
                settings = replace(settings, quantization=FEWER_BITS[settings.quantization])
            elif "raise --tensor-parallel-size" in str(refusal):
                ranks = 2 * settings.parallelism.ranks
                settings = replace(settings, parallelism=Parallelism(ranks))
            else:
                raise


def typical_sequences(base, settings, memory):
    """How many sequences of a typical length can decode at once."""
    windows = KvGroups.of(base.spec, settings.parallelism.tensor).windows
    return min(memory.step.sequences, memory.pages // most_pages(windows, 1, TYPICAL_LENGTH))


def cache_and_slots(memory):
    return memory.pages * memory.page_bytes + memory.states * memory.state_bytes + memory.slot_bytes


def test_the_hubs_tensors_are_accepted(released):
    name, base, tensors = released
    total = sum(tensor.nbytes for tensor in tensors.values())
    assert total == PUBLISHED_BYTES.get(name, total)
    assert bool(base.tower) == ("vision_config" in CONFIGS[name])


@pytest.mark.parametrize("gigabytes", FREE)
def test_the_plan_fits_the_gpu_and_holds_typical_sequences(released, gigabytes):
    _, base, _ = released
    settings, memory = plan_as_advised(base, FREE[gigabytes])
    assert memory.weight_bytes + cache_and_slots(memory) < 0.9 * FREE[gigabytes]
    weights_fill_it = gigabytes == 24 and memory.weight_bytes > 0.73 * FREE[24]
    context, sequences = (TYPICAL_LENGTH, 1) if weights_fill_it else (32768, 4)
    assert memory.max_model_len >= context
    assert typical_sequences(base, settings, memory) >= sequences
    assert not memory.states or memory.states >= 1.25 * memory.step.sequences


class OneGraph(Meta):
    """Launches the first step that is captured, which is the largest, and skips the others."""

    def capture(self, work):
        if not self.launches:
            work()
        return lambda: None


def bytes_on_meta():
    gc.collect()
    tensors = (each for each in gc.get_objects() if type(each) is torch.Tensor and each.is_meta)
    storages = [tensor.untyped_storage() for tensor in tensors]
    return sum({storage._cdata: storage.nbytes() for storage in storages}.values())


def test_a_rank_loads_and_allocates_no_more_than_was_planned(released, monkeypatch):
    _, base, _ = released
    settings, memory = plan_as_advised(base, FREE[80])
    if base.is_quantized or settings.quantization != "none":
        pytest.skip("Quantized weights cannot be packed without data.")
    monkeypatch.setattr(base.checkpoint, "matrices_on", "meta")
    before, device, step = bytes_on_meta(), OneGraph(), memory.step
    sizes = memory.capacity.slots, len(base.site_map.sites), step.tokens, step.sequences
    backend, shard = TritonBackend(device, "auto", *sizes), Parallelism().shard(base.spec, 0)
    rank = Rank(base, backend, memory.applied_to(settings), shard, None, memory)
    planned = memory.weight_bytes - tower_bytes(base) + cache_and_slots(memory)
    activations = _activation_bytes(base.spec, step.tokens)
    assert planned < bytes_on_meta() - before < planned + activations
    assert len(device.launches) > len(base.spec.layers)
    rank.backend.close()


def describe(base, free, **fields):
    """A cell of the table. A plan for very few sequences is followed by a roomier one."""
    settings, memory = plan_as_advised(base, free, **fields)
    bits, ranks = settings.quantization, settings.parallelism.ranks
    needs = ", ".join([bits] * (bits != "none") + [f"{ranks} GPUs"] * (ranks > 1))
    sequences = typical_sequences(base, settings, memory)
    cell = f"{needs}: " * bool(needs) + f"{memory.max_model_len:,} / {sequences}"
    if sequences >= 4:
        return cell
    if bits in FEWER_BITS:
        return f"{cell}. With {describe(base, free, quantization=FEWER_BITS[bits])}"
    more = Parallelism(2 * ranks)
    return f"{cell}. With {describe(base, free, quantization=bits, parallelism=more)}"


if __name__ == "__main__":
    print("| Base | 24 GB | 80 GB |\n|---|---|---|")
    for name in CONFIGS:
        with tempfile.TemporaryDirectory() as folder:
            base, _ = open_released(name, Path(folder))
        print(f"| {name} | {' | '.join(describe(base, free) for free in FREE.values())} |")
