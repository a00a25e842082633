"""A Ray Serve replica: one engine, and the calls that reach it."""

import asyncio
import logging
import os
from collections import deque
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from pathlib import Path

import ray
from ray import serve

from ..models.errors import RequestError
from ..worker.generator import Generator
from ..worker.job import Job
from ..worker.request import AdapterRef, GenerationError, LoadError, Overloaded
from .errors import Unavailable
from .messages import ReplicaStatus, Reply
from .ranks import RayRanks
from .served import Served
from .settings import Settings
from .store import require_whole

logger = logging.getLogger(__name__)


class _Backlog(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._lines = deque[str](maxlen=100)

    def emit(self, record: logging.LogRecord) -> None:
        self._lines.append(self.format(record))

    def take(self) -> tuple[str, ...]:
        return tuple(self._lines.popleft() for _ in range(len(self._lines)))


class Replica:
    def __init__(self, settings: Settings, folder: Path, threads: int) -> None:
        _keep_grpc_on_loopback()
        served = Served.open(settings, folder)
        self._log = _Backlog()  # From here on: the gateway has opened the model too.
        logging.getLogger("lorafleet").addHandler(self._log)
        self._verified: dict[str, asyncio.Future[None]] = {}
        self._verifier = ThreadPoolExecutor(2, "verifier")  # Apart from those that tokenize.
        self._reported = False
        self._id = serve.get_replica_context().replica_id.unique_id
        self._ranks, engine = RayRanks(), served.engine_settings(threads)
        self._generator = Generator(served.base, served.tokenizers, engine, self._ranks.start)

    async def generate(self, job: Job, *, replica: str) -> AsyncIterator[Reply]:
        """`replica` is the gateway's choice, for the router to read."""
        try:
            if job.adapter:
                await self._verify(job.adapter)
            async with aclosing(self._generator.generate(job)) as messages:
                async for deltas in messages:
                    yield Reply(self._id, deltas)
        except (RequestError, GenerationError, Overloaded) as error:
            failure = self._generator.failure
            lost = Unavailable(f"The replica that had this request failed: {failure}")
            yield Reply(self._id, [], lost if failure else error)
        except Exception:  # If it were raised, the gateway would take this replica for dead.
            logger.exception("A request failed unexpectedly.")
            yield Reply(self._id, [], GenerationError("Internal error; see the server's log."))

    async def _verify(self, adapter: AdapterRef) -> None:
        """Check an adapter's files once, however many first requests come together."""
        if (check := self._verified.get(adapter.digest)) is None:
            check = asyncio.wrap_future(self._verifier.submit(require_whole, adapter))
            self._verified[adapter.digest] = check
        try:
            await asyncio.shield(check)
        except LoadError:
            self._verified.pop(adapter.digest, None)  # Registering it again repairs it.
            raise

    async def forget(self, digest: str) -> None:
        self._verified.pop(digest, None)
        self._generator.forget(digest)

    async def status(self) -> ReplicaStatus:
        node = ray.get_runtime_context().get_node_id()
        engine, failed = self._generator.status(), self._generator.failure is not None
        return ReplicaStatus(
            self._id, node, (os.getpid(), *engine.rank_pids), engine, failed, self._log.take()
        )

    async def check_health(self) -> None:
        if failure := self._generator.failure:
            if not self._reported:
                logger.error("It will be replaced: %s", failure)
                self._reported = True
            raise RuntimeError("The engine stopped.") from failure


def _keep_grpc_on_loopback() -> None:
    """Serve binds each replica's port, which unpickles requests, to every interface.

    It has no setting for that. A test checks that every listener is on loopback.
    """
    from ray.serve._private import replica

    bind = vars(replica)["add_port_to_grpc_server"]
    vars(replica)["add_port_to_grpc_server"] = lambda server, _: bind(server, "127.0.0.1:0")
