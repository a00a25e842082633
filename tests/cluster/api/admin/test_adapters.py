"""Registering, versioning and removing adapters over HTTP."""

import base64
import hashlib
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import unquote

import pytest
import tiny
from servers import wait_for


def show(server, name):
    return server.http.get(f"/v1/adapters/{name}").json()


def stored(server, reply):
    (folder,) = server.data.glob(f"store/adapters/{reply.json()['digest']}-*")
    return folder


def held(server):
    return {held["name"] for replica in server.replicas() for held in replica["adapters"]}


def test_registration_describes_the_adapter_and_serves_it_at_once(server, new_adapter, expected):
    folder = new_adapter(modules_to_save=["lm_head"])
    reply = server.put("described", folder)
    fields = reply.json()
    assert (reply.status_code, fields["name"], fields["version"]) == (201, "described", 1)
    assert (fields["features"], fields["warnings"]) == (["lora", "whole_head"], [])
    assert fields["bytes"] == sum(path.stat().st_size for path in folder.glob("adapter_*"))
    assert server.tokens("described") == expected(folder)


def test_new_content_is_a_new_version_and_known_content_is_activated(server, new_adapter, expected):
    old, new = new_adapter(), new_adapter()
    first, second = server.put("versioned", old), server.put("versioned", new)
    assert (second.status_code, second.json()["version"]) == (200, 2)
    assert server.tokens("versioned") == server.tokens("versioned@2") == expected(new)
    assert server.tokens("versioned@1") == expected(old)

    again = server.put("versioned", shutil.copytree(old, f"{old}-copy"))
    assert (again.status_code, again.json()) == (200, first.json())
    assert server.complete("versioned").headers["x-lorafleet-adapter"] == "versioned@1"
    versions = show(server, "versioned")["versions"]
    assert [(v["version"], v["source"]) for v in versions] == [(1, str(old)), (2, str(new))]
    assert all(version["created"] for version in versions)


def test_staged_version_serves_only_by_number_until_patched(server, new_adapter, expected):
    old, new = new_adapter(), new_adapter()
    server.put("staged", old, activate="false")
    assert server.put("staged", new, activate="false").json()["version"] == 2
    assert (server.tokens("staged"), server.tokens("staged@2")) == (expected(old), expected(new))

    def patch(**body):
        return server.http.patch("/v1/adapters/staged", json=body)

    assert patch(version=2).json()["version"] == 2
    refused = [patch(version=3), patch(version=10**30), patch(version=0), patch(verison=1)]
    assert [reply.status_code for reply in refused] == [404, 404, 400, 400]
    assert server.tokens("staged") == expected(new)


def test_a_change_that_is_not_understood_is_refused_whole(server, new_adapter):
    server.put("strict", new_adapter()), server.put("strict", new_adapter())
    before, source = show(server, "strict"), {"source": str(new_adapter())}
    for method, query, body, named in [
        ("PUT", "activ=false", source, "activ"),
        ("PUT", "", source | {"active": None}, "active"),
        ("PUT", "activate=true", source | {"activate": False}, "activate"),
        ("PUT", "activate=true&activate=false", source, "activate"),
        ("PUT", "activate=maybe", source, "activate"),
        ("PATCH", "dry_run=1", {"version": 1}, "dry_run"),
        ("PATCH", "", {"version": 1, "pin": True}, "pin"),
        ("PATCH", "", {"version": 1, "rollback": True}, "rollback"),
        ("DELETE", "version=1", None, "version"),
        ("DELETE", "", {"version": 1}, "version"),
    ]:
        reply = server.http.request(method, f"/v1/adapters/strict?{query}", json=body)
        assert reply.status_code == 400 and named in reply.json()["error"]["message"], reply.text
    reply = server.http.post("/v1/unload_lora_adapter", json={"lora_name": "strict", "version": 1})
    assert reply.status_code == 400 and show(server, "strict") == before


def test_versions_are_staged_noted_rolled_back_and_deleted_one_by_one(server, new_adapter):
    path = "/v1/adapters/steps"
    server.put("steps", new_adapter(), note="<b>good</b>"), server.put("steps", new_adapter())
    server.http.put(path, json={"source": str(new_adapter()), "activate": False, "note": "new"})
    record = show(server, "steps")
    assert (record["version"], record["rollback_version"]) == (2, 1)
    assert [version["note"] for version in record["versions"]] == ["<b>good</b>", None, "new"]

    assert server.http.patch(path, json={"rollback": True}).json()["version"] == 1
    assert server.http.patch(path, json={"rollback": True}).status_code == 409
    server.http.patch(path, json={"version": 3})
    assert server.http.patch(path, json={"rollback": True}).json()["version"] == 1

    statuses = [server.http.delete(f"{path}@{n}").status_code for n in (1, 2, 2, 0, "x", "")]
    assert statuses == [409, 200, 404, 404, 404, 404]
    assert [version["version"] for version in show(server, "steps")["versions"]] == [1, 3]
    assert server.complete("steps@2").status_code == 404


