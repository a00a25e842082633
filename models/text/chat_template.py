"""Renders chat templates, which are untrusted code, in child processes that take turns fairly."""

import json
import signal
import subprocess
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import Any

from ..isolated import start_isolated
from . import template_process as sandbox
from .template_process import Outline, Reply, Task

MAX_SECONDS = 2.0
"""Of processor time. A real template takes about a millisecond."""
MAX_TEMPLATE_CHARACTERS = 2**18
MAX_WAIT_SECONDS = 10.0

_QUICK_SECONDS = 0.25  # Enough to compile a real template.
_SLOW_SECONDS = 0.05
_PENALTY_SECONDS = 60.0
_LARGE_BYTES, _MANY_OBJECTS = 2**18, 400

_Queue = tuple[str, str, bool]


@dataclass(frozen=True)
class _Order:
    template: str
    variables: bytes
    tenant: str
    reply: Future[Reply] = field(default_factory=Future)
    placed: float = field(default_factory=time.monotonic)

    @cached_property
    def queue(self) -> _Queue:
        """Large chats queue apart, since they can make any template slow."""
        large = len(self.variables) > _LARGE_BYTES or self.variables.count(b"{") > _MANY_OBJECTS
        return self.tenant, self.template, large

    def task(self, seconds: float) -> Task:
        # Tokenizing is slow too, so the text stays in proportion to what the caller sent.
        characters = 2**18 + len(self.template) + 16 * len(self.variables)
        return Task(self.template, seconds, min(characters, 2**25))


class _Child:
    """A sandbox that starts when it is needed, and ends when its input is closed."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def run(self, task: Task, variables: bytes) -> Reply | None:
        """None if the time ran out."""
        if self._process and self._process.poll() is not None:
            self.stop()
        if not self._process:
            self._process = start_isolated(sandbox.__file__, subprocess.PIPE, subprocess.PIPE)
        process = self._process
        assert process.stdin and process.stdout
        with suppress(BrokenPipeError):
            process.stdin.write(b"%b\n%b\n" % (json.dumps(task).encode(), variables))
            process.stdin.flush()
        if (line := process.stdout.readline()).endswith(b"\n"):
            return Reply(*json.loads(line))
        status = process.wait()
        self.stop()
        if status == -signal.SIGPROF:
            return None
        return Reply("unsound", f"ended the process that ran it (status {status})", task.seconds)

    def stop(self) -> None:
        process, self._process = self._process, None
        if process:
            with suppress(BrokenPipeError), process:
                process.kill()


class _Lane:
    """One thread and one sandbox. Tenants take turns at it, and so do each tenant's queues."""

    def __init__(self) -> None:
        self.child = _Child()
        self._tenants: dict[str, dict[_Queue, deque[_Order]]] = {}
        self._lock = threading.Lock()
        self._thread = ThreadPoolExecutor(1, "chat-template")
        weakref.finalize(self, self.child.stop)

    def put(self, order: _Order, serve: Callable[[_Order], None]) -> None:
        with self._lock:
            queues = self._tenants.setdefault(order.tenant, {})
            queues.setdefault(order.queue, deque()).append(order)
        self._thread.submit(self._take_turn, serve)

    def _take_turn(self, serve: Callable[[_Order], None]) -> None:
        with self._lock:
            queues = next(iter(self._tenants.values()))
            order = next(iter(queues.values())).popleft()
        try:
            if time.monotonic() - order.placed > MAX_WAIT_SECONDS:
                raise TimeoutError("Too many requests are waiting for a slow chat template.")
            if not order.reply.cancelled():
                serve(order)
        except Exception as error:
            if order.reply.set_running_or_notify_cancel():
                order.reply.set_exception(error)
        with self._lock:  # Only now, so that queues that came meanwhile go first.
            if waiting := queues.pop(order.queue):
                queues[order.queue] = waiting
            if self._tenants.pop(order.tenant):
                self._tenants[order.tenant] = queues

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        for queues in self._tenants.values():
            for order in chain.from_iterable(queues.values()):
                order.reply.cancel()
        self.child.stop()


class Renderer:
    """A template that proves slow is sent to a second lane, where it delays only its like."""

    def __init__(self) -> None:
        self._quick, self._slow = _Lane(), _Lane()
        self._penalties: dict[_Queue, float] = {}  # Until when. Only the quick lane touches it.
        self.outlines = weakref.WeakValueDictionary[str, Outline]()
        """By template, so that all the adapters with one template share its outline."""

    def submit(
        self, template: str, variables: Mapping[str, Any] | None, tenant: str = ""
    ) -> Future[Reply]:
        """Render a template, or without `variables` outline it.

        The future raises TimeoutError if its turn never came. Cancelling it saves the work.
        """
        order = _Order(template, json.dumps(variables).encode(), tenant)
        if len(template) > MAX_TEMPLATE_CHARACTERS:
            _finish(order, Reply("unsound", f"is over {MAX_TEMPLATE_CHARACTERS} characters long"))
        else:
            self._quick.put(order, self._try_quickly)
        return order.reply

    def _try_quickly(self, order: _Order) -> None:
        now, reply = time.monotonic(), None
        if self._penalties.get(order.queue, 0) < now:
            reply = self._quick.child.run(order.task(_QUICK_SECONDS), order.variables)
            if reply is None or reply.seconds > _SLOW_SECONDS:
                self._penalties = {key: end for key, end in self._penalties.items() if end > now}
                self._penalties[order.queue] = now + _PENALTY_SECONDS
        if reply:
            _finish(order, reply)
        else:
            self._slow.put(order, self._try_patiently)

    def _try_patiently(self, order: _Order) -> None:
        reply = self._slow.child.run(order.task(MAX_SECONDS), order.variables)
        _finish(order, reply or Reply("unsound", f"runs for more than {MAX_SECONDS:g} seconds"))

    def close(self) -> None:
        self._quick.close()
        self._slow.close()


def _finish(order: _Order, reply: Reply) -> None:
    if order.reply.set_running_or_notify_cancel():
        order.reply.set_result(reply)
