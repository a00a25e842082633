"""A tiny base and its adapters, an in-process server for them, and Redis and S3 on loopback."""

import shutil
import uuid
from functools import cache
from itertools import count

import in_process
import pytest
import servers
import services
import tiny

from lorafleet.cluster.start.local_redis import local_redis


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    return tiny.make_base(folder, max_position_embeddings=servers.LONG_CONTEXT)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """The folder from which servers may register adapters."""
    return tmp_path_factory.mktemp("root")


@pytest.fixture(scope="session")
def plain_adapter(base, tmp_path_factory):
    """Gives the folder of the plain adapter with a seed, which is made once and must not change."""
    return cache(lambda seed: tiny.make_adapter(tmp_path_factory.mktemp("plain"), base, seed=seed))


@pytest.fixture(scope="module")
def new_adapter(base, root, plain_adapter):
    """Makes an adapter under the root, with content that no other in the test file has.

    Each file counts its seeds anew, so its adapters do not depend on which files ran before it.
    """
    seeds = count(1)

    def make(**options):
        seed = next(seeds)
        folder = root / f"adapter-{seed}"
        if options:
            return tiny.make_adapter(folder, base, seed=seed, **options)
        return shutil.copytree(plain_adapter(seed), folder)

    return make


@pytest.fixture(scope="session")
def expected(base):
    """PEFT's answer to the request that `Server.tokens` sends by default."""
    return lambda adapter=None: tiny.greedy(tiny.oracle(base, adapter), [1, 50, 60], 6)


@pytest.fixture(scope="module")
def startup_adapters(new_adapter):
    """The folders that `server` registers at its start, by name."""
    return {name: new_adapter() for name in ("first", "second", "third")}


@pytest.fixture(scope="module")
def server(base, root, startup_adapters, tmp_path_factory):
    """One replica with two slots. A file's tests share it, and leave it as they found it."""
    flags = ["--max-loras", "2", "--max-heads", "1", "--adapter-root", root]
    flags += ["--auto-register", root / "auto"]
    flags += [f"--adapter={name}={folder}" for name, folder in startup_adapters.items()]
    with in_process.serving(base, tmp_path_factory.mktemp("server") / "data", *flags) as running:
        yield running
        assert "Traceback" not in running.log, running.log


@pytest.fixture
def slots_taken(server):
    """Keeps other adapters' requests waiting, until the function that it gives is called."""
    with server.send("first") as first, server.send("second") as second:
        server.wait_for_load(running=2)
        yield lambda: (first.close(), second.close())
    server.wait_for_load(running=0)


@pytest.fixture(scope="session")
def s3_files(tmp_path_factory):
    with services.seaweedfs(tmp_path_factory.mktemp("s3")) as files:
        yield files


@pytest.fixture
def s3_url(s3_files):
    """An empty prefix in the local S3."""
    return f"s3://{services.BUCKET}/{uuid.uuid4().hex}"


@pytest.fixture(scope="session")
def redis_url(tmp_path_factory):
    with local_redis(tmp_path_factory.mktemp("redis")) as url:
        yield url
