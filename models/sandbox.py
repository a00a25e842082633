"""Child processes for untrusted work, such as chat templates and grammars.

A thread can neither be stopped nor survive a stack overflow, so such work runs in a child:

- The child has none of our environment's secrets, and its output goes nowhere.
- The two sides exchange frames of JSON and raw bytes over one socket. Nothing is unpickled.
- The kernel enforces the limits on memory and processor time, wherever the child is.
- A child that stays silent for too long counts as frozen, and is killed.
- A child ends when its socket closes, so it also ends when its parent is killed.

`Sandbox` is one child and `SandboxPool` shares a few between tenants. A child's program is a module
with a `main(channel)`. This file is the script that starts it, and imports only the standard
library, so that a child starts in a moment.
"""

import importlib
import json
import math
import os
import resource
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
import types
import weakref
from collections import Counter, deque
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

POOL_PROCESSES = 4
"""The most children in one pool."""
_SLOW_SECONDS = 0.25
"""A task that needs more processor time than this marks its queue as slow."""
_SLOW_MARK_SECONDS = 60.0
"""How long a queue stays marked as slow."""

_INHERITED_VARIABLES = ("LD_LIBRARY_PATH", "PYTHONHOME", "TZ")  # Other variables may hold secrets.
_LENGTHS = struct.Struct("<II")
_MAX_FRAME_BYTES = 2**30

T = TypeVar("T")


class Frame(NamedTuple):
    """One message between a parent and its child."""

    fields: Any
    """Anything that JSON can hold."""
    data: bytes = b""


class Channel:
    """One end of the socket between parent and child. Two threads may send and receive at once."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._reader = connection.makefile("rb")

    def send(self, frame: Frame) -> None:
        text = json.dumps(frame.fields).encode()
        self._connection.sendall(_LENGTHS.pack(len(text), len(frame.data)) + text + frame.data)

    def receive(self) -> Frame:
        """Wait for the next frame. Raises EOFError when the other side has gone."""
        text_length, data_length = _LENGTHS.unpack(self._read(_LENGTHS.size))
        if text_length + data_length > _MAX_FRAME_BYTES:
            raise ValueError("The frame is too long.")
        return Frame(json.loads(self._read(text_length)), self._read(data_length))

    def _read(self, length: int) -> bytes:
        content = self._reader.read(length)
        if len(content) < length:
            raise EOFError
        return content

    def close(self) -> None:
        self._reader.close()
        self._connection.close()


class SandboxEnded(Exception):
    """The child crashed, ran out of time, or froze and was killed."""

    def __init__(self, status: int) -> None:
        super().__init__(f"status {status}")
        self.timed_out = status == -signal.SIGPROF


class Sandbox:
    """One child process, which runs the `main` of the module named `program`."""

    def __init__(self, program: str) -> None:
        """Start the child and wait until it is ready. Raises OSError if it does not start."""
        from .limits import LIMITS  # Not at the top: a child runs this file outside its package.

        environment = {k: v for k, v in os.environ.items() if k in _INHERITED_VARIABLES}
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, sys.path))
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-S", "-P", __file__, program],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,  # A crash would print the caller's input.
                env=environment,
                process_group=0,  # Out of the reach of Ctrl-C.
            )
        ours.settimeout(LIMITS.process.sandbox_silence_seconds)
        self._channel = Channel(ours)
        self.close = weakref.finalize(self, _close, self._process, self._channel)
        self.seconds = 0.0
        """The processor time of the last `call`, or infinity if the child did not survive it."""
        try:
            self.receive()
        except SandboxEnded as cause:
            self.close()
            raise ChildProcessError(f"The process for {program} did not start: {cause}.") from cause

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def call(self, request: Frame) -> Frame:
        """Send a request to a child that runs `serve`. Returns its reply or raises SandboxEnded."""
        self.seconds = math.inf
        self.send(request)
        (self.seconds, fields), data = self.receive()
        return Frame(fields, data)

    def send(self, frame: Frame) -> None:
        """Send a frame to the child. Raises SandboxEnded if the child is gone."""
        try:
            self._channel.send(frame)
        except OSError as cause:
            raise SandboxEnded(self.kill()) from cause

    def receive(self) -> Frame:
        """Wait for the child's next frame. Raises SandboxEnded if none can be read."""
        try:
            return self._channel.receive()
        except (EOFError, OSError, ValueError) as cause:
            raise SandboxEnded(self.kill()) from cause

    def kill(self) -> int:
        """End the child and return its status. Unlike `close`, any thread may call this."""
        self._process.kill()
        return self._process.wait()


