"""How much a replica's open jobs may hold together. Tenants divide each limit as in shares.py."""

from collections import Counter
from collections.abc import Sequence

from ..engine.request import AdapterRef, Overloaded, Request, digest_of
from ..shares import Shares
from .job import Job

MAX_OPEN_CHOICES = 4096
MAX_OPEN_PROMPT_TOKENS = 2**25
MAX_OPEN_MEDIA_BYTES = 2**30
_LEAST_FILE_BYTES = 2**17  # A tiny file can be as slow to decode as a large one.
_ONE_ADAPTERS_SHARE = 0.75  # So that a flood leaves room for the same tenant's other adapters.

Owner = tuple[str, str]
"""A tenant, and the digest of an adapter that it calls."""


class Tally:
    """One quantity in the queue, by tenant and by each tenant's adapter."""

    def __init__(self) -> None:
        self._tenants, self._adapters = Shares(), Counter[Owner]()

    @property
    def total(self) -> int:
        return self._tenants.total

    def admits(self, owner: Owner, more: int, limit: int) -> bool:
        own = self._adapters[owner] + more
        return own <= _ONE_ADAPTERS_SHARE * limit and self._tenants.admits(owner[0], more, limit)

    def add(self, owner: Owner, amount: int) -> None:
        self._tenants.add(owner[0], amount)
        self._adapters[owner] += amount
        if not self._adapters[owner]:
            del self._adapters[owner]


class Admission:
    def __init__(self) -> None:
        self.choices, self.tokens, self.media_bytes = Tally(), Tally(), Shares()
        self.by_adapter = Counter[AdapterRef | None]()
        """Open choices."""


class Ticket:
    """One job's part of the queue, which it takes before any work is done for it.

    Raises Overloaded if there is no room. A job that has moved here has begun, and always gets in.
    """

    def __init__(self, queue: Admission, job: Job) -> None:
        self._queue, self._job, self._owner = queue, job, (job.tenant, digest_of(job.adapter))
        self._choices = self._tokens = 0
        self._media_bytes = sum(max(len(data), _LEAST_FILE_BYTES) for data in job.media)
        choices = len(job.prompts) * job.n - sum(each.finished for each in job.progress.values())
        if not job.progress:
            self._require_room(choices)
        queue.media_bytes.add(job.tenant, self._media_bytes)
        self._count(choices, 0)

    def _require_room(self, choices: int) -> None:
        queue, job, size = self._queue, self._job, self._media_bytes
        if not queue.choices.admits(self._owner, choices, MAX_OPEN_CHOICES):
            raise Overloaded(f"The queue is full, with {queue.choices.total} choices.")
        if size and not queue.media_bytes.admits(job.tenant, size, MAX_OPEN_MEDIA_BYTES):
            raise Overloaded("The queue is full of media.")
        self._require_room_for_tokens(choices)  # No prompt is empty.

    def _require_room_for_tokens(self, tokens: int) -> None:
        if not self._queue.tokens.admits(self._owner, tokens, MAX_OPEN_PROMPT_TOKENS):
            raise Overloaded("The queue is full of long prompts.")

    def add_prompts(self, requests: Sequence[Request]) -> None:
        """Count the job's tokens, which are known only once it has been tokenized."""
        tokens = sum(len(request.prompt) for request in requests)
        if not self._job.progress:
            self._require_room_for_tokens(tokens)
        self._count(0, tokens)

    def remove(self, request: Request) -> None:
        """Free what one choice holds."""
        self._count(-1, -len(request.prompt))

    def close(self) -> None:
        self._count(-self._choices, -self._tokens)
        self._queue.media_bytes.add(self._job.tenant, -self._media_bytes)

    def _count(self, choices: int, tokens: int) -> None:
        queue, job = self._queue, self._job
        self._choices += choices
        self._tokens += tokens
        queue.choices.add(self._owner, choices)
        queue.tokens.add(self._owner, tokens)
        queue.by_adapter[job.adapter] += choices
        if not queue.by_adapter[job.adapter]:
            del queue.by_adapter[job.adapter]
