"""The in-process class gives PEFT's answers, and leaves nothing behind."""

import asyncio
import gc
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import tiny
import torch
from engines import eventually
from transformers import AutoTokenizer

from lorafleet.models.limits import LIMITS
from lorafleet.worker.local import LLM, jobs

pytestmark = pytest.mark.slow

SMALL = {"dtype": "float32", "kv_cache_gib": 0.02, "threads": 1}
GREEDY = {"temperature": 0, "max_tokens": 4, "ignore_eos": True}
CHAT = [{"role": "user", "content": "many adapters share one base"}]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("local")
    base = tiny.make_base(root / "base")
    tiny.make_adapter(root / "plain", base)
    tiny.make_adapter(root / "tables", base, seed=1, use_dora=True, modules_to_save=tiny.TABLES)
    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.chat_template = "{{ greeting }}{{ messages[0].content }}{{ eos_token }}"
    tokenizer.save_pretrained(root / "tables")
    return root


@pytest.fixture(scope="module")
def llm(root):
    adapters = {name: root / name for name in ("plain", "tables")}
    with LLM(root / "base", adapters, **SMALL) as llm:
        yield llm


def oracle(root, name):
    return tiny.oracle(root / "base", name and root / name)


def leftovers():
    return set(threading.enumerate()), set(psutil.Process().children())


def status(llm):
    return llm._jobs.engine.status()


def test_one_batch_of_several_adapters_gives_pefts_answers_in_order(llm, root):
    names, prompts = ["tables", None, "plain"], ["the user asks", "one base", [1, 40, 50, 60]]
    answers = llm.generate(prompts, names, logprobs=True, prompt_logprobs=True, **GREEDY)
    tokenizer = AutoTokenizer.from_pretrained(root / "base")
    for name, prompt, answer in zip(names, prompts, answers, strict=True):
        model, ids = oracle(root, name), answer.prompt_token_ids
        assert ids == (tokenizer.encode(prompt) if isinstance(prompt, str) else prompt)
        assert (answer.token_ids, answer.finish_reason) == (tiny.greedy(model, ids, 4), "length")
        assert answer.text == tokenizer.decode(answer.token_ids, skip_special_tokens=True)
        expected = [None, *tiny.logprobs(model, ids + answer.token_ids)]
        assert answer.prompt_logprobs + answer.logprobs == pytest.approx(expected, abs=3e-4)


def test_each_chat_goes_through_its_adapters_template(llm, root):
    extra = {"greeting": "the "}
    answers = llm.chat([CHAT, CHAT], ["plain", "tables"], chat_template_kwargs=extra, **GREEDY)
    for name, saved, answer in zip(("plain", "tables"), ("base", "tables"), answers, strict=True):
        tokenizer = AutoTokenizer.from_pretrained(root / saved)
        ids = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, **extra).input_ids
        assert answer.prompt_token_ids == ids
        assert answer.token_ids == tiny.greedy(oracle(root, name), ids, 4)
    assert llm.chat(CHAT, "plain", **GREEDY) == answers[:1]


def test_seeds_stops_and_schemas_apply(llm):
    first, again, other = (llm.generate("the", seed=seed, max_tokens=30) for seed in (1, 1, 2))
    assert first == again != other
    stop = re.search("[a-z]", first[0].text)
    [stopped] = llm.generate("the", seed=1, max_tokens=30, stop=stop[0])
    assert (stopped.text, stopped.finish_reason) == (first[0].text[: stop.start()], "stop")
    [formed] = llm.generate("the", "plain", json_schema={"enum": [[1], "two"]})
    assert json.loads(formed.text) in ([1], "two")


def test_the_servers_options_apply_and_none_leaves_one_unset(llm):
    unset = {"temperature": None, "seed": None, "stop": None}
    [biased] = llm.generate("the", logit_bias={9: 100}, stop_token_ids=[9], min_tokens=0, **unset)
    [allowed] = llm.generate("the", allowed_token_ids=[11], max_tokens=2)
    assert (biased.token_ids, biased.finish_reason, allowed.token_ids) == ([9], "stop", [11, 11])


@pytest.mark.parametrize(("seed", "distinct"), [(None, 3), (-1, 3), (5, 1)])
def test_prompts_share_a_seed_only_if_one_is_given(llm, seed, distinct):
    answers = llm.generate(["the"] * 3, seed=seed, max_tokens=30, ignore_eos=True)
    assert len({tuple(answer.token_ids) for answer in answers}) == distinct


