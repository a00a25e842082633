"""The gateway's client for its replicas: it polls them, and sends them jobs and placement orders.

Invariants:

- Everything here runs on the gateway's event loop, and reaches replicas only through a `Transport`.
- A replica is routed to only while it is sound: it answered the last poll, its engine runs, and it
  reads this fleet's store. One poll that nobody answers ends readiness but not routing, since this
  machine may only have stalled.
- A request has one call at a time, on the one feed that this gateway has from that replica. Each
  call is counted in the view exactly while its request waits on it, however it ends.
- A request moves to another replica only on ReplicaLost, on a reply that says Unavailable, or when
  its call ends early. Any other exception is the gateway's own fault, and drops no replica. A call
  that never reached a replica is routed again, which is no move.
- A job that moves goes on after the last reply that was yielded, so none is lost or repeated.
- Orders are hints. They are sent in the background, and a later round repeats one that was lost.
"""

import asyncio
import logging
import time
from collections import Counter, defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Collection, Iterable, Mapping
from contextlib import asynccontextmanager
from contextvars import copy_context
from functools import partial

from ...models.limits import LIMITS
from ...worker.engine.memory_plan import MemoryPlan
from ...worker.engine.request import AdapterRef, Overloaded
from ...worker.engine.stats import Event
from ...worker.frontend.admission import places
from ...worker.frontend.job import Job
from ...worker.frontend.tokenizer_calls import Question
from ...worker.shares import Shares
from ..replicas.messages import Answer, PlacementOrder, ReplicaStatus, Retention
from ..replicas.transport import ReplicaGone, ReplicaLost, Transport
from .call import Call, Reply
from .failover import RETRIED, Moves, Transcript
from .feed import FeedClient
from .placement import Action, Preload, Unload
from .view import FleetView, ReplicaView

logger = logging.getLogger(__name__)

POLL_SECONDS = 1.0
"""The pause between two polls of the replicas."""

_START_FAULT_SECONDS = 2.0


