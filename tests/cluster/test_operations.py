"""What operators see of a running server."""

import ipaddress
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from servers import ENDLESS, wait_for

pytestmark = pytest.mark.slow


def test_health_and_ready_are_200(server):
    assert server.http.get("/health").status_code == server.http.get("/ready").status_code == 200


def test_cluster_shows_what_each_replica_holds_and_runs(server, slots_taken):
    with server.send("third"):
        server.wait_for_load(running=2, waiting=1)
        wait_for(lambda: "third" in (each["name"] for each in server.replicas()[0]["adapters"]))
        (replica,) = server.replicas()
    assert replica["node"] and replica["kernels"].startswith("cpu")
    assert set(replica["pids"]) < {process.pid for process in server.processes()}
    assert replica["slots"] == {"used": 2, "total": 2}
    assert {"name": "first", "version": 1, "tier": "device", "in_use": True} in replica["adapters"]
    assert {"name": "third", "version": 1, "tier": "host", "in_use": False} in replica["adapters"]


@pytest.mark.parametrize("n", [1, 3])
@pytest.mark.parametrize("stream", [False, True])
def test_hanging_up_frees_the_engine(server, stream, n):
    steps, aborted = (
        server.metric("steps_total"),
        server.metric("requests_total", outcome="aborted"),
    )
    with server.send("first", stream=stream, n=n):
        server.wait_for_load(running=n)
    server.wait_for_load(running=0)
    assert server.metric("steps_total") - steps < ENDLESS["max_tokens"]
    assert server.metric("kv_cache_usage_ratio") == 0
    assert server.metric("requests_total", outcome="aborted") == aborted + 1


@pytest.mark.parametrize("stream", [False, True])
def test_hanging_up_while_queued_leaves_the_queue(server, slots_taken, stream):
    with server.send("third", stream=stream, n=2):
        server.wait_for_load(running=2, waiting=2)
    server.wait_for_load(running=2, waiting=0)


def test_hanging_up_at_once_leaves_nothing_running(server):
    earlier = server.metric("requests_total")
    for number in range(200):
        with server.send("first", stream=number % 2 == 0):
            time.sleep(number % 20 / 5000)  # To land on each step of the way to a replica.
    wait_for(lambda: server.metric("requests_total") == earlier + 200)
    server.wait_for_load(running=0)


def test_requests_wait_out_a_stalled_replica(server, expected):
    replica = psutil.Process(server.replicas()[0]["pids"][0])
    with ThreadPoolExecutor(1) as pool:
        replica.suspend()
        try:
            assert server.replicas() == []
            assert server.http.get("/ready").status_code == 200
            answer = pool.submit(server.tokens, "base")
        finally:
            replica.resume()
    assert answer.result() == expected()


def test_metrics_add_up_to_the_load(server):
    def totals():
        tokens = [server.metric(f"{k}_tokens_total") for k in ("prompt", "cached", "generated")]
        requests = [server.metric("requests_total", outcome=o) for o in ("ok", "client_error")]
        return [*tokens, *requests, server.metric("request_duration_seconds_count")]

    before, prompt = totals(), list(range(200, 250))
    usages = [server.complete("second", prompt, n=n).json()["usage"] for n in (1, 2)]
    server.complete("base", stream=True), server.complete("nobody"), server.complete("base", n=0)
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    added = [after - earlier for after, earlier in zip(totals(), before, strict=True)]
    assert added == [103, cached, 24, 3, 2, 3]
    assert server.metric("adapters") == len(server.openai.models.list().data) - 1
    assert (server.metric("replicas"), server.metric("slots")) == (1, 2)
    assert all(sample.name.startswith("lorafleet_") for sample in server.metric_samples())


def test_every_listener_is_on_loopback(server):
    sockets = [each for process in server.processes() for each in process.net_connections()]
    listeners = [each.laddr for each in sockets if each.status == psutil.CONN_LISTEN]
    assert len(listeners) > 3
    for listener in listeners:
        address = ipaddress.ip_address(listener.ip)
        assert (getattr(address, "ipv4_mapped", None) or address).is_loopback, listener