def test_errors_name_its_own_arguments_and_their_advice_works(root):
    def open_llm(**settings):
        return LLM(root / "base", {"plain": root / "plain"}, **SMALL, **settings)

    with pytest.raises(ValueError, match=r"^max_model_len is 9999"):
        open_llm(max_model_len=9999)
    with pytest.raises(ValueError, match=r"; raise adapter_cache_gib\.$"):
        open_llm(adapter_cache_gib=1e-6)
    with open_llm(adapter_cache_gib=0.01) as llm:
        assert llm.generate("the", "plain", **GREEDY)


def test_a_batch_may_be_larger_than_the_queue(llm):
    prompts = [[1, 10 + index % 7] for index in range(LIMITS.queue.choices + 100)]
    answers = llm.generate(prompts, "plain", temperature=0, max_tokens=1)
    assert [answer.prompt_token_ids for answer in answers] == prompts
    assert answers[7:] == answers[:-7]


def test_the_largest_step_opens_no_more_jobs_than_the_queue_takes(root, monkeypatch):
    monkeypatch.setattr(LIMITS.queue, "choices", 16)
    monkeypatch.setattr(jobs, "_OPEN_JOBS", 4)
    monkeypatch.setattr(jobs, "Overloaded", ())  # A refusal is then raised, and not retried.
    with LLM(root / "base", max_num_seqs=16, **SMALL) as llm:
        assert len(llm.generate([[1, 10]] * 40, **GREEDY)) == 40


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda llm: llm.generate("a", "absent"), 'no adapter named "absent"'),
        (lambda llm: llm.generate(["a", "b"], ["plain"]), "2 prompts, and 1 adapters"),
        (lambda llm: llm.generate(["a", [1] * 600]), "Prompt 1: .* the prompt has 600"),
        (lambda llm: llm.generate(["a", [1, 9999]]), "Prompt 1: Token id 9999"),
        (lambda llm: llm.generate(["a", []]), "Prompt 1: The prompt is empty"),
        (lambda llm: llm.generate([1, 2]), "list of token ids"),
        (lambda llm: llm.generate("a", max_new_tokens=3), "max_new_tokens"),
        (lambda llm: llm.generate("a", temperature=float("nan")), "temperature"),
        (lambda llm: llm.generate("a", max_tokens=0), "max_tokens must be at least 1"),
        (lambda llm: llm.generate("a", max_tokens=600), "Prompt 0: .* 600 more"),
        (lambda llm: llm.chat("Hello"), "list of messages"),
        (lambda llm: llm.chat([{"role": "user", "content": [{"type": "image"}]}]), "must be text"),
    ],
)
def test_bad_input_is_refused_before_any_prompt_runs(llm, call, message):
    steps = status(llm).steps
    with pytest.raises(ValueError, match=message):
        call(llm)
    assert status(llm).steps == steps


def test_a_bad_adapter_is_refused_with_the_reason_and_leaves_nothing(root, tmp_path):
    bad, before = shutil.copytree(root / "plain", tmp_path / "bad"), leftovers()
    tiny.edit_json(bad / "adapter_config.json", peft_type="LOHA")
    with pytest.raises(ValueError, match=r'Adapter "bad" is refused\. Its peft_type is LOHA'):
        LLM(root / "base", {"tables": root / "tables", "bad": bad}, **SMALL)
    assert leftovers() == before


@pytest.mark.parametrize("first", ["plain", "tables"])
def test_saving_over_an_adapter_never_changes_it_until_it_is_added_again(
    llm, root, tmp_path, first
):
    folder = shutil.copytree(root / first, tmp_path / "run")
    for name in ("used", "unused"):
        llm.add_adapter(name, folder)
    old = llm.generate([[1] * 40], "used", logprobs=True, **GREEDY)
    newer = shutil.copytree(folder, tmp_path / "newer")
    tiny.edit_tensors(newer, lambda tensors: {key: -2 * value for key, value in tensors.items()})
    shutil.copytree(newer, folder, dirs_exist_ok=True)

    assert llm.generate([[1] * 40], "used", logprobs=True, **GREEDY) == old
    with pytest.raises(RuntimeError, match='"unused" have changed; add it again'):
        llm.generate("a", "unused")
    llm.add_adapter("used", folder)
    [new] = llm.generate([[1] * 40], "used", **GREEDY)
    assert new.token_ids == tiny.greedy(tiny.oracle(root / "base", newer), [1] * 40, 4)
    llm.remove_adapter("used")
    with pytest.raises(ValueError, match="no adapter"):
        llm.generate("a", "used")