def test_an_upload_must_match_its_content_digest(server, new_adapter, tmp_path):
    sound = Path(shutil.make_archive(tmp_path / "plain", "tar", new_adapter())).read_bytes()
    middle = len(sound) // 2
    damaged = sound[:middle] + bytes([sound[middle] ^ 1]) + sound[middle + 1 :]

    def status(body, digest):
        headers = {"content-digest": digest}
        return server.http.put("/v1/adapters/digested", content=body, headers=headers).status_code

    digest = f"sha-256=:{base64.b64encode(hashlib.sha256(sound).digest()).decode()}:"
    assert {status(damaged, digest), status(sound, "sha-256=ab"), status(sound, "a=::")} == {400}
    assert status(sound, f"crc32c=:AAAAAA==:, {digest}") == 201


def test_warnings_reach_the_log_and_every_route_that_registers(server, root, new_adapter):
    folder = shutil.copytree(new_adapter(), root / "auto/warned")
    tiny.edit_json(folder / "adapter_config.json", base_model_name_or_path="other/modèl\r\nx: y")
    (warning,) = server.put("warned-put", folder).json()["warnings"]
    body = {"lora_name": "warned-load", "lora_path": str(folder)}
    assert warning in server.http.post("/v1/load_lora_adapter", json=body).text
    assert unquote(server.complete("warned").headers["x-lorafleet-warning"]) == warning
    assert "x-lorafleet-warning" not in server.complete("warned").headers
    for name in ("warned-put", "warned-load", "warned"):
        server.wait_for_log(f'Adapter "{name}@1": .*other/modèl')


def test_concurrent_registrations_each_get_their_own_version(server, new_adapter):
    folders = [new_adapter() for _ in range(4)] * 2
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(lambda folder: server.put("raced", folder), folders))
    assert sorted(reply.status_code for reply in replies) == [200] * 7 + [201]
    numbers = [reply.json()["version"] for reply in replies]
    assert numbers[:4] == numbers[4:] and set(numbers) == {1, 2, 3, 4}


@pytest.mark.parametrize("name", ["org/team:v1.2_a-b", "../../up", "/rooted/", "..", "x" * 200])
def test_any_valid_name_works_on_every_route(server, root, expected, name):
    path = name.replace("/", "%2F").replace(".", "%2E")
    assert server.put(path, "adapter-1").status_code == 201
    assert show(server, path)["name"] == server.http.get(f"/v1/models/{path}").json()["id"] == name
    assert server.tokens(f"{name}@1") == expected(root / "adapter-1")
    assert server.http.delete(f"/v1/adapters/{path}").status_code == 200


def test_pages_list_every_adapter_once(server):
    for number in range(5):
        server.put(f"paged/{number}", "adapter-1")
    names, page = [], {"has_more": True, "last_id": ""}
    while page["has_more"]:
        page = server.http.get("/v1/adapters", params={"limit": 2, "after": page["last_id"]}).json()
        assert 1 <= len(page["data"]) <= 2 and page["last_id"] == page["data"][-1]["name"]
        names += [adapter["name"] for adapter in page["data"]]
    assert names == sorted(card.id for card in server.openai.models.list() if card.parent)


def test_delete_lets_accepted_requests_finish_and_then_frees_everything(
    server, new_adapter, expected, slots_taken
):
    folder = new_adapter()
    files = stored(server, server.put("doomed", folder))
    with ThreadPoolExecutor(1) as pool:
        accepted = pool.submit(server.tokens, "doomed")
        try:
            server.wait_for_load(running=2, waiting=1)
            assert server.http.delete("/v1/adapters/doomed").status_code == 200
            assert server.complete("doomed").status_code == 404
            assert server.http.delete("/v1/adapters/doomed").status_code == 404
            assert files.exists()
        finally:
            slots_taken()
    assert accepted.result() == expected(folder)
    wait_for(lambda: not files.exists() and "doomed" not in held(server))
    assert server.put("doomed", folder).json()["version"] == 2
    assert server.complete("doomed@1").status_code == 404


