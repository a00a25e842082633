"""A memory plan fits the memory and holds one request, or its refusal gives a way out."""

import re
import threading
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from engines import driving
from released import CONFIGS

from lorafleet.kernels.reference import ReferenceBackend
from lorafleet.kernels.weights import Footprint, slot_growth
from lorafleet.models.checkpoint.base import Architecture, BaseCheckpoint
from lorafleet.models.errors import AdapterTooLarge, ModelError
from lorafleet.models.families.table import read_spec
from lorafleet.models.parallel import Parallelism
from lorafleet.models.sites import SiteMap
from lorafleet.worker.engine.memory_plan import (
    describe_context,
    plan_memory,
    require_room_for_weights,
)
from lorafleet.worker.local import LLM
from lorafleet.worker.scheduler.states import most_sequences
from lorafleet.worker.settings import GPU_STEP, LEAST_GPU_STEP, EngineSettings

GIB = 2**30
FIXTURES = Path(__file__).parents[2] / "fixtures"
LLAMA_8B = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
}


def plan_8b(
    available=64 * GIB, device_free=None, sequences=None, tokens=None, config=LLAMA_8B, **fields
):
    """The plan for Llama 3.1 8B, or another config, in 16 bits, from its shapes alone."""
    spec = read_spec(config)
    base = SimpleNamespace(spec=spec, site_map=SiteMap(spec), tied=False, is_quantized=False)
    base.stored_bytes = lambda module: 2 * torch.Size(module.shape).numel()
    base.stored = lambda module, rows, inputs: torch.ones(16, module.shape[1])[rows, inputs]
    flags = {"max_num_seqs": sequences, "max_num_batched_tokens": tokens}
    sizes = {"kv_cache_gib": None, "adapter_cache_gib": None}
    built = EngineSettings.build(gpu=bool(device_free), kernels="reference", **flags, **sizes)
    settings = replace(built, **fields)
    return plan_memory(base, settings.probe(base), settings, available, device_free)


def kv_bytes(memory):
    return memory.pages * memory.page_bytes + memory.states * memory.state_bytes


def advised_length(refusal):
    return int(re.search(r"--max-model-len to (\d+) or less", str(refusal.value))[1])


SMALL_GPU, SMALL_HOST = {"device_free": 23 * GIB}, {"available": 24 * GIB}


@pytest.fixture
def plan(base):
    def plan(available=2**30, device_free=None, **fields):
        model, settings = BaseCheckpoint(base), EngineSettings(kernels="reference", **fields)
        return plan_memory(model, settings.backend(model), settings, available, device_free)

    return plan


@pytest.mark.parametrize("available", [2**19, 2**22, 2**36])
@pytest.mark.parametrize("share", [1.0, 0.85])
def test_a_plan_fits_its_share_of_memory_and_holds_the_longest_request(plan, available, share):
    memory = plan(available, memory_share=share)
    total = memory.weight_bytes + memory.pages * memory.page_bytes + memory.capacity.bytes
    assert total <= available * share
    assert memory.pages * 16 >= memory.max_model_len
    assert memory.max_model_len == 512 or available == 2**19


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


