"""Two replicas of a Qwen2 base: routing, placement, mergekit's adapters, and replicas that fail."""

import json
import os
import signal
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import openai
import pytest
import servers
import tiny
import torch
from safetensors.torch import save_file

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:deprecated")]

REPLICA = "x-lorafleet-replica"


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
def brakes(tmp_path_factory):
    """The folder that support/brakes reads."""
    return tmp_path_factory.mktemp("brakes")


@pytest.fixture(scope="module")
def started_pair(qwen, root, brakes, tmp_path_factory):
    flags = ["--replicas", "2", "--max-loras", "4", "--step-timeout", "8", "--adapter-root", root]
    data = tmp_path_factory.mktemp("pair") / "data"
    with servers.serving(qwen, data, *flags, env=servers.braked(brakes)) as server:
        for seed in range(6):
            server.put(f"a{seed}", tiny.make_adapter(root / f"qwen-{seed}", qwen, seed=seed))
        yield server
        assert "Traceback" not in server.log, server.log


@pytest.fixture
def pair(started_pair):
    servers.wait_for(lambda: len(started_pair.replicas()) == 2)
    started_pair.wait_for_load(running=0)
    return started_pair


@pytest.fixture
def slowly(brakes):
    @contextmanager
    def braking():
        (brakes / "slow").touch()
        try:
            yield
        finally:
            (brakes / "slow").unlink()

    return braking


def replica_of(server, model):
    reply = server.complete(model)
    assert reply.status_code == 200, reply.text
    return reply.headers[REPLICA]


def holders(server, name, **fields):
    wanted = ({"name": name} | fields).items()
    return [r["id"] for r in server.replicas() if any(wanted <= a.items() for a in r["adapters"])]


def busy_replica(server):
    return servers.wait_for(lambda: [each for each in server.replicas() if each["running"]])[0]


@contextmanager
def clients(server, models, **fields):
    """One for each model, sending without a pause. Yields their replies so far, by model."""
    replies, done = defaultdict(list), threading.Event()

    def client(model):
        while not done.is_set():
            replies[model].append(server.complete(model, **fields))

    with ThreadPoolExecutor(len(models)) as pool:
        running = [pool.submit(client, model) for model in models]
        try:
            yield replies
        finally:
            done.set()
    for each in running:
        each.result()
    assert {reply.status_code for own in replies.values() for reply in own} == {200}


def test_quiet_adapters_spread_and_each_stays_on_its_replica(pair):
    homes = {f"a{seed}": replica_of(pair, f"a{seed}") for seed in range(6)}
    assert sorted(map(list(homes.values()).count, set(homes.values()))) == [3, 3]
    with clients(pair, list(homes) * 2) as replies:
        servers.wait_for(lambda: all(len(replies[name]) >= 20 for name in homes))
    for name, home in homes.items():
        assert {reply.headers[REPLICA] for reply in replies[name]} == {home}
        assert holders(pair, name) == [home]


def test_an_adapter_with_32_clients_runs_on_both_at_once_and_then_gives_a_copy_up(pair, slowly):
    with slowly(), clients(pair, ["a0"] * 32, max_tokens=20):
        servers.wait_for(lambda: all(each["running"] >= 10 for each in pair.replicas()))
    assert len(holders(pair, "a0")) == 2
    servers.wait_for(lambda: len(holders(pair, "a0")) == 1)


def test_a_new_version_is_preloaded_where_the_old_one_sat(pair, qwen, root):
    pair.put("trained", tiny.make_adapter(root / "qwen-step-1", qwen, seed=11))
    home = replica_of(pair, "trained")
    pair.put("trained", tiny.make_adapter(root / "qwen-step-2", qwen, seed=12))
    assert servers.wait_for(lambda: holders(pair, "trained", version=2)) == [home]
    assert replica_of(pair, "trained") == home


def pin_on_both(pair, qwen, root):
    pair.put("kept", tiny.make_adapter(root / "qwen-kept", qwen, seed=13))
    pair.http.patch("/v1/adapters/kept", json={"pinned": True, "min_replicas": 2})
    servers.wait_for(lambda: len(holders(pair, "kept", tier="device")) == 2)