def test_it_works_inside_a_running_event_loop(llm):
    async def cell():
        return llm.generate("the user", "plain", **GREEDY)

    assert asyncio.run(cell()) == llm.generate("the user", "plain", **GREEDY)


def test_ctrl_c_cancels_the_batch_and_the_next_one_runs(llm):
    def interrupt():
        eventually(lambda: status(llm).running)
        os.kill(os.getpid(), signal.SIGINT)

    expected, steps = llm.generate("the user", "plain", **GREEDY), status(llm).steps
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    with ThreadPoolExecutor(1) as thread, pytest.raises(KeyboardInterrupt):
        thread.submit(interrupt)
        llm.generate(["a"] * 2000, max_tokens=500, ignore_eos=True)
    signal.signal(signal.SIGINT, usual)
    eventually(lambda: not status(llm).running and not status(llm).waiting)
    assert status(llm).steps < steps + 5000
    assert llm.generate("the user", "plain", **GREEDY) == expected


@pytest.mark.parametrize("ending", ["close", "forget"])
def test_threads_and_children_end_with_it(root, ending):
    gc.collect()
    before, threads = leftovers(), torch.get_num_threads()
    llm = LLM(root / "base", {"own": root / "tables"}, **SMALL | {"threads": 3})
    llm.chat(CHAT, "own", json_schema={"type": "boolean"})
    assert all(now > then for now, then in zip(leftovers(), before, strict=True))
    assert torch.get_num_threads() == threads
    if ending == "close":
        llm.close()
        llm.close()
        with pytest.raises(RuntimeError, match="closed"):
            llm.generate("a")
    else:
        del llm
    assert leftovers() == before


def test_closing_ends_another_threads_batch(root):
    with ThreadPoolExecutor(1) as thread, LLM(root / "base", **SMALL) as llm:
        batch = thread.submit(llm.generate, ["a"] * 2000, max_tokens=500, ignore_eos=True)
        eventually(lambda: status(llm).running)
    with pytest.raises(RuntimeError, match="closed"):
        batch.result()


def test_the_documented_example_runs_alone_and_gives_its_memory_back(root, tmp_path):
    big = tiny.make_base(tmp_path / "base", hidden_size=1024, intermediate_size=16384)
    adapter = tiny.make_adapter(tmp_path / "adapter", big)
    page = (Path(__file__).parents[3] / "docs/python.md").read_text()
    example = re.search("```python\n(.*?)```", page, re.S)[1]
    example = re.sub(
        r'"\./\w+"', repr(str(adapter)), re.sub('"Hugging.*?"', repr(str(big)), example)
    )
    script = f"""
import psutil, sys
def used(): return psutil.Process().memory_info().rss >> 20
exec({example!r})
before = used()
with LLM({str(big)!r}, {{"a": {str(adapter)!r}}}) as llm:
    llm.generate("a", "a", max_tokens=1)
    during = used()
assert used() < before + 50 < during - 100, (before, during, used())
LLM.unclosed = LLM({str(root / "base")!r})
LLM.unclosed.chat({CHAT!r}, max_tokens=1)
assert not {{"ray", "redis", "lorafleet.cluster"}} & sys.modules.keys()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=300)
    assert (done.returncode, done.stderr) == (0, b"")


def test_pissa_is_served_without_writing_to_its_folder(llm, root):
    folder = tiny.make_adapter(root / "pissa", root / "base", init_lora_weights="pissa")
    files, ids = set(folder.iterdir()), [1, 40, 50, 60]
    llm.add_adapter("pissa", folder)
    (answer,) = llm.generate([ids], "pissa", **GREEDY)
    assert answer.token_ids == tiny.greedy(oracle(root, "pissa"), ids, 4)
    llm.remove_adapter("pissa")
    assert set(folder.iterdir()) == files and not any(llm._jobs._scratch.iterdir())
