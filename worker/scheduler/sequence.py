"""A request's progress through the engine."""

import hashlib
from array import array
from dataclasses import dataclass, replace

import numpy as np

from ...kernels.batch import BASE_SLOT, PAGE_SIZE, Floats
from ...models.adapter.tables import virtual_ids
from ...models.errors import RequestError
from ...models.media.placeholders import uncut_span
from ..engine.request import Output, Request, Score, digest_of
from ..structured.token_mask import COMPLETE, Complete, MaskQuery
from .pages import PageKey

NO_ROW = -1


@dataclass(slots=True)
class BlockTable:
    """The pages that hold a sequence's keys and values for one group of layers."""

    first: int
    """The index of the first page that is held. Earlier ones have left the sliding window."""
    pages: list[int]

    @property
    def end(self) -> int:
        return self.first + len(self.pages)

    def drop_before(self, index: int) -> list[int]:
        """Remove the pages before that index, and return them."""
        dropped = self.pages[: index - self.first]
        del self.pages[: index - self.first]
        self.first = index
        return dropped


class Sequence:
    """A request inside the scheduler: its tokens so far, and its row, slot and pages if it runs."""

    def __init__(self, request: Request, arrival: int) -> None:
        self.request = request
        self.id = request.id
        self.arrival = arrival
        """The request's number in the order of arrival."""
        self.digest = digest_of(request.adapter)
        self.activation = request.activation
        self.tenant = request.tenant
        self.tokens = [*virtual_ids(request.virtual_tokens), *request.prompt, *request.generated]
        """The prompt and the answer so far. The last may be a placeholder (scheduler.py)."""
        self.prompt_length = request.virtual_tokens + len(request.prompt)
        """The length of the prompt, with the adapter's virtual tokens before it."""
        self.final_length = self.prompt_length + request.options.max_tokens
        """The sequence's length, prompt included, at which its answer reaches `max_tokens`."""
        self.skipped = 0
        """How many tokens at the prompt's end are left out, as no pooled position sees them."""
        if request.pooled:
            image = uncut_span(request.media, request.pooled.end)
            end = image.end if image else request.pooled.end
            self.skipped, self.prompt_length, self.final_length = len(self.tokens) - end, end, end
            del self.tokens[end:]

        # The scheduler sets the following attributes each time that it admits the sequence.
        self.row = NO_ROW
        """The sequence's row in the runner's arrays. It is NO_ROW while the sequence waits."""
        self.slot = BASE_SLOT
        """The slot of the sequence's next chunk, which is the base's before the activation."""
        self.rotary_set = 0
        self.computed = 0
        """How many tokens are in the KV cache once the step that was last planned has run."""
        self.last_prefill = 0
        """The last step that computed a chunk of the prompt."""
        self.reused_prefix = False
        self.retired = False
        """Whether the sequence has left the batch, and only waits for its last step's output."""

        # `KvCache` maintains the following attributes.
        self.block_tables: list[BlockTable] = []
        self.capacity = 0
        """The number of tokens up to which the sequence's block tables need no new page."""
        self.held_pages = 0
        self.published_pages = 0

        self.cached_tokens: int | None = None
        """How many of the request's tokens came from the prefix cache at the first admission."""
        self.trusts_cache = True
        """Whether the sequence may use the prefix cache.

        This turns false if the sequence began from cached pages and its logits were not finite.
        """
        self.constraint_end: Complete | RequestError | None = None
        """Why the request's constraints allow no further token: a complete grammar, or an error.

        It is None while the constraints still allow a token.
        """
        self.prompt_scores: list[Score] = []
        self.pooled_rows: list[Floats] = []
        self._hashes: list[bytes] = []

    @property
    def generated(self) -> int:
        """The length of the answer so far."""
        return len(self.tokens) - self.prompt_length

    @property
    def has_placeholder(self) -> bool:
        """Whether the newest token is being drawn by a step in flight, and is not yet known."""
        return self.tokens[-1] < 0

    @property
    def decoding(self) -> bool:
        """Whether only the newest token is left to compute."""
        return len(self.tokens) - self.computed == 1

    @property
    def scoring(self) -> bool:
        """Whether the log-probabilities of the prompt's tokens are still to be reported."""
        return self.request.options.prompt_logprobs is not None and not self.generated

    @property
    def reusable_tokens(self) -> int:
        """How many tokens may come from the prefix cache.

        The last token is always computed, for its logits. A request for the prompt's
        log-probabilities needs the logits of every token, so it reuses only virtual tokens. A
        pooled request computes all the positions that it wants, each time that it is admitted.
        """
        if not self.trusts_cache:
            return 0
        if self.request.pooled:
            return self.request.pooled.start
        return self.request.virtual_tokens if self.scoring else len(self.tokens) - 1

    def digest_at(self, position: int) -> str:
        """The digest of the adapter that computes the token at `position`. The base's is empty."""
        return self.digest if position >= self.activation else ""

    def use_rotary_set(self, rotary_set: int) -> None:
        if rotary_set != self.rotary_set:
            self.rotary_set, self._hashes = rotary_set, []

    def page_key(self, group: int, page: int) -> PageKey:
        """The prefix cache's key for the full page at index `page`, in one group of layers."""
        return PageKey(self.digest_at((page + 1) * PAGE_SIZE - 1), group, self._prefix_hash(page))

    def can_reuse(self, other: "Sequence", length: int) -> bool:
        """Whether `other` is the same tenant's, and its first `length` tokens can serve this one.

        `length` must be at the end of a page.
        """
        if other.tenant != self.tenant or other.digest_at(length - 1) != self.digest_at(length - 1):
            return False
        page = length // PAGE_SIZE - 1
        is_reusable = length <= self.reusable_tokens
        return is_reusable and other._prefix_hash(page) == self._prefix_hash(page)

    def _prefix_hash(self, page: int) -> bytes:
        """The prefix cache's hash of the sequence's full page at index `page`.

        The hash covers everything that the page's keys and values depend on, except the adapter.
        """
        if not self._hashes:
            root = f"{self.rotary_set} {self.request.options.cache_salt}"
            self._hashes = [hashlib.sha256(root.encode(errors="surrogatepass")).digest()]
        while len(self._hashes) <= page + 1:
            start = (len(self._hashes) - 1) * PAGE_SIZE
            content = (
                self._hashes[-1] + array("i", self.tokens[start : start + PAGE_SIZE]).tobytes()
            )
            for span in self.request.media:  # Different images have the same placeholder tokens.
                if start <= span.start < start + PAGE_SIZE:
                    content += f"{span.start} {span.item.digest} ".encode()
            if start <= self.activation < start + PAGE_SIZE and self.activation:
                content += f"activated at {self.activation} ".encode()
            self._hashes.append(hashlib.sha256(content).digest())
        return self._hashes[page + 1]

    def request_so_far(self) -> Request:
        """The request, with the tokens that were generated before a preemption."""
        if self.generated == len(self.request.generated):
            return self.request
        return replace(self.request, generated=tuple(self.tokens[self.prompt_length :]))

    def mask_query(self) -> MaskQuery:
        """Build the query for the mask of tokens that the request's constraints allow next."""
        request = self.request
        assert request.constraints is not None
        banned = request.end_ids if self.generated < request.options.min_tokens else frozenset()
        return MaskQuery(
            self.id, request.constraints, request.end_ids, self.tokens, self.prompt_length, banned
        )

    def begin(self, reused_tokens: int) -> None:
        """Begin a run after an admission. What an earlier run has kept is computed again."""
        self.reused_prefix = reused_tokens > 0
        if self.cached_tokens is None:
            self.cached_tokens = max(reused_tokens - self.request.virtual_tokens, 0)
        self.prompt_scores, self.pooled_rows, self.constraint_end = [], [], None

    def keep(self, output: Output) -> None:
        """Keep the results of a chunk in the middle of the prompt, for the first output."""
        self.prompt_scores += output.prompt_scores
        if output.pooled is not None:
            self.pooled_rows.append(output.pooled)

    def advance(self, output: Output) -> None:
        """Append a step's tokens to the sequence, and complete the output for the caller.

        The output gets its finish reason, prompt scores and count of cached tokens, and loses any
        tokens that come after the answer's end. An output without tokens ends the answer.
        """
        if self.prompt_scores:
            output.prompt_scores = (*self.prompt_scores, *output.prompt_scores)
            self.prompt_scores = []
        output.cached_tokens = self.cached_tokens or 0
        tokens, before = self.tokens, len(self.tokens)
        for token in output.tokens:
            tokens.append(token)
            if token in self.request.end_ids:
                output.finish = "stop"
            elif len(tokens) >= self.final_length:
                output.finish = "length"
            else:
                continue
            count = len(tokens) - before
            output.tokens, output.scores = output.tokens[:count], output.scores[:count]
            return
        if output.tokens:
            return
        if self.request.pooled:
            self.keep(output)
            output.pooled, output.finish = np.concatenate(self.pooled_rows), "stop"
        elif isinstance(self.constraint_end, RequestError):
            output.error = self.constraint_end
        else:
            output.finish = "stop" if self.constraint_end is COMPLETE else "length"
