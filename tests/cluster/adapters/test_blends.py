"""Registering a blend of stored versions over HTTP."""

import json

import pytest
from servers import wait_for

from lorafleet.cluster.adapters import staging

pytestmark = pytest.mark.slow


def put(server, name, blend, **fields):
    body = json.dumps({"blend": blend, **fields})  # Unlike httpx, it writes NaN.
    return server.http.put(f"/v1/adapters/{name}", content=body)


def stored(server, reply):
    return list(server.data.glob(f"store/adapters/{reply.json()['digest']}-*"))


def test_a_blend_is_an_ordinary_version_of_its_parts_as_they_were(server, new_adapter, expected):
    old = new_adapter()
    server.put("part", old), server.put("part", new_adapter())
    reply = put(server, "mix", {"first": 0.7, "part@1": -1}, note="a try")
    assert (reply.status_code, reply.json()["note"]) == (201, "a try")
    assert reply.json()["source"] == "blend: 0.7 first@1, -1.0 part@1"
    answer = expected(*stored(server, reply))
    assert server.tokens("mix") == answer != expected(old)

    server.put("twin", old)
    again = put(server, "mix", {"twin": -1, "first@1": 0.7})
    assert (again.json()["version"], again.json()["digest"]) == (1, reply.json()["digest"])
    assert put(server, "mix", {"mix": 0.5, "part": 0}, activate=False).json()["version"] == 2
    server.http.delete("/v1/adapters/part"), server.http.delete("/v1/adapters/twin")
    assert server.tokens("mix") == answer
    nothing = put(server, "mix", {"first": 0})
    assert nothing.status_code == 200 and server.tokens("mix") == expected()


def test_a_part_that_is_deleted_meanwhile_is_still_read(server, new_adapter, expected, monkeypatch):
    folder, copy_parts = new_adapter(), staging.copy_parts
    part, other = server.put("fleeting", folder), server.put("other", new_adapter())

    def delete_first(*arguments):
        server.http.delete("/v1/adapters/fleeting"), server.http.delete("/v1/adapters/other")
        wait_for(lambda: not stored(server, other))
        return copy_parts(*arguments)

    monkeypatch.setattr(staging, "copy_parts", delete_first)
    assert put(server, "lasting", {"fleeting": 1}).status_code == 201
    wait_for(lambda: not stored(server, part))
    assert server.tokens("lasting") == expected(folder)


def test_a_bad_blend_is_refused_with_its_cause(server, new_adapter):
    server.put("dora", new_adapter(use_dora=True))
    server.put("whole", new_adapter(target_modules=["q_proj"], modules_to_save=["lm_head"]))
    (damaged,) = stored(server, server.put("damaged", new_adapter()))
    (damaged / "adapter_model.safetensors").write_bytes(b"")
    for blend, status, cause in [
        ({"first": 1, "dora": 0}, 400, '"dora@1" is not plain LoRA for generation: its features'),
        ({"whole": 1}, 400, '"whole@1" is not plain LoRA'),
        ({"damaged": 1}, 400, '"damaged@1" is damaged'),
        ({"first@9": 1}, 404, '"first@9" does not exist'),
        ({"base": 1}, 400, "is the base"),
        ({"first": float("nan")}, 400, "finite"),
        ({"first": True}, 400, "number"),
        ({}, 400, "at least 1"),
        ({f"first@{n}": 1 for n in range(17)}, 400, "at most 16"),
        (None, 400, "source or blend"),
    ]:
        reply = put(server, "refused", blend)
        assert (reply.status_code, cause in reply.json()["error"]["message"]) == (status, True), (
            cause
        )
    assert put(server, "refused", {"first": 1}, source="first").status_code == 400
    assert server.http.get("/v1/adapters/refused").status_code == 404
