"""Turns deltas into OpenAI's replies to completion and chat requests.

A stream's chunks join to exactly the unstreamed reply. A chat's stream has one chunk for each
token, even while its text is held back, so a long tool call does not look like a dead connection.

Nearly all chunks of a choice differ only in their text. They are written from a template, which is
cut from a chunk that was encoded in full, so the bytes are the same either way.
"""

import time
import uuid
from abc import abstractmethod
from collections import Counter, defaultdict
from collections.abc import Sequence
from json.encoder import encode_basestring_ascii
from typing import ClassVar, TypeVar

from fastapi.sse import format_sse_event

from ....worker.chat.calls import CallDelta
from ....worker.frontend.delta import Delta, Scored
from ...metrics.request_log import RequestRecord
from ..errors import Error, Failure, error_body
from ..shapes import Shape, to_json
from ..translator import StreamTranslator
from . import logprobs, shapes
from .requests import ChatRequest, CompletionRequest, GenerationRequest
from .tools import NamedTool

R = TypeVar("R", bound=GenerationRequest)

_DONE = format_sse_event(data_str="[DONE]")
_NOTE = (
    "The reply. With `stream`, each event's data is a `{}` or an `Error`, and the last is `[DONE]`."
)


def _frame(event: Shape) -> bytes:
    return format_sse_event(data_str=to_json(event))


def usage(record: RequestRecord) -> shapes.Usage:
    return {
        "prompt_tokens": record.prompt_tokens,
        "completion_tokens": record.completion_tokens,
        "total_tokens": record.prompt_tokens + record.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": record.cached_tokens},
    }


class _OpenAITranslator(StreamTranslator[R]):
    """What completions and chats have in common: ids, usage, errors and the end of a stream."""

    id_prefix: ClassVar[str]
    text_key: ClassVar[str]
    """The key of the answer's text in a chunk."""

    def __init__(self, body: R, record: RequestRecord) -> None:
        super().__init__(body, record)
        self.id = f"{self.id_prefix}-{body.request_id or uuid.uuid4().hex}"
        self._spell = logprobs.as_id if body.return_tokens_as_token_ids else logprobs.as_text
        self._created = int(time.time())
        self._templates: dict[int, tuple[bytes, bytes]] = {}
        """For each choice, the bytes of a plain delta's event before and after its text."""
        self._has_templates = not (
            body.return_token_ids or body.stream_options.continuous_usage_stats
        )

    @abstractmethod
    def _full_frames(self, delta: Delta) -> bytes:
        """The events for any delta, encoded in full."""

    @abstractmethod
    def _empty_chunk(self) -> shapes.Generation:
        """A chunk with no choices."""

    def frames(self, delta: Delta) -> bytes:
        if not (self._has_templates and delta.text and delta.is_plain):
            return self._full_frames(delta)
        before, after = self._templates.get(delta.choice) or self._make_template(delta.choice)
        return before + encode_basestring_ascii(delta.text).encode() + after

    def _make_template(self, choice: int) -> tuple[bytes, bytes]:
        # A caller's own strings cannot hold this key, since their quotes are escaped.
        key = f'"{self.text_key}":'.encode()
        before, after = self._full_frames(Delta(choice, "x")).split(key + b'"x"')
        self._templates[choice] = before + key, after
        return self._templates[choice]

    def closing_frames(self) -> bytes:
        if not self.body.stream_options.include_usage:
            return _DONE
        chunk = self._empty_chunk()
        chunk["usage"] = usage(self.record)
        return _frame(chunk) + _DONE

    def error_frames(self, failure: Failure) -> bytes:
        return _frame(error_body(failure)) + _DONE

    @staticmethod
    def error_body(failure: Failure) -> Error:
        return error_body(failure)

    def _chunk_frame(self, chunk: shapes.Generation) -> bytes:
        """A chunk as an event, with the usage that `stream_options` asks for."""
        options = self.body.stream_options
        if options.include_usage:
            chunk["usage"] = usage(self.record) if options.continuous_usage_stats else None
        return _frame(chunk)

    def _add_token_ids(self, choice: shapes.Choice, deltas: Sequence[Delta]) -> None:
        """Add the ids of those deltas' tokens and of their prompt, if the caller asked for them."""
        if self.body.return_token_ids:
            choice["token_ids"] = [delta.token for delta in deltas if delta.token is not None]
            if prompt := deltas[0].usage:
                choice["prompt_token_ids"] = list(prompt.prompt_ids)


