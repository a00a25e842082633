"""Turns a job into choices that the engine can run, off the event loop, or refuses all of it."""

import asyncio
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import count

from ...models.errors import RequestError
from ...models.media.modality import Modality
from ...models.media.placeholders import Item, expand, locate
from ...models.text.tokenizer import Tokenizer
from ..chat.template import render_chat
from ..engine.engine import Engine
from ..engine.request import Request, digest_of, require_known
from ..options import GenerationOptions
from ..shares import Turns
from ..structured.matchers import Grammars, Matchers
from ..structured.token_mask import Constraints, word_rules
from .choice import Choice
from .job import Chat, Job, Prompt, field_of
from .long_texts import LongTexts

MAX_PROMPT_TOKENS = 2**24
"""Of one job, times its `n`, as is the next."""
MAX_PROMPT_SCORES = 2**21
_DECODERS = 2
_TOKENIZING = min(2 + (os.cpu_count() or 1), 24)  # Below asyncio's threads, so none waits for one.

Ids = tuple[int, ...]


class Preprocessor:
    def __init__(self, engine: Engine, medium: Modality | None, image_tokens: int | None) -> None:
        self._engine, self._image_tokens = engine, image_tokens
        self._limit = engine.memory.max_model_len
        self._placeholder = medium.spec.placeholder if medium else -1
        self._decoders = ThreadPoolExecutor(_DECODERS, "media-decoder")  # Not those that tokenize.
        self._decoding, self._tokenizing = Turns(_DECODERS), Turns(_TOKENIZING)
        self._grammars, self._long_texts = Grammars(), LongTexts(self._limit)
        self._ids = count()

    async def choices(
        self, job: Job, tokenizer: Tokenizer
    ) -> tuple[list[Choice], Callable[[], None]]:
        """Those that are not finished yet, and what to call once they have ended."""
        job, items = await self._render(job, tokenizer), await self._inspect(job, tokenizer)
        await self._long_texts.require_bounded(job, tokenizer, not job.truncate_prompt_tokens)
        if not job.grammar:
            async with self._tokenizing.turn(job.tenant):
                return await asyncio.to_thread(self._prepare, job, tokenizer, items), lambda: None
        digest, size = digest_of(job.adapter), self._engine.vocab_size(job.adapter)
        matchers = await self._grammars.open(job.grammar, job.tenant, digest, tokenizer, size)
        try:
            async with self._tokenizing.turn(job.tenant):
                choices = await asyncio.to_thread(self._prepare, job, tokenizer, items, matchers)
            async with self._grammars.compiling.turn(job.tenant):
                await matchers.compile()
        except BaseException:
            matchers.close()
            raise
        return choices, matchers.close

    async def tokenize(self, job: Job, tokenizer: Tokenizer) -> Ids:
        job, items = await self._render(job, tokenizer), await self._inspect(job, tokenizer)
        await self._long_texts.require_bounded(job, tokenizer, must_fit=False)
        async with self._tokenizing.turn(job.tenant):
            return await asyncio.to_thread(self._encode, job.prompts[0], job, tokenizer, items)

    async def _render(self, job: Job, tokenizer: Tokenizer) -> Job:
        prompts, known = list(job.prompts), _known_prompts(job)
        for number, chat in enumerate(prompts):
            if isinstance(chat, Chat) and chat.text is None and number not in known:
                prompts[number] = await render_chat(chat, tokenizer, job.tenant)
                job = replace(job, prompts=tuple(prompts))
        return job

    async def _inspect(self, job: Job, tokenizer: Tokenizer) -> list[Item]:
        if not job.media:
            return []
        assert tokenizer.medium is not None
        limits = self._image_tokens, self._limit
        async with self._decoding.turn(job.tenant):
            inspecting = self._decoders.submit(inspect_media, job, tokenizer.medium, *limits)
            return await asyncio.wrap_future(inspecting)

    def _prepare(
        self, job: Job, tokenizer: Tokenizer, items: list[Item], matchers: Matchers | None = None
    ) -> list[Choice]:
        firsts = self._first_answers(job, tokenizer, items)
        rules = self._rules(job, tokenizer, matchers, [each.prompt for each in firsts])
        choices = []
        for index in range(len(firsts) * job.n):
            number, answer = divmod(index, job.n)
            if (progress := job.progress.get(index)) and progress.finished:
                continue
            request = replace(
                firsts[number],
                id=next(self._ids),
                choice=answer,
                generated=progress.tokens if progress else (),
                constraints=rules[number],
            )
            choices.append(Choice(index, job, request, tokenizer))
        return choices

    def _first_answers(self, job: Job, tokenizer: Tokenizer, items: list[Item]) -> list[Request]:
        """One for each prompt. It stops tokenizing once the job is past a limit."""
        requests, known, tokens = [], _known_prompts(job), 0
        for number, prompt in enumerate(job.prompts):
            ids = known.get(number) or self._truncate(
                self._encode(prompt, job, tokenizer, items), job
            )
            request = self._request(job, ids, tokenizer)
            if media := locate(ids, self._placeholder, items):
                request = replace(request, media=media)
            self._engine.check(request, field_of(prompt))
            tokens += len(ids) * job.n
            _require_bounded(tokens, request, job, field_of(prompt))
            requests.append(request)
        return requests

    def _encode(self, prompt: Prompt, job: Job, tokenizer: Tokenizer, items: list[Item]) -> Ids:
        if isinstance(prompt, tuple):
            ids = prompt
        else:
            text = prompt if isinstance(prompt, str) else prompt.text or ""
            ids = tuple(tokenizer.encode(text, job.add_special_tokens))
        return expand(ids, self._placeholder, items) if items else ids

    def _truncate(self, ids: Ids, job: Job) -> Ids:
        if (kept := job.truncate_prompt_tokens) is None:
            return ids
        if kept < 0:
            kept = max(1, self._limit - (1 if job.max_tokens is None else job.max_tokens))
        cut = max(0, len(ids) - kept)
        if job.media and self._placeholder in ids[:cut]:
            message = "truncate_prompt_tokens would cut into the prompt's media."
            raise RequestError(message, "truncate_prompt_tokens")
        return ids[cut:]

    def _request(self, job: Job, prompt: Ids, tokenizer: Tokenizer) -> Request:
        if (max_tokens := job.max_tokens) is None:
            wanted = max(tokenizer.max_new_tokens or self._limit, job.min_tokens)
            max_tokens = max(1, min(wanted, self._limit - len(prompt)))
        if job.min_tokens > max_tokens:
            message = f"min_tokens is above the {max_tokens} tokens allowed."
            raise RequestError(message, "min_tokens")
        asked = job.prompt_logprobs, job.logprobs if job.echo else None
        counts = [each for each in asked if each is not None]
        options = GenerationOptions().replace(
            **{**tokenizer.defaults, **job.sampling},
            seed=job.seed,
            max_tokens=max_tokens,
            min_tokens=job.min_tokens,
            logprobs=job.logprobs,
            prompt_logprobs=max(counts, default=None),
            cache_salt=job.cache_salt,
        )
        end_ids = job.stop_token_ids | (frozenset() if job.ignore_eos else tokenizer.end_ids)
        return Request(0, prompt, options, job.adapter, end_ids=end_ids, tenant=job.tenant)

    def _rules(
        self, job: Job, tokenizer: Tokenizer, matchers: Matchers | None, prompts: list[Ids]
    ) -> list[Constraints | None]:
        """For each prompt."""
        if not (job.grammar or job.bad_words or job.allowed_token_ids is not None):
            return [None] * len(prompts)
        size = self._engine.vocab_size(job.adapter)
        require_known(job.allowed_token_ids or (), size, "allowed_token_ids")
        rules = word_rules(job.allowed_token_ids, job.bad_words, tokenizer, size)
        if not (job.grammar and matchers):
            return [rules] * len(prompts)
        rules = replace(rules, param=job.grammar.param)
        return [replace(rules, new_matcher=matchers.after(each, tokenizer)) for each in prompts]

    def close(self) -> None:
        self._decoders.shutdown(cancel_futures=True)
        self._grammars.close()