def _close(process: subprocess.Popen[bytes], channel: Channel) -> None:
    process.kill()
    process.wait()
    channel.close()


class _Task(NamedTuple):
    """Work that waits in a pool."""

    work: Callable[[Sandbox], Any]
    future: Future[Any]
    deadline: float


@dataclass(eq=False)
class _Queue:
    """The queue of tasks in a pool that have the same tenant and key."""

    tenant: str
    key: Hashable
    waiting: deque[_Task] = field(default_factory=deque)
    running: int = 0
    proved_quick: bool = False


class SandboxPool:
    """A few children of one program, which start when they are needed and are replaced when dead.

    Tasks queue by tenant and by a key, such as the template. Tenants take turns, and so do each
    tenant's queues. Three rules keep a process free, so that a flood of slow work delays no other:

    - A tenant holds all processes but one at most.
    - A queue holds one process until a task of it has proved quick, and then half of them at most.
    - The queues that are marked as slow hold half of the processes at most, between them.
    """

    def __init__(self, program: str, purpose: str) -> None:
        """Create an empty pool for children that run `program`.

        `purpose`, such as "chat template", names the work in errors and in the threads' names.
        """
        self._program, self._purpose = program, purpose
        self._size = POOL_PROCESSES
        self._threads = ThreadPoolExecutor(self._size, purpose.replace(" ", "-"))
        self._lock = threading.Lock()
        self._tenants: dict[str, dict[Hashable, _Queue]] = {}
        """The queues that have work, by tenant and key. Both dicts are in the order of turns."""
        self._running: list[_Queue] = []
        """The queue of each task that is running."""
        self._slow_until: dict[tuple[str, Hashable], float] = {}
        self._idle: list[Sandbox] = []
        self._all = weakref.WeakSet[Sandbox]()
        self._closed = False

    def submit(
        self, tenant: str, key: Hashable, work: Callable[[Sandbox], T], patience: float = math.inf
    ) -> Future[T]:
        """Queue `work`, to be called on a thread with a child that no other task is using.

        Cancelling the future skips the work if it has not started. The future raises TimeoutError
        if the task's turn came after more than `patience` seconds.
        """
        task = _Task(work, Future(), time.monotonic() + patience)
        with self._lock:
            if self._closed:
                raise RuntimeError("The pool is closed.")
            queues = self._tenants.setdefault(tenant, {})
            queues.setdefault(key, _Queue(tenant, key)).waiting.append(task)
            self._start_tasks()
        return task.future

    def close(self) -> None:
        """Cancel the tasks that wait, and end the children."""
        with self._lock:
            self._closed = True
            queues = [queue for tenant in self._tenants.values() for queue in tenant.values()]
            sandboxes = list(self._all)
        for queue in queues:
            for task in queue.waiting:
                task.future.cancel()
        for sandbox in sandboxes:
            sandbox.kill()
        self._threads.shutdown()
        for sandbox in self._idle:
            sandbox.close()

    def _start_tasks(self) -> None:
        while not self._closed and len(self._running) < self._size:
            queue = self._next_queue()
            if queue is None:
                return
            queue.running += 1
            self._running.append(queue)
            self._threads.submit(self._run, queue, queue.waiting.popleft())

    def _next_queue(self) -> _Queue | None:
        """The queue whose turn is next, among those that the pool's rules allow another process."""
        half = max(1, self._size // 2)
        held = Counter(queue.tenant for queue in self._running)
        held_by_slow = sum(map(self._is_slow, self._running))
        for tenant in sorted(self._tenants, key=held.__getitem__):
            if held[tenant] >= max(1, self._size - 1):
                break
            for queue in self._tenants[tenant].values():
                if not queue.waiting or queue.running >= (half if queue.proved_quick else 1):
                    continue
                if held_by_slow < half or not self._is_slow(queue):
                    return queue
        return None

    def _is_slow(self, queue: _Queue) -> bool:
        return self._slow_until.get((queue.tenant, queue.key), 0) > time.monotonic()

    def _run(self, queue: _Queue, task: _Task) -> None:
        try:
            if task.future.set_running_or_notify_cancel():
                if time.monotonic() > task.deadline:
                    raise TimeoutError(f"Too many requests are waiting for a slow {self._purpose}.")
                task.future.set_result(self._do_work(queue, task))
        except Exception as error:
            task.future.set_exception(error)
        with self._lock:
            self._end_turn(queue)
            self._start_tasks()

    def _do_work(self, queue: _Queue, task: _Task) -> Any:
        sandbox = self._take_sandbox()
        try:
            return task.work(sandbox)
        finally:
            with self._lock:
                self._idle.append(sandbox)
                self._record_time(queue, sandbox.seconds)

    def _take_sandbox(self) -> Sandbox:
        """Take the most recently used idle child, whose caches are warmest, or start a new one."""
        with self._lock:
            while self._idle:
                sandbox = self._idle.pop()
                if sandbox.alive:
                    sandbox.seconds = 0.0
                    return sandbox
                sandbox.close()
        sandbox = Sandbox(self._program)
        with self._lock:
            self._all.add(sandbox)
        return sandbox

    def _record_time(self, queue: _Queue, seconds: float) -> None:
        if seconds > _SLOW_SECONDS:
            now = time.monotonic()
            self._slow_until = {key: end for key, end in self._slow_until.items() if end > now}
            self._slow_until[queue.tenant, queue.key] = now + _SLOW_MARK_SECONDS
        queue.proved_quick = not self._is_slow(queue)

    def _end_turn(self, queue: _Queue) -> None:
        """Move the queue and its tenant behind the others, or drop them if they have no work."""
        queue.running -= 1
        self._running.remove(queue)
        queues = self._tenants.pop(queue.tenant)
        del queues[queue.key]
        if queue.waiting or queue.running:
            queues[queue.key] = queue
        if queues:
            self._tenants[queue.tenant] = queues


# The rest of this file runs in the child.


def set_limits(limits: Mapping[int, int]) -> None:
    """Lower this process's resource limits for good."""
    for kind, limit in limits.items():
        with suppress(ValueError):  # The limit is lower already.
            resource.setrlimit(kind, (limit, limit))


def limit_time(seconds: float) -> None:
    """Have the OS end this process after `seconds` more processor time. Zero lifts the limit."""
    signal.setitimer(signal.ITIMER_PROF, seconds)


def serve(channel: Channel, answer: Callable[[Frame], Frame]) -> None:
    """Answer the parent's calls one by one. `answer` must call `limit_time` first."""
    while True:
        request = channel.receive()
        began = time.process_time()
        reply = answer(request)
        limit_time(0)
        channel.send(Frame((time.process_time() - began, reply.fields), reply.data))


def _main(program: str) -> None:
    # Without `site`, the hooks through which our package may be installed are missing.
    name = program.partition(".")[0]
    sys.modules[name] = types.ModuleType(name)
    sys.modules[name].__path__ = [str(Path(__file__).parents[1])]
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # The parent may have ignored or blocked it.
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    with suppress(OSError):  # When the machine is out of memory, this process goes first.
        Path("/proc/self/oom_score_adj").write_text("1000")
    set_limits({resource.RLIMIT_CORE: 0})
    main = importlib.import_module(program).main
    channel = Channel(socket.socket(fileno=sys.stdin.fileno()))
    try:
        channel.send(Frame("ready"))
        main(channel)
    finally:
        os._exit(1)  # Exit at once, whatever the other threads are doing.


if __name__ == "__main__":
    _main(sys.argv[1])
