"""The real `lorafleet serve` with one replica: its start, a kill, a restart and a stop.

The tests run in order, since they share a server that the last of its tests kills.
"""

import os
import re
import shlex
import signal
import time
from contextlib import suppress
from functools import partial
from itertools import count

import clusters
import httpx
import in_process
import psutil
import pytest
import servers
from clusters import wait_for

pytestmark = pytest.mark.cluster


@pytest.fixture(scope="module")
def start(base, root, startup_adapters, tmp_path_factory):
    """Starts a server with one slot, each time on the same data folder."""
    flags = ["--max-loras=1", f"--adapter-root={root}"]
    flags += [f"--adapter={name}={folder}" for name, folder in startup_adapters.items()]
    return partial(clusters.serving, base, tmp_path_factory.mktemp("lifecycle") / "data", *flags)


@pytest.fixture(scope="module")
def server(start):
    with start() as cluster:
        yield cluster


def test_the_start_ends_with_a_block_whose_curl_line_works(server):
    block = re.search(r"lorafleet: Ready at .*\n(  .*\n)+", server.log)
    assert all(line.startswith("lorafleet: ") for line in server.log[: block.start()].splitlines())
    assert re.search(r"Kernels: +cpu.*Weights: .*KV cache: .*Adapters: ", block[0], re.S)
    _, url, _, _, _, body = shlex.split(block[0].splitlines()[-1])
    assert server.http.post(url, content=body).json()["usage"]["completion_tokens"] > 0


def test_a_server_names_its_data_folder_and_no_other_user_can_open_its_folders(server):
    assert f"The data folder is {server.data}." in server.log
    assert any(server.temporary.glob("*/ray/session_latest/logs"))
    folders = [server.data, *server.temporary.glob("lorafleet*")]
    assert {folder.stat().st_mode & 0o777 for folder in folders} == {0o700}


def test_a_replica_is_a_process_of_the_server_and_all_listen_on_loopback(server):
    (replica,) = server.replicas()
    assert replica["node"] and set(replica["pids"]) < server.pids() - {server.process.pid}
    server.assert_listens_only_on_loopback()


def test_hanging_up_while_serve_hands_a_call_over_leaves_nothing_running(server):
    earlier = server.metric("requests_total")
    for number in range(200):
        with server.send("first", stream=number % 2 == 0):
            time.sleep(number % 20 / 5000)  # To land on each step of the way to a replica.
    wait_for(lambda: server.metric("requests_total") == earlier + 200)
    server.wait_for_load(running=0)
    assert "Traceback" not in server.log, server.log


def test_serve_carries_a_job_and_a_reply_of_many_megabytes(server):
    messages = [{"role": "user", "content": "hi", "name": "x" * 2**23}]
    body = {"model": "first", "messages": messages, "max_tokens": 1}
    assert server.http.post("/v1/chat/completions", json=body).status_code == 200
    reply = server.complete("first", [list(range(300))] * 48, echo=True, logprobs=20, max_tokens=0)
    assert len(reply.json()["choices"]) == 48


def kill_while_registering(server, folders):
    """Kill the server amid registrations and an upload. Returns the replies that it had given."""
    acknowledged, numbers = [], count()

    def register(folder):
        with suppress(httpx.TransportError):
            acknowledged.append(server.put(f"{folder.name}/{next(numbers)}", folder).json())

    requests = [partial(register, folder) for folder in folders]
    with server.upload("cut-off", 2**20), servers.repeating(requests):
        wait_for(lambda: len(acknowledged) > 20)
        server.process.kill()
    return acknowledged


def assert_only_a_stop_signal_stops(server, number, wanted):
    """SIGHUP changes nothing, and signal `number` to the whole process group drains the server."""
    group = server.process.pid
    # A short drain may end before a signalled Ray has, so its success alone would prove little.
    assert [pid for pid in server.pids() if os.getpgid(pid) == group] == [group]
    before = [replica["pids"] for replica in server.replicas()]
    for process in server.processes():
        with suppress(psutil.NoSuchProcess):
            process.send_signal(signal.SIGHUP)
    assert server.tokens("third") == wanted
    assert [replica["pids"] for replica in server.replicas()] == before
    server.assert_drains(lambda: os.killpg(group, number), "second", "third", wanted)
    server.assert_clean_exit()


def test_a_kill_leaves_no_process_and_loses_nothing_acknowledged_and_sigterm_drains(
    server, start, base, new_adapter, startup_adapters, expected
):
    newer = new_adapter()
    server.put("first", newer).raise_for_status()
    server.put("gone", newer).raise_for_status()
    server.http.delete("/v1/adapters/gone").raise_for_status()
    before = server.http.get("/v1/adapters").json()["data"]
    acknowledged = kill_while_registering(server, [new_adapter() for _ in range(8)])
    wait_for(lambda: not server.processes())
    assert list(server.temporary.glob("lorafleet*/ray/session*")) == []

    with start() as restarted:
        listed = restarted.http.get("/v1/adapters", params={"limit": 1000}).json()["data"]
        assert [record for record in listed if "/" not in record["name"]] == before
        as_replies = [record | {"dropped": []} for record in listed]
        assert [reply for reply in acknowledged if reply not in as_replies] == []
        assert {restarted.complete(record["name"]).status_code for record in listed} == {200}
        assert restarted.tokens("first") == expected(newer)  # Although --adapter names version 1.
        assert restarted.tokens("first@1") == expected(startup_adapters["first"])
        assert restarted.put("gone", newer).json()["version"] == 2
        assert restarted.complete("cut-off").status_code == 404
        assert list(server.data.glob("store/staging/*/*/*")) == []
        wanted = expected(startup_adapters["third"])
        assert_only_a_stop_signal_stops(restarted, signal.SIGTERM, wanted)

    # The folder also opens under another quantization, and the kill has orphaned no stored file.
    with in_process.serving(base, server.data, "--quantization=int8") as quantized:
        assert quantized.tokens(acknowledged[0]["name"]) != quantized.tokens("base")
        for name in ("gone", *(record["name"] for record in listed)):
            quantized.http.delete(f"/v1/adapters/{name}").raise_for_status()
        wait_for(lambda: not any(server.data.glob("store/adapters/*")))


@pytest.mark.exhaustive
def test_ctrl_c_drains_as_sigterm_does(base, startup_adapters, expected, tmp_path):
    flags = [f"--adapter={name}={folder}" for name, folder in startup_adapters.items()]
    with clusters.serving(base, tmp_path / "data", "--max-loras=1", *flags) as server:
        assert_only_a_stop_signal_stops(server, signal.SIGINT, expected(startup_adapters["third"]))


MOMENTS = {
    "reading": lambda server: "Reading" in server.log,
    "starting-ray": lambda server: len(server.processes()) > 2,  # More than itself and Redis.
    "loading": lambda server: "Loading the model" in server.log,
}


@pytest.mark.parametrize(
    "moment",
    [
        pytest.param("reading", marks=pytest.mark.exhaustive),
        "starting-ray",
        pytest.param("loading", marks=pytest.mark.exhaustive),
    ],
)
def test_sigterm_during_the_start_exits_cleanly(base, tmp_path, moment):
    with clusters.starting(base, tmp_path / "data", *servers.SMALL) as server:
        wait_for(lambda: MOMENTS[moment](server))
        server.process.terminate()
        server.assert_clean_exit()
