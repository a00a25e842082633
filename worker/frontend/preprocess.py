"""Turns a job into the choices that the engine runs, or refuses the whole job.

Every job takes the same steps, whether it came over HTTP or from `LLM`:

1. A chat is rendered with its adapter's template, which also tells the format of its answer.
2. Media files are decoded once, to check them and to count their tokens.
3. Each prompt is tokenized, its options get the model's defaults, and the engine checks it.
4. The constraints are built, and each prompt's request is copied for each of its `n` answers.

A pooling job has no answer to shape, so it skips step 4. pooling/inputs.py renders and tokenizes
its prompts, by the rules that its adapter saved.

The job itself never changes. The slow steps run off the event loop, where tenants take turns, so
that one tenant's backlog delays no other.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import count
from typing import cast

from ...models.errors import RequestError
from ...models.limits import LIMITS
from ...models.media.modality import Modality
from ...models.media.placeholders import Item, expand, locate
from ...models.tasks.task import last_invocation
from ...models.text.tokenizer import Tokenizer
from ..chat.answer_format import AnswerFormat, answer_format
from ..chat.messages import Chat
from ..chat.template import render_chat
from ..engine.engine import Engine
from ..engine.request import Request, require_known
from ..shares import Turns
from ..structured.checker import GrammarChecker
from ..structured.token_mask import word_constraints
from .choice import Choice
from .job import Job, Prompt, TokenIds
from .long_texts import LongTexts
from .pooling.inputs import Input, InputReader, texts_of
from .pooling.result import PooledChoice

# Together these two counts stay within the event loop's thread pool, so that a tenant whose turn
# has come seldom waits for a thread.
_DECODING_THREADS = 2
_TOKENIZING_THREADS = min(2 + (os.cpu_count() or 1), 24)

Prompts = Sequence[str | TokenIds]
"""A job's prompts as texts or token ids, after any chat has been rendered to text."""
AnyChoice = Choice | PooledChoice


