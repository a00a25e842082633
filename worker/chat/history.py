"""Fits a chat's tools, earlier calls and earlier thinking to what its template expects.

A reply that is sent back as it came must render with all its calls and their results, and must
leave the model's turn open.
"""

import hashlib
import json
import re
from collections.abc import Sequence
from datetime import date
from typing import Any

from ...models.errors import RequestError
from ...models.text.template_process import REASONING_FIELDS, Outline
from ...models.text.tokenizer import Message, Tokenizer
from . import formats, thinking
from .contents import text_of
from .formats import (
    CALL_ID_LENGTH,
    NAME,
    CallFormat,
    call_format,
    has_plugin_roles,
    takes_functions,
)
from .thinking import thinking_format

_PLUGIN = " name=<|plugin|>"
"""What InternLM2 adds to the role of a message with tools, or with a tool's result."""
_SHORT_ID = re.compile(rf"[A-Za-z0-9]{{{CALL_ID_LENGTH}}}")


def fit_history(
    messages: Sequence[Message], tools: Any, outline: Outline, tokenizer: Tokenizer
) -> list[Message]:
    """Rewrite what the template does not know in normalized messages. `tools` are the chat's."""
    fitted = list(messages)
    if "developer" not in outline.values:
        fitted = [_with_role(message, "developer", "system") for message in fitted]
    if any("tool_calls" in message for message in fitted):
        form = call_format(outline, tokenizer)
        # DeepSeek's templates drop the calls of a message whose content is a text, even if empty.
        if "tool_calls" not in outline.keys or form == formats.DEEPSEEK:
            fitted = [_calls_as_content(message, form) for message in fitted]
        elif form == formats.GEMMA:
            fitted = _with_open_turn(fitted)
        elif thinking_format(outline) == thinking.HARMONY:
            # Its template shows a call's text or thinking as thinking, and refuses both together.
            fitted = [_text_as_thinking(one) if _thought_of(one) else one for one in fitted]
            fitted = _one_call_each(fitted)
    if "thinking" in outline.values and thinking_format(outline) == thinking.MISTRAL:
        fitted = [_thinking_as_part(message) for message in fitted]
    if has_plugin_roles(outline, tokenizer):
        fitted = [_with_role(message, "tool", f"environment{_PLUGIN}") for message in fitted]
        if tools:
            listed = {"role": f"system{_PLUGIN}", "content": _functions(tools)}
            fitted.insert(1 if fitted[0]["role"] == "system" else 0, listed)
    elif tools and "tools" in outline.keys and "tools" not in outline.variables:
        if fitted[0]["role"] != "system":
            fitted.insert(0, {"role": "system", "content": ""})
        fitted[0] = {"tools": _functions(tools), **fitted[0]}
    return fitted


def extra_variables(tools: Any, outline: Outline) -> dict[str, str]:
    """The variables that a template needs beside those that transformers gives it."""
    if not takes_functions(outline):
        return {}
    return {"functions": _functions(tools or []), "datetime": date.today().isoformat()}


def other_histories(messages: list[Message]) -> list[list[Message]]:
    """Other ways to give the earlier calls, for a template that has refused the messages.

    Llama's templates want one call in a message, and Functionary's want the arguments as text. No
    outline shows these wishes.
    """
    changed = _one_call_each(messages), [_arguments_as_text(message) for message in messages]
    return [history for history in changed if history != messages]


def _with_role(message: Message, old: str, new: str) -> Message:
    return {**message, "role": new} if message["role"] == old else message


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _functions(tools: Any) -> str:
    """The tools' definitions as a JSON list, for a template that takes them as a message's text."""
    if not (isinstance(tools, list | tuple) and all(isinstance(tool, dict) for tool in tools)):
        raise RequestError("tools must be a list of objects.", "tools")
    return _json([tool.get("function", tool) for tool in tools])


