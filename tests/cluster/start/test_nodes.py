"""Two replicas on two nodes of a running Ray, with an S3 store and an external Valkey.

The last tests break real replicas, which Serve must report and replace.
"""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import clusters
import psutil
import pytest
import servers
import services
from clusters import wait_for
from failover import continuing, replica_of

pytestmark = [pytest.mark.cluster, pytest.mark.filterwarnings("ignore:deprecated")]

KEEP = 2
STORE, ROOT = f"s3://{services.BUCKET}/store", f"s3://{services.BUCKET}/root"


@pytest.fixture(scope="module")
def valkey(tmp_path_factory):
    with services.valkey(tmp_path_factory.mktemp("valkey")) as running:
        yield running


@pytest.fixture(scope="module")
def braked(tmp_path_factory):
    return clusters.braked(tmp_path_factory.mktemp("brakes"))


@pytest.fixture(scope="module")
def nodes(s3_files, braked, tmp_path_factory):
    with services.ray_nodes(tmp_path_factory.mktemp("ray")) as running:
        running.ask("add", **braked)
        yield running


@pytest.fixture(scope="module")
def start(base, root, nodes, valkey, braked, tmp_path_factory):
    flags = [*servers.EXACT, *servers.SMALL, "--replicas=2", f"--keep-versions={KEEP}"]
    flags += [f"--ray-address={nodes.address}", f"--store-url={STORE}", "--step-timeout=8"]
    flags += [f"--adapter-root={ROOT}", f"--adapter-root={root}"]
    data = tmp_path_factory.mktemp("gateway") / "data"
    env = nodes.credentials | braked | {"LORAFLEET_REDIS_URL": valkey.url}
    return lambda: clusters.starting(base, data, *flags, env=env)


@pytest.fixture(scope="module")
def fleet(start, nodes, braked):
    nodes.ask("add", **braked)
    with start() as server:
        server.connect()
        yield server
        server.process.terminate()
        server.assert_clean_exit()
        assert "word" not in server.log


@pytest.mark.parametrize("delay", [0, pytest.param(10, marks=pytest.mark.exhaustive)])
def test_node_that_cannot_see_the_store_ends_the_start(start, nodes, tmp_path, delay):
    # With a delay the other node's replica runs first, and then Serve never gives up by itself.
    slow = f"import sys, time\ntime.sleep({delay} * ('default_worker' in str(sys.orig_argv)))"
    (tmp_path / "sitecustomize.py").write_text(slow)
    nodes.ask("add", AWS_SECRET_ACCESS_KEY="wrong", PYTHONPATH=str(tmp_path))
    with start() as server:
        assert server.process.wait(servers.PATIENCE) == 1
        last = server.log.splitlines()[-1]
    nodes.ask("remove")
    assert last.startswith("lorafleet: A replica could not start: The node ")
    assert f"cannot see the store in {STORE}" in last and "credentials" in last


def stored(s3_files):
    return {path.split("/")[-2].partition("-")[0] for path in s3_files.find(f"{STORE}/adapters")}


def test_adapter_from_s3_is_served_on_both_nodes_after_its_source_has_gone(
    fleet, s3_files, new_adapter, expected
):
    s3_files.put(str(folder := new_adapter()), f"{ROOT}/far", recursive=True)
    assert fleet.put("far", f"{ROOT}/far").status_code == 201
    s3_files.rm(f"{ROOT}/far", recursive=True)
    assert fleet.put("outside", STORE).status_code == 403
    assert len({replica["node"] for replica in fleet.replicas()}) == 2
    fleet.http.patch("/v1/adapters/far", json={"min_replicas": 2})
    wait_for(lambda: len(fleet.holders("far")) == 2)
    with fleet.send("far"):
        fleet.wait_for_load(running=1)
        (idle,) = (replica["id"] for replica in fleet.replicas() if not replica["running"])
        reply = fleet.complete("far")
    assert reply.headers["x-lorafleet-replica"] == idle
    assert reply.json()["choices"][0]["token_ids"] == fleet.tokens("far") == expected(folder)
    fleet.http.delete("/v1/adapters/far")
    wait_for(lambda: not stored(s3_files) and not fleet.holders("far"))


def test_training_loop_under_load_fails_no_request_and_keeps_the_store_bounded(
    fleet, s3_files, new_adapter, expected
):
    folders = dict(enumerate((new_adapter() for _ in range(6)), 1))
    answers = {f"loop@{number}": expected(folder) for number, folder in folders.items()}
    acknowledged, seen = [fleet.put("loop", folders.pop(1)).json()], set()
    fleet.http.patch("/v1/adapters/loop", json={"min_replicas": 2})

    def request():
        newest = acknowledged[-1]["version"]
        reply = fleet.complete("loop")
        assert reply.status_code == 200, reply.text
        version = reply.headers["x-lorafleet-adapter"]
        assert int(version.partition("@")[2]) >= newest
        assert reply.json()["choices"][0]["token_ids"] == answers[version]
        seen.add((version, reply.headers["x-lorafleet-replica"]))

    with fleet.send("loop") as oldest:
        fleet.wait_for_load(running=1)
        with servers.repeating([request] * 6):
            for number, folder in folders.items():
                acknowledged.append(fleet.put("loop", folder).json())
                wait_for(lambda n=number: sum(v == f"loop@{n}" for v, _ in list(seen)) == 2)
        digests = [reply["digest"] for reply in acknowledged]
        wait_for(lambda: stored(s3_files) == {digests[0], *digests[-KEEP:]})
        fleet.wait_for_load(running=1)
        oldest.setblocking(False)
        with pytest.raises(BlockingIOError):  # It has not failed.
            oldest.recv(1)
    wait_for(lambda: stored(s3_files) == set(digests[-KEEP:]))
    assert [fleet.complete(f"loop@{n}").status_code for n in (4, 5)] == [404, 200]


