"""PiSSA's starting pairs, from registration to the store and back."""

import threading
from concurrent.futures import ThreadPoolExecutor

import in_process
import pytest
import tiny

from lorafleet.models.adapter.folder import STARTS_FILE
from lorafleet.models.adapter.registration import starts

pytestmark = pytest.mark.slow


@pytest.fixture
def decomposed(monkeypatch):
    """The ranks of the weights that have been decomposed."""
    ranks, find = [], starts._DECOMPOSITIONS["pissa"]
    monkeypatch.setitem(
        starts._DECOMPOSITIONS,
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


def test_slow_pairs_hold_up_no_other_registration(server, new_adapter, monkeypatch):
    began, finish, find = threading.Event(), threading.Event(), starts._DECOMPOSITIONS["olora"]

    def slowly(weight, rank):
        began.set()
        assert finish.wait(30)
        return find(weight, rank)

    monkeypatch.setitem(starts._DECOMPOSITIONS, "olora", slowly)
    slow = new_adapter(init_lora_weights="olora", target_modules=["v_proj"])
    with ThreadPoolExecutor(5) as pool:  # That is more than there are threads for checks.
        replies = [pool.submit(server.put, f"slow-{n}", slow) for n in range(5)]
        assert began.wait(30)
        assert server.put("quick", new_adapter()).status_code == 201
        assert not any(reply.done() for reply in replies)
        finish.set()
    assert [reply.result().status_code for reply in replies] == [201] * 5