def test_a_pin_with_min_replicas_has_a_slot_on_both_and_keeps_it(pair, qwen, root):
    pin_on_both(pair, qwen, root)
    evictions = pair.metric("adapter_evictions_total")
    for seed in range(20, 28):
        pair.put(f"a{seed}", tiny.make_adapter(root / f"qwen-{seed}", qwen, seed=seed))
        replica_of(pair, f"a{seed}")
    assert pair.metric("adapter_evictions_total") > evictions
    assert len(holders(pair, "kept", tier="device")) == 2


def test_shared_content_is_listed_under_its_live_names_only(pair, qwen, root):
    folder = tiny.make_adapter(root / "qwen-twins", qwen, seed=14)
    for name in "xyz":
        pair.put(name, folder)
    home = replica_of(pair, "y")
    assert [holders(pair, name) for name in "xyz"] == [[], [home], []]
    with pair.send("y"):
        pair.wait_for_load(running=1)
        replica_of(pair, "z")
        pair.http.delete("/v1/adapters/y")
        assert holders(pair, "y", in_use=True) == holders(pair, "z", in_use=False) == [home]
    pair.wait_for_load(running=0)
    assert [holders(pair, name) for name in "xyz"] == [[], [], [home]]
    pair.http.delete("/v1/adapters/z")
    assert [holders(pair, name) for name in "xyz"] == [[], [], []]
    pair.http.patch("/v1/adapters/x", json={"min_replicas": 2})
    servers.wait_for(lambda: len(holders(pair, "x")) == 2)
    assert holders(pair, "y") == holders(pair, "z") == []
    pair.http.delete("/v1/adapters/x")
    servers.wait_for(lambda: not holders(pair, "x"))


def test_a_flood_on_one_adapter_does_not_hold_up_another(pair):
    with pair.send("a0", n=100), pair.send("a0", n=100):
        pair.wait_for_load(running=128, waiting=72)
        assert len(pair.tokens("a1")) == len(pair.tokens("base")) == 6


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_hangs_up_frees_its_pages_and_its_slot(pair, stream):
    with pair.send("a1", n=3, stream=stream):
        pair.wait_for_load(running=3)
        assert holders(pair, "a1", in_use=True) and pair.metric("kv_cache_usage_ratio")
    pair.wait_for_load(running=0)
    servers.wait_for(lambda: not pair.metric("kv_cache_usage_ratio"))
    assert not holders(pair, "a1", in_use=True)


def test_a_killed_embedded_redis_is_restarted_and_known_adapters_serve_meanwhile(pair):
    wanted, before = pair.tokens("a3"), pair.http.get("/v1/adapters").json()
    (redis,) = (p for p in pair.processes() if p.name() in ("redis-server", "valkey-server"))
    redis.kill()

    def back():
        assert pair.tokens("a3") == wanted
        return pair.http.get("/v1/adapters").json() == before

    servers.wait_for(back)
    assert pair.put("after-redis", "qwen-3").status_code == 201
    assert pair.http.delete("/v1/adapters/after-redis").status_code == 200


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


def sampled(server, model):
    return server.openai.completions.create(
        model=model,
        prompt="the user asks",
        stream=True,
        stream_options={"include_usage": True},
        max_tokens=300,
        n=2,
        seed=7,
        echo=True,
        frequency_penalty=0.5,
        stop=["a stop that never comes"],
        extra_body={"ignore_eos": True, "return_token_ids": True},
    )


def joined(chunks):
    """Each choice's text, tokens and finishes, and the counts of tokens."""
    answers = defaultdict(lambda: ["", [], []])
    for chunk in chunks:
        for choice in chunk.choices:
            answer = answers[choice.index]
            answer[0] += choice.text
            answer[1] += choice.token_ids
            answer[2] += filter(None, [choice.finish_reason])
    return dict(answers), chunk.usage.prompt_tokens, chunk.usage.completion_tokens


