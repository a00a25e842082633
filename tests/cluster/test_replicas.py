"""Two replicas of a Qwen2 base: routing, mergekit's adapters, and a replica's death."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import servers
import tiny
import torch
from safetensors.torch import save_file

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:deprecated")]


@torch.no_grad()
def extract(folder, base, seed):
    """Write a random fine-tune as mergekit-extract-lora would, and return that fine-tune."""
    torch.manual_seed(seed)
    model, tensors, ranks = tiny.load_model(base), {}, {}
    for name, module in model.named_modules():
        if name.endswith("_proj"):
            rank = ranks[name] = int(torch.randint(8, 33, ()))
            a = tensors[f"{name}.lora_A.weight"] = 0.06 * torch.randn(rank, module.in_features)
            b = tensors[f"{name}.lora_B.weight"] = 0.06 * torch.randn(module.out_features, rank)
            module.weight += b @ a
            if module.bias is not None:
                tensors[f"{name}.lora_B.bias"] = 0.2 * torch.randn_like(module.bias)
                module.bias += tensors[f"{name}.lora_B.bias"]
        elif name.endswith(("norm", *tiny.TABLES)):
            module.weight += 0.05 * torch.randn_like(module.weight)
            tensors[f"{name}.weight"] = module.weight.detach()
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": 32, "lora_alpha": 32}
    config |= {"rank_pattern": ranks, "alpha_pattern": ranks, "target_modules": list(ranks)}
    config["modules_to_save"] = [
        *tiny.TABLES,
        "norm",
        "input_layernorm",
        "post_attention_layernorm",
    ]
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps(config))
    prefixed = {f"base_model.model.{key}": value for key, value in tensors.items()}
    save_file(prefixed, folder / "adapter_model.safetensors")
    return model


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen")
    return tiny.make_base(folder, "qwen2", max_position_embeddings=servers.LONG_CONTEXT)


@pytest.fixture(scope="module")
def pair(qwen, root, tmp_path_factory):
    flags = ["--replicas", "2", "--adapter-root", root]
    with servers.serving(qwen, tmp_path_factory.mktemp("pair") / "data", *flags) as running:
        for seed in range(6):
            running.put(f"a{seed}", tiny.make_adapter(root / f"qwen-{seed}", qwen, seed=seed))
        yield running


def replica_of(server, model):
    reply = server.complete(model)
    assert reply.status_code == 200, reply.text
    return reply.headers["x-lorafleet-replica"]


def test_adapters_spread_and_each_stays_on_its_replica_under_concurrency(pair):
    homes = {f"a{seed}": replica_of(pair, f"a{seed}") for seed in range(6)}
    assert sorted(map(list(homes.values()).count, set(homes.values()))) == [3, 3]
    assert {name: replica_of(pair, name) for name in reversed(homes)} == homes
    names = list(homes) * 40
    with ThreadPoolExecutor(12) as pool:  # Too few for any replica to be clearly the busier.
        assert list(pool.map(lambda n: replica_of(pair, n), names)) == [homes[n] for n in names]
    held = [(each["name"], r["id"]) for r in pair.replicas() for each in r["adapters"]]
    assert sorted(held) == sorted(homes.items())


def test_busy_adapter_spills_to_the_other_replica(pair):
    with pair.send("a0", n=20):
        pair.wait_for_load(running=20)
        (idle,) = (each["id"] for each in pair.replicas() if not each["running"])
        assert replica_of(pair, "a0") == idle
    pair.wait_for_load(running=0)


def test_mergekit_adapters_together_restore_their_fine_tunes(pair, qwen, root):
    tuned = {f"merged-{seed}": extract(root / f"merged-{seed}", qwen, seed) for seed in range(3)}
    for name in tuned:
        (warning,) = pair.put(name, name).json()["warnings"]
        assert "bias differences" in warning

    def chat(name):
        return pair.openai.chat.completions.create(
            model=name,
            messages=[{"role": "user", "content": "the user asks"}],
            temperature=0,
            max_tokens=20,
            logprobs=True,
            extra_body={"return_token_ids": True, "ignore_eos": True},
        ).choices[0]

    names = list(tuned) * 2
    with ThreadPoolExecutor(len(names)) as pool:
        for name, choice in zip(names, pool.map(chat, names), strict=True):
            assert choice.token_ids == tiny.greedy(tuned[name], choice.prompt_token_ids, 20)
            wanted = tiny.logprobs(tuned[name], choice.prompt_token_ids + choice.token_ids)[-20:]
            scores = [each.logprob for each in choice.logprobs.content]
            assert scores == pytest.approx(wanted, abs=1e-3)


def test_stalled_replica_drops_out_alone_and_comes_back(pair):
    stalled, sound = pair.replicas()
    os.kill(stalled["pids"][0], signal.SIGSTOP)
    try:
        assert [each["id"] for each in pair.replicas()] == [sound["id"]]
        assert {replica_of(pair, f"a{seed}") for seed in range(6)} == {sound["id"]}
    finally:
        os.kill(stalled["pids"][0], signal.SIGCONT)
    servers.wait_for(lambda: len(pair.replicas()) == 2)


def test_killed_replica_fails_only_its_requests_and_is_replaced(pair, qwen, root):
    pair.put("lone", tiny.make_adapter(root / "qwen-lone", qwen, seed=99))
    wanted = pair.tokens("lone")
    stream = pair.openai.completions.create(
        model="lone", prompt="hi", stream=True, extra_body=servers.ENDLESS
    )
    victim = stream.response.headers["x-lorafleet-replica"]
    with pair.send("lone") as unstreamed:
        pair.wait_for_load(running=2)
        (pid,) = (each["pids"][0] for each in pair.replicas() if each["id"] == victim)
        os.kill(pid, signal.SIGKILL)
        with pytest.raises(openai.APIError, match="replica that had this request failed"):
            list(stream)
        assert unstreamed.recv(12) == b"HTTP/1.1 503"
    assert victim not in [each["id"] for each in pair.replicas()]
    assert pair.tokens("lone") == wanted
    servers.wait_for(lambda: len(pair.replicas()) == 2)
    with pair.send("base"), pair.send("base"):
        pair.wait_for_load(running=2)
        assert [each["running"] for each in pair.replicas()] == [1, 1]
    pair.wait_for_load(running=0)


def test_with_every_replica_dead_nobody_hangs_and_service_returns(pair):
    wanted = pair.tokens("a2")
    for replica in pair.replicas():
        os.kill(replica["pids"][0], signal.SIGKILL)
    reply = pair.complete("a2")
    assert reply.status_code == 200 or (reply.status_code == 503 and reply.headers["retry-after"])
    assert pair.http.get("/health").status_code == 200
    assert pair.metric("adapters") >= 6
    servers.wait_for(lambda: pair.replicas())
    assert pair.http.get("/ready").status_code == 200
    assert pair.tokens("a2") == wanted