class CompletionTranslator(_OpenAITranslator[CompletionRequest]):
    """Writes the reply of `/v1/completions`."""

    body_type = CompletionRequest
    reply_shape = event_shape = shapes.Completion
    reply_note = _NOTE.format(shapes.Completion.__name__)
    id_prefix = "cmpl"
    text_key = "text"

    def __init__(self, body: CompletionRequest, record: RequestRecord) -> None:
        super().__init__(body, record)
        self._characters = Counter[int]()
        """For each choice, the `text_offset` of the next token in its logprobs, in characters."""

    def whole(self, deltas: Sequence[Delta]) -> shapes.Completion:
        reply = self._empty_chunk()
        reply["choices"] = list(map(self._completion_choice, _by_choice(deltas)))
        reply["usage"] = usage(self.record)
        return reply

    def _full_frames(self, delta: Delta) -> bytes:
        says_something = delta.text or delta.scores or delta.finish or delta.usage
        if not (says_something or self.body.return_token_ids):
            return b""
        chunk = self._empty_chunk()
        chunk["choices"].append(self._completion_choice([delta]))
        return self._chunk_frame(chunk)

    def _empty_chunk(self) -> shapes.Completion:
        return {
            "id": self.id,
            "created": self._created,
            "model": self.body.model,
            "object": "text_completion",
            "choices": [],
        }

    def _completion_choice(self, deltas: Sequence[Delta]) -> shapes.CompletionChoice:
        """Build one entry of `choices`, from all of a choice's deltas or, in a stream, from one."""
        first, last, scores = deltas[0], deltas[-1], _scores(deltas)
        choice: shapes.CompletionChoice = {
            "index": first.choice,
            "text": "".join([delta.text for delta in deltas]),
            "logprobs": self._logprobs(first.choice, scores) if scores else None,
            "finish_reason": last.finish,
            "stop_reason": last.stop_reason,
        }
        self._add_token_ids(choice, deltas)
        if first.prompt_scores:
            choice["prompt_logprobs"] = logprobs.for_prompt(first.prompt_scores)
        return choice

    def _logprobs(self, choice: int, scores: Sequence[Scored]) -> shapes.CompletionLogprobs:
        offsets = []
        for score in scores:
            offsets.append(self._characters[choice])
            # UTF-8's continuation bytes start no character.
            self._characters[choice] += sum(1 for byte in score.chosen.token if byte & 0xC0 != 0x80)
        return logprobs.for_completion(scores, self._spell, offsets)


