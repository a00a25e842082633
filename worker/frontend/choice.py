"""One answer of a job: the engine's outputs for it, as text."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import zip_longest

from ...models.text.tokenizer import Tokenizer
from ..chat.answer_format import AnswerFormat
from ..chat.formats import Dialect
from ..engine.request import FinishReason, Output, Request, Score
from .delta import Delta, ScoredPrompt, Usage, scored
from .detokenize import AnswerStopFilter, Detokenizer, SpaceCleaner
from .job import Job


class Choice:
    def __init__(
        self, index: int, job: Job, request: Request, tokenizer: Tokenizer, form: AnswerFormat
    ) -> None:
        self.request = request
        self._index, self._job, self._tokenizer = index, job, tokenizer
        context = () if form.decoded_alone else request.prompt
        self._text = Detokenizer(_decoder(job, form, tokenizer), context)
        cleans = form.decoded_alone and tokenizer.cleans_up_spaces and not form.grammar
        self._cleaner = SpaceCleaner() if cleans else None
        self._stops = AnswerStopFilter(
            job.options.stop, job.options.include_stop_str_in_output, form.thinking
        )
        self._dialect = None
        if form.calls or form.thinking != "never":
            self._dialect = Dialect(form.thinking, form.calls, form.grammar is not None)
        self._outputs = 0
        for token in request.generated:  # So that the same text is held back as before the move.
            self._say(token, False)

    def take(self, output: Output) -> Iterator[Delta]:
        opening = None if self._outputs else self._opening(output)
        if opening and self._job.echo:
            yield opening
            opening = None
        steps = list(zip_longest(output.tokens, output.scores)) or [(None, None)]
        for number, (token, score) in enumerate(steps, 1):
            delta = self._delta(token, score, output.finish if number == len(steps) else None)
            if opening and number == 1:
                delta = delta._replace(
                    usage=opening.usage, prompt_scores=opening.prompt_scores, dialect=self._dialect
                )
            yield delta
            if delta.finish:
                return

    def _delta(self, token: int | None, score: Score | None, finish: FinishReason | None) -> Delta:
        text, spell = self._say(token, finish is not None), self._tokenizer.token_bytes
        scores = () if token is None or not score else (scored(token, score, spell),)
        delta = Delta(self._index, text, token, scores, finish)
        if self._stops.stopped:
            return delta._replace(finish="stop", stop_reason=self._stops.stopped)
        if finish and token in self._job.options.stop_token_ids:
            return delta._replace(stop_reason=token)
        return delta

    def _say(self, token: int | None, last: bool) -> str:
        self._outputs += 1
        silent = (
            last
            and token in self.request.end_ids
            and not self._job.options.include_stop_str_in_output
        )
        text = "" if token is None or silent else self._text.add(token)
        if last:
            text += self._text.rest()
        if self._cleaner:
            text = self._cleaner.add(text, last)
        armed = self._outputs > self.request.options.min_tokens
        return self._stops.add(text, armed=armed, last=last)

    def _opening(self, output: Output) -> Delta:
        """All that is said about the prompt."""
        job, ids = self._job, self.request.prompt
        delta = Delta(self._index, "", usage=Usage(ids, output.cached_tokens))
        if job.options.prompt_logprobs is not None:
            delta = delta._replace(
                prompt_scores=self._scored_prompt(output, job.options.prompt_logprobs)
            )
        if not job.echo:
            return delta
        given = job.prompts[self._index // job.n]
        if not isinstance(given, str) or job.options.truncate_prompt_tokens is not None:
            given = self._tokenizer.decode(ids, isinstance(given, str))
        scores = (
            ()
            if job.options.logprobs is None
            else self._scored_prompt(output, job.options.logprobs)
        )
        return delta._replace(text=given, scores=scores)

    def _scored_prompt(self, output: Output, count: int) -> ScoredPrompt:
        ids, scores = self.request.prompt, output.prompt_scores
        shown = {token for score in scores for token, _ in score.likeliest[:count]}.union(ids)
        spellings = {token: self._tokenizer.token_bytes(token) for token in shown}
        return ScoredPrompt(ids, scores, count, spellings)


def _decoder(job: Job, form: AnswerFormat, tokenizer: Tokenizer) -> Callable[[Sequence[int]], str]:
    if not (job.options.skip_special_tokens and form.shown_tokens):
        return partial(tokenizer.decode, skip_special_tokens=job.options.skip_special_tokens)

    @cache
    def is_shown(token: int) -> bool:
        return token in form.shown_tokens or bool(tokenizer.decode([token, token]))

    return lambda ids: tokenizer.decode(list(filter(is_shown, ids)), False)
