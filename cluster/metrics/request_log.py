"""The one line that each completion or chat request leaves in the log. It holds no text of it."""

import logging
from dataclasses import dataclass
from typing import Literal

from ...worker.engine.request import AdapterRef

logger = logging.getLogger(__name__)

Outcome = Literal["ok", "client_error", "server_error", "aborted"]


@dataclass(slots=True)
class RequestRecord:
    """The log and the metrics are both made from this, so they agree."""

    request_id: str
    tenant: str | None = None
    completion_id: str | None = None
    model: str | None = None
    """Only once it has been resolved. Until then it is a caller's text."""
    adapter: AdapterRef | None = None
    outcome: Outcome = "aborted"
    status: int | None = None
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    queue_seconds: float | None = None
    first_token_seconds: float | None = None
    seconds: float = 0
    replica: str | None = None
    moves: int = 0

    @property
    def version(self) -> str | None:
        return f"{self.adapter.name}@{self.adapter.version}" if self.adapter else None


def log_request(receipt: RequestRecord) -> None:
    values = {name: getattr(receipt, name) for name in RequestRecord.__slots__}
    fields = {name: round(v, 4) if isinstance(v, float) else v for name, v in values.items()}
    logger.info("request", extra={"fields": fields | {"adapter": receipt.version}})