class ChatTranslator(_OpenAITranslator[ChatRequest]):
    """Writes the reply of `/v1/chat/completions`."""

    body_type = ChatRequest
    reply_shape = shapes.ChatCompletion
    event_shape = shapes.ChatChunk
    reply_note = _NOTE.format(shapes.ChatChunk.__name__)
    id_prefix = "chatcmpl"
    text_key = "content"

    def whole(self, deltas: Sequence[Delta]) -> shapes.ChatCompletion:
        reply: shapes.ChatCompletion = {
            "id": self.id,
            "created": self._created,
            "model": self.body.model,
            "object": "chat.completion",
            "choices": list(map(self._whole_choice, _by_choice(deltas))),
            "usage": usage(self.record),
        }
        self._add_prompt(reply, deltas[0])
        return reply

    def _full_frames(self, delta: Delta) -> bytes:
        choice: shapes.ChatChunkChoice = {
            "index": delta.choice,
            "delta": self._message_delta(delta),
            "logprobs": logprobs.for_chat(delta.scores, self._spell) if delta.scores else None,
            "finish_reason": self._finish_reason(delta),
            "stop_reason": delta.stop_reason,
        }
        self._add_token_ids(choice, [delta])
        chunk = self._empty_chunk()
        chunk["choices"].append(choice)
        if delta.usage:
            self._add_prompt(chunk, delta)
        return self._chunk_frame(chunk)

    def _empty_chunk(self) -> shapes.ChatChunk:
        return {
            "id": self.id,
            "created": self._created,
            "model": self.body.model,
            "object": "chat.completion.chunk",
            "choices": [],
        }

    def _whole_choice(self, deltas: Sequence[Delta]) -> shapes.ChatChoice:
        last, scores = deltas[-1], _scores(deltas)
        choice: shapes.ChatChoice = {
            "index": last.choice,
            "message": self._message(deltas),
            "logprobs": logprobs.for_chat(scores, self._spell) if scores else None,
            "finish_reason": self._finish_reason(last),
            "stop_reason": last.stop_reason,
        }
        self._add_token_ids(choice, deltas)
        return choice

    def _finish_reason(self, delta: Delta) -> shapes.FinishReason | None:
        if delta.finish == "stop" and delta.called:
            # OpenAI and vLLM both say "stop" after the call of a named tool.
            return "stop" if isinstance(self.body.tool_choice, NamedTool) else "tool_calls"
        return delta.finish

    def _message(self, deltas: Sequence[Delta]) -> shapes.Answer:
        """One choice's whole message. Its content is null if it has only thinking or calls."""
        content = self.body.echoed() + "".join([delta.text for delta in deltas])
        reasoning = None
        if self.body.include_reasoning:
            reasoning = "".join([delta.reasoning for delta in deltas]) or None
        calls = _whole_calls(deltas)
        message: shapes.Answer = {
            "role": "assistant",
            "content": None if not content and (reasoning or calls) else content,
            "reasoning": reasoning,
            "reasoning_content": reasoning,
        }
        if calls:
            message["tool_calls"] = calls
        return message

    def _message_delta(self, delta: Delta) -> shapes.Answer:
        """The `delta` field of a chat chunk. If the delta adds nothing, `content` is ""."""
        message: shapes.Answer = {}
        if delta.reasoning and self.body.include_reasoning:
            message["reasoning"] = message["reasoning_content"] = delta.reasoning
        if delta.calls:
            message["tool_calls"] = [{"index": call.number, **_call(call)} for call in delta.calls]
        if delta.usage:
            return {"role": "assistant", **message, "content": self.body.echoed() + delta.text}
        if delta.text or not message:
            message["content"] = delta.text
        return message

    def _add_prompt(self, reply: shapes.ChatGeneration, first: Delta) -> None:
        """Add the prompt's token ids and logprobs to a reply, if the caller asked for them.

        `first` is a choice's first delta, which carries both.
        """
        if first.usage and self.body.return_token_ids:
            reply["prompt_token_ids"] = list(first.usage.prompt_ids)
        if first.prompt_scores:
            reply["prompt_logprobs"] = logprobs.for_prompt(first.prompt_scores)


def _by_choice(deltas: Sequence[Delta]) -> list[list[Delta]]:
    """Each choice's deltas, in the order of the choices."""
    grouped: defaultdict[int, list[Delta]] = defaultdict(list)
    for delta in deltas:
        grouped[delta.choice].append(delta)
    return [grouped[index] for index in sorted(grouped)]


def _scores(deltas: Sequence[Delta]) -> list[Scored]:
    return [score for delta in deltas for score in delta.scores]


def _call(call: CallDelta) -> shapes.Call:
    if not call.name:
        return {"function": {"arguments": call.arguments}}
    function: shapes.CalledFunction = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}


def _whole_calls(deltas: Sequence[Delta]) -> list[shapes.Call]:
    """One choice's calls, each with all the pieces of its arguments."""
    pieces: defaultdict[int, list[CallDelta]] = defaultdict(list)
    for delta in deltas:
        for call in delta.calls:
            pieces[call.number].append(call)
    return [
        _call(call[0]._replace(arguments="".join(piece.arguments for piece in call)))
        for call in pieces.values()
    ]