@pytest.mark.parametrize("fixture", [None, *(folder.name for folder in FIXTURES.iterdir())])
def test_the_configs_alone_refuse_weights_that_are_far_too_large_and_none_that_fit(base, fixture):
    folder = FIXTURES / fixture / "model" if fixture else base
    model, settings = BaseCheckpoint(folder), EngineSettings(kernels="reference")
    weights = plan_memory(model, settings.backend(model), settings, GIB).weight_bytes
    require_room_for_weights(Architecture(folder), settings, int(weights / 0.9) + 2)
    with pytest.raises(ModelError, match="weights need at least"):
        require_room_for_weights(Architecture(folder), settings, weights // 4)


def test_a_small_kv_cache_is_refused_with_the_longest_length_that_works(plan):
    with pytest.raises(ModelError, match="--max-model-len") as refusal:
        plan(kv_cache_bytes=50_000, max_model_len=512)
    fits = advised_length(refusal)
    assert plan(kv_cache_bytes=50_000, max_model_len=fits).max_model_len == fits
    assert plan(kv_cache_bytes=50_000).max_model_len == fits
    with pytest.raises(ModelError):
        plan(kv_cache_bytes=50_000, max_model_len=fits + 1)


@pytest.mark.parametrize("share", [0.5, 0.9])
def test_a_gpus_plan_fills_its_share_of_free_device_memory_and_no_more(plan, share):
    memory = plan(2**40, device_free=2**34, gpu_memory_utilization=share)
    total = memory.weight_bytes + memory.pages * memory.page_bytes + memory.slot_bytes
    assert memory.slot_bytes >= memory.capacity.bytes * slot_growth("auto")
    assert 2**34 * share - 2**30 < total < 2**34 * share
    assert memory.host_bytes > 2**34


def test_a_gpu_keeps_room_to_unpack_a_quantized_weight_and_a_small_one_still_starts():
    def planned(memory):
        return memory.weight_bytes + kv_bytes(memory) + memory.slot_bytes

    dense, packed = plan_8b(**SMALL_GPU), plan_8b(**SMALL_GPU, quantization="int8")
    same_step = plan_8b(**SMALL_GPU, quantization="int8", step=dense.step)
    assert planned(dense) - planned(same_step) > 2 * 4096 * 14336
    assert packed.step.tokens > dense.step.tokens
    assert plan_8b(device_free=11 * GIB, quantization="int4").kv_tokens > 12_000


def test_a_gpu_that_is_too_small_is_refused_with_the_remedies(plan):
    with pytest.raises(ModelError, match=r"each GPU has .* --tensor-parallel-size"):
        plan(2**40, device_free=2**20)
    with pytest.raises(ModelError, match="--kv-cache-gib leaves no room"):
        plan(2**40, device_free=2**34, kv_cache_bytes=2**34)


@pytest.mark.parametrize("machine", [SMALL_GPU, SMALL_HOST])
def test_the_default_context_is_the_longest_that_leaves_adapters_their_share(machine):
    memory = plan_8b(**machine)
    assert 16_000 < memory.max_model_len == memory.pages * 16 < memory.model_limit
    assert memory.capacity.bytes > max(GIB, 0.4 * kv_bytes(memory))


@pytest.mark.parametrize("machine", [{"device_free": 79 * GIB}, {"available": 64 * GIB}])
def test_a_context_that_fits_is_not_cut(machine):
    assert plan_8b(**machine).max_model_len == 131072


@pytest.mark.parametrize(
    ("free", "tokens", "sequences", "slots"),
    [(None, 256, 64, 16), (23, 1024, 64, 16), (39, 4096, 256, 48), (79, 8192, 512, 176)],
)
def test_the_default_step_and_slots_follow_the_memory(free, tokens, sequences, slots):
    memory = plan_8b(256 * GIB, free and free * GIB)
    assert (memory.step.tokens, memory.step.sequences) == (tokens, sequences)
    assert memory.capacity.slots == slots
    assert memory.kv_tokens > 20_000


@pytest.mark.parametrize(
    ("machine", "flags", "step"),
    [
        ({}, {"sequences": 300}, (300, 300)),
        ({}, {"tokens": 8}, (8, 8)),
        (SMALL_GPU, {"sequences": 256}, (1024, 256)),
        (SMALL_GPU, {"tokens": 8192}, (8192, 64)),
        ({"device_free": 79 * GIB}, {"tokens": 100}, (100, 100)),
    ],
)
def test_a_flag_of_the_step_is_kept_and_the_other_default_gives_way(machine, flags, step):
    memory = plan_8b(**machine, **flags, max_loras=3)
    assert (memory.step.tokens, memory.step.sequences) == step
    assert (memory.capacity.slots, memory.capacity.heads) == (3, 3)


@pytest.mark.parametrize("machine", [SMALL_GPU, SMALL_HOST])
def test_a_larger_step_is_paid_for_or_refused(machine):
    logits = 256 * LLAMA_8B["vocab_size"] * 4
    assert kv_bytes(plan_8b(**machine, sequences=64 + 256)) < kv_bytes(plan_8b(**machine)) - logits
    with pytest.raises(ModelError, match=r"4096 sequences need .* --max-num-seqs"):
        plan_8b(**machine, sequences=4096)
    with pytest.raises(ModelError, match=r"1000000 tokens .* --max-num-batched-tokens"):
        plan_8b(**machine, tokens=10**6)


def test_llm_runs_no_larger_steps_than_it_is_told(base):
    with pytest.raises(ValueError, match=r"max_num_batched_tokens is 4, .* max_num_seqs, which"):
        LLM(base, max_num_seqs=8, max_num_batched_tokens=4)
    with LLM(base, max_num_seqs=2, max_num_batched_tokens=4, threads=1) as llm:
        stats = llm._jobs.engine.status
        llm.generate([[first] for first in range(6)], max_tokens=5, ignore_eos=True)
        assert stats().steps >= 6 * 5 / 2
        before = stats().steps
        llm.generate([list(range(40))], max_tokens=1)
        assert stats().steps - before == 40 / 4


@pytest.mark.parametrize("machine", [SMALL_GPU, SMALL_HOST])
def test_the_advised_context_leaves_adapters_their_share(machine):
    with pytest.raises(ModelError) as refusal:
        plan_8b(**machine, max_model_len=131072)
    assert plan_8b(**machine, max_model_len=advised_length(refusal)) == plan_8b(**machine)


@pytest.mark.parametrize("machine", [SMALL_GPU, SMALL_HOST])
def test_a_context_that_was_asked_for_leaves_room_for_an_adapter_or_is_refused(machine):
    rooms = []
    with pytest.raises(ModelError, match="--max-model-len"):
        for length in range(plan_8b(**machine).max_model_len, 131072, 512):
            rooms.append(plan_8b(**machine, max_model_len=length).capacity.bytes)
    assert 80 * 2**20 <= rooms[-1] < 160 * 2**20  # Rank 16 on every linear layer takes 80 MiB.


@pytest.mark.parametrize("machine", [SMALL_GPU, SMALL_HOST])
def test_memory_that_adapters_are_denied_goes_to_the_context(machine):
    memory = plan_8b(**machine, adapter_cache_bytes=2**24)
    assert memory.max_model_len > 1.3 * plan_8b(**machine).max_model_len
    assert memory.capacity.bytes == 2**24


def test_an_adapter_that_is_too_large_for_a_gpu_is_told_the_setting_that_gives_it_room():
    capacity = plan_8b(**SMALL_GPU).capacity
    adapter = Footprint(capacity.bytes + 2**20)
    with pytest.raises(AdapterTooLarge, match="--kv-cache-gib below") as refusal:
        capacity.require_room(adapter)
    advised = float(re.search(r"below ([\d.]+\d)", str(refusal.value))[1])
    plan_8b(**SMALL_GPU, kv_cache_bytes=int(0.99 * advised * GIB)).capacity.require_room(adapter)


def test_only_a_context_that_was_cut_is_described_with_its_reason():
    memory, asked = plan_8b(**SMALL_GPU), EngineSettings(max_model_len=4096)
    assert f"{memory.max_model_len} tokens of its 131072" in describe_context(
        memory, EngineSettings()
    )
    assert describe_context(plan_8b(max_model_len=4096), asked) == "up to 4096 tokens"
    assert describe_context(plan_8b(), EngineSettings()) == "up to 131072 tokens"


def test_llm_says_when_it_has_cut_the_context(base, caplog):
    LLM(base, kv_cache_gib=50_000 / GIB, threads=1).close()
    assert "tokens of its 512: the longest context that fits" in caplog.text


def test_a_kv_cache_without_one_page_is_refused(plan):
    with pytest.raises(ModelError, match="raise --kv-cache-gib"):
        plan(kv_cache_bytes=1)


def test_a_replica_takes_the_fleets_context_or_refuses_to_start():
    first = plan_8b(**SMALL_GPU).max_model_len
    fleet = {"agree_on_context": lambda own: first}
    for free in (22.5, 79):
        memory = plan_8b(device_free=int(free * GIB), **fleet)
        assert memory.pages * 16 >= memory.max_model_len == first
    with pytest.raises(ModelError, match=f"{first} tokens, which the first replica chose"):
        plan_8b(device_free=20 * GIB, **fleet)


@pytest.mark.parametrize("ranks", [1, 2, 8])
def test_the_copies_of_every_rank_fit_the_host_together(ranks):
    parallel = {"parallelism": Parallelism(ranks)}
    cached = ranks * plan_8b(64 * GIB, 79 * GIB, **parallel).host_bytes
    assert 16 * GIB < cached <= 32 * GIB
    memory = plan_8b(64 * GIB, **parallel)
    assert memory.weight_bytes + kv_bytes(memory) + ranks * memory.host_bytes < 64 * GIB


def test_an_engine_plans_from_the_fullest_of_its_ranks_devices(base, monkeypatch):
    driver_thread, fullest = threading.current_thread(), GIB + GIB // 2

    def free_bytes(_):
        return 80 * GIB if threading.current_thread() is driver_thread else fullest

    monkeypatch.setattr(ReferenceBackend, "free_bytes", free_bytes)
    settings = {"kernels": "reference", "parallelism": Parallelism(2), "kv_cache_bytes": None}
    with driving(base, **settings) as driver:
        memory = driver.engine.memory
        assert memory.weight_bytes + kv_bytes(memory) + memory.capacity.bytes < fullest
        (answer,) = driver.run([driver.request([1, 2, 3])])
        assert len(answer.tokens) == 6


HYBRID = {"config": CONFIGS["Qwen3.5-9B"]["text_config"]}
HOMES = pytest.mark.parametrize("home", [SMALL_GPU, SMALL_HOST], ids=["GPU", "host"])


@HOMES
def test_recurrent_states_are_part_of_the_kv_cache_and_limit_the_sequences(home):
    memory = plan_8b(**home, **HYBRID, kv_cache_bytes=GIB)
    assert memory.state_bytes == 24 * 4 * (32 * 128 * 128 + 3 * 8192)
    assert GIB - memory.page_bytes < kv_bytes(memory) <= GIB
    assert (memory.states, memory.step.sequences) == (8, 6)
    assert memory.max_model_len == memory.kv_tokens
    shorter = plan_8b(**home, **HYBRID, kv_cache_bytes=GIB, max_model_len=512)
    assert (shorter.states, shorter.step.sequences) == (15, 12)


def test_a_step_that_is_halved_for_its_tokens_keeps_the_sequences_that_states_allow():
    memory = plan_8b(**HYBRID, device_free=40 * GIB)
    assert memory.step.tokens < GPU_STEP.tokens
    assert memory.step.sequences == most_sequences(memory.states) > LEAST_GPU_STEP.sequences


@HOMES
def test_a_context_that_is_asked_for_takes_from_the_states_until_it_is_refused(home):
    longer = plan_8b(**home, **HYBRID, kv_cache_bytes=GIB, max_model_len=29000)
    assert (longer.states, longer.step.sequences) == (2, 1) and kv_bytes(longer) <= GIB
    with pytest.raises(ModelError, match="One request of 30000 tokens") as refusal:
        plan_8b(**home, **HYBRID, kv_cache_bytes=GIB, max_model_len=30000)
    assert plan_8b(**home, **HYBRID, kv_cache_bytes=GIB, max_model_len=advised_length(refusal))
    with pytest.raises(ModelError, match=r"2 recurrent states need 101.*raise --kv-cache-gib"):
        plan_8b(**home, **HYBRID, kv_cache_bytes=GIB // 16)


@pytest.mark.parametrize(
    ("gibibytes", "quantization", "advice"),
    [
        (12, "none", "quantize the weights, or"),
        (9, "int8", "to int4"),
        (4, "none", "; in a server"),
    ],
)
def test_a_refusal_advises_quantizing_only_where_that_can_help(gibibytes, quantization, advice):
    with pytest.raises(ModelError, match=advice):
        plan_8b(device_free=gibibytes * GIB, quantization=quantization)
