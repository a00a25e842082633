"""One server with every kind of key, and a Redis with a password."""

import json
import os
import re
import shutil
import subprocess
from contextlib import ExitStack
from unittest.mock import MagicMock

import in_process
import openai
import pytest
import redis
import servers
from routes import routes_of
from servers import wait_for

from lorafleet.cluster.api.server import create_api
from lorafleet.cluster.start.local_redis import local_redis

SECRETS = ADMIN, USER, ACME, ACME_READER, BOLT, PASSWORD = [f"sk-{n}c41d9e7f" for n in range(6)]
NAMES = ["a", "acme", "acme/1", "acme/2", "acme0", "bolt/1", "shared/1", "shared/2", "z"]

# A route's body, with NAME for the adapter's name. Those that take no name are listed apart.
POOLING = {
    f"POST {path}": {"model": "NAME"} | fields
    for paths, fields in [
        (("/classify", "/pooling", "/v1/embeddings"), {"input": "a"}),
        (("/score", "/v1/score"), {"queries": "a", "documents": "b"}),
        (("/rerank", "/v1/rerank", "/v2/rerank"), {"query": "a", "documents": "b"}),
    ]
    for path in paths
}
NAMED = POOLING | {
    "POST /v1/completions": {"model": "NAME", "prompt": "a", "max_tokens": 1},
    "POST /v1/chat/completions": {
        "model": "NAME",
        "messages": [{"role": "user", "content": "a"}],
        "max_tokens": 1,
    },
    "POST /tokenize": {"model": "NAME", "prompt": "a"},
    "POST /detokenize": {"model": "NAME", "tokens": [5]},
    "GET /tokenizer_info": None,
    "GET /v1/models/{model:path}": None,
    "GET /v1/adapters/{name:path}": None,
    "PATCH /v1/adapters/{name:path}": {"version": 1},
    "DELETE /v1/adapters/{name:path}": None,
    "POST /v1/unload_lora_adapter": {"lora_name": "NAME"},
    "PUT /v1/adapters/{name:path}": {"source": "own"},
    "POST /v1/load_lora_adapter": {"lora_name": "NAME", "lora_path": "own", "load_inplace": True},
}
NAMELESS = {
    *("/health", "/ready", "/ping", "/version", "/metrics", "/v1/cluster"),
    *("/v1/models", "/v1/adapters", "/docs", "/docs/oauth2-redirect", "/redoc", "/openapi.json"),
}


@pytest.fixture(scope="module")
def folder(new_adapter, tmp_path_factory):
    folder, adapter = tmp_path_factory.mktemp("tenants"), new_adapter()
    for place in ("root/acme/own", "root/bolt/own", "auto/acme/auto", "auto/bolt/auto"):
        shutil.copytree(adapter, folder / place)
    return folder


@pytest.fixture(scope="module")
def admin(base, folder):
    acme = {"tenant": "Acme Ltd", "max_concurrent_requests": 2}
    sources = [str(folder / "root/acme")]
    keys = [
        acme | {"key": ACME, "use": ["shared/", "acme/1"], "change": "acme/", "sources": sources},
        acme | {"key": ACME_READER, "use": "acme/"},
        {"key": BOLT, "tenant": "bolt", "use": "shared/", "change": "bolt/"},
    ]
    (folder / "keys.json").write_text(json.dumps({"keys": keys}))
    flags = ["--admin-key", ADMIN, "--keys-file", folder / "keys.json", "--log-format", "json"]
    flags += ["--adapter-root", folder / "root", "--auto-register", folder / "auto"]
    flags += [f"--adapter={name}={folder}/root/bolt/own" for name in NAMES]
    with local_redis(folder / "redis") as url:
        with redis.from_url(url) as client:
            client.config_set("requirepass", PASSWORD)
        env = {"LORAFLEET_API_KEY": USER, "LORAFLEET_REDIS_URL": f"{url}?password={PASSWORD}"}
        with in_process.serving(base, folder / "data", *flags, env=env, key=ADMIN) as server:
            yield server
            assert "Traceback" not in server.log, server.log


