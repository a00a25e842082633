"""Starting, stopping and restarting a server, and the commands that need none."""

import json
import os
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count

import httpx
import psutil
import pytest
import servers
import tiny
from servers import serving, starting, wait_for

from lorafleet.cluster.start.processes import kill
from lorafleet.cluster.store.store import locate_store
from lorafleet.models.checkpoint.base import BaseCheckpoint

pytestmark = pytest.mark.slow


def refuses_connections(server):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", server.port)) != 0


def assert_drains(server, stop, model, wanted):
    """With the only slot held, a request waits until after the signal, and is still answered."""
    with ThreadPoolExecutor(1) as pool:
        with server.send("holder"):
            server.wait_for_load(running=1)
            accepted = pool.submit(server.tokens, model)
            server.wait_for_load(running=1, waiting=1)
            stop()
            wait_for(lambda: refuses_connections(server))
        assert accepted.result() == wanted


def kill_one(server, name):
    (process,) = (each for each in server.processes() if each.name() == name)
    process.kill()


def assert_ends_for_want_of(server, part):
    assert server.process.wait(servers.PATIENCE) == 1
    assert f"lorafleet: Ray's {part} has died" in server.log and "Traceback" not in server.log
    assert server.processes() == [] and list(server.temporary.glob("lorafleet*")) == []


@pytest.mark.parametrize(
    "number",
    [pytest.param(signal.SIGINT, marks=pytest.mark.exhaustive), signal.SIGTERM],
    ids=lambda each: each.name,
)
def test_a_stop_signal_to_the_whole_process_group_drains_and_sighup_stops_nothing(
    base, new_adapter, expected, tmp_path, number
):
    folder = new_adapter()
    flags = ["--max-loras=1", f"--adapter=holder={new_adapter()}", f"--adapter=last={folder}"]
    with serving(base, tmp_path / "data", *flags) as server:
        group = server.process.pid
        # A short drain may end before a signalled Ray has, so its success alone would prove little.
        assert [each.pid for each in server.processes() if os.getpgid(each.pid) == group] == [group]
        replicas = [each["pids"] for each in server.replicas()]
        for process in server.processes():
            with suppress(psutil.NoSuchProcess):
                process.send_signal(signal.SIGHUP)
        assert server.tokens("last") == expected(folder)
        assert [each["pids"] for each in server.replicas()] == replicas
        assert_drains(server, lambda: os.killpg(group, number), "last", expected(folder))
        server.assert_clean_exit()


def test_a_server_names_its_data_folder_and_no_other_user_can_open_its_folders(server):
    assert f"The data folder is {server.data}." in server.log
    assert any(server.temporary.glob("*/ray/session_latest/logs"))
    folders = [server.data, *server.temporary.glob("lorafleet*")]
    assert {each.stat().st_mode & 0o777 for each in folders} == {0o700}


def test_adapters_and_a_rollback_outlast_a_kill_and_a_dead_gcs_drains(
    base, root, new_adapter, expected, tmp_path
):
    data, old, new = tmp_path / "data", new_adapter(), new_adapter()
    flags = ["--max-loras=1", f"--adapter-root={root}", f"--adapter=kept={new}"]
    with serving(base, data, *flags) as server:
        server.put("kept", old), server.put("holder", new_adapter()), server.put("gone", old)
        server.http.delete("/v1/adapters/gone")
        before = server.http.get("/v1/adapters").json()
        server.process.kill()
        wait_for(lambda: not server.processes())
        assert list(server.temporary.glob("lorafleet*/ray/session*")) == []

    with serving(base, data, *flags) as server:
        assert server.http.get("/v1/adapters").json() == before
        assert server.tokens("kept@1") == expected(new)
        assert server.put("gone", old).json()["version"] == 2
        assert_drains(server, lambda: kill_one(server, "gcs_server"), "kept", expected(old))
        assert_ends_for_want_of(server, "GCS")

    assert '"kept"' in refusal(tmp_path, base, "--served-model-name=kept")


def test_killing_everything_keeps_what_was_acknowledged_and_nothing_of_the_rest(
    base, root, new_adapter, tmp_path
):
    data, folders, acknowledged = tmp_path / "data", [new_adapter() for _ in range(8)], []

    def register(folder):
        with suppress(httpx.TransportError):
            for number in count():
                acknowledged.append(server.put(f"{folder.name}/{number}", folder).json())

    with (
        serving(base, data, f"--adapter-root={root}") as server,
        server.upload("cut-off", 2**20),
        ThreadPoolExecutor(8) as pool,
    ):
        processes = server.processes()
        pool.map(register, folders)
        wait_for(lambda: len(acknowledged) > 20)
        kill(processes)

    with serving(base, data, "--quantization=int8") as server:
        listed = server.http.get("/v1/adapters", params={"limit": 1000}).json()["data"]
        as_replies = [each | {"dropped": []} for each in listed]
        assert [each for each in acknowledged if each not in as_replies] == []
        assert {server.complete(each["name"]).status_code for each in listed} == {200}
        assert server.tokens(acknowledged[0]["name"]) != server.tokens("base")
        assert server.complete("cut-off").status_code == 404
        assert list(data.glob("store/staging/*/*/*")) == []
        for each in listed:
            server.http.delete(f"/v1/adapters/{each['name']}")
        wait_for(lambda: not any(data.glob("store/adapters/*")))
        kill_one(server, "raylet")
        assert_ends_for_want_of(server, "raylet")


