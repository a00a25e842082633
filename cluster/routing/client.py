"""The gateway's side of the replicas: it watches them, gives them orders and sends them jobs."""

import asyncio
import logging
import time
from collections import Counter, defaultdict
from collections.abc import AsyncGenerator, Callable, Collection, Iterable, Mapping
from contextlib import aclosing
from typing import Any

from ...worker.chat.tokenizer_calls import Question
from ...worker.engine.memory_plan import MemoryPlan
from ...worker.engine.request import AdapterRef, Overloaded
from ...worker.engine.stats import Event
from ...worker.frontend.admission import MAX_OPEN_CHOICES
from ...worker.frontend.job import Job
from ...worker.shares import Shares, Turns
from ..errors import Unavailable
from ..replicas.calls import CALL_SECONDS, MAX_UNACCEPTED, Call, broadcast, is_loss, remote
from ..replicas.messages import Orders, ReplicaStatus, Reply, Steering
from ..replicas.starts import deployment_details, failed_start, unplaced_start
from .failover import Moves, Transcript
from .placement import Action, Drop, Preload
from .view import FleetView, ReplicaView

logger = logging.getLogger(__name__)

_POLL_SECONDS = 1.0
_STARTS_SECONDS = 2.0
_MISSED_POLLS = 3  # Then a replica that is frozen or cut off loses its requests to the others.


