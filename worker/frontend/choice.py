"""One answer of a job: turns the engine's outputs for it into deltas."""

from functools import partial

from ...models.text.tokenizer import Tokenizer
from ..chat.answer_format import AnswerFormat
from ..engine.request import FinishReason, Output, Request, Score
from .delta import Delta, ScoredPrompt, Scores, Usage, scored
from .detokenize import Detokenizer, SpaceCleaner, StopFilter
from .job import Job
from .parser import AnswerParser


class Choice:
    """Detokenizes and parses the tokens of one engine request."""

    def __init__(
        self, index: int, job: Job, request: Request, tokenizer: Tokenizer, form: AnswerFormat
    ) -> None:
        self.request = request
        self._index = index
        self._job = job
        self._tokenizer = tokenizer
        options = job.options
        decode = partial(tokenizer.decode, skip_special_tokens=options.skip_special_tokens)
        context = () if form.decoded_alone else request.prompt
        self._detokenizer = Detokenizer(decode, context, tokenizer.vocabulary.plain_tokens)
        cleans = form.decoded_alone and tokenizer.cleans_up_spaces and not form.grammar
        self._cleaner = SpaceCleaner() if cleans else None
        self._marks = form.marks
        stops = options.stop
        if form.marks.special:  # A stop string may name a marker that is a special token.
            stops = list(dict.fromkeys((*stops, *map(form.marks.apply, stops))))
        self._stops = StopFilter(stops, options.include_stop_str_in_output)
        self._parser = AnswerParser(
            form, self._stops, job.split_answer, hide_marks=options.skip_special_tokens
        )
        self._min_tokens = options.min_tokens
        self._tokens_seen = 0
        self._is_verbatim = False
        """Whether the answer has begun, and its decoded text now needs no cleaning or parsing."""
        # A job that has moved here from a lost replica replays the tokens that its caller already
        # has. That restores the text that was held back, whether the model is thinking, and the
        # number of calls so far.
        for token in request.generated:
            self._delta(token, None, None)

    def take(self, output: Output) -> list[Delta]:
        """Turn an engine output into one delta for each token, until a stop string is complete."""
        if self._is_verbatim and len(output.tokens) == 1 and not (output.finish or output.scores):
            (token,) = output.tokens  # Nearly every output is like this, and takes a shortcut.
            self._tokens_seen += 1
            return [Delta(self._index, self._detokenizer.add(token), token)]
        is_first = self._tokens_seen == 0
        deltas = []
        for position, token in enumerate(output.tokens):
            score = output.scores[position] if output.scores else None
            finish = output.finish if position == len(output.tokens) - 1 else None
            deltas.append(self._delta(token, score, finish))
            if self._stops.stopped:
                break
        if not deltas:  # The prompt was only scored.
            deltas.append(self._delta(None, None, output.finish))
        return self._with_prompt(deltas, output) if is_first else deltas

    def _delta(self, token: int | None, score: Score | None, finish: FinishReason | None) -> Delta:
        self._tokens_seen += 1
        last = finish is not None
        armed = self._tokens_seen > self._min_tokens
        reasoning, text, calls = self._parser.add(self._text_of(token, last), armed, last)
        self._is_verbatim = self._parser.is_idle and not self._cleaner
        scores: Scores = ()
        if score and token is not None:
            scores = (scored(token, score, self._tokenizer.token_bytes),)
        delta = Delta(self._index, text, token, reasoning, calls, scores)
        if stopped := self._stops.stopped:
            reason = self._marks.spell(stopped)
            return delta._replace(finish="stop", stop_reason=reason, called=self._parser.called)
        if finish:
            stop_token = token if token in self._job.options.stop_token_ids else None
            return delta._replace(finish=finish, stop_reason=stop_token, called=self._parser.called)
        return delta

    def _text_of(self, token: int | None, last: bool) -> str:
        """The new text that a token completes. The last token also flushes all held-back text."""
        is_end_token = last and token in self.request.end_ids
        text = ""
        if token is not None and (not is_end_token or self._job.options.include_stop_str_in_output):
            mark = None if self._is_verbatim else self._marks.by_token.get(token)
            text = self._detokenizer.flush() + mark if mark else self._detokenizer.add(token)
        if last:
            text += self._detokenizer.flush()
        return self._cleaner.add(text, last) if self._cleaner else text

    def _with_prompt(self, deltas: list[Delta], output: Output) -> list[Delta]:
        """Add the prompt's usage, scores and echo to the deltas of a choice's first output."""
        if self._job.echo:
            scores = self._scored_prompt(output, self._job.options.logprobs)
            deltas = [Delta(self._index, self._echo(), scores=scores), *deltas]
        first = deltas[0]._replace(
            usage=Usage(self.request.prompt, output.cached_tokens),
            prompt_scores=self._scored_prompt(output, self._job.options.prompt_logprobs),
        )
        return [first, *deltas[1:]]

    def _echo(self) -> str:
        """The prompt as the caller wrote it or, if it was given as ids or truncated, decoded."""
        given = self._job.prompts[self._index // self._job.n]
        if isinstance(given, str) and self._job.options.truncate_prompt_tokens is None:
            return given
        return self._tokenizer.decode(self.request.prompt, isinstance(given, str))

    def _scored_prompt(self, output: Output, count: int | None) -> Scores:
        """The prompt's scores with `count` likeliest tokens each, or none if `count` is None."""
        if count is None:
            return ()
        ids, scores = self.request.prompt, output.prompt_scores
        shown = {token for score in scores for token, _ in score.likeliest[:count]}.union(ids)
        spellings = {token: self._tokenizer.token_bytes(token) for token in shown}
        return ScoredPrompt(ids, scores, count, spellings)
