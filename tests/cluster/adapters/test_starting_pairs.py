"""PiSSA's starting pairs, from registration to the store and back."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import in_process
import pytest
import tiny
from servers import wait_for

from lorafleet.models.adapter.folder import STARTS_FILE
from lorafleet.models.adapter.registration.checks import read_new_adapter
from lorafleet.models.adapter.starts import finder
from lorafleet.models.adapter.starts.file import pack_starts
from lorafleet.models.adapter.starts.start import zero_pair
from lorafleet.models.checkpoint.base import BaseCheckpoint

pytestmark = pytest.mark.slow


@pytest.fixture
def decomposed(monkeypatch):
    """The ranks of the weights that have been decomposed."""
    ranks, find = [], finder._DECOMPOSITIONS["pissa"]
    monkeypatch.setitem(
        finder._DECOMPOSITIONS,
        "pissa",
        lambda weight, rank: ranks.append(rank) or find(weight, rank),
    )
    return ranks


def test_pairs_are_worked_out_once_and_verified(base, root, expected, decomposed, tmp_path):
    options = {"init_lora_weights": "pissa", "target_modules": ["q_proj"], "noise": 0.2}
    first, second = (tiny.make_adapter(root / f"p{n}", base, seed=n, **options) for n in (1, 2))
    flags = f"--adapter=tuned={first}", "--adapter-root", root
    with in_process.serving(base, tmp_path, *flags) as server:
        assert server.put("other", second).json()["features"] == ["lora", "pissa"]
        assert server.tokens("other") == expected(second) != expected()
        digest = server.http.get("/v1/adapters/tuned").json()["digest"]
    assert decomposed == [4, 4]

    with in_process.serving(base, tmp_path, *flags) as server:
        assert server.http.get("/v1/adapters/tuned").json()["version"] == 1
        (stored,) = server.data.glob(f"store/adapters/{digest}-*/{STARTS_FILE}")
        damaged = bytearray(stored.read_bytes())
        damaged[-100] ^= 1
        stored.write_bytes(damaged)
        assert "register it again" in server.complete("tuned").json()["error"]["message"]

        (first / STARTS_FILE).write_bytes(damaged)  # A source's own is never taken.
        again = server.put("tuned", first).json()
        assert (again["version"], again["digest"]) == (1, digest)
        assert server.tokens("tuned") == expected(first)
    assert decomposed == [4, 4]


@pytest.fixture
def stalled(monkeypatch):
    """Makes PiSSA's decompositions wait for the event `finish`, and lists them in `began`."""
    stall, find = (
        SimpleNamespace(began=[], finish=threading.Event()),
        finder._DECOMPOSITIONS["pissa"],
    )

    def slowly(weight, rank):
        stall.began.append(rank)
        assert stall.finish.wait(30)
        return find(weight, rank)

    monkeypatch.setitem(finder._DECOMPOSITIONS, "pissa", slowly)
    return stall


def test_slow_pairs_hold_up_no_other_registration(server, new_adapter, stalled):
    def adapter(init, module):
        return new_adapter(init_lora_weights=init, target_modules=[module])

    known, slow = adapter("pissa", "k_proj"), adapter("pissa", "v_proj")
    stalled.finish.set()
    server.put("earlier", known)
    stalled.finish.clear()
    with ThreadPoolExecutor(5) as pool:  # That is more than there are threads for checks.
        replies = [pool.submit(server.put, f"slow-{n}", slow) for n in range(5)]
        wait_for(lambda: len(stalled.began) == 4)
        for n, quick in enumerate([new_adapter(), adapter("olora", "v_proj"), known]):
            assert server.put(f"quick-{n}", quick).status_code == 201
        assert not any(reply.done() for reply in replies)
        stalled.finish.set()
    assert [reply.result().status_code for reply in replies] == [201] * 5
    assert len(stalled.began) == 4


def test_a_hangup_registers_nothing_and_a_retry_goes_on_from_there(server, new_adapter, stalled):
    folder = new_adapter(init_lora_weights="pissa", target_modules=["up_proj", "down_proj"])
    body = json.dumps({"source": str(folder)}).encode()
    with server.begin("PUT /v1/adapters/left", len(body), body):
        wait_for(lambda: stalled.began)
    assert server.http.get("/v1/adapters/left").status_code == 404
    stalled.finish.set()
    wait_for(lambda: not list(server.data.glob("store/staging/**/adapter")))
    assert server.put("left", folder).status_code == 201
    assert len(stalled.began) == 4


def test_pairs_that_an_archive_brings_are_ignored(server, base, new_adapter, expected, tmp_path):
    folder = new_adapter(init_lora_weights="olora", target_modules=["o_proj"], noise=0.2)
    needed = read_new_adapter(folder, BaseCheckpoint(base)).starts
    (folder / STARTS_FILE).write_bytes(pack_starts({s.key: zero_pair(s) for s in needed}))
    archive = Path(shutil.make_archive(tmp_path / "forged", "zip", folder))
    assert server.http.put("/v1/adapters/forged", content=archive.read_bytes()).status_code == 201
    assert server.tokens("forged") == expected(folder)


@pytest.mark.exhaustive
def test_pairs_that_s3_has_lost_are_put_back(
    base, root, new_adapter, expected, s3_url, s3_files, tmp_path
):
    folder = new_adapter(init_lora_weights="olora", target_modules=["q_proj"], noise=0.2)
    with in_process.serving(
        base, tmp_path, "--adapter-root", root, "--store-url", s3_url
    ) as server:
        server.put("tuned", folder)
        (stored,) = (path for path in s3_files.find(s3_url) if path.endswith(STARTS_FILE))
        s3_files.rm(stored)
        assert "register it again" in server.complete("tuned").json()["error"]["message"]
        server.put("tuned", folder)
        assert server.tokens("tuned") == expected(folder)