def test_delete_spares_content_that_another_name_has(server, new_adapter, expected):
    shared = new_adapter()
    server.put("twin-a", shared), server.put("twin-b", shared)
    files = stored(server, server.put("twin-a", new_adapter()))
    server.http.delete("/v1/adapters/twin-a")
    wait_for(lambda: not files.exists())
    assert server.tokens("twin-b") == expected(shared)


def test_vllm_routes_load_replace_and_unload(server, new_adapter, expected):
    def call(action, **body):
        body["lora_name"] = "vllm"
        return server.http.post(f"/v1/{action}_lora_adapter", json=body).status_code

    old, new = new_adapter(), new_adapter()
    assert call("load", lora_path=str(old)) == 200
    assert call("load", lora_path=str(new)) == 400
    assert server.tokens("vllm") == expected(old)
    assert call("load", lora_path=str(new), load_inplace=True) == 200
    assert server.tokens("vllm") == expected(new)
    assert (call("unload"), call("unload"), server.complete("vllm").status_code) == (200, 404, 404)


def test_source_may_vanish_once_registered(server, new_adapter, expected):
    wanted = expected(folder := new_adapter())
    server.put("orphan", folder)
    shutil.rmtree(folder)
    assert server.tokens("orphan") == wanted


@pytest.mark.parametrize("lost", ["adapter_model.safetensors", "chat_template.jinja"])
def test_missing_store_file_fails_only_its_adapter_until_registered_again(
    server, new_adapter, expected, lost
):
    name, folder = f"lost-{lost}", new_adapter()
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    (stored(server, server.put(name, folder)) / lost).unlink()
    assert show(server, name)["last_load_error"] is None
    reply = server.complete(name)
    assert reply.status_code == 500 and name in reply.json()["error"]["message"]
    assert show(server, name)["last_load_error"].startswith("Version 1: ")
    assert server.tokens("base") == expected() != server.tokens("first")

    assert server.put(name, folder).json()["version"] == 1
    assert server.tokens(name) == expected(folder)
    assert show(server, name)["last_load_error"] is None


def test_changed_byte_in_the_store_fails_the_adapter(server, new_adapter):
    file = stored(server, server.put("changed", new_adapter())) / "adapter_model.safetensors"
    data = bytearray(file.read_bytes())
    data[-3] ^= 1
    file.write_bytes(data)
    reply = server.complete("changed")
    assert reply.status_code == 500 and "digest" in reply.json()["error"]["message"]


@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_upload_is_the_same_content_as_its_folder(server, new_adapter, expected, tmp_path, kind):
    folder, name = new_adapter(), f"uploaded-{kind}"
    archive = shutil.make_archive(tmp_path / "archive", kind, folder.parent, folder.name)
    with open(archive, "rb") as file:  # In chunks, and with curl's idea of its type.
        headers = {"content-type": "application/x-www-form-urlencoded"}
        reply = server.http.put(f"/v1/adapters/{name}", content=iter(file), headers=headers)
    assert (reply.status_code, reply.json()["source"]) == (201, "upload")
    assert server.tokens(name) == expected(folder)
    assert server.put(name, folder).json() == reply.json()


def test_cut_off_or_oversized_upload_leaves_nothing(server):
    def staged():
        return list(server.data.glob("store/staging/*/*/"))

    with server.upload("partial", 2**20):
        wait_for(staged)
    wait_for(lambda: not staged())
    with server.upload("partial", 2**40) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"
    assert server.http.get("/v1/adapters/partial").status_code == 404


def test_first_use_registers_a_name_once(server, root, new_adapter, expected):
    assert server.complete("team/new").status_code == 404
    folder = shutil.copytree(new_adapter(), root / "auto/team/new")
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(server.tokens, ["team/new"] * 6)) == [expected(folder)] * 6
    assert len(show(server, "team/new")["versions"]) == 1
    assert {server.complete(name).status_code for name in ("team", "../adapter-1")} == {404}

    (shutil.copytree(folder, root / "auto/bad") / "adapter_config.json").write_text("{")
    reply = server.complete("bad")
    assert reply.status_code == 400 and "adapter_config.json" in reply.json()["error"]["message"]


def test_pin_that_takes_the_last_slot_is_409(server):
    def pin(name, pinned):
        return server.http.patch(f"/v1/adapters/{name}", json={"pinned": pinned})

    assert pin("first", True).json()["pinned"]
    refused = pin("second", True)
    assert not pin("first", False).json()["pinned"]
    assert refused.status_code == 409 and "--max-loras" in refused.json()["error"]["message"]
