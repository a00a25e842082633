"""One real replica of two pipeline ranks on a GPTQ base, with keys and a Redis password.

The soak has tensor ranks. The last test ends the server.
"""

import os
import signal
import time
from contextlib import suppress

import clusters
import openai
import psutil
import pytest
import redis
import servers
import tiny
from clusters import wait_for

from benchmarks import quantizers
from lorafleet.cluster.start.local_redis import local_redis

pytestmark = [pytest.mark.cluster, pytest.mark.filterwarnings("ignore:deprecated")]

PROMPT = [1, 50, 60, 300]
SECRETS = ADMIN, USER, PASSWORD = [f"sk-{n}c41d9e7f" for n in range(3)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parallel")
    dense = tiny.make_base(folder / "dense", max_position_embeddings=servers.LONG_CONTEXT)
    format_ = quantizers.gptq(4, 32, sym=False, act_order=True)
    quantizers.write(dense, folder / "gptq", format_, head=True, twin=folder / "twin")
    tiny.make_adapter(folder / "adapter", folder / "twin", modules_to_save=tiny.TABLES)
    return folder


@pytest.fixture(scope="module")
def split(folder):
    flags = ["--pipeline-parallel-size=2", f"--adapter=tuned={folder / 'adapter'}"]
    flags += ["--admin-key", ADMIN]
    with local_redis(folder / "redis") as url:
        with redis.from_url(url) as client:
            client.config_set("requirepass", PASSWORD)
        env = {"LORAFLEET_API_KEY": USER, "LORAFLEET_REDIS_URL": f"{url}?password={PASSWORD}"}
        data = folder / "data"
        with clusters.serving(folder / "gptq", data, *flags, env=env, key=ADMIN) as cluster:
            yield cluster


@pytest.fixture(scope="module")
def wanted(folder):
    return tiny.greedy(tiny.oracle(folder / "twin", folder / "adapter"), PROMPT, 6)


def wait_until_replaced(server, old):
    """Wait until another replica runs, and none of the old one's ranks does."""
    wait_for(lambda: [replica for replica in server.replicas() if replica["id"] != old["id"]])
    wait_for(lambda: not server.pids() & set(old["pids"]))


def test_a_dead_ranks_replica_is_replaced_but_never_on_other_weights(split, folder, wanted):
    (replica,) = split.replicas()
    weights = folder / "gptq" / "model.safetensors"
    original = weights.read_bytes()
    weights.write_bytes(original[:-1] + bytes([original[-1] ^ 1]))
    os.kill(replica["pids"][1], signal.SIGKILL)
    cause = split.wait_for_log("lorafleet: (A replica could not start: .*)")[1]
    assert "holds another base model" in cause and "differs in model.safetensors" in cause
    reply = split.http.get("/ready")
    assert reply.status_code == 503 and cause in reply.json()["error"]["message"]
    assert split.complete("tuned").status_code == 503

    weights.write_bytes(original)
    wait_until_replaced(split, replica)
    wait_for(lambda: split.http.get("/ready").json() == {"status": "ready"})
    assert split.tokens("tuned", PROMPT) == wanted


def test_ready_is_503_while_the_only_replica_is_frozen(split, wanted):
    (replica,) = split.replicas()
    process, began = psutil.Process(replica["pids"][0]), time.monotonic()
    process.suspend()
    try:
        wait_for(lambda: split.http.get("/ready").status_code == 503)
        assert time.monotonic() - began < 25  # Before Serve's health checks give it up.
    finally:
        process.resume()
    wait_for(lambda: split.http.get("/ready").status_code == 200)
    assert split.tokens("tuned", PROMPT) == wanted


def test_ranks_listen_only_on_loopback(split):
    (replica,) = split.replicas()
    assert len(split.pids() & set(replica["pids"])) == 2
    split.assert_listens_only_on_loopback()


def test_no_secret_reaches_a_log_or_a_child(split, wanted):
    with split.using(USER) as user, split.using(f"{ADMIN}x") as stranger:
        assert user.tokens("tuned", PROMPT) == wanted
        assert stranger.complete("tuned").status_code == 401
    texts = [split.log]
    for child in psutil.Process(split.process.pid).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            texts.append(f"{child.cmdline()} {child.environ()}")
    assert any("raylet" in text for text in texts)
    assert [text for text in texts if any(secret in text for secret in SECRETS)] == []
    assert split.files_with(*SECRETS) == []


@pytest.mark.exhaustive  # tests/worker has the hang, and the first test here has the replacement.
def test_a_rank_that_hangs_fails_its_requests_and_has_its_replica_replaced(split, wanted):
    (replica,) = split.replicas()
    stream = split.openai.completions.create(
        model="tuned", prompt="hi", stream=True, extra_body=servers.ENDLESS
    )
    os.kill(replica["pids"][1], signal.SIGSTOP)
    with pytest.raises(openai.APIError, match="Rank 1 has been silent"):
        list(stream)
    wait_until_replaced(split, replica)
    assert split.tokens("tuned", PROMPT) == wanted


def test_a_dead_raylet_ends_the_server_and_leaves_no_rank(split):
    split.kill_one("raylet")
    split.assert_exit(1)
    assert "lorafleet: Ray's raylet has died" in split.log
