import gc
import multiprocessing
import os
import signal
import threading
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import tiny
import towers
from engines import driving, rank_on_thread

from benchmarks import quantizers
from lorafleet.kernels.interface import PagedCache, Part, StateCache
from lorafleet.models.decoder.decoder import Decoder
from lorafleet.models.decoder.residual import ResidualStream
from lorafleet.models.errors import ModelError
from lorafleet.models.limits import LIMITS
from lorafleet.models.parallel import Parallelism
from lorafleet.worker.runner import follower, leader
from lorafleet.worker.scheduler.scheduler import StepLimits

pytestmark = pytest.mark.slow

PROMPT = [(11 * i * i + 5) % 150 for i in range(45)]
# Three KV groups, and a vocabulary and an MLP that no number of ranks divides evenly.
SIZES = {
    "hidden_size": 96,
    "intermediate_size": 200,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "num_hidden_layers": 3,
    "vocab_size": 331,
}
EVERYWHERE = r".*(_proj|lm_head|embed_tokens)"
ADAPTERS = {
    "dora": {"use_dora": True, "target_modules": EVERYWHERE, "modules_to_save": ["norm"]},
    "biases": {"lora_bias": True, "bias": "all", "target_modules": r".*(_proj|lm_head)"},
    "tables": {"modules_to_save": tiny.TABLES},
    "rows": {"trainable_token_indices": [5, 149, 330]},
    "grown": {"vocab_size": 340, "target_modules": EVERYWHERE},
    "grown-tables": {"vocab_size": 340, "modules_to_save": tiny.TABLES},
    "shrunk": {"vocab_size": 150, "target_modules": EVERYWHERE},
    "shrunk-tables": {"vocab_size": 150, "modules_to_save": tiny.TABLES},
}


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """A tied, act-order GPTQ base, with every kind of adapter."""
    root = tmp_path_factory.mktemp("ranks")
    fields = SIZES | {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}
    dense = tiny.make_base(root / "dense", **fields)
    quantizers.write(dense, root / "gptq", quantizers.gptq(4, 64, sym=False, act_order=True))
    for name, options in ADAPTERS.items():
        tiny.make_adapter(root / name, dense, **options)
    return root


def answers(root, model="gptq", names=tuple(ADAPTERS), **settings):
    limits = {"max_loras": 3, "max_heads": 1, "step": StepLimits(tokens=40), "threads": 1}
    with driving(root / model, **limits | settings) as driver:
        refs = [None, *(driver.ref(root / name) for name in names)]
        prompts = [[*PROMPT, (ref or driver.base.spec).vocab_size - 1, 9] for ref in refs]
        pairs = list(zip(prompts, refs, strict=True))
        requests = [
            driver.request(p, 5, r, score_prompt=s) for s in (True, False) for p, r in pairs
        ]
        return driver.run(requests)


def assert_same(got, expected):
    assert [each.tokens for each in got] == [each.tokens for each in expected]
    for one, other in zip(got, expected, strict=True):
        assert len(one.tokens) == 5
        assert one.logprobs == pytest.approx(other.logprobs, abs=2e-4)


@pytest.fixture(scope="module")
def on_one_rank(fleet):
    return answers(fleet)


@pytest.mark.parametrize("sizes", [(2, 1), (3, 1), (5, 1), (1, 2), (1, 3), (2, 2)], ids=str)
def test_any_split_gives_the_answers_of_one_rank(fleet, on_one_rank, sizes):
    assert_same(answers(fleet, parallelism=Parallelism(*sizes)), on_one_rank)


@pytest.mark.parametrize("sizes", [(2, 1), (1, 2), (2, 3)], ids=str)
def test_any_split_overlaps_its_steps(fleet, on_one_rank, sizes):
    assert_same(answers(fleet, overlap=True, parallelism=Parallelism(*sizes)), on_one_rank)


def test_the_reference_back_end_splits_too(fleet, on_one_rank):
    assert_same(answers(fleet, kernels="reference", parallelism=Parallelism(4, 2)), on_one_rank)


@pytest.mark.parametrize("quantization", ["int4", "int8"])
def test_quantizing_at_load_gives_every_rank_the_same_weights(fleet, quantization):
    one = answers(fleet, "dense", quantization=quantization)
    assert_same(answers(fleet, "dense", quantization=quantization, parallelism=Parallelism(4)), one)


def test_experts_and_their_adapters_split(tmp_path):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 40}
    tiny.make_adapter(tmp_path / "lora", tiny.make_base(tmp_path / "moe", "qwen3_moe", **experts))
    one = answers(tmp_path, "moe", ["lora"])
    assert_same(answers(tmp_path, "moe", ["lora"], parallelism=Parallelism(2, 2)), one)


@pytest.mark.parametrize(("sizes", "words"), [((7, 1), "from 1 to 6"), ((1, 4), "from 1 to 3")])
def test_a_split_that_cannot_work_is_refused_with_those_that_can(fleet, sizes, words):
    with pytest.raises(ModelError, match=words):
        answers(fleet, parallelism=Parallelism(*sizes))


def test_an_adapter_that_one_rank_cannot_load_fails_alone_and_can_be_tried_again(
    fleet, monkeypatch
):
    def unreadable(*_):
        raise OSError("the disk is gone")

    with driving(fleet / "gptq", parallelism=Parallelism(2)) as driver:
        ref = driver.ref(fleet / "dora")
        with monkeypatch.context() as patch:
            patch.setattr(follower, "read_adapter", unreadable)
            failed, base = driver.run([driver.request(PROMPT, 2, each) for each in (ref, None)])
        (again,) = driver.run([driver.request(PROMPT, 2, ref)])
    assert "the disk is gone" in str(failed.error)
    assert base.finish == again.finish == "length"


