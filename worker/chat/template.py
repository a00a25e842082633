"""Renders a chat with its adapter's template. The server and `LLM` both come through here.

A template is untrusted, so it is read and run in a sandbox. Its *outline* lists the variables, keys
and values that its code uses, and so tells what input it supports. Input that it does not support
is rewritten into a form that it does, or else refused. Nothing is dropped silently.
"""

import hashlib
import json
import re
from collections.abc import Sequence
from typing import Any

from ...models.errors import RequestError
from ...models.text.template_process import Outline
from ...models.text.tokenizer import Message, TemplateRefusal, Tokenizer
from ..engine.request import Overloaded
from .contents import render_all_text
from .messages import Chat, normalize
from .thinking import thinks

CALL_ID_LENGTH = 9
"""The length of a tool call's id. Mistral's templates take only nine letters and digits."""
_SHORT_ID = re.compile(rf"[A-Za-z0-9]{{{CALL_ID_LENGTH}}}")


async def render_chat(chat: Chat, tokenizer: Tokenizer, tenant: str) -> tuple[str, Outline]:
    """The chat's prompt, and the outline of the template that wrote it."""
    variables = chat.variables

    async def render(messages: Sequence[Message], **changes: Any) -> str:
        return await tokenizer.render_async(messages, variables | changes, tenant)

    try:
        outline = await tokenizer.outline(variables, tenant)
        _require_abilities(chat, outline)
        messages = [_for_template(normalize(message), outline) for message in chat.messages]
        try:
            return await render_all_text(messages, outline, render), outline
        except TemplateRefusal:
            renamed = [_with_short_ids(message) for message in messages]
            if renamed == messages:
                raise
            return await render_all_text(renamed, outline, render), outline
    except TimeoutError as cause:  # The sandbox is busy.
        raise Overloaded(str(cause)) from cause


def _require_abilities(chat: Chat, outline: Outline) -> None:
    """Refuse documents and a reasoning effort that the template would ignore."""
    if chat.documents and "documents" not in outline.variables:
        raise RequestError("This model's chat template has no documents.", "documents")
    can_think = thinks(outline) or "reasoning_effort" in outline.variables
    if chat.reasoning_effort not in (None, "none") and not can_think:
        raise RequestError("This model's chat template has no thinking.", "reasoning_effort")


def _for_template(message: Message, outline: Outline) -> Message:
    """Rewrite a `developer` role or tool calls in a message, if the template does not know them."""
    if message["role"] == "developer" and "developer" not in outline.values:
        message = {**message, "role": "system"}
    if "tool_calls" in message and "tool_calls" not in outline.keys:
        message = _calls_as_content(message)
    return message


def _calls_as_content(message: Message) -> Message:
    """The message with its tool calls appended to its content as JSON text.

    If the calls were dropped, the tool results that follow would be unexplained.
    """
    functions = (call.get("function", call) for call in message["tool_calls"])
    text = "\n".join(json.dumps(call, ensure_ascii=False, default=str) for call in functions)
    content = message["content"]
    if isinstance(content, list | tuple):
        return {**message, "content": [*content, {"type": "text", "text": text}]}
    return {**message, "content": f"{content}\n{text}" if content else text}


def _with_short_ids(message: Message) -> Message:
    """The message with tool call ids that Mistral's templates accept.

    A call and its result still have the same id.
    """
    changed = dict(message)
    if "tool_calls" in message:
        calls = message["tool_calls"]
        changed["tool_calls"] = [{**call, "id": _short_id(call.get("id"))} for call in calls]
    if "tool_call_id" in message:
        changed["tool_call_id"] = _short_id(message["tool_call_id"])
    return changed


def _short_id(given: Any) -> str:
    if isinstance(given, str) and _SHORT_ID.fullmatch(given):
        return given
    return hashlib.sha256(ascii(given).encode()).hexdigest()[:CALL_ID_LENGTH]
