"""Deltas as OpenAI's replies. A stream's chunks join to exactly the unstreamed reply."""

import time
import uuid
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from ...worker.job import Candidate, Delta, Scored
from .requests import GenerationRequest

Json = dict[str, Any]

_LEAST_LOGPROB = -9999.0  # JSON has no infinity.


class Replies(ABC):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, request: GenerationRequest) -> None:
        self.request = request
        self.prompt_tokens = self.cached_tokens = self.completion_tokens = 0
        self.id = f"{self.id_prefix}-{uuid.uuid4().hex}"
        self._head = {"id": self.id, "created": int(time.time()), "model": request.model}

    def count(self, delta: Delta) -> None:
        """Call this once for each delta, before it is written."""
        self.completion_tokens += delta.token is not None
        if delta.usage and delta.choice % self.request.n == 0:
            self.prompt_tokens += len(delta.usage.prompt_ids)
            self.cached_tokens += delta.usage.cached_tokens

    def whole(self, deltas: Sequence[Delta]) -> Json:
        by_choice: defaultdict[int, list[Delta]] = defaultdict(list)
        for delta in deltas:
            by_choice[delta.choice].append(delta)
        choices = [self._choice(by_choice[index]) for index in sorted(by_choice)]
        return {
            **self._head,
            "object": self.whole_object,
            "choices": choices,
            "usage": self._usage(),
        }

    def chunks(self, delta: Delta) -> Iterator[Json]:
        if (
            delta.text
            or delta.scores
            or delta.finish
            or delta.usage
            or self.request.return_token_ids
        ):
            yield self._chunk(self._choice([delta]))

    def closing_chunks(self) -> Iterator[Json]:
        if self.request.stream_options.include_usage:
            yield self._chunk() | {"usage": self._usage()}

    def _chunk(self, *choices: Json) -> Json:
        chunk = {**self._head, "object": self.chunk_object, "choices": choices}
        if (options := self.request.stream_options).include_usage:
            return chunk | {"usage": self._usage() if options.continuous_usage_stats else None}
        return chunk

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self.prompt_tokens + self.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
        }

    def _choice(self, deltas: Sequence[Delta]) -> Json:
        first, scores = deltas[0], [score for delta in deltas for score in delta.scores]
        choice = {
            "index": first.choice,
            **self._content("".join(delta.text for delta in deltas), first.usage is not None),
            "logprobs": self._logprobs(first.choice, scores) if scores else None,
            "finish_reason": deltas[-1].finish,
        }
        if self.request.return_token_ids:
            choice["token_ids"] = [delta.token for delta in deltas if delta.token is not None]
            if first.usage:
                choice["prompt_token_ids"] = first.usage.prompt_ids
        return choice

    @abstractmethod
    def _content(self, text: str, opening: bool) -> Json: ...

    @abstractmethod
    def _logprobs(self, choice: int, scores: Sequence[Scored]) -> Json: ...


class CompletionReplies(Replies):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, request: GenerationRequest) -> None:
        super().__init__(request)
        self._offsets = Counter[int]()

    def _content(self, text: str, opening: bool) -> Json:
        return {"text": text}

    def _logprobs(self, choice: int, scores: Sequence[Scored]) -> Json:
        offsets = []
        for score in scores:
            offsets.append(self._offsets[choice])
            # UTF-8's continuation bytes start no character.
            self._offsets[choice] += sum(byte & 0xC0 != 0x80 for byte in score.chosen.token)
        return {
            "tokens": [_text(score.chosen) for score in scores],
            "token_logprobs": [_logprob(score.chosen) for score in scores],
            "top_logprobs": [_by_text(score) for score in scores],
            "text_offset": offsets,
        }


class ChatReplies(Replies):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _content(self, text: str, opening: bool) -> Json:
        message = {"role": "assistant", "content": text} if opening else {"content": text}
        return {"delta" if self.request.stream else "message": message}

    def _logprobs(self, choice: int, scores: Sequence[Scored]) -> Json:
        def entry(each: Candidate) -> Json:
            return {"token": _text(each), "logprob": _logprob(each), "bytes": list(each.token)}

        entries = [
            entry(s.chosen) | {"top_logprobs": list(map(entry, s.likeliest))} for s in scores
        ]
        return {"content": entries}


def _text(candidate: Candidate) -> str:
    """Part of a character is spelled as OpenAI does, so that different tokens stay apart."""
    try:
        return candidate.token.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in candidate.token)


def _logprob(candidate: Candidate) -> float | None:
    return None if candidate.logprob is None else max(candidate.logprob, _LEAST_LOGPROB)


def _by_text(score: Scored) -> Json | None:
    if score.chosen.logprob is None:
        return None
    likeliest: Json = {}
    for candidate in (*score.likeliest, score.chosen):
        likeliest.setdefault(_text(candidate), _logprob(candidate))
    return likeliest