def ray_is_starting(server):
    return len(server.processes()) > 2  # More than itself and Redis.


@pytest.mark.parametrize(
    "moment",
    [lambda s: "Reading" in s.log, ray_is_starting, lambda s: "Loading the model" in s.log],
    ids=["reading", "starting-ray", "loading"],
)
def test_sigterm_during_the_start_exits_cleanly(base, tmp_path, moment):
    with starting(base, tmp_path / "data", *servers.SMALL) as server:
        wait_for(lambda: moment(server))
        server.process.terminate()
        server.assert_clean_exit()


def refusal(tmp_path, model, *flags):
    with starting(model, tmp_path / "data", *flags) as server:
        assert server.process.wait(servers.PATIENCE) == 1
        assert server.processes() == [] and list(server.temporary.glob("lorafleet*")) == []
        lines = server.log.splitlines()
    assert all(line.startswith("lorafleet: ") for line in lines), lines
    return lines[-1]


def one_sentence(tmp_path, model, *flags):
    line = refusal(tmp_path, model, *flags)
    assert line.endswith(".") and ". " not in line, line
    return line


def test_busy_port_is_refused(base, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        assert f"port {port}" in one_sentence(tmp_path, base, "--port", port)


def test_data_folder_in_use_is_refused(server, base, tmp_path):
    assert "in use by another server" in one_sentence(tmp_path, base, "--data-dir", server.data)
    assert server.tokens("first")


def test_data_folder_of_another_base_is_refused(base, tmp_path):
    locate_store(str(tmp_path / "data" / "store")).open(BaseCheckpoint(base).fingerprint)
    assert "another base" in refusal(tmp_path, tiny.make_base(tmp_path / "other", seed=1))


def test_a_key_that_no_header_could_carry_is_refused_unquoted(base, tmp_path, monkeypatch):
    monkeypatch.setenv("LORAFLEET_API_KEY", "sec\nret")
    said = one_sentence(tmp_path, base)
    assert "--api-key: a key has" in said and "sec" not in said


def test_missing_model_is_refused(tmp_path):
    assert "neither a folder nor" in one_sentence(tmp_path, tmp_path / "missing")


class GatedHub(BaseHTTPRequestHandler):
    """As on the hub, anybody may list the files, and not read them."""

    def do_GET(self):
        listing = self.path.startswith("/api/models/")
        tree = [{"type": "file", "path": "config.json", "size": 2, "oid": "b" * 40}]
        about = {"id": "org/gated", "sha": "a" * 40, "siblings": [{"rfilename": "config.json"}]}
        body = json.dumps(tree if "/tree/" in self.path else about).encode()
        self.send_response(200 if listing else 401)
        self.send_header("x-error-code", "" if listing else "GatedRepo")
        self.end_headers()
        self.wfile.write(body if listing else b"")

    do_HEAD = do_GET


def test_gated_model_is_refused(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), GatedHub) as hub, ThreadPoolExecutor(1) as pool:
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        for name in ("HF_HUB_DISABLE_PROGRESS_BARS", "HF_HUB_OFFLINE", "HF_TOKEN"):
            monkeypatch.delenv(name, raising=False)
        pool.submit(hub.serve_forever)
        try:
            assert "org/gated is gated" in one_sentence(tmp_path, "org/gated")
        finally:
            hub.shutdown()


def test_unreachable_redis_is_refused_before_the_model_is_read(tmp_path):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        url = f"redis://:secret@127.0.0.1:{silent.getsockname()[1]}"
        line = one_sentence(tmp_path, tmp_path / "missing", "--redis-url", url)
    assert "Redis cannot be reached" in line and "secret" not in line


@pytest.mark.parametrize(
    ("flag", "reason"),
    [(f"--replicas={10**9}", "weights need"), ("--kv-cache-gib=1e6", "leaves no room")],
)
def test_too_little_memory_is_refused(base, tmp_path, flag, reason):
    assert reason in one_sentence(tmp_path, base, flag)


def test_more_processes_than_the_memory_holds_are_refused(base, tmp_path):
    replicas = psutil.virtual_memory().total // 2**27
    flags = f"--replicas={replicas}", "--max-model-len=16"
    # A bad adapter would end the start too, so that a fault here cannot exhaust the machine.
    assert "processes need" in one_sentence(tmp_path, base, *flags, "--adapter=a=/no/such/folder")


@pytest.mark.parametrize(
    ("flag", "reason"),
    [
        ("--adapter=nameless", "NAME=SOURCE"),
        ("--adapter=a b=folder", "not a valid adapter name"),
        ("--adapter=lost=/no/such/folder", 'Adapter "lost" is refused'),
        ("--max-model-len=999999", "the model's limit is 262144"),
        ("--replicas=0", "--replicas"),
        ("--ray-address=head", "HOST:PORT"),
    ],
)
def test_bad_flag_is_refused(base, tmp_path, flag, reason):
    assert reason in refusal(tmp_path, base, flag)


def check(*arguments):
    command = [*servers.PROGRAM, "check", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=servers.PATIENCE)


def test_check_says_what_an_adapter_holds(base, new_adapter):
    result = check(base, new_adapter(modules_to_save=["lm_head"]))
    assert result.returncode == 0, result.stderr
    assert "Holds: lora, whole_head" in result.stdout and "--max-heads place" in result.stdout


def test_check_exits_1_with_the_reason(new_adapter, tmp_path):
    result = check(tiny.make_base(tmp_path, hidden_size=32), new_adapter())
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert "made for another base" in line
