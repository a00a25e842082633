"""One replica of two tensor ranks, on a GPTQ base."""

import os
import signal
import time

import openai
import psutil
import pytest
import servers
import tiny

from benchmarks import quantizers

pytestmark = pytest.mark.slow

PROMPT = [1, 50, 60, 300]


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
    flags = ["--tensor-parallel-size", "2", "--adapter", f"tuned={folder / 'adapter'}"]
    with servers.serving(folder / "gptq", folder / "data", *flags) as running:
        yield running


@pytest.fixture(scope="module")
def wanted(folder):
    return tiny.greedy(tiny.oracle(folder / "twin", folder / "adapter"), PROMPT, 6)


def replaced(server, old):
    servers.wait_for(lambda: [each for each in server.replicas() if each["id"] != old["id"]])
    return not {process.pid for process in server.processes()} & set(old["pids"])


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
    servers.wait_for(lambda: replaced(split, replica))
    servers.wait_for(lambda: split.http.get("/ready").json() == {"status": "ready"})
    assert split.tokens("tuned", PROMPT) == wanted


def test_ready_is_503_while_the_only_replica_is_frozen(split, wanted):
    (replica,) = split.replicas()
    process, began = psutil.Process(replica["pids"][0]), time.monotonic()
    process.suspend()
    try:
        servers.wait_for(lambda: split.http.get("/ready").status_code == 503)
        assert time.monotonic() - began < 25  # Before Serve's health checks give it up.
    finally:
        process.resume()
    servers.wait_for(lambda: split.http.get("/ready").status_code == 200)
    assert split.tokens("tuned", PROMPT) == wanted


def test_ranks_listen_only_on_loopback(split):
    (replica,) = split.replicas()
    sockets = [each for pid in replica["pids"] for each in psutil.Process(pid).net_connections()]
    addresses = {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}
    assert addresses and addresses <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}


def test_a_rank_that_hangs_fails_its_requests_and_has_its_replica_replaced(split, wanted):
    (replica,) = split.replicas()
    stream = split.openai.completions.create(
        model="tuned", prompt="hi", stream=True, extra_body=servers.ENDLESS
    )
    os.kill(replica["pids"][1], signal.SIGSTOP)
    with pytest.raises(openai.APIError, match="Rank 1 has been silent"):
        list(stream)
    servers.wait_for(lambda: replaced(split, replica))
    assert split.tokens("tuned", PROMPT) == wanted


def test_stopping_the_server_leaves_no_rank(split):
    split.process.terminate()
    split.assert_clean_exit()
