"""The one line that each request to a model leaves in the log, with none of the request's text."""

import logging
import uuid
from dataclasses import dataclass, fields
from typing import Literal

from ...models.tasks.task import TaskName
from ...worker.engine.request import AdapterRef

logger = logging.getLogger(__name__)

Outcome = Literal["ok", "client_error", "server_error", "aborted"]


@dataclass(slots=True)
class RequestRecord:
    """The outcome, token counts and timings of one request.

    The log and the metrics are both made from this record, so they agree.
    """

    request_id: str
    tenant: str | None = None
    completion_id: str | None = None
    model: str | None = None
    """The model's name. It is None until resolved, so that no unchecked text is logged."""
    adapter: AdapterRef | None = None
    outcome: Outcome = "aborted"
    status: int | None = None
    prompts: int = 0
    """The prompts or inputs whose tokens `prompt_tokens` counts."""
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    queue_seconds: float | None = None
    first_token_seconds: float | None = None
    """The time to the first token. Only a request that generates has one."""
    seconds: float = 0
    replica: str | None = None
    moves: int = 0
    """How often the request moved to another replica."""

    @property
    def version(self) -> str | None:
        """The adapter as `name@version`, or None for the base."""
        return f"{self.adapter.name}@{self.adapter.version}" if self.adapter else None

    @property
    def task(self) -> TaskName | None:
        """The model's task, once the model is resolved."""
        if self.model is None:
            return None
        return self.adapter.task if self.adapter else "generate"


def log_request(record: RequestRecord) -> None:
    """Write a request's line to the log.

    The line gets a random `line_id`, since a caller can choose the other ids.
    """
    line = {}
    for field in fields(record):
        value = getattr(record, field.name)
        line[field.name] = round(value, 4) if isinstance(value, float) else value
    line |= {"adapter": record.version, "task": record.task, "line_id": uuid.uuid4().hex}
    logger.info("request", extra={"fields": line})