def inspect_media(job: Job, medium: Modality, image_tokens: int | None, limit: int) -> list[Item]:
    """It stops decoding once the files outgrow a context of `limit` tokens."""
    items: list[Item] = []
    for number, data in enumerate(job.media, 1):
        try:
            items.append(medium.inspect(data, image_tokens))
        except RequestError as error:
            raise RequestError(f"Media part {number}: {error}", "messages") from error
        if (total := sum(item.tokens for item in items)) > limit:
            raise RequestError(
                f"This model's maximum context length is {limit} tokens, but the media up to "
                f"part {number} take {total}.",
                "messages",
            )
    return items


def _known_prompts(job: Job) -> dict[int, Ids]:
    """A template may hold the time, so a job that has moved keeps the prompts that it had."""
    return {index // job.n: each.prompt_ids for index, each in job.progress.items()}


def _require_bounded(tokens: int, request: Request, job: Job, field: str) -> None:
    if tokens > MAX_PROMPT_TOKENS:
        message = f"The prompts' tokens times n must be at most {MAX_PROMPT_TOKENS}."
        raise RequestError(message, field)
    likeliest = request.options.prompt_logprobs
    if likeliest is not None and tokens * (1 + likeliest) > MAX_PROMPT_SCORES:
        param = "logprobs" if job.prompt_logprobs is None else "prompt_logprobs"
        raise RequestError(
            f"The prompts' tokens times n times (1 + {param}) must be at most {MAX_PROMPT_SCORES}.",
            param,
        )
