"""A Ray Serve replica: one engine, and the calls that reach it."""

import gc
import logging
import os
from collections import deque
from collections.abc import AsyncIterator, Collection, Mapping
from contextlib import aclosing

import ray
from ray import serve

from ...models.errors import RequestError
from ...worker.chat.tokenizer_calls import Question
from ...worker.engine.request import GenerationError, Overloaded
from ...worker.engine.stats import Timing
from ...worker.frontend.async_engine import AsyncEngine
from ...worker.frontend.job import Job
from ..errors import Unavailable
from ..settings import Settings
from ..store.reader import StoreAddress
from .agreement import Agreement
from .calls import bind_grpc_to_node_address, lift_message_limit
from .messages import Answer, Orders, Profile, ReplicaStatus, Reply
from .origin import Origin
from .ranks import RayRanks
from .sizing import sized_engine

logger = logging.getLogger(__name__)

lift_message_limit()  # Serve makes its server between importing this and building a Replica.


class _Backlog(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._lines = deque[str](maxlen=100)

    def emit(self, record: logging.LogRecord) -> None:
        self._lines.append(self.format(record))

    def take(self) -> tuple[str, ...]:
        return tuple(self._lines.popleft() for _ in range(len(self._lines)))


class Replica:
    def __init__(
        self,
        settings: Settings,
        origin: Origin,
        threads: int,
        store: StoreAddress,
        agreement: Agreement | None = None,
    ) -> None:
        bind_grpc_to_node_address()
        self._settings, self._fleet = settings, store.fleet
        self._store = store.open()
        served = origin.open(settings)
        self._log = _Backlog()  # From here on: the gateway has opened the model too.
        logging.getLogger("lorafleet").addHandler(self._log)
        self._step_timeout, self._steering, self._reported = settings.step_timeout, "", False
        self._id = serve.get_replica_context().replica_id.unique_id
        self._ranks = RayRanks()
        engine = sized_engine(settings, threads, agreement or Agreement.of_this_replica())
        self._generator = AsyncEngine(
            served.base, served.tokenizers, engine, self._ranks.start, self._store
        )
        gc.freeze()  # Or each full collection would walk through torch and transformers.

    async def generate(self, job: Job, fleet: str, *, replica: str) -> AsyncIterator[Reply]:
        """`replica` is the gateway's choice, for the router to read."""
        if fleet != self._fleet:  # While a deployment changes its base, Serve may pick either.
            yield Reply(self._id, [], Unavailable("It belongs to another fleet."))
            return
        timing, first = Timing(), True
        try:
            async with aclosing(self._generator.generate(job, timing)) as messages:
                async for deltas in messages:
                    yield Reply(self._id, deltas, None, timing.waits() if first else None)
                    first = False
        except Exception as error:
            yield Reply(self._id, [], self._as_value(error))

    async def answer(
        self, question: Question, fleet: str, *, replica: str
    ) -> AsyncIterator[Answer]:
        """A stream of one, so that the gateway can give it up as it does a job."""
        try:
            if fleet != self._fleet:
                raise Unavailable("It belongs to another fleet.")
            yield Answer(self._id, await question.answer(self._generator))
        except Exception as error:
            yield Answer(self._id, self._as_value(error))

    def _as_value(self, error: Exception) -> Exception:
        """If it were raised, the gateway would take this replica for dead."""
        if not isinstance(error, RequestError | GenerationError | Overloaded | Unavailable):
            logger.error("A request failed unexpectedly.", exc_info=error)
            return GenerationError("Internal error; see the server's log.")
        failure = self._generator.failure
        return Unavailable(str(failure)) if failure else error

    async def obey(self, orders: Orders, *, replica: str) -> None:
        if replica != self._id:  # That one is gone, and Serve has picked this in its place.
            return
        if steering := orders.steering:
            self._generator.steer(steering.pinned, steering.kept)
            self._steering = steering.key
        for digest in orders.drops:
            self._generator.forget(digest)
        for ref in orders.preloads:
            self._generator.preload(ref)

    async def forget(self, digests: Collection[str]) -> None:
        for digest in digests:
            self._generator.forget(digest)
            self._store.forget(digest)

    async def profile(self) -> Profile:
        kernels = self._generator.status().kernels
        return Profile(self._settings, self._fleet, kernels, self._generator.memory)

    async def status(self, revisions: Mapping[str, int | None]) -> ReplicaStatus:
        """`revisions` says, by replica, how much of its host cache the gateway already knows."""
        failed, engine = (
            self._failure() is not None,
            self._generator.status(revisions.get(self._id)),
        )
        return ReplicaStatus(
            id=self._id,
            node=ray.get_runtime_context().get_node_id(),
            pids=(os.getpid(), *engine.rank_pids),
            engine=engine,
            failed=failed,
            log=self._log.take(),
            requests=self._generator.open_choices(),
            steering=self._steering,
            fleet=self._fleet,
            events=self._generator.take_events(),
            memory=self._generator.memory,
        )

    async def check_health(self) -> None:
        if failure := self._failure():
            raise RuntimeError("The engine stopped.") from failure

    def _failure(self) -> Exception | None:
        self._generator.check_progress(self._step_timeout)
        if (failure := self._generator.failure) and not self._reported:
            logger.error("It will be replaced: %s", failure)
            self._reported = True
        return failure

    def __del__(self) -> None:
        if hasattr(self, "_store"):
            self._store.close()