@contextmanager
def continuing(pair, slowly, model):
    """Yields a replica in the middle of a stream, which must come out whole whatever befalls it."""
    wanted, moves = joined(sampled(pair, model)), pair.metric("request_moves_total")
    with slowly():
        stream = sampled(pair, model)
        begun, name = [next(stream) for _ in range(20)], stream.response.headers[REPLICA]
        steps = pair.metric("steps_total")
        yield next(each for each in pair.replicas() if each["id"] == name)
    assert joined([*begun, *stream]) == wanted
    assert pair.metric("steps_total") > steps
    request_id = stream.response.headers["x-request-id"]
    (line,) = (each for each in pair.logged_requests() if each["request_id"] == request_id)
    assert (line["outcome"], line["moves"]) == ("ok", "1") and line["replica"] != name
    assert (int(line["prompt_tokens"]), int(line["completion_tokens"])) == wanted[1:]
    assert pair.metric("request_moves_total") > moves


def test_a_killed_replica_loses_no_request_and_its_successor_is_warmed(pair, slowly, qwen, root):
    names = [f"a{seed}" for seed in range(6)]
    wanted = {name: pair.tokens(name) for name in names}
    pin_on_both(pair, qwen, root)
    pair.put("lone", tiny.make_adapter(root / "qwen-lone", qwen, seed=99))
    home, before = replica_of(pair, "lone"), {each["id"] for each in pair.replicas()}
    model = next(name for name in names if holders(pair, name) == [home])
    with clients(pair, names * 2) as replies, continuing(pair, slowly, model) as victim:
        assert victim["id"] == home
        os.kill(victim["pids"][0], signal.SIGKILL)
    for name, own in replies.items():
        assert all(reply.json()["choices"][0]["token_ids"] == wanted[name] for reply in own)
    assert home not in [each["id"] for each in pair.replicas()]
    (successor,) = servers.wait_for(lambda: holders(pair, "lone"))
    assert successor not in before
    servers.wait_for(lambda: successor in holders(pair, "kept", tier="device"))


def test_a_frozen_replica_loses_its_requests_to_the_other(pair, slowly):
    frozen = None
    try:
        with continuing(pair, slowly, "a2") as frozen:
            os.kill(frozen["pids"][0], signal.SIGSTOP)
            with ThreadPoolExecutor(12) as pool:
                names = [f"a{seed}" for seed in range(6)] * 2
                (sound,) = set(pool.map(lambda name: replica_of(pair, name), names))
            assert [each["id"] for each in pair.replicas()] == [sound] != [frozen["id"]]
    finally:
        with suppress(ProcessLookupError):  # Serve may have ended it already.
            if frozen:
                os.kill(frozen["pids"][0], signal.SIGCONT)


def test_a_hung_engine_fails_its_health_check_and_its_stream_goes_on(pair, slowly, brakes):
    with continuing(pair, slowly, "a3") as hung:
        (brakes / str(hung["pids"][0])).touch()
    assert "stuck in one step" in pair.wait_for_log("It will be replaced: .*")[0]
    servers.wait_for(lambda: hung["pids"][0] not in [each.pid for each in pair.processes()])


def test_a_request_moves_at_most_twice(pair, slowly):
    moves = pair.metric("request_moves_total")
    with slowly():
        stream = pair.openai.completions.create(
            model="a4", prompt="hi", stream=True, extra_body=servers.ENDLESS
        )
        for _ in range(3):
            servers.wait_for(lambda: len(pair.replicas()) == 2)
            victim = busy_replica(pair)
            os.kill(victim["pids"][0], signal.SIGKILL)
            servers.wait_for(lambda: len(pair.replicas()) == 1)
        with pytest.raises(openai.APIError, match="it has moved 2 times"):
            list(stream)
    assert pair.metric("request_moves_total") == moves + 2


def test_with_every_replica_dead_nobody_hangs_and_service_returns(started_pair):
    server = started_pair
    wanted = server.tokens("a2")
    for replica in server.replicas():
        os.kill(replica["pids"][0], signal.SIGKILL)
    reply = server.complete("a2")
    assert reply.status_code == 200 or (reply.status_code == 503 and reply.headers["retry-after"])
    assert server.http.get("/health").status_code == 200
    assert server.metric("adapters") >= 6
    servers.wait_for(lambda: server.replicas())
    assert server.http.get("/ready").status_code == 200
    assert server.tokens("a2") == wanted