class ReplicaClient:
    def __init__(self, fleet_id: str, observe: Callable[[Mapping[Event, int]], None]) -> None:
        """Only replicas that read the store with that id get work. `observe` gets their events."""
        self.id, self._observe = fleet_id, observe
        self.view = FleetView()
        self.memory: MemoryPlan | None = None
        """The plan of the replica with the least room for adapters, once one has answered."""
        self.round_due = asyncio.Event()
        self.start_fault: str | None = None
        """Why a replica that should run does not, if Serve knows. It may name hosts and paths."""
        self._handle: Any = None
        self._silent_since: float | None = None  # When a poll first ended without any answer.
        self._calls: dict[Call, str] = {}
        self._open = Shares()  # The same calls, counted by tenant.
        self._turns = Turns(MAX_UNACCEPTED)
        self._missed = Counter[str]()
        self._strangers: set[str] = set()
        self._sending: set[asyncio.Task[None]] = set()

    def attach(self, handle: Any) -> None:
        """`handle` is the replicas' DeploymentHandle. Until it comes, no replica is ready."""
        self._handle = handle
        self._generate = handle.options(method_name="generate", stream=True)
        self._answer = handle.options(method_name="answer", stream=True)
        self._obey = handle.options(method_name="obey")

    @property
    def ready(self) -> bool:
        """Whether a sound replica answered the last poll."""
        return bool(self.view.replicas) and self._silent_since is None

    # Watching.

    async def watch_forever(self) -> None:
        async with asyncio.TaskGroup() as watching:
            watching.create_task(self._watch_replicas())
            watching.create_task(self._watch_starts())

    async def _watch_replicas(self) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            sound, timed_out = await self._poll(listing=False)
            # A replica that drains is absent too, but it is not asked, so nothing times out.
            absent = set(self._calls.values()) - {each.id for each in sound} if timed_out else ()
            self._missed = Counter({name: self._missed[name] + 1 for name in absent})
            for call, name in self._calls.items():
                # One that has not begun loses nothing by moving, and holds up Serve's router.
                patience = _MISSED_POLLS if call.begun else 1
                if self._missed[name] >= patience and name not in self.view.replicas:
                    call.abandon()

    async def _watch_starts(self) -> None:
        while True:
            await asyncio.sleep(_STARTS_SECONDS)
            if details := await deployment_details(self._handle):
                fault = unplaced_start(details) or failed_start(details)
                if fault and fault != self.start_fault:
                    logger.error("%s", fault)
                self.start_fault = fault

    async def statuses(self, listing: bool = False) -> list[ReplicaStatus]:
        """Ask every replica now. Only with `listing` does each name all of its adapters."""
        return (await self._poll(listing))[0]

    async def _poll(self, listing: bool) -> tuple[list[ReplicaStatus], bool]:
        """A replica that does not answer drops out of routing. Also says if any timed out."""
        if self._handle is None:
            return [], False
        known = (
            {} if listing else {name: each.revision for name, each in self.view.replicas.items()}
        )
        asked, answers = time.monotonic(), await broadcast(self._handle, "status", known)
        answered = [each for each in answers if isinstance(each, ReplicaStatus)]
        ours = (each for each in answered if each.fleet == self.id and not each.failed)
        sound = sorted(ours, key=lambda each: each.id)
        timed_out = any(isinstance(each, TimeoutError) for each in answers)
        if answered or not timed_out:
            self._silent_since = None
            self.view.update(sound, asked)
        elif self._silent_since is None:
            # The machine may only have stalled, so requests go on until a later poll fails too.
            self._silent_since = time.monotonic()
        elif asked >= self._silent_since:
            self.view.update([], asked)
        if plans := [each.memory for each in sound if each.memory]:
            self.memory = min(plans, key=lambda each: each.capacity.bytes)
        for status in answered:
            self._observe(status.events)
            if status.fleet != self.id and status.id not in self._strangers:
                self._strangers.add(status.id)
                logger.warning("Replica %s sees another store, and gets no requests.", status.id)
            for line in status.log:
                logger.warning("Replica %s: %s", status.id, line)
        return sound, timed_out

    # Orders.

    async def forget(self, digests: Collection[str]) -> None:
        """No version has that content any more."""
        for digest in digests:
            self.view.forget(digest, time.monotonic())
        if digests and self._handle is not None:
            await broadcast(self._handle, "forget", digests)

    def replaced(self, old_digest: str, new: AdapterRef) -> None:
        """A name has a new active version. It does not wait for the replicas."""
        self.order(self.view.replaced(old_digest, new, time.monotonic()))
        self.steered()

    def steered(self) -> None:
        """A pin or a `min_replicas` may have changed."""
        self.round_due.set()

    def order(self, actions: Iterable[Action], steering: Steering | None = None) -> None:
        """Send in the background. `steering` goes to the replicas that do not have it yet."""
        by_replica: defaultdict[str, list[Action]] = defaultdict(list)
        for action in actions:
            by_replica[action.replica].append(action)
        for name, replica in self.view.replicas.items():
            news = steering if steering and steering.key != replica.steering else None
            if (own := by_replica[name]) or news:
                preloads = tuple(each.ref for each in own if isinstance(each, Preload))
                drops = tuple(each.digest for each in own if isinstance(each, Drop))
                task = asyncio.create_task(self._send(name, Orders(preloads, drops, news)))
                self._sending.add(task)
                task.add_done_callback(self._sending.discard)

    async def _send(self, name: str, orders: Orders) -> None:
        try:
            async with asyncio.timeout(CALL_SECONDS):
                await remote(self._obey, orders, replica=name)
        except Exception as error:  # A later round repeats what is still needed.
            if not is_loss(error):
                logger.exception("Replica %s did not take its orders.", name)

    # Jobs.

    async def generate(self, job: Job, on_move: Callable[[], None]) -> AsyncGenerator[Reply, None]:
        """A reply with an error is the last. Closing the stream cancels the job on its replica.

        When a replica is lost, another goes on from the last reply.
        """
        self._require_room(job.tenant)
        transcript, moves = Transcript(job), Moves(self.view, job.adapter)
        while True:
            replica = moves.next()
            if moves.lost:
                on_move()
            name, failure = replica.load.replica, "it ended early"
            attempt = self._attempt(self._generate, replica, job, transcript.open_choices)
            try:
                async with aclosing(attempt) as replies:
                    async for reply in replies:
                        name = reply.replica  # Serve picks another when the chosen one is gone.
                        if isinstance(reply.error, Unavailable):
                            failure = str(reply.error)
                            break
                        transcript.record(reply.deltas)
                        yield reply
                        if reply.error:
                            return
            except Exception as error:
                if not is_loss(error):
                    raise
                failure = type(error).__name__
            if not transcript.open_choices:
                return
            moves.lose(name, failure)
            job = transcript.rest()

    async def ask(self, question: Question) -> tuple[str, dict[str, Any]]:
        """Returns the replica that answered, and its answer."""
        self._require_room(question.tenant)
        moves = Moves(self.view, question.adapter)
        while True:
            replica = moves.next()
            name = replica.load.replica
            try:
                attempt = self._attempt(self._answer, replica, question, 1)
                async with aclosing(attempt) as answers:
                    [(name, value)] = [each async for each in answers]
            except Exception as error:
                if not is_loss(error):
                    raise
                value = Unavailable(type(error).__name__)
            if not isinstance(value, Exception):
                return name, value
            if not isinstance(value, Unavailable):
                raise value
            moves.lose(name, str(value))

    def _require_room(self, tenant: str) -> None:
        """The replicas would refuse it too, but only once it had waited for its turn."""
        limit = MAX_OPEN_CHOICES * len(self.view.replicas)
        if limit and not self._open.admits(tenant, 1, limit):
            raise Overloaded(f"The queue is full, with {len(self._calls)} requests.")

    async def _attempt(
        self, method: Any, replica: ReplicaView, job: Job | Question, choices: int
    ) -> AsyncGenerator[Any, None]:
        def send() -> Any:
            if not self.view.replicas:  # The last one has gone while this waited for its turn.
                raise TimeoutError
            return remote(method, job, self.id, replica=replica.load.replica)

        call = Call(send, self._turns, job.tenant)
        self._calls[call] = replica.load.replica
        self._open.add(job.tenant, 1)
        self.view.begin(replica, job.adapter, choices, time.monotonic())
        try:
            async with aclosing(call.replies()) as replies:
                async for reply in replies:
                    self._calls[call] = reply.replica  # Serve may have picked another.
                    yield reply
        finally:
            self.view.end(replica, job.adapter, choices, time.monotonic())
            self._open.add(job.tenant, -1)
            del self._calls[call]