@pytest.fixture
def acme(admin):
    with admin.using(ACME) as server:
        yield server


@pytest.fixture
def bolt(admin):
    with admin.using(BOLT) as server:
        yield server


def ask(server, route, name):
    method, path = route.split()
    body = NAMED[route] and json.dumps(NAMED[route]).replace("NAME", name)
    query = {"model": name} if path == "/tokenizer_info" else None
    reply = server.http.request(method, re.sub("{.*}", name, path), content=body, params=query)
    return reply.status_code, reply.text.replace(name, "NAME"), sorted(reply.headers)


def test_every_route_that_takes_a_name_is_tried_here():
    routes = routes_of(create_api(MagicMock()))
    assert {route for route in routes if route.split()[1] not in NAMELESS} == NAMED.keys()


@pytest.mark.parametrize("route", NAMED)
def test_anothers_name_is_exactly_like_an_unknown_one(admin, acme, route):
    unknown = ask(admin, "GET /v1/models/{model:path}", "bolt/none")
    assert unknown[0] == 404
    for name in ("bolt/1", "bolt/1@1", "bolt/1@9", "bolt/none", "bolt/auto", "acme0"):
        assert ask(acme, route, name) == unknown
    assert [adapter["name"] for adapter in admin.http.get("/v1/adapters").json()["data"]] == NAMES


def test_a_blend_takes_only_the_parts_that_a_tenant_may_use(acme):
    def blend(part):
        reply = acme.http.put("/v1/adapters/acme/mix", json={"blend": {"acme/1": 1, part: 1}})
        return reply.status_code, reply.text.replace(part, "NAME")

    unknown = blend("acme/none")
    assert unknown[0] == 404 and blend("bolt/1") == blend("bolt/1@9") == unknown
    assert blend("shared/1")[0] == 201
    acme.http.delete("/v1/adapters/acme/mix")


@pytest.mark.parametrize("at_once", [2, 200])
def test_lists_and_their_pages_hold_only_a_tenants_names(acme, monkeypatch, at_once):
    monkeypatch.setattr("lorafleet.cluster.registry.registry.AT_ONCE", at_once)
    usable = ["acme/1", "acme/2", "shared/1", "shared/2"]
    assert [card.id for card in acme.openai.models.list()] == ["base", *usable]
    for after in ("", "acme/", "b", "é", *NAMES):
        for limit in (1, 2, 3, 4):
            page = acme.http.get("/v1/adapters", params={"after": after, "limit": limit}).json()
            names, rest = (
                [adapter["name"] for adapter in page["data"]],
                [n for n in usable if n > after],
            )
            assert names == rest[:limit] and page["has_more"] == (len(rest) > limit)
            assert page["last_id"] == (names[-1] if names else None)


def test_a_tenant_uses_and_changes_its_own_names_on_every_route(acme):
    assert acme.put("acme/new", "own").status_code == 201
    for route in NAMED:
        acme.put("acme/new", "own")
        if route in POOLING:
            assert "generates text" in ask(acme, route, "acme/new")[1], route
        elif not route.startswith("PATCH"):
            assert ask(acme, route, "acme/new")[0] == 200, route
    version = acme.http.get("/v1/adapters/acme/new").json()["version"]
    assert acme.http.patch("/v1/adapters/acme/new", json={"version": version}).status_code == 200
    assert acme.tokens("acme/auto") == acme.tokens(f"acme/new@{version}")
    for name in ("acme/new", "acme/auto"):
        assert acme.http.delete(f"/v1/adapters/{name}").status_code == 200


def test_a_tenant_changes_no_shared_name_and_takes_no_slot_for_good(acme):
    changes = [route for route in NAMED if re.search("^(PUT|PATCH|DELETE)|load_", route)]
    assert [ask(acme, route, "shared/1")[0] for route in changes] == [403] * 5
    for body in ({"pinned": True}, {"min_replicas": 1}):
        assert acme.http.patch("/v1/adapters/acme/1", json=body).status_code == 403


