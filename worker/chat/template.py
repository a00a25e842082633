"""Renders a chat with its adapter's template. The server and `LLM` both come through here.

A template is untrusted, so it is read and run in a sandbox. Its *outline* lists the variables, keys
and values that its code uses, and so tells what input it supports. Input that it does not support
is rewritten into a form that it does, or else refused. Nothing is dropped silently.
"""

import hashlib
import re
from collections.abc import Sequence
from typing import Any

from ...models.errors import RequestError
from ...models.text.template_process import Outline
from ...models.text.tokenizer import Message, TemplateRefusal, Tokenizer
from ..engine.request import Overloaded
from .contents import render_all_text
from .formats import CALL_ID_LENGTH
from .history import fit_history
from .messages import Chat, normalize
from .thinking import thinking_format

_SHORT_ID = re.compile(rf"[A-Za-z0-9]{{{CALL_ID_LENGTH}}}")


async def render_chat(chat: Chat, tokenizer: Tokenizer, tenant: str) -> tuple[str, Outline]:
    """The chat's prompt, and the outline of the template that wrote it."""
    variables = chat.variables

    async def render(messages: Sequence[Message], **changes: Any) -> str:
        return await tokenizer.render_async(messages, variables | changes, tenant)

    try:
        outline = await tokenizer.outline(variables, tenant)
        _require_abilities(chat, outline)
        if chat.reasoning_effort and (thinking := thinking_format(outline)):
            effort = chat.reasoning_effort
            variables["reasoning_effort"] = dict(thinking.efforts).get(effort, effort)
        given = [normalize(message) for message in chat.messages]
        messages = fit_history(given, variables.get("tools"), outline, tokenizer)
        try:
            return await render_all_text(messages, outline, render), outline
        except TemplateRefusal:
            renamed = [_with_short_ids(message) for message in messages]
            tools = variables.get("tools")
            described = _with_descriptions(tools)
            if renamed == messages and described == tools:
                raise
            variables |= {"tools": described}
            return await render_all_text(renamed, outline, render), outline
    except TimeoutError as cause:  # The sandbox is busy.
        raise Overloaded(str(cause)) from cause


def _require_abilities(chat: Chat, outline: Outline) -> None:
    """Refuse documents and a reasoning effort that the template would ignore."""
    if chat.documents and "documents" not in outline.variables:
        raise RequestError("This model's chat template has no documents.", "documents")
    can_think = thinking_format(outline) or "reasoning_effort" in outline.variables
    if chat.reasoning_effort not in (None, "none") and not can_think:
        raise RequestError("This model's chat template has no thinking.", "reasoning_effort")


def _with_descriptions(tools: Any) -> Any:
    """The tools with an empty description where one is missing, as gpt-oss's template needs."""
    if not isinstance(tools, list):
        return tools
    described = []
    for tool in tools:
        match tool:
            case {"function": dict(function)} if "description" not in function:
                described.append({**tool, "function": {**function, "description": ""}})
            case _:
                described.append(tool)
    return described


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
