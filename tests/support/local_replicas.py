"""Real replicas on the gateway's event loop, behind a transport that stands in for Ray Serve.

As under Serve, every argument and reply is pickled, a call runs in a task of its own, and a call
to a replica that is gone reaches any other. Unlike Serve, nothing replaces a lost replica.
"""

import asyncio
import pickle
from contextlib import aclosing, asynccontextmanager
from itertools import count

from lorafleet.cluster.base_model import engine_settings
from lorafleet.cluster.replicas.replica import Replica
from lorafleet.cluster.replicas.transport import ReplicaLost

_SILENT_SECONDS = 0.2
"""How long a broadcast waits for a frozen replica. It is short, so that tests of a freeze are."""


def _sent(value):
    return pickle.loads(pickle.dumps(value))


def _result(task):
    if task.cancelled():
        raise ReplicaLost("it was killed")
    return task.result()


class _Process:
    """What a replica's process would hold: the replica, and the calls that it is running."""

    def __init__(self, replica):
        self.replica = replica
        self.calls = set()
        self.awake = asyncio.Event()
        self.awake.set()

    def begin(self, work):
        task = asyncio.create_task(work)
        self.calls.add(task)
        task.add_done_callback(self.calls.discard)
        return task

    async def call(self, method, arguments):
        async def run():
            await self.awake.wait()
            return _sent(await getattr(self.replica, method)(*_sent(arguments)))

        task = self.begin(run())
        try:
            await asyncio.wait([task])
        finally:
            task.cancel()
        return _result(task)


class LocalReplicas:
    """A `Transport`, and the faults that a test can cause behind it."""

    def __init__(self, prepared):
        """`prepared` is what the start's checks have opened."""
        self._prepared = prepared
        self._processes = {}
        self._numbers = count(1)

    async def add(self):
        """Start a replica, and return its id."""
        replica_id = f"replica{next(self._numbers)}"
        self._processes[replica_id] = _Process(await asyncio.to_thread(self._load, replica_id))
        return replica_id

    def _load(self, replica_id):
        settings = self._prepared.served.settings.for_replicas
        served, engine = self._prepared.snapshot.open(settings), engine_settings(settings)
        return Replica(
            served, self._prepared.address, engine, replica_id=replica_id, node_id="here"
        )

    async def kill(self, replica_id):
        """End a replica at once. Its open calls raise ReplicaLost."""
        process = self._processes.pop(replica_id)
        for task in process.calls:
            task.cancel()
        await asyncio.gather(*process.calls, return_exceptions=True)
        await asyncio.to_thread(process.replica.close)

    async def freeze(self, replica_id):
        """Make a replica silent, as if its process were stopped."""
        self._processes[replica_id].awake.clear()

    async def thaw(self, replica_id):
        self._processes[replica_id].awake.set()

    async def close(self):
        for replica_id in list(self._processes):
            await self.kill(replica_id)

    # The transport.

    async def call(self, replica_id, method, *arguments):
        return await self._choose(replica_id).call(method, arguments)

    @asynccontextmanager
    async def stream(self, replica_id, method, *arguments):
        process = self._choose(replica_id)
        queue, accepted = asyncio.Queue(), asyncio.Event()

        async def produce():
            await process.awake.wait()
            accepted.set()
            async with aclosing(getattr(process.replica, method)(*_sent(arguments))) as replies:
                async for reply in replies:
                    await process.awake.wait()
                    queue.put_nowait(_sent(reply))
                    await queue.join()  # A slow reader holds the replica up, as it does over gRPC.

        def end(_):
            accepted.set()
            queue.put_nowait(task)

        async def consume():
            while (reply := await queue.get()) is not task:
                queue.task_done()
                yield reply
            _result(task)

        task = process.begin(produce())
        task.add_done_callback(end)
        try:
            await accepted.wait()
            async with aclosing(consume()) as replies:
                yield replies
        finally:
            task.cancel()

    async def broadcast(self, method, *arguments):
        async def ask(process):
            async with asyncio.timeout(_SILENT_SECONDS):
                await process.awake.wait()
            return await process.call(method, arguments)

        return await asyncio.gather(*map(ask, self._processes.values()), return_exceptions=True)

    async def start_fault(self):
        return None

    def _choose(self, replica_id):
        if not self._processes:
            raise ReplicaLost("none runs")
        return self._processes.get(replica_id) or next(iter(self._processes.values()))
