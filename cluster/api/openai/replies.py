"""Deltas as OpenAI's replies. A stream's chunks join to exactly the unstreamed reply."""

import secrets
import string
import time
import uuid
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from ....worker.chat.calls import AnswerParser, Piece
from ....worker.chat.formats import PLAIN, Dialect
from ....worker.chat.template import CALL_ID_LENGTH
from ....worker.frontend.delta import Delta, Scored
from . import logprobs
from .requests import ChatRequest, GenerationRequest
from .tools import NamedTool, is_forced

Json = dict[str, Any]


class Replies(ABC):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, request: GenerationRequest) -> None:
        self.request = request
        self.prompt_tokens = self.cached_tokens = self.completion_tokens = 0
        self.dialect: Dialect = PLAIN
        self.id = f"{self.id_prefix}-{request.request_id or uuid.uuid4().hex}"
        self._spell = logprobs.as_id if request.return_tokens_as_token_ids else logprobs.as_text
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
            **self._of_prompt(deltas[0]),
        }

    def chunks(self, delta: Delta) -> Iterator[Json]:
        if (
            delta.text
            or delta.scores
            or delta.finish
            or delta.usage
            or self.request.return_token_ids
        ):
            chunk = self._chunk(self._choice([delta]))
            yield chunk | self._of_prompt(delta) if delta.usage else chunk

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
            "logprobs": self._logprobs(first.choice, scores) if scores else None,
            "finish_reason": deltas[-1].finish,
            "stop_reason": deltas[-1].stop_reason,
            **self._content("".join(delta.text for delta in deltas), first, deltas[-1]),
        }
        if self.request.return_token_ids:
            choice["token_ids"] = [delta.token for delta in deltas if delta.token is not None]
            if first.usage:
                choice["prompt_token_ids"] = first.usage.prompt_ids
        return choice

    def _of_prompt(self, first: Delta) -> Json:
        """What stands beside the choices."""
        return {}

    @abstractmethod
    def _content(self, text: str, first: Delta, last: Delta) -> Json: ...

    @abstractmethod
    def _logprobs(self, choice: int, scores: Sequence[Scored]) -> Json: ...


class CompletionReplies(Replies):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, request: GenerationRequest) -> None:
        super().__init__(request)
        self._offsets = Counter[int]()

    def _content(self, text: str, first: Delta, last: Delta) -> Json:
        if first.prompt_scores:
            return {"text": text, "prompt_logprobs": logprobs.for_prompt(first.prompt_scores)}
        return {"text": text}

    def _logprobs(self, choice: int, scores: Sequence[Scored]) -> Json:
        offsets = []
        for score in scores:
            offsets.append(self._offsets[choice])
            # UTF-8's continuation bytes start no character.
            self._offsets[choice] += sum(byte & 0xC0 != 0x80 for byte in score.chosen.token)
        return logprobs.for_completion(scores, self._spell) | {"text_offset": offsets}


class ChatReplies(Replies):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"
    request: ChatRequest

    def __init__(self, request: ChatRequest) -> None:
        super().__init__(request)
        self._parsers: dict[int, AnswerParser] = {}
        self._calls = Counter[int]()

    def _of_prompt(self, first: Delta) -> Json:
        found: Json = {}
        if first.usage and self.request.return_token_ids:
            found["prompt_token_ids"] = first.usage.prompt_ids
        if first.prompt_scores:
            found["prompt_logprobs"] = logprobs.for_prompt(first.prompt_scores)
        return found

    def _content(self, text: str, first: Delta, last: Delta) -> Json:
        request, found = self.request, Json()
        self.dialect = first.dialect or self.dialect
        if self.dialect == PLAIN:
            message: Json = {"content": text}
        else:
            if first.usage:
                names = {tool.function.name for tool in request.tools}
                forced = is_forced(request.tool_choice)
                self._parsers[first.choice] = AnswerParser(self.dialect, names, forced)
            parser = self._parsers[first.choice]
            message = self._message(first.choice, parser.add(text, last.finish is not None))
            # OpenAI and vLLM both say "stop" after the call of a named tool.
            named = isinstance(request.tool_choice, NamedTool)
            if last.finish == "stop" and parser.called and not named:
                found["finish_reason"] = "tool_calls"
        if first.usage:
            content = request.echoed() + message.get("content", "")
            message = {"role": "assistant", **message, "content": content}
        if request.stream:
            return found | {"delta": message}
        if not message["content"] and message.keys() & {"reasoning", "tool_calls"}:
            message["content"] = None
        thinking = message.get("reasoning")
        return found | {"message": message | {"reasoning": thinking, "reasoning_content": thinking}}

    def _message(self, choice: int, pieces: Sequence[Piece]) -> Json:
        request, texts, calls = self.request, defaultdict[str, str](str), dict[int, Json]()
        for kind, text in pieces:
            self._calls[choice] += kind == "name"
            index = self._calls[choice] - 1
            if kind in ("content", "reasoning"):
                texts[kind] += text
            elif index and not request.parallel_tool_calls:
                continue
            elif kind == "name":
                head = {"id": _new_call_id(), "type": "function"}
                calls[index] = head | {"function": {"name": text, "arguments": ""}}
            else:
                call = calls.setdefault(index, {"function": {"arguments": ""}})
                call["function"]["arguments"] += text
        message: Json = {"content": texts["content"]} if texts["content"] else {}
        if texts["reasoning"] and request.include_reasoning:
            message["reasoning"] = message["reasoning_content"] = texts["reasoning"]
        if calls:
            numbered = ({"index": index, **call} for index, call in calls.items())
            message["tool_calls"] = list(numbered if request.stream else calls.values())
        return message

    def _logprobs(self, choice: int, scores: Sequence[Scored]) -> Json:
        return logprobs.for_chat(scores, self._spell)


def _new_call_id() -> str:
    characters = string.ascii_letters + string.digits
    return "".join(secrets.choice(characters) for _ in range(CALL_ID_LENGTH))
