"""Admission control: how much a replica's open jobs may hold together.

Three things are limited: choices, prompt tokens and bytes of media.

- A job takes a `Ticket`, which reserves its part of the limits, before any work is done for it. So
  a refusal costs nothing. Only its prompt tokens are counted later, since they are known only after
  tokenizing.
- A job to pool runs only some of its inputs at a time, and takes places only for those.
- Tenants divide each limit as shares.py describes. One adapter gets only a part of the choices and
  tokens, so that a flood leaves room for the same tenant's other adapters.
- A job that has moved here from a lost replica has already begun its answer, so it is always
  admitted.
- All that a ticket has taken is given back when it closes.
"""

from collections import Counter
from collections.abc import Sequence

from ...models.limits import LIMITS
from ..engine.request import AdapterRef, Overloaded, Request, digest_of
from ..shares import Shares
from .job import Job

Owner = tuple[str, str]
"""A tenant, and the digest of an adapter that it calls."""


def places(adapter: AdapterRef | None, choices: int) -> int:
    """How many places in the queue a job takes while it has so many unfinished choices."""
    pools = adapter is not None and adapter.task != "generate"
    return min(choices, LIMITS.queue.open_inputs) if pools else choices


class Tally:
    """Counts how much of one limited resource is held, by each tenant and each of its adapters."""

    def __init__(self) -> None:
        self._by_tenant = Shares()
        self._by_owner = Counter[Owner]()

    @property
    def total(self) -> int:
        return self._by_tenant.total

    def admits(self, owner: Owner, more: int, limit: int) -> bool:
        """Whether `more` fits in both the adapter's and the tenant's share of the limit."""
        tenant, _ = owner
        if self._by_owner[owner] + more > LIMITS.queue.adapter_share * limit:
            return False
        return self._by_tenant.admits(tenant, more, limit)

    def add(self, owner: Owner, amount: int) -> None:
        """Count an amount that the owner takes or, if it is negative, gives back."""
        tenant, _ = owner
        self._by_tenant.add(tenant, amount)
        self._by_owner[owner] += amount
        if not self._by_owner[owner]:
            del self._by_owner[owner]


class Admission:
    """The choices, prompt tokens and media bytes that a replica's open jobs hold together.

    Only a `Ticket` changes these counts.
    """

    def __init__(self) -> None:
        self.choices = Tally()
        self.tokens = Tally()
        self.media_bytes = Shares()
        self.by_adapter = Counter[AdapterRef | None]()
        """The number of open choices on each adapter, over all tenants. Gateways route by it."""


class Ticket:
    """One job's reservation of a part of the replica's queue limits.

    Creating a ticket raises Overloaded if there is no room for the job.
    """

    def __init__(self, admission: Admission, job: Job) -> None:
        self._admission, self._job = admission, job
        self._owner = (job.tenant, digest_of(job.adapter))
        self._choices = self._tokens = 0
        self._media_bytes = sum(max(len(data), LIMITS.queue.least_file_bytes) for data in job.media)
        finished = [progress for progress in job.progress.values() if progress.finished]
        choices = len(job.prompts) * job.n - len(finished)
        if not job.progress:
            self._require_room(places(job.adapter, choices))
        admission.media_bytes.add(job.tenant, self._media_bytes)
        self._count(choices, 0)

    def add_prompts(self, requests: Sequence[Request]) -> None:
        """Count the prompt tokens of the job's requests, or raise Overloaded."""
        tokens = sum(len(request.prompt) for request in requests)
        if not self._job.progress:
            self._require_room_for_tokens(tokens)
        self._count(0, tokens)

    def remove(self, request: Request) -> None:
        """Give back what one choice holds, once it has ended."""
        self._count(-1, -len(request.prompt))

    def close(self) -> None:
        """Give back all that the job still holds. A second call does nothing."""
        self._count(-self._choices, -self._tokens)
        self._admission.media_bytes.add(self._job.tenant, -self._media_bytes)
        self._media_bytes = 0

    def _require_room(self, choices: int) -> None:
        admission, size = self._admission, self._media_bytes
        if not admission.choices.admits(self._owner, choices, LIMITS.queue.choices):
            raise Overloaded(f"The queue is full, with {admission.choices.total} choices.")
        most_media = LIMITS.queue.media_bytes
        if size and not admission.media_bytes.admits(self._job.tenant, size, most_media):
            raise Overloaded("The queue is full of media.")
        self._require_room_for_tokens(choices)  # Every prompt will have at least one token.

    def _require_room_for_tokens(self, tokens: int) -> None:
        if not self._admission.tokens.admits(self._owner, tokens, LIMITS.queue.prompt_tokens):
            raise Overloaded("The queue is full of long prompts.")

    def _count(self, choices: int, tokens: int) -> None:
        admission, adapter = self._admission, self._job.adapter
        taken = places(adapter, self._choices + choices) - places(adapter, self._choices)
        self._choices += choices
        self._tokens += tokens
        admission.choices.add(self._owner, taken)
        admission.tokens.add(self._owner, tokens)
        admission.by_adapter[adapter] += taken
        if not admission.by_adapter[adapter]:
            del admission.by_adapter[adapter]
