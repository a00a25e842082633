"""The gateway's view of the replicas, and its calls to them."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from typing import Any

from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

from ..worker.job import Job
from .errors import Unavailable
from .messages import ReplicaStatus, Reply
from .routing import Load, route

logger = logging.getLogger(__name__)

_POLL_SECONDS = 1.0
_CALL_SECONDS = 5.0
_ACCEPT_SECONDS = 30.0  # When the last replica has just died, Serve would wait without end.
_RAY_ERRORS = (RayError, RayServeException, TimeoutError)


@dataclass
class _View:
    holds: set[str] = field(default_factory=set)
    in_flight: Counter[str] = field(default_factory=Counter)
    """Choices, by digest. The base's is empty."""
    finished: dict[str, float] = field(default_factory=dict)
    """When each adapter's last request ended, until a status can have seen it."""

    def update(self, status: ReplicaStatus, asked: float) -> None:
        self.finished = {digest: when for digest, when in self.finished.items() if when >= asked}
        reported = (adapter.digest for adapter in status.engine.adapters)
        self.holds = {*reported, *self.in_flight, *self.finished} - {""}


class Fleet:
    def __init__(self) -> None:
        self._handle: Any = None
        self._views: dict[str, _View] = {}

    def attach(self, handle: Any) -> None:
        """`handle` is the replicas' DeploymentHandle. Until it comes, no replica is ready."""
        self._handle = handle
        self._generate = handle.options(method_name="generate", stream=True)

    @property
    def ready(self) -> bool:
        return bool(self._views)

    async def watch_forever(self) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            await self.statuses()

    async def statuses(self) -> list[ReplicaStatus]:
        """Ask every replica now. One that does not answer drops out of routing."""
        asked, answers = time.monotonic(), await self._broadcast("status")
        answered = [each for each in answers if isinstance(each, ReplicaStatus)]
        found = [each for each in answered if not each.failed]
        # When none answers in time, it is more likely that the machine stalled than that all died.
        if answered or not any(isinstance(each, TimeoutError) for each in answers):
            self._views = {each.id: self._views.get(each.id) or _View() for each in found}
        for status in found:
            self._views[status.id].update(status, asked)
        for status in answered:
            for line in status.log:
                logger.warning("Replica %s: %s", status.id, line)
        return sorted(found, key=lambda status: status.id)

    async def forget(self, digest: str) -> None:
        await self._broadcast("forget", digest)

    async def _broadcast(self, method: str, *arguments: object) -> list[object]:
        """Each replica's answer or error. Serve's own timeout would lose all for one's delay."""

        async def answer(call: Any) -> object:
            async with asyncio.timeout(_CALL_SECONDS):
                return await call.get_async()

        if self._handle is None:
            return []
        try:
            async with asyncio.timeout(_CALL_SECONDS):
                sent = self._handle.broadcast(method, *arguments)
                calls = await sent._fetch_replica_results_async()
        except _RAY_ERRORS as error:
            return [error]
        return list(await asyncio.gather(*map(answer, calls), return_exceptions=True))

    async def generate(self, job: Job) -> AsyncGenerator[Reply, None]:
        """A reply with an error is the last. Closing the stream cancels the job on its replica."""
        if not self._views:
            raise Unavailable("No replica is ready.")
        digest, choices = job.adapter.digest if job.adapter else "", len(job.prompts) * job.n
        loads = [
            Load(name, view.in_flight.total(), view.holds) for name, view in self._views.items()
        ]
        replica = route(digest, loads)
        view = self._views[replica]
        view.in_flight[digest] += choices
        if digest:
            view.holds.add(digest)
        stream, ended = self._generate.remote(job, replica=replica), False
        try:
            async with asyncio.timeout(_ACCEPT_SECONDS):
                await _accepted(stream)
            async for reply in stream:
                yield reply
            ended = True
        except _RAY_ERRORS as cause:
            self._views.pop(replica, None)
            raise Unavailable(
                f"The replica that had this request failed ({type(cause).__name__})."
            ) from cause
        finally:
            if not ended:
                _cancel(stream)
            view.in_flight -= Counter({digest: choices})
            view.finished[digest] = time.monotonic()


def _accepted(stream: Any) -> asyncio.Future[Any]:
    """Done once a replica has taken the call. Serve has no public name for it."""
    return asyncio.wrap_future(stream._replica_result_future)


def _cancel(stream: Any) -> None:
    """Serve's own `cancel` misses a call that a replica has just accepted, which then runs on."""
    stream.cancel()
    sent = _accepted(stream)
    if sent.done() and not sent.cancelled() and not sent.exception():
        sent.result().cancel()
