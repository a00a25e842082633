"""One request's progress."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np

from ...kernels.batch import BASE_SLOT, PAGE_SIZE, Chunk
from ...models.media.placeholders import overlay
from ..engine.request import FinishReason, Output, Request, Score, digest_of
from ..structured.token_mask import TokenMask
from .pages import PageKey
from .plan import Draw, Result, Task, Tokens


@dataclass(eq=False)
class Sequence:
    request: Request
    arrival: int
    tokens: list[int]
    computed: int = 0
    """Tokens whose keys and values are in `pages`."""
    pages: list[int] = field(default_factory=list)
    slot: int = BASE_SLOT
    rotary_set: int = 0
    cached_tokens: int | None = None
    reused_pages: bool = False
    """Whether some of `pages` came from the cache."""
    trusts_cache: bool = True
    prompt_scores: list[Score] = field(default_factory=list)
    guide: TokenMask | None = None
    """Only while it runs, since a matcher is large."""
    last_read: int = 0
    """The last step that read a chunk of its prompt."""
    _keys: list[PageKey] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.digest, self.tenant = digest_of(self.request.adapter), self.request.tenant

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def decoding(self) -> bool:
        return len(self.tokens) - self.computed == 1

    @property
    def scoring(self) -> bool:
        return self.request.options.prompt_logprobs is not None and not self.generated

    def use_rotary_set(self, rotary_set: int) -> None:
        if rotary_set != self.rotary_set:
            self.rotary_set, self._keys = rotary_set, []

    def key(self, page: int) -> PageKey:
        if not self._keys:
            self._keys = [
                PageKey.root(self.digest, f"{self.rotary_set} {self.request.options.cache_salt}")
            ]
        while len(self._keys) <= page + 1:
            start = (len(self._keys) - 1) * PAGE_SIZE
            own = (span for span in self.request.media if 0 <= span.start - start < PAGE_SIZE)
            media = "".join(f"{span.start} {span.item.digest} " for span in own)
            self._keys.append(self._keys[-1].next(self.tokens[start : start + PAGE_SIZE], media))
        return self._keys[page + 1]

    def reusable_keys(self) -> Iterator[PageKey]:
        """The last token always runs, for its logits. Scoring needs every token's."""
        reusable = len(self.tokens) - 1 if self.trusts_cache and not self.scoring else 0
        return map(self.key, range(reusable // PAGE_SIZE))

    def task(self, budget: int) -> Task:
        request, start = self.request, self.computed
        end = min(len(self.tokens), start + budget)
        media = overlay(request.media, start, end) if request.media else None
        tokens, pages = self.tokens[start:end], tuple(self.pages)
        chunk = Chunk(tokens, start, pages, self.slot, self.rotary_set, media)
        draw = self._draw() if end == len(self.tokens) and request.options.max_tokens else None
        targets = request.prompt[start + 1 : end + 1] if self.scoring else ()
        return Task(
            request.id,
            chunk,
            draw,
            request.options.logprobs,
            targets,
            request.options.prompt_logprobs or 0,
        )

    def _draw(self) -> Draw:
        request = self.request
        banned = request.end_ids if self.generated < request.options.min_tokens else frozenset()
        if not (request.options.penalizes or request.constraints):
            return Draw(request.options, len(self.tokens), banned, choice=request.choice)
        if request.constraints and not self.guide:
            self.guide = TokenMask(request.constraints, request.end_ids, self._answer())
        history = (self._prompt_tokens, self._answer()) if request.options.penalizes else ((), ())
        allowed = partial(self.guide.allowed, banned) if self.guide else None
        return Draw(request.options, len(self.tokens), banned, *history, allowed, request.choice)

    @cached_property
    def _prompt_tokens(self) -> Tokens:
        return np.unique(self.request.prompt)

    def _answer(self) -> tuple[int, ...]:
        return tuple(self.tokens[len(self.request.prompt) :])

    def advance(self, task: Task, result: Result) -> Output | None:
        """Take in a step's result. Nothing comes out until the prompt has been read."""
        request = self.request
        self.computed += len(task.chunk.token_ids)
        self.prompt_scores[task.chunk.past :] = result.target_scores
        if self.computed < len(self.tokens):
            return None
        if (guide := self.guide) and result.token is not None and not guide.take(result.token):
            result = Result()
        if guide and guide.error:
            return Output(request.id, error=guide.error)
        if result.token is not None:
            self.tokens.append(result.token)
        finish: FinishReason | None = None
        if result.token in request.end_ids or (guide and guide.complete):
            finish = "stop"
        elif self.generated == request.options.max_tokens:
            finish = "length"
        scores, self.prompt_scores = tuple(self.prompt_scores), []
        tokens = () if result.token is None else (result.token,)
        drawn = (result.score,) if result.score else ()
        return Output(request.id, tokens, drawn, finish, scores, self.cached_tokens or 0)
