"""The registry's scripts, on a real Redis."""

import asyncio
import os
import signal
import uuid
from functools import partial

import pytest
import redis

from lorafleet.cluster.errors import StartError
from lorafleet.cluster.local_redis import local_redis
from lorafleet.cluster.registry import Content, Registry

pytestmark = pytest.mark.slow


def content(digest, created=0):
    fields = {"bytes": 1, "vocab_size": 1, "features": (), "warnings": (), "source": "here"}
    return Content(digest=digest, created=created, **fields)


def call(url, fleet, method, *arguments):
    async def run():
        async with redis.asyncio.Redis.from_url(url, decode_responses=True) as client:
            return await getattr(Registry(client, fleet), method)(*arguments)

    return asyncio.run(run())


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    with local_redis(tmp_path_factory.mktemp("redis")) as found:
        yield found


@pytest.fixture
def registry(url):
    return partial(call, url, uuid.uuid4().hex)


def test_known_content_keeps_its_number_and_its_first_record(registry):
    first, created = registry("publish", "a", content("x", created=1), "activate")
    assert (first.number, created) == (1, True)
    assert registry("publish", "a", content("y"), "activate")[0].number == 2
    assert registry("publish", "a", content("x", created=2), "activate") == (first, False)
    assert registry("resolve", "a") == first


def test_staging_and_creating_leave_the_active_version(registry):
    registry("publish", "a", content("x"), "stage")
    registry("publish", "a", content("y"), "stage")
    assert registry("publish", "a", content("z"), "create") is None
    assert registry("publish", "a", content("y"), "create") is None
    assert (registry("resolve", "a").number, registry("garbage")) == (1, {"z"})
    assert registry("activate", "a", 2) and not registry("activate", "a", 3)
    assert registry("resolve", "a").content.digest == "y"


def test_content_is_garbage_only_while_no_version_has_it(registry):
    for name, digest in ("ax", "ay", "bx"):
        registry("publish", name, content(digest), "activate")
    assert registry("delete", "a") and not registry("delete", "a")
    assert (registry("garbage"), registry("count")) == ({"y"}, 1)
    assert registry("publish", "a", content("y"), "activate")[0].number == 3
    assert registry("garbage") == set() and registry("resolve", "a", 2) is None


def test_late_load_error_does_not_bring_a_deleted_name_back(registry):
    registry("publish", "a", content("x"), "activate")
    registry("delete", "a")
    registry("note_load_error", "a", 1, "lost")
    assert registry("history", "a") is None


def test_fleets_on_one_redis_do_not_see_each_other(url, registry):
    registry("publish", "a", content("x"), "activate")
    assert call(url, "other", "page", "", 10) == ([], None)


def test_unknown_format_is_refused(url):
    with redis.Redis.from_url(url) as client:
        client.set("lorafleet:{newer}:format", 2)
    with pytest.raises(StartError, match="format 2"):
        call(url, "newer", "open")


def test_acknowledged_change_outlasts_a_killed_redis(tmp_path):
    with local_redis(tmp_path) as url, redis.Redis.from_url(url) as client:
        pid = client.info()["process_id"]
        version, _ = call(url, "fleet", "publish", "a", content("x"), "activate")
        os.kill(pid, signal.SIGKILL)
    with local_redis(tmp_path) as url:
        assert call(url, "fleet", "resolve", "a") == version
