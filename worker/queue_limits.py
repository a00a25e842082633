"""How much a replica's open requests may hold together."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from .job import Job
from .request import AdapterRef, Overloaded, Request

MAX_OPEN_CHOICES = 4096
MAX_OPEN_PROMPT_TOKENS = 2**25
MAX_OPEN_MEDIA_BYTES = 2**30
_LEAST_FILE_BYTES = 2**17  # A tiny file can be as slow to decode as a large one.
_ONE_ADAPTERS_SHARE = 0.75  # So that a flood leaves room in the queue for the others.


class Queue:
    def __init__(self) -> None:
        self.choices = Counter[AdapterRef | None]()
        self._tokens = Counter[AdapterRef | None]()
        self._media_bytes = 0

    def require_room(self, requests: Sequence[Request]) -> None:
        """They are one job's."""
        adapter, tokens = requests[0].adapter, sum(len(each.prompt) for each in requests)
        if _exceeds(self.choices, adapter, len(requests), MAX_OPEN_CHOICES):
            raise Overloaded(f"The queue is full, with {self.choices.total()} requests.")
        if _exceeds(self._tokens, adapter, tokens, MAX_OPEN_PROMPT_TOKENS):
            raise Overloaded("The queue is full of long prompts.")

    def add(self, requests: Sequence[Request]) -> None:
        for request in requests:
            self.choices[request.adapter] += 1
            self._tokens[request.adapter] += len(request.prompt)

    def remove(self, request: Request) -> None:
        self.choices[request.adapter] -= 1
        self._tokens[request.adapter] -= len(request.prompt)
        if not self.choices[request.adapter]:
            del self.choices[request.adapter], self._tokens[request.adapter]

    @contextmanager
    def holding_media(self, job: Job) -> Iterator[None]:
        size = sum(max(len(data), _LEAST_FILE_BYTES) for data in job.media)
        if size and not job.progress and self._media_bytes + size > MAX_OPEN_MEDIA_BYTES:
            raise Overloaded("The queue is full of media.")
        self._media_bytes += size
        try:
            yield
        finally:
            self._media_bytes -= size


def _exceeds(
    held: Counter[AdapterRef | None], adapter: AdapterRef | None, more: int, limit: int
) -> bool:
    return held[adapter] + more > _ONE_ADAPTERS_SHARE * limit or held.total() + more > limit