def _calls_as_content(message: Message, form: CallFormat | None) -> Message:
    """The message with its tool calls appended to its content.

    If the calls were dropped, the tool results that follow would be unexplained. They are written
    as the model writes them if that is JSON with markers, and else as bare JSON.
    """
    if "tool_calls" not in message:
        return message
    functions = [call.get("function", call) for call in message["tool_calls"]]
    if form and (form.is_object or form == formats.DEEPSEEK) and form != formats.LLAMA:
        calls = [
            form.heads[0].replace(NAME, _json(str(call.get("name")))[1:-1])
            + _json(call.get("arguments", {}))
            + form.tails[0]
            for call in functions
        ]
        listed = calls if form.separator is None else [form.separator.join(calls)]
        text = "\n".join(f"{form.opener}{block}{form.closer}" for block in listed)
    else:
        text = "\n".join(map(_json, functions))
    content = message["content"]
    rest = {name: value for name, value in message.items() if name != "tool_calls"}
    if isinstance(content, list | tuple):
        return {**rest, "content": [*content, {"type": "text", "text": text}]}
    return {**rest, "content": f"{content}\n{text}" if content else text}


def _thought_of(message: Message) -> Any:
    return next((message[name] for name in REASONING_FIELDS if message.get(name)), None)


def _without_thought(message: Message) -> dict[str, Any]:
    return {name: value for name, value in message.items() if name not in REASONING_FIELDS}


def _text_as_thinking(message: Message) -> Message:
    """The message with any text beside its calls added to its thinking."""
    if not ("tool_calls" in message and message["content"]):
        return message
    texts = _thought_of(message), text_of(message)
    both = "\n".join(str(text) for text in texts if text and str(text).strip())
    return {**_without_thought(message), "content": "", "reasoning": both}


def _with_open_turn(messages: list[Message]) -> list[Message]:
    """Move the text beside calls into the thinking, in a last turn that waits to be continued.

    Gemma's template writes such a text after the calls' results, ends the turn, and opens no other.
    Only the thinking stands before the calls. Earlier turns lose theirs, so they keep their text.
    """
    if messages[-1]["role"] != "tool":
        return messages
    users = [index for index, message in enumerate(messages) if message["role"] == "user"]
    start = max(users, default=0)
    return [*messages[:start], *map(_text_as_thinking, messages[start:])]


def _one_call_each(messages: list[Message]) -> list[Message]:
    """Split each message with several calls, and put each call's result right after it.

    gpt-oss's template shows only a message's first call, and takes a result to be the last call's.
    Llama's refuses the message.
    """
    split, index = [], 0
    while index < len(messages):
        message, index = messages[index], index + 1
        calls = message.get("tool_calls", ())
        if len(calls) < 2:
            split.append(message)
            continue
        results = []
        while index < len(messages) and messages[index]["role"] == "tool":
            results.append(messages[index])
            index += 1
        places = {str(call.get("id")): place for place, call in enumerate(calls)}
        if len(places) == len(calls):  # Otherwise the ids tell nothing, and the order must do.
            results.sort(key=lambda one: places.get(str(one.get("tool_call_id")), len(calls)))
        for place, call in enumerate(calls):
            fields = {"role": message["role"], "content": ""} if place else message
            split += [{**fields, "tool_calls": [call]}, *results[place : place + 1]]
        split += results[len(calls) :]
    return split


def _arguments_as_text(message: Message) -> Message:
    """The message with its calls' arguments as JSON text, as OpenAI's API has them."""
    if "tool_calls" not in message:
        return message
    calls = []
    for call in message["tool_calls"]:
        match call:
            case {"function": {"arguments": arguments} as function}:
                calls.append({**call, "function": {**function, "arguments": _json(arguments)}})
            case _:
                calls.append(call)
    return {**message, "tool_calls": calls}


def with_short_ids(message: Message) -> Message:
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


def _thinking_as_part(message: Message) -> Message:
    """The message with its thinking as its content's first part, as Mistral's template wants."""
    thought, parts = _thought_of(message), message["content"]
    if message["role"] != "assistant" or not thought:
        return message
    if isinstance(parts, str):
        parts = [{"type": "text", "text": parts}] if parts else []
    thinking_part = {"type": "thinking", "thinking": thought}
    return {**_without_thought(message), "content": [thinking_part, *parts]}