def test_a_tenant_reads_only_its_own_sources(acme, bolt, folder):
    for source in (folder / "root/bolt/own", "../bolt/own", "../bolt/none", "s3://bucket/a"):
        assert acme.put("acme/stolen", source).status_code == 403
    assert bolt.put("bolt/new", folder / "root/bolt/own").status_code == 403


def test_a_tenant_shares_no_cached_prefix(admin, acme, bolt):
    def cached(server, **fields):
        usage = server.complete("shared/1", list(range(5, 70)), **fields).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached(acme), cached(bolt), cached(admin)] == [0, 0, 0]
    assert cached(admin, cache_salt="Acme Ltd\n") == cached(acme, cache_salt="mine") == 0
    with admin.using(ACME_READER) as reader:
        usage = reader.complete("acme/1", list(range(5, 70))).json()["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] == cached(acme) == 64


def test_a_tenants_keys_share_a_limit_that_a_hang_up_frees(admin, acme, bolt):
    def assert_full_until_closed(connection):
        with connection, pytest.raises(openai.RateLimitError) as refusal:
            assert bolt.tokens("bolt/1") and acme.complete("base").status_code == 429
            acme.openai.models.list()
        assert refusal.value.response.headers["retry-after"]
        wait_for(lambda: acme.http.get("/v1/models").status_code == 200)

    with admin.using(ACME_READER) as reader, reader.send("base", stream=True):
        second = acme.send("base")
        admin.wait_for_load(running=2)
        assert_full_until_closed(second)
        second = acme.upload("acme/slow", 2**20)
        wait_for(lambda: list(admin.data.glob("store/staging/*/*/")))
        assert_full_until_closed(second)
        assert {acme.complete(name).status_code for name in ["base", "none"] * 10} == {200, 404}
    admin.wait_for_load(running=0)
    lines = {(line["tenant"], line["status"]) for line in admin.logged_requests()}
    assert {("Acme Ltd", 429), ("Acme Ltd", 200), ("bolt", 200)} <= lines


def test_a_tenant_that_fills_the_queue_delays_and_shuts_out_only_itself(admin, acme, bolt):
    many = {"prompt": [[5, 6 + n] for n in range(8)], "n": 128, "stream": True}
    with ExitStack() as flood:
        for model in ("base", "base", "base", "bolt/1"):
            flood.enter_context(bolt.send(model, **many))
        wait_for(lambda: admin.http.get("/v1/cluster").json()["replicas"][0]["waiting"] > 3900)
        assert bolt.complete("base", **many).status_code == 429
        assert acme.tokens("base") and acme.tokens("acme/1")
        assert acme.http.post("/tokenize", json={"prompt": "a"}).status_code == 200
        assert admin.http.get("/v1/cluster").json()["replicas"][0]["waiting"] > 3000
    admin.wait_for_load(running=0)


@pytest.mark.slow
def test_the_command_line_sends_a_key(admin, folder):
    def run(*words, **env):
        env = os.environ | {"LORAFLEET_URL": str(admin.http.base_url)} | env
        return subprocess.run([*servers.PROGRAM, *words], env=env, text=True, capture_output=True)

    assert "LORAFLEET_ADMIN_KEY" in run("adapters", "list").stderr
    assert run("status", LORAFLEET_API_KEY=USER, LORAFLEET_ADMIN_KEY=ADMIN).returncode == 0
    added = run("adapters", "add", "bolt/up", folder / "root/bolt/own", LORAFLEET_API_KEY=BOLT)
    assert added.returncode == 0, added.stderr
    assert run("adapters", "remove", "bolt/up", "--api-key", BOLT).returncode == 0


def test_no_secret_reaches_the_log_or_a_reply(admin):
    with admin.using(USER) as user, admin.using(f"{ADMIN}x") as stranger:
        assert user.tokens("bolt/1")
        with pytest.raises(openai.AuthenticationError) as refusal:
            stranger.openai.models.list()
    texts = [str(refusal.value), *(admin.http.get(p).text for p in ("/v1/cluster", "/metrics"))]
    assert [text for text in (*texts, admin.log) if any(s in text for s in SECRETS)] == []
