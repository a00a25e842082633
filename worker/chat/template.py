"""Fits a chat to its adapter's template, in one way for the server and for `LLM`."""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from ...models.text.template_process import REASONING_FIELDS, Outline
from ...models.text.tokenizer import Message, TemplateRefusal, Tokenizer
from ..engine.request import Overloaded
from ..frontend.job import Chat, Job
from .contents import render_all_text, text_of
from .thinking import END_THINK, THINK, ThinkingStart, thinking_after, thinks

AnyChat = TypeVar("AnyChat", bound=Chat)

CALL_ID_LENGTH = 9
"""Mistral's templates take no id of a tool call but one of so many letters and digits."""
_SHORT_ID = re.compile(rf"[A-Za-z0-9]{{{CALL_ID_LENGTH}}}")


async def outline_for(chat: Chat, tokenizer: Tokenizer, tenant: str) -> Outline:
    """The outline of the template that renders this chat."""
    try:
        return await tokenizer.outline(chat.template_options, tenant)
    except TimeoutError as cause:
        raise Overloaded(str(cause)) from cause


async def render_chat(chat: AnyChat, tokenizer: Tokenizer, tenant: str) -> AnyChat:
    """The chat with its text. What the template cannot take is given in a form that it can."""

    async def render(messages: Sequence[Message], **options: Any) -> str:
        options = {**chat.template_options, **options}
        try:
            return await tokenizer.render_async(messages, options, tenant)
        except TimeoutError as cause:
            raise Overloaded(str(cause)) from cause

    template, messages = await outline_for(chat, tokenizer, tenant), list(chat.messages)
    if "developer" not in template.values:
        messages = [{**m, "role": "system"} if m["role"] == "developer" else m for m in messages]
    if "tool_calls" not in template.keys:
        messages = list(map(_calls_as_content, messages))
    try:
        text = await render_all_text(messages, template, render)
    except TemplateRefusal:
        renamed = list(map(_with_short_ids, messages))
        if renamed == messages:
            raise
        text = await render_all_text(renamed, template, render)
    return replace(chat, text=text)


def for_answer(job: Job, chat: Chat, template: Outline, tokenizer: Tokenizer) -> Job:
    """The job with all that its rendered chat says about how the answer starts."""
    prompt, options = chat.text or "", chat.template_options
    field, continued = options.get("continue_final_message"), ""
    if field:
        continued = THINK if field in REASONING_FIELDS else text_of(chat.messages[-1])
    thinking: ThinkingStart = thinking_after(prompt, continued) if thinks(template) else "never"
    if thinking == "maybe" and options.get("enable_thinking") is False:
        thinking = "never"
    markers = () if thinking == "never" else (THINK, END_THINK)
    return replace(
        job,
        thinking=thinking,
        shown_tokens=frozenset(special_ids(markers, tokenizer).values()),
        decoded_alone=not (continued or job.grammar),  # Either may need a space at the start.
    )


def special_ids(markers: Iterable[str], tokenizer: Tokenizer) -> dict[str, int]:
    """The ids of those markers that are special tokens."""
    ids = {marker: tokenizer.vocabulary.core.token_to_id(marker) for marker in markers}
    return {marker: n for marker, n in ids.items() if n is not None and not tokenizer.decode([n])}


def _calls(message: Message) -> list[Mapping[str, Any]]:
    return list(message.get("tool_calls") or ())


def _calls_as_content(message: Message) -> Message:
    """A template that does not know calls would drop them, and leave their results unexplained."""
    if not (calls := _calls(message)):
        return message
    functions = (call.get("function", call) for call in calls)
    text = "\n".join(json.dumps(each, ensure_ascii=False, default=str) for each in functions)
    content = message.get("content")
    if isinstance(content, list | tuple):
        return {**message, "content": [*content, {"type": "text", "text": text}]}
    return {**message, "content": f"{content}\n{text}" if content else text}


def _with_short_ids(message: Message) -> Message:
    """The message with ids that Mistral's templates take. A call and its result keep one id."""
    changed = dict(message)
    if calls := _calls(message):
        changed["tool_calls"] = [{**call, "id": _short_id(call.get("id"))} for call in calls]
    if "tool_call_id" in message:
        changed["tool_call_id"] = _short_id(message["tool_call_id"])
    return changed


def _short_id(given: Any) -> str:
    if isinstance(given, str) and _SHORT_ID.fullmatch(given):
        return given
    return hashlib.sha256(ascii(given).encode()).hexdigest()[:CALL_ID_LENGTH]
