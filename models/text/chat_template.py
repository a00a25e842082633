"""Renders chat templates, which are untrusted code, in a pool of sandboxes."""

import json
import weakref
from collections.abc import Mapping
from concurrent.futures import Future
from functools import partial
from typing import Any

from ..limits import LIMITS
from ..sandbox import Frame, Sandbox, SandboxEnded, SandboxPool
from . import template_process
from .template_process import Outline, Reply, Task

# A chat that exceeds either size gets a separate queue, since it can make any template slow.
_LARGE_CHAT_BYTES = 2**18
_LARGE_CHAT_OBJECTS = 400


class Renderer:
    """Runs the templates of a base and its adapters. Each template has a queue in the pool."""

    def __init__(self) -> None:
        self._pool = SandboxPool(template_process.__name__, "chat template")
        self.outlines = weakref.WeakValueDictionary[str, Outline]()
        """A cache of each template's `Outline`, which all adapters with that template share."""

    def submit(
        self, template: str, variables: Mapping[str, Any] | None, tenant: str = ""
    ) -> Future[Reply]:
        """Queue a template for rendering, or for computing its `Outline` if `variables` is None.

        The future raises TimeoutError if the task waited too long for its turn. Cancelling the
        future skips the work if it has not started.
        """
        data = json.dumps(variables).encode()
        large = len(data) > _LARGE_CHAT_BYTES or data.count(b"{") > _LARGE_CHAT_OBJECTS
        work = partial(_run, template, data)
        return self._pool.submit(tenant, (template, large), work, LIMITS.template.wait_seconds)

    def close(self) -> None:
        self._pool.close()


def _run(template: str, variables: bytes, sandbox: Sandbox) -> Reply:
    if len(template) > LIMITS.template.source_characters:
        return Reply("unsound", f"is over {LIMITS.template.source_characters} characters long")
    # Tokenizing is slow too, so the text stays in proportion to what the caller sent.
    grown = len(template) + LIMITS.template.growth_factor * len(variables)
    characters = min(grown + LIMITS.template.added_characters, LIMITS.template.output_characters)
    seconds = LIMITS.template.render_seconds
    try:
        reply = sandbox.call(Frame(Task(template, seconds, characters), variables))
    except SandboxEnded as ended:
        if ended.timed_out:
            return Reply("unsound", f"runs for more than {seconds:g} seconds")
        return Reply("unsound", f"ended the process that ran it ({ended})")
    return Reply(*reply.fields)