class ReplicaClient:
    """Routes requests to replicas, moves them off lost ones, and keeps `view` up to date."""

    def __init__(self, fleet_id: str, on_events: Callable[[Mapping[Event, int]], None]) -> None:
        """Create a client that has no replicas until `attach` is called.

        `fleet_id` is the fleet id in the gateway's store, and `on_events` receives the engines'
        events for the metrics.
        """
        self.fleet_id = fleet_id
        self.view = FleetView()
        self.memory: MemoryPlan | None = None
        """The memory plan of the replica with the least room for adapters, once one has answered.
        """
        self.placement_due = asyncio.Event()
        """An event that is set when a round of placement should run before its time."""
        self.start_fault: str | None = None
        """Why a replica that should run does not, if that is known. It may name hosts and paths."""
        self._on_events = on_events
        self._transport: Transport | None = None
        self._silent_since: float | None = None  # When a poll first ended without any answer.
        self._feeds: dict[str, FeedClient] = {}
        self._feed_context = copy_context()  # A feed outlasts the request that has opened it.
        self._calls_by_tenant = Shares()
        self._missed_polls = Counter[str]()
        self._foreign: set[str] = set()  # Replicas of another fleet that the log has named.
        self._sending: set[asyncio.Task[None]] = set()

    def attach(self, transport: Transport) -> None:
        """Begin to use the replicas behind `transport`. Until then, none is ready."""
        self._transport = transport

    @property
    def ready(self) -> bool:
        """Whether a healthy replica of this fleet answered the last poll."""
        return bool(self.view.replicas) and self._silent_since is None

    # Polls.

    async def watch_forever(self) -> None:
        """Keep `view` and `start_fault` up to date, and give up calls to silent replicas."""
        try:
            async with asyncio.TaskGroup() as watching:
                watching.create_task(self._poll_forever())
                watching.create_task(self._watch_starts_forever())
        finally:
            for feed in list(self._feeds.values()):
                feed.close(ReplicaLost("the gateway is stopping"))

    async def statuses(self, listing: bool = False) -> list[ReplicaStatus]:
        """Poll the replicas now, and return the statuses of the healthy ones in this fleet.

        With `listing`, each status lists all of its adapters, and not only the changes.
        """
        sound, _ = await self._poll(listing)
        return sound

    async def _poll_forever(self) -> None:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            sound, timed_out = await self._poll(listing=False)
            silent = set[str]()
            # A draining replica is also missing from the poll, but causes no timeout.
            if timed_out:
                silent = self._feeds.keys() - {status.id for status in sound}
            self._missed_polls = Counter({name: self._missed_polls[name] + 1 for name in silent})
            for name in silent - self.view.replicas.keys():
                if self._missed_polls[name] >= LIMITS.process.replica_missed_polls:
                    self._feeds[name].close(ReplicaLost("TimeoutError"))
                else:  # An unaccepted call loses nothing by moving.
                    self._feeds[name].drop_unaccepted(ReplicaLost("TimeoutError"))

    async def _watch_starts_forever(self) -> None:
        assert self._transport is not None
        while True:
            await asyncio.sleep(_START_FAULT_SECONDS)
            fault = await self._transport.start_fault()
            if fault and fault != self.start_fault:
                logger.error("%s", fault)
            self.start_fault = fault

    async def _poll(self, listing: bool) -> tuple[list[ReplicaStatus], bool]:
        """Poll the replicas, and update the view.

        Returns the statuses of this fleet's healthy replicas, and whether any call timed out.
        """
        if self._transport is None:
            return [], False
        revisions = {}
        if not listing:
            revisions = {name: replica.revision for name, replica in self.view.replicas.items()}
        asked = time.monotonic()
        answers = await self._transport.broadcast("status", revisions)
        statuses = [answer for answer in answers if isinstance(answer, ReplicaStatus)]
        timed_out = any(isinstance(answer, TimeoutError) for answer in answers)
        sound = [status for status in statuses if self._is_sound(status)]
        sound.sort(key=lambda status: status.id)
        if statuses or not timed_out:
            self._silent_since = None
            self.view.update(sound, asked)
        elif self._silent_since is None:
            self._silent_since = time.monotonic()
        elif asked >= self._silent_since:  # Polls that were under way in one stall count as one.
            self.view.update([], asked)
        if plans := [status.memory for status in sound if status.memory]:
            self.memory = min(plans, key=lambda plan: plan.capacity.bytes)
        for status in statuses:
            self._report(status)
        return sound, timed_out

    def _is_sound(self, status: ReplicaStatus) -> bool:
        return status.fleet_id == self.fleet_id and not status.failed

    def _report(self, status: ReplicaStatus) -> None:
        """Pass a replica's events on to the metrics, and its warnings to this gateway's log."""
        self._on_events(status.events)
        if status.fleet_id != self.fleet_id and status.id not in self._foreign:
            self._foreign.add(status.id)
            logger.warning("Replica %s sees another store, and gets no requests.", status.id)
        for line in status.log:
            logger.warning("Replica %s: %s", status.id, line)

    # Placement.

    async def forget(self, digests: Collection[str]) -> None:
        """Tell every replica to drop adapters whose content no version has any more."""
        for digest in digests:
            self.view.forget(digest, time.monotonic())
        if digests and self._transport is not None:
            await self._transport.broadcast("forget", digests)

    def replaced(self, old_digest: str, new: AdapterRef) -> None:
        """Have each replica that holds an adapter's old version preload the new one."""
        self.send_orders(self.view.replaced(old_digest, new, time.monotonic()))
        self.placement_changed()

    def placement_changed(self) -> None:
        """Ask for a round of placement now, since a pin or a `min_replicas` may have changed."""
        self.placement_due.set()

    def send_orders(self, actions: Iterable[Action], retention: Retention | None = None) -> None:
        """Send each replica its placement actions, in the background.

        `retention` is sent too, to each replica that follows a different one.
        """
        preloads = defaultdict[str, list[AdapterRef]](list)
        unloads = defaultdict[str, list[str]](list)
        for action in actions:
            match action:
                case Preload(name, ref):
                    preloads[name].append(ref)
                case Unload(name, digest):
                    unloads[name].append(digest)
        for name, replica in self.view.replicas.items():
            changed = retention if retention and retention.key != replica.retention_key else None
            if preloads[name] or unloads[name] or changed:
                order = PlacementOrder(tuple(preloads[name]), tuple(unloads[name]), changed)
                task = asyncio.create_task(self._send_order(name, order))
                self._sending.add(task)
                task.add_done_callback(self._sending.discard)

    async def _send_order(self, name: str, order: PlacementOrder) -> None:
        assert self._transport is not None
        try:
            async with asyncio.timeout(LIMITS.process.replica_poll_seconds):
                await self._transport.link(name).call("apply_placement", order)
        except (ReplicaLost, TimeoutError):
            pass  # A later round repeats what is still needed.
        except Exception:
            logger.exception("Replica %s did not take its orders.", name)

    # Requests.

    async def generate(self, job: Job, on_move: Callable[[], None]) -> AsyncGenerator[Reply, None]:
        """Run a job, and call `on_move` whenever it goes on at another replica.

        A reply with an error is the last. Closing the stream cancels the job on its replica.
        """
        self._require_room(job.tenant)
        transcript, moves = Transcript(job), Moves(self.view, job.adapter, on_move)
        while transcript.open_choices:
            load = places(job.adapter, transcript.open_choices)
            async with self._calling(transcript.rest(), load, moves) as call:
                while (reply := await call.reply()) and not isinstance(reply.error, RETRIED):
                    transcript.record(reply.deltas)
                    yield reply
                    if reply.error:
                        return
            if transcript.open_choices:
                moves.lose(call.replica, reply.error if reply else None)

    async def ask(self, question: Question) -> tuple[str, Answer]:
        """Call an adapter's tokenizer. Returns the replica that answered, and its answer."""
        self._require_room(question.tenant)
        moves = Moves(self.view, question.adapter, lambda: None)
        while True:
            async with self._calling(question, 1, moves) as call:
                reply = await call.reply()
            if reply and reply.answer is not None:
                return reply.replica, reply.answer
            if reply and reply.error and not isinstance(reply.error, RETRIED):
                raise reply.error
            moves.lose(call.replica, reply.error if reply else None)

    def _require_room(self, tenant: str) -> None:
        """Raise Overloaded if the fleet's queues have no room for this tenant.

        A replica would refuse the request too, but only after the call had waited to be sent.
        """
        limit, calls = LIMITS.queue.choices * len(self.view.replicas), self._calls_by_tenant
        if limit and not calls.admits(tenant, 1, limit):
            raise Overloaded(f"The queue is full, with {calls.total} requests.")

    @asynccontextmanager
    async def _calling(
        self, request: Job | Question, choices: int, moves: Moves
    ) -> AsyncIterator[Call]:
        """Make a call on the next replica, and count its `choices` as load until the block ends."""
        replica, feed = await self._route(moves)
        call = feed.start(request)
        self._calls_by_tenant.add(request.tenant, 1)
        self.view.begin(replica, request.adapter, choices, time.monotonic())
        try:
            yield call
        finally:
            feed.drop(call)
            self.view.end(replica, request.adapter, choices, time.monotonic())
            self._calls_by_tenant.add(request.tenant, -1)

    async def _route(self, moves: Moves) -> tuple[ReplicaView, FeedClient]:
        """The next replica for a request, and the feed from it. Raises Unavailable."""
        while True:
            replica = moves.next()
            name = replica.load.replica
            try:
                feed = self._feeds.get(name) or self._open_feed(name)
            except ReplicaGone:
                moves.skip(name)
                if not self.view.replicas:  # Its successor may run already.
                    await self.statuses()
            else:
                moves.arrive()
                return replica, feed

    def _open_feed(self, name: str) -> FeedClient:
        assert self._transport is not None
        link, forget = self._transport.link(name), partial(self._feeds.pop, name)
        feed = self._feeds[name] = FeedClient(name, link, self._feed_context, forget)
        return feed
