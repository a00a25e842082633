"""Renders chat templates, which are untrusted code, in a pool of sandboxes."""

import json
import weakref
from collections.abc import Mapping
from concurrent.futures import Future
from functools import partial
from typing import Any

from ..sandbox import Frame, Sandbox, SandboxEnded, SandboxPool
from . import template_process
from .template_process import Outline, Reply, Task

MAX_SECONDS = 2.0
"""Most processor time for one rendering. A real template takes about a millisecond."""
MAX_TEMPLATE_CHARACTERS = 2**18
"""Most characters in a template."""
MAX_TEXT_CHARACTERS = 2**25
"""Most characters that a template may write, however large the chat is."""
MAX_WAIT_SECONDS = 10.0
"""How long a chat may wait for its turn before it is refused as overload."""

# A chat past either size queues apart, since it can make any template slow.
_LARGE_CHAT_BYTES = 2**18
_LARGE_CHAT_OBJECTS = 400


class Renderer:
    """Runs the templates of a base and its adapters. Each template has a queue in the pool."""

    def __init__(self) -> None:
        self._pool = SandboxPool(template_process.__name__, "chat template")
        self.outlines = weakref.WeakValueDictionary[str, Outline]()
        """The outlines by template, so that all the adapters with one template share one."""

    def submit(
        self, template: str, variables: Mapping[str, Any] | None, tenant: str = ""
    ) -> Future[Reply]:
        """Render a template, or without `variables` outline it.

        The future raises TimeoutError if its turn never came. Cancelling it saves the work.
        """
        data = json.dumps(variables).encode()
        large = len(data) > _LARGE_CHAT_BYTES or data.count(b"{") > _LARGE_CHAT_OBJECTS
        work = partial(_run, template, data)
        return self._pool.submit(tenant, (template, large), work, MAX_WAIT_SECONDS)

    def close(self) -> None:
        self._pool.close()


def _run(template: str, variables: bytes, sandbox: Sandbox) -> Reply:
    if len(template) > MAX_TEMPLATE_CHARACTERS:
        return Reply("unsound", f"is over {MAX_TEMPLATE_CHARACTERS} characters long")
    # Tokenizing is slow too, so the text stays in proportion to what the caller sent.
    characters = min(2**18 + len(template) + 16 * len(variables), MAX_TEXT_CHARACTERS)
    try:
        reply = sandbox.call(Frame(Task(template, MAX_SECONDS, characters), variables))
    except SandboxEnded as ended:
        if ended.timed_out:
            return Reply("unsound", f"runs for more than {MAX_SECONDS:g} seconds")
        return Reply("unsound", f"ended the process that ran it ({ended})")
    return Reply(*reply.fields)