class Preprocessor:
    """Renders, tokenizes and checks a job's prompts, and makes the engine's requests from them.

    Its methods are called on one event loop.
    """

    def __init__(self, engine: Engine, modality: Modality | None, image_tokens: int | None) -> None:
        """Make a preprocessor for the jobs of `engine`.

        `image_tokens` is the most tokens that one image may take, if the operator limits it.
        """
        self._engine, self._image_tokens = engine, image_tokens
        self._max_model_len = engine.memory.max_model_len
        self._placeholder = modality.spec.placeholder if modality else -1
        self._decoding, self._tokenizing = Turns(_DECODING_THREADS), Turns(_TOKENIZING_THREADS)
        self._grammars, self._long_texts = GrammarChecker(), LongTexts(self._max_model_len)
        self._request_ids = count()

    async def choices(self, job: Job, tokenizer: Tokenizer) -> Sequence[AnyChoice]:
        """Preprocess a job completely, and return a choice for each of its unfinished answers."""
        if job.pooling:
            return await self._preprocess_pooling(job, tokenizer)
        prompts, form = await self._render(job, tokenizer)
        items = await self._measure(job, prompts, tokenizer)
        in_thread = partial(self._tokenizing.in_thread, job.tenant)

        def constrained_requests() -> list[Request]:
            requests = self._requests(job, prompts, items, tokenizer)
            return self._constrain(job, form, requests, tokenizer)

        def plain_choices() -> list[Choice]:
            return self._choices(job, constrained_requests(), form, tokenizer)

        if not form.grammar:  # The common case takes only one turn on a thread.
            return await in_thread(plain_choices)
        requests = await in_thread(constrained_requests)
        size = self._engine.vocab_size(job.adapter)
        requests = await self._grammars.bind(form.grammar, requests, tokenizer, size)
        return await in_thread(self._choices, job, requests, form, tokenizer)

    async def check(self, job: Job, tokenizer: Tokenizer) -> None:
        """Raise RequestError if one of the job's prompts cannot run.

        This does every step of preprocessing except building the constraints.
        """
        if job.pooling:
            await self._preprocess_pooling(job, tokenizer)
            return
        prompts, _ = await self._render(job, tokenizer)
        items = await self._measure(job, prompts, tokenizer)
        await self._tokenizing.in_thread(job.tenant, self._requests, job, prompts, items, tokenizer)

    async def tokenize(self, job: Job, tokenizer: Tokenizer) -> TokenIds:
        """The tokens of the job's first prompt, even if they are too many to run."""
        prompt = cast(str | TokenIds | Chat, job.prompts[0])  # Only pooling takes pairs.
        if isinstance(prompt, Chat):
            prompt, _ = await render_chat(prompt, tokenizer, job.tenant)
        items = await self._measure(job, [prompt], tokenizer, must_fit=False)
        given = job, prompt, items, tokenizer
        return await self._tokenizing.in_thread(job.tenant, self._encode, *given)

    async def _preprocess_pooling(self, job: Job, tokenizer: Tokenizer) -> list[PooledChoice]:
        in_thread = partial(self._tokenizing.in_thread, job.tenant)
        reader = InputReader(job, tokenizer, self._room(tokenizer))
        prompts: Sequence[Prompt] = job.prompts
        if reader.shortens_texts:
            await self._long_texts.require_bounded(job, texts_of(prompts), tokenizer, False)
            prompts = await in_thread(reader.shorten_texts)
        inputs = await reader.render(prompts)
        texts = texts_of(given.content for given in inputs.values())
        must_fit = all(given.max_length is None for given in inputs.values())
        items = await self._measure(job, texts, tokenizer, must_fit)
        return await in_thread(self._pooled_choices, job, reader, inputs, items, tokenizer)

    async def _render(self, job: Job, tokenizer: Tokenizer) -> tuple[Prompts, AnswerFormat]:
        """The job's prompts as texts or token ids, and the format of their answers."""
        if not job.chat:
            return cast(Prompts, job.prompts), AnswerFormat(job.grammar)
        text, outline = await render_chat(job.chat, tokenizer, job.tenant)
        given = job.chat, text, outline, tokenizer, job.grammar
        if job.chat.tools:  # A grammar for many tools is slow to write.
            return [text], await self._tokenizing.in_thread(job.tenant, answer_format, *given)
        return [text], answer_format(*given)

    def _room(self, tokenizer: Tokenizer) -> int:
        """The most tokens of a prompt and its answer together, beside any virtual tokens."""
        return max(self._max_model_len - tokenizer.task.virtual_tokens, 1)

    async def _measure(
        self, job: Job, prompts: Prompts, tokenizer: Tokenizer, must_fit: bool = True
    ) -> list[Item]:
        """Measure the job's media in tokens, and refuse media and texts that are far too long."""
        items = []
        if job.media:
            assert tokenizer.modality is not None
            if reason := tokenizer.task.why_text_only(tokenizer.modality.spec):
                raise RequestError(reason, "messages")
            given = job, tokenizer.modality, self._image_tokens, self._max_model_len
            items = await self._decoding.in_thread(job.tenant, inspect_media, *given)
        must_fit = must_fit and job.options.truncate_prompt_tokens is None
        await self._long_texts.require_bounded(job, prompts, tokenizer, must_fit)
        return items

    def _choices(
        self, job: Job, requests: list[Request], form: AnswerFormat, tokenizer: Tokenizer
    ) -> list[Choice]:
        """A choice for each answer that is not finished yet."""
        choices = []
        for index in range(len(requests) * job.n):
            number, answer = divmod(index, job.n)
            progress = job.progress.get(index)
            if progress and progress.finished:
                continue
            request = replace(
                requests[number],
                id=next(self._request_ids),
                choice=answer,
                generated=progress.tokens if progress else (),
            )
            choices.append(Choice(index, job, request, tokenizer, form))
        return choices

    def _pooled_choices(
        self,
        job: Job,
        reader: InputReader,
        inputs: Mapping[int, Input],
        items: list[Item],
        tokenizer: Tokenizer,
    ) -> list[PooledChoice]:
        """A checked choice for each input. Tokenizing stops once the job is past a limit."""
        assert job.pooling is not None
        choices, tokens, numbers = [], 0, 0
        for index, given in inputs.items():
            with job.naming_prompt(index):
                ids = reader.encode(given, items)
                pooled = reader.pooled(given, ids)
                request = self._request(job, ids, items, tokenizer)
                request = replace(request, id=next(self._request_ids), pooled=pooled)
                self._engine.check(request, job.prompt_field)
            tokens += len(ids)
            _require_bounded(job, tokens, None)
            rows = pooled.end - pooled.start if pooled.reduction == "each" else 1
            numbers += rows * tokenizer.task.width
            if numbers > (most := LIMITS.request.result_numbers):
                message = f"The results would have more than {most} numbers. Send less at once."
                raise RequestError(message, job.prompt_field)
            choices.append(PooledChoice(index, request, tokenizer.task, job.pooling))
        return choices

    def _requests(
        self, job: Job, prompts: Prompts, items: list[Item], tokenizer: Tokenizer
    ) -> list[Request]:
        """A checked request for each prompt. Tokenizing stops once the job is past a limit."""
        # A template may write the current time, so a job that has moved here from another replica
        # keeps the prompt tokens that it had there.
        earlier = {index // job.n: begun.prompt_ids for index, begun in job.progress.items()}
        requests, tokens = [], 0
        for number, prompt in enumerate(prompts):
            ids = earlier.get(number)
            if ids is None:
                ids = self._truncate(job, self._encode(job, prompt, items, tokenizer), tokenizer)
            request = self._request(job, ids, items, tokenizer)
            self._engine.check(request, job.prompt_field)
            tokens += len(ids) * job.n
            _require_bounded(job, tokens, request.options.prompt_logprobs)
            requests.append(request)
        return requests

    def _encode(
        self, job: Job, prompt: str | TokenIds, items: list[Item], tokenizer: Tokenizer
    ) -> TokenIds:
        """The prompt's tokens, with a placeholder for each token of its media."""
        if isinstance(prompt, str):
            if items:
                prompt = items[0].modality.frame(prompt, tokenizer.pieces)
            prompt = tuple(tokenizer.encode(prompt, job.add_special_tokens))
        return expand(prompt, self._placeholder, items) if items else prompt

    def _truncate(self, job: Job, ids: TokenIds, tokenizer: Tokenizer) -> TokenIds:
        """The end of a prompt that `truncate_prompt_tokens` keeps."""
        options = job.options
        kept = options.truncate_prompt_tokens
        if kept is None:
            return ids
        if kept < 0:
            for_answer = options.max_tokens if options.is_set("max_tokens") else 1
            kept = max(1, self._room(tokenizer) - for_answer)
        cut = max(0, len(ids) - kept)
        if job.media and self._placeholder in ids[:cut]:
            message = "truncate_prompt_tokens would cut into the prompt's media."
            raise RequestError(message, "truncate_prompt_tokens")
        return ids[cut:]

    def _request(self, job: Job, ids: TokenIds, items: list[Item], tokenizer: Tokenizer) -> Request:
        """The engine's request for one prompt, with the model's defaults and end tokens."""
        room = self._room(tokenizer) - len(ids)
        options = job.options.resolve(tokenizer.defaults, tokenizer.max_new_tokens, room)
        if job.echo and options.logprobs is not None:  # An echo shows the prompt's scores too.
            likeliest = max(options.logprobs, options.prompt_logprobs or 0)
            options = options.replace(prompt_logprobs=likeliest)
        end_ids = frozenset(options.stop_token_ids)
        if not options.ignore_eos:
            end_ids |= tokenizer.end_ids
        invocation = tokenizer.task.invocation
        activation = last_invocation(ids, invocation) if invocation else 0
        return Request(
            0,
            ids,
            options,
            None if activation is None else job.adapter,  # Without its invocation it is the base.
            activation=activation or 0,
            end_ids=end_ids,
            media=locate(ids, self._placeholder, items, tokenizer.task.virtual_tokens),
            tenant=job.tenant,
            virtual_tokens=tokenizer.task.virtual_tokens,
        )

    def _constrain(
        self, job: Job, form: AnswerFormat, requests: list[Request], tokenizer: Tokenizer
    ) -> list[Request]:
        """Give the requests their format's end tokens, and the allowed tokens and bad words.

        A job with a grammar always gets constraints, and the grammar is added to them later.
        """
        if form.end_ids and not job.options.ignore_eos:
            requests = [replace(one, end_ids=one.end_ids | form.end_ids) for one in requests]
        allowed, bad_words = job.options.allowed_token_ids, job.options.bad_words
        if not (form.grammar or bad_words or allowed is not None):
            return requests
        size = self._engine.vocab_size(job.adapter)
        require_known(allowed or (), size, "allowed_token_ids")
        constraints = word_constraints(allowed, bad_words, tokenizer, size)
        return [replace(request, constraints=constraints) for request in requests]

    def close(self) -> None:
        self._grammars.close()


def inspect_media(job: Job, modality: Modality, image_tokens: int | None, limit: int) -> list[Item]:
    """Decode and measure the job's files. Decoding stops once they take over `limit` tokens."""
    items, tokens = list[Item](), 0
    for number, data in enumerate(job.media, 1):
        try:
            items.append(modality.inspect(data, image_tokens))
        except RequestError as error:
            raise RequestError(f"Media part {number}: {error}", "messages") from error
        tokens += items[-1].tokens
        if tokens > limit:
            raise RequestError(
                f"This model's maximum context length is {limit} tokens, but the media up to "
                f"part {number} take {tokens}.",
                "messages",
            )
        if tokens > (most := LIMITS.media.embedding_bytes // modality.token_bytes):
            raise RequestError(
                f"The media up to part {number} take {tokens} tokens, and one request's may take "
                f"{most} in this model. Send fewer or smaller files.",
                "messages",
            )
    return items


def _require_bounded(job: Job, tokens: int, likeliest: int | None) -> None:
    """Refuse a job with too many prompt tokens, or too many prompt log-probabilities.

    `likeliest` is the number of alternatives reported for each token, or None if none is scored.
    """
    if tokens > LIMITS.request.prompt_tokens:
        message = f"The prompts' tokens times n must be at most {LIMITS.request.prompt_tokens}."
        raise RequestError(message, job.prompt_field)
    if likeliest is not None and tokens * (1 + likeliest) > LIMITS.request.prompt_scores:
        param = "logprobs" if job.options.prompt_logprobs is None else "prompt_logprobs"
        raise RequestError(
            f"The prompts' tokens times n times (1 + {param}) must be at most "
            f"{LIMITS.request.prompt_scores}.",
            param,
        )