@pytest.mark.parametrize("damage", ["corrupt", "missing"])
def test_damaged_object_fails_its_adapter_alone(fleet, s3_files, new_adapter, expected, damage):
    sound, folder = new_adapter(), new_adapter()
    fleet.put("sound", sound)
    digest = fleet.put(damage, folder).json()["digest"]
    (path,) = s3_files.glob(f"{STORE}/adapters/{digest}-*/adapter_model.safetensors")
    data = s3_files.cat_file(path)
    s3_files.rm_file(path)
    if damage == "corrupt":
        s3_files.pipe_file(path, data[:-1] + bytes([data[-1] ^ 1]))
    with ThreadPoolExecutor(6) as pool:
        replies = list(pool.map(fleet.complete, [damage, "sound", "base"] * 2))
    assert [reply.status_code for reply in replies] == [500, 200, 200] * 2
    assert "damaged" in fleet.http.get(f"/v1/adapters/{damage}").json()["last_load_error"]
    assert fleet.metric("adapter_load_failures_total") > 0
    assert fleet.put(damage, folder).status_code == 200
    assert fleet.tokens(damage) == expected(folder)


@pytest.mark.parametrize("fault", ["killed", "frozen"])
def test_while_redis_is_away_known_adapters_serve_and_changes_get_503(
    fleet, valkey, new_adapter, expected, fault
):
    old, new = new_adapter(), new_adapter()
    fleet.put(fault, old)
    wanted, path = expected(old), f"/v1/adapters/{fault}"

    def request():
        assert fleet.tokens(fault) == fleet.tokens(f"{fault}@1") == wanted

    with servers.repeating([request] * 2):
        if fault == "killed":
            valkey.service.kill()
        else:
            os.kill(valkey.service.process.pid, signal.SIGSTOP)
        try:
            request()
            refused = [fleet.put(fault, new), fleet.http.patch(path, json={"pinned": True})]
            refused += fleet.http.delete(path), fleet.complete("never-seen")
            assert [(r.status_code, r.headers["retry-after"]) for r in refused] == [(503, "1")] * 4
            assert fleet.http.get("/ready").status_code == 200 and fleet.metric("replicas") == 2
            assert fleet.metric("registry_up") == 0 < fleet.metric("registry_errors_total")
            assert fleet.tokens("base") == expected()
        finally:
            if fault == "killed":
                valkey.start()
            else:
                os.kill(valkey.service.process.pid, signal.SIGCONT)
        wait_for(lambda: fleet.http.get(path).status_code == 200)
    assert not fleet.http.get(path).json()["pinned"]
    assert fleet.put(fault, new).json()["version"] == 2 and fleet.tokens(fault) == expected(new)


def test_the_log_has_only_our_lines_while_no_replica_has_failed(fleet):
    lines = fleet.log.splitlines()
    assert lines and [line for line in lines if not line.startswith(("lorafleet: ", "  "))] == []


@pytest.fixture
def pair(fleet, startup_adapters):
    """The fleet with three adapters, once it has two idle replicas again."""
    for name, folder in startup_adapters.items():
        fleet.put(name, folder).raise_for_status()
    wait_for(lambda: len(fleet.replicas()) == 2)
    fleet.wait_for_load(running=0)
    return fleet


def test_a_killed_replica_loses_no_request_and_its_successor_is_warmed(pair, startup_adapters):
    wanted = {name: pair.tokens(name) for name in startup_adapters}
    before = {replica["id"] for replica in pair.replicas()}

    def request():
        assert {name: pair.tokens(name) for name in wanted} == wanted

    with servers.repeating([request] * 4), continuing(pair, "first") as victim:
        os.kill(victim["pids"][0], signal.SIGKILL)
    assert victim["id"] not in [replica["id"] for replica in pair.replicas()]
    wait_for(lambda: [r for r in pair.replicas() if r["id"] not in before and r["adapters"]])


def test_a_hung_engine_fails_its_health_check_and_its_stream_goes_on(pair):
    with continuing(pair, "second") as hung:
        (pair.brakes / str(hung["pids"][0])).touch()
    assert "stuck in one step" in pair.wait_for_log("It will be replaced: .*")[0]
    wait_for(lambda: not psutil.pid_exists(hung["pids"][0]))


def test_a_frozen_replica_loses_its_requests_to_the_other(pair, startup_adapters):
    frozen = None
    try:
        with continuing(pair, "third") as frozen:
            os.kill(frozen["pids"][0], signal.SIGSTOP)
            with ThreadPoolExecutor(12) as pool:
                names = list(startup_adapters) * 4
                (sound,) = set(pool.map(lambda name: replica_of(pair, name), names))
            assert [replica["id"] for replica in pair.replicas()] == [sound] != [frozen["id"]]
    finally:
        with suppress(ProcessLookupError):  # Serve may have ended it already.
            if frozen:
                os.kill(frozen["pids"][0], signal.SIGCONT)
