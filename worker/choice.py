"""One answer of a job: the engine's request for it, and its outputs as text."""

from collections.abc import Iterator
from functools import partial

from ..models.errors import RequestError
from ..models.media.medium import Medium
from ..models.media.prompt import Item
from ..models.tokenizer import Tokenizer
from .job import Candidate, Chat, Delta, Job, Prompt, Scored, Usage
from .request import FinishReason, Output, Request, Sampling, Score
from .text import Detokenizer, StopFilter

_LONGEST_TOKEN = 256  # Characters. A text past this for each token is refused untokenized.


def encode(prompt: Prompt, job: Job, tokenizer: Tokenizer, max_length: int) -> tuple[int, ...]:
    if isinstance(prompt, tuple):
        return prompt
    text = (
        prompt
        if isinstance(prompt, str)
        else tokenizer.render(prompt.messages, prompt.template_options)
    )
    if len(text) > max_length * _LONGEST_TOKEN:
        raise RequestError(
            f"This model's maximum context length is {max_length} tokens, but the prompt has "
            f"{len(text)} characters.",
            "messages" if isinstance(prompt, Chat) else "prompt",
        )
    return tuple(tokenizer.encode(text, job.add_special_tokens))


def inspect_media(job: Job, medium: Medium, image_tokens: int | None, limit: int) -> list[Item]:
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


def make_request(
    request_id: int,
    job: Job,
    prompt: tuple[int, ...],
    answer: int,
    tokenizer: Tokenizer,
    max_length: int,
    generated: tuple[int, ...] = (),
) -> Request:
    max_tokens = max(1, max_length - len(prompt)) if job.max_tokens is None else job.max_tokens
    if job.min_tokens > max_tokens:
        raise RequestError(f"min_tokens is above the {max_tokens} tokens allowed.", "min_tokens")
    return Request(
        request_id,
        prompt,
        max_tokens,
        job.adapter,
        Sampling(**{**tokenizer.defaults, **job.sampling}, seed=job.seed, choice=answer),
        job.min_tokens,
        job.stop_token_ids | (frozenset() if job.ignore_eos else tokenizer.end_ids),
        job.logprobs,
        score_prompt=job.echo and job.logprobs is not None,
        cache_salt=job.cache_salt,
        generated=generated,
    )


class Choice:
    def __init__(self, index: int, job: Job, request: Request, tokenizer: Tokenizer) -> None:
        self.request = request
        self._index, self._job, self._tokenizer = index, job, tokenizer
        decode = partial(tokenizer.decode, skip_special_tokens=job.skip_special_tokens)
        self._text, self._stops = Detokenizer(decode, request.prompt), StopFilter(job.stop)
        self._outputs = 0
        for token in request.generated:  # So that the same text is held back as before the move.
            self._say(token, None)

    def take(self, output: Output) -> Iterator[Delta]:
        usage = None if self._outputs else Usage(self.request.prompt, output.cached_tokens)
        if usage and self._job.echo:
            yield self._echo(output)._replace(usage=usage)
            usage = None
        token, finish = output.token, output.finish
        text = self._say(token, finish)
        scores = (
            () if token is None or output.score is None else (self._scored(token, output.score),)
        )
        yield Delta(
            self._index, text, token, scores, "stop" if self._stops.stopped else finish, usage
        )

    def _say(self, token: int | None, finish: FinishReason | None) -> str:
        self._outputs += 1
        text = "" if token is None or finish == "stop" else self._text.add(token)
        if finish:
            text += self._text.rest()
        armed = self._outputs > self.request.min_tokens
        return self._stops.add(text, armed=armed, last=finish is not None)

    def _echo(self, output: Output) -> Delta:
        ids, given = self.request.prompt, self._job.prompts[self._index // self._job.n]
        text = given if isinstance(given, str) else self._tokenizer.decode(ids, False)
        if not self.request.score_prompt:
            return Delta(self._index, text)
        first = Scored(Candidate(self._tokenizer.token_bytes(ids[0]), None), ())
        others = (self._scored(*pair) for pair in zip(ids[1:], output.prompt_scores, strict=True))
        return Delta(self._index, text, scores=(first, *others))

    def _scored(self, token: int, score: Score) -> Scored:
        spell = self._tokenizer.token_bytes
        likeliest = tuple(Candidate(spell(other), logprob) for other, logprob in score.likeliest)
        return Scored(Candidate(spell(token), score.logprob), likeliest)
