"""The embedded Redis: a real server, durable at every write, reached only by a private socket."""

import asyncio
import fcntl
import logging
import shutil
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO
from urllib.parse import quote

import platformdirs
import redis

from ..worker.scratch import short_temporary_folder
from .errors import StartError
from .processes import die_with_parent

logger = logging.getLogger(__name__)


def redis_program() -> str:
    """One from the PATH, else conda-forge's build, installed once into the user's cache."""
    if found := shutil.which("redis-server") or shutil.which("valkey-server"):
        return found
    cache = platformdirs.user_cache_path("lorafleet")
    prefix, done = cache / "redis", cache / "redis.installed"
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with (cache / "redis.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (done.exists() and (prefix / "bin/redis-server").exists()):
                logger.info(
                    "No redis-server is on the PATH. Installing conda-forge's into %s.", prefix
                )
                asyncio.run(_install(prefix))
                done.touch()
    except Exception as cause:  # rattler has an error class for each step.
        raise StartError(
            "Redis is missing and could not be installed; run `apt install redis-server` or "
            f"`conda install -c conda-forge redis-server`, or pass --redis-url ({cause})."
        ) from cause
    return str(prefix / "bin/redis-server")


async def _install(prefix: Path) -> None:
    import rattler

    machine = rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], ["redis-server"], virtual_packages=machine)
    await rattler.install(records, target_prefix=prefix, show_progress=False)


@contextmanager
def local_redis(folder: Path, lock: IO[str] | None = None) -> Iterator[str]:
    """Yield the server's URL. It inherits `lock`, so no successor starts while it writes."""
    program = redis_program()
    folder.mkdir(parents=True, exist_ok=True)
    log = folder / "redis.log"
    with short_temporary_folder() as private, log.open("wb") as output:
        socket = private / "redis.sock"
        durable = ["--appendonly", "yes", "--appendfsync", "always", "--save", ""]
        server = subprocess.Popen(
            [program, "--port", "0", "--unixsocket", str(socket), *durable],
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=[lock.fileno()] if lock else [],
            process_group=0,  # Ctrl-C must not stop it before the gateway has drained.
            preexec_fn=die_with_parent(),
        )
        try:
            url = f"unix://{quote(str(socket))}"
            _wait_until_loaded(server, url, log)
            yield url
        finally:
            server.terminate()
            with suppress(subprocess.TimeoutExpired):
                server.wait(10)
            server.kill()
            server.wait()


def _wait_until_loaded(server: subprocess.Popen[bytes], url: str, log: Path) -> None:
    with redis.Redis.from_url(url) as client:
        while server.poll() is None:
            with suppress(redis.ConnectionError):  # Which includes "still loading".
                client.ping()
                return
            time.sleep(0.02)
    last = log.read_text(errors="replace").strip().rpartition("\n")[2]
    raise StartError(f"Redis stopped while starting (see {log}): {last}")