def test_a_rank_that_never_finishes_a_load_stops_the_engine(fleet, monkeypatch):
    release = threading.Event()
    with driving(fleet / "gptq", parallelism=Parallelism(2)) as driver:
        monkeypatch.setattr(follower, "read_adapter", lambda *_: release.wait())
        monkeypatch.setattr(LIMITS.process, "collective_seconds", 0.1)
        try:
            with pytest.raises(leader.RankFailed, match="has not answered"):
                driver.run([driver.request(PROMPT, 2, driver.ref(fleet / "dora"))])
        finally:
            release.set()


def test_a_step_in_which_a_rank_ends_gives_no_token_although_no_collective_raised(fleet):
    """On a GPU, collectives are only queued, and one that is aborted leaves its buffers as is."""
    with driving(fleet / "gptq", parallelism=Parallelism(2)) as driver:
        engine = driver.engine
        download = engine._backend.download_later

        def download_as_the_rank_ends(values):
            engine._followers._sockets[0].hang_up()
            return download(values)

        engine.add(driver.request(PROMPT[:5], 400))
        assert engine.step()
        engine._backend.download_later = download_as_the_rank_ends
        with pytest.raises(leader.RankFailed, match="Rank 1 has stopped"):
            engine.step()


def test_a_rank_that_finds_other_weights_than_rank_0_does_not_start(tmp_path):
    model, other = (tiny.make_base(tmp_path / str(seed), seed=seed) for seed in (0, 1))

    def start_elsewhere(invitation):
        return rank_on_thread(replace(invitation, model=other))

    refused = pytest.raises(leader.RankFailed, match="holds another base model")
    with refused, driving(model, start_elsewhere, parallelism=Parallelism(2)):
        pass


def test_a_model_of_one_layer_runs_on_two_stages(tmp_path):
    base = tiny.make_base(tmp_path / "base", num_hidden_layers=1)
    adapter = tiny.make_adapter(tmp_path / "adapter", base, modules_to_save=tiny.TABLES)
    cases = {"base": (None, tiny.oracle(base)), "tuned": (adapter, tiny.oracle(base, adapter))}
    assert tiny.wrong_answers(base, cases, parallelism=Parallelism(pipeline=2)) == {}


def test_a_rank_that_cannot_start_says_why(fleet, monkeypatch):
    def broken(_):
        raise OSError("its disk is gone")

    monkeypatch.setattr(follower, "BaseCheckpoint", broken)
    with pytest.raises(leader.RankFailed, match="its disk is gone"):
        answers(fleet, parallelism=Parallelism(2))


@pytest.mark.parametrize("sizes", [(1, 1), (2, 2)], ids=str)
def test_ten_engines_leave_no_memory_thread_socket_or_file_behind(tmp_path, sizes):
    model = tiny.make_base(tmp_path / "model", hidden_size=256, intermediate_size=2048)
    adapter = tiny.make_adapter(tmp_path / "adapter", model, r=64, modules_to_save=tiny.TABLES)
    me, kept = psutil.Process(), []

    def use_and_count():
        with driving(model, parallelism=Parallelism(*sizes), threads=2) as driver:
            (answer,) = driver.run([driver.request(PROMPT, 2, driver.ref(adapter))])
            assert answer.finish == "length"
            held = me.memory_info().rss
        kept.append(driver)  # Closing must be enough.
        for thread in threading.enumerate():
            if thread not in threads:
                thread.join(30)
        return held, me.memory_info().rss, me.num_fds()

    threads = set(threading.enumerate())
    gc.collect()
    gc.disable()
    try:
        _, _, (held, memory, files), *_, last = (use_and_count() for _ in range(13))
    finally:
        gc.enable()
    assert held - memory > 4 * 2**20
    assert last[1] - memory < held - memory  # Ten engines together leave less than one takes.
    assert last[2] == files
    assert set(threading.enumerate()) <= threads


@pytest.mark.parametrize("kernels", ["cpu", "reference"])
@pytest.mark.parametrize("family", ["qwen3_5", "gemma4"])
def test_closing_frees_a_base_with_states_a_tail_or_a_tower_at_once(tmp_path, family, kernels):
    model = towers.make_base(tmp_path, family)

    def loaded():
        kinds = Decoder, ResidualStream, Part, PagedCache, StateCache
        return sum(type(thing) in kinds for thing in gc.get_objects())

    gc.collect()
    gc.disable()
    try:
        before = loaded()
        with driving(model, kernels=kernels) as driver:
            driver.run([driver.request(PROMPT, 2)])
            assert loaded() > before
        assert loaded() == before
    finally:
        gc.enable()


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["dies", "hangs"])
def test_a_rank_that_dies_or_hangs_stops_the_engine(fleet, fault, monkeypatch):
    monkeypatch.setattr(LIMITS.process, "rank_silence_seconds", 8)
    with (
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
        driving(
            fleet / "gptq",
            lambda each: pool.submit(follower.follow, each),
            parallelism=Parallelism(2),
        ) as driver,
    ):
        driver.engine.add(driver.request(PROMPT, 400))
        assert driver.engine.step()
        (pid,) = driver.engine.status().rank_pids
        os.kill(pid, fault)
        with pytest.raises(leader.RankFailed, match="Rank 1 has"):
            for _ in range(3):
                driver.engine.step()
    assert not Path(f"/proc/{pid}").exists()
