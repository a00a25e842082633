import re

import pytest

from lorafleet.models.base import Base
from lorafleet.models.errors import ModelError
from lorafleet.worker.memory import plan_memory
from lorafleet.worker.settings import EngineSettings


@pytest.fixture
def plan(base):
    def plan(available=2**30, device_free=None, **fields):
        model, settings = Base(base), EngineSettings(kernels="reference", **fields)
        return plan_memory(model, settings.backend(model), settings, available, device_free)

    return plan


@pytest.mark.parametrize("available", [2**19, 2**22, 2**36])
@pytest.mark.parametrize("share", [1.0, 0.85])
def test_a_plan_fits_its_share_of_memory_and_holds_the_longest_request(plan, available, share):
    memory = plan(available, memory_share=share)
    total = memory.weight_bytes + memory.pages * memory.page_bytes + memory.capacity.bytes
    assert total <= available * share
    assert memory.pages * 16 >= memory.max_model_len == 512


def test_sizes_that_were_asked_for_are_used(plan):
    memory = plan(kv_cache_bytes=2**20, adapter_cache_bytes=12345)
    assert (memory.pages * memory.page_bytes, memory.capacity.bytes) == (2**20, 12345)


def test_a_length_past_the_models_limit_is_refused(plan):
    with pytest.raises(ModelError, match=r"--max-model-len is 513.* 512"):
        plan(max_model_len=513)


def test_weights_that_do_not_fit_are_refused_and_quantizing_helps(plan):
    with pytest.raises(ModelError, match="quantize"):
        plan(200_000, max_model_len=16)
    assert plan(200_000, max_model_len=16, quantization="int4").pages


def test_a_small_kv_cache_is_refused_with_the_longest_length_that_works(plan):
    with pytest.raises(ModelError, match="--max-model-len") as refusal:
        plan(kv_cache_bytes=50_000)
    fits = int(re.search(r"to (\d+) or less", str(refusal.value))[1])
    assert plan(kv_cache_bytes=50_000, max_model_len=fits).max_model_len == fits
    with pytest.raises(ModelError):
        plan(kv_cache_bytes=50_000, max_model_len=fits + 1)


@pytest.mark.parametrize("share", [0.5, 0.9])
def test_a_gpus_plan_fills_its_share_of_free_device_memory_and_no_more(plan, share):
    memory = plan(2**40, device_free=2**34, gpu_memory_utilization=share)
    total = memory.weight_bytes + memory.pages * memory.page_bytes + memory.capacity.bytes
    assert 2**34 * share - 2**30 < total < 2**34 * share
    assert memory.host_bytes > 2**34


def test_a_gpu_that_is_too_small_is_refused_with_the_remedies(plan):
    with pytest.raises(ModelError, match=r"each GPU has .* --tensor-parallel-size"):
        plan(2**40, device_free=2**20)
    with pytest.raises(ModelError, match="--kv-cache-gib leaves no room"):
        plan(2**40, device_free=2**34, kv_cache_bytes=2**34)
