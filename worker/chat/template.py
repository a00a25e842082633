"""Renders a chat with its adapter's template. The server and `LLM` both come through here.

A template is untrusted, so it is read and run in a sandbox. Its *outline* lists the variables, keys
and values that its code uses, and so tells what input it supports. Input that it does not support
is rewritten into a form that it does, or else refused. Nothing is dropped silently.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from ...models.errors import RequestError
from ...models.text.template_process import Outline
from ...models.text.tokenizer import Message, TemplateRefusal, Tokenizer
from ..engine.request import Overloaded
from .contents import render_all_text
from .history import extra_variables, fit_history, other_histories, with_short_ids
from .messages import Chat, normalize
from .thinking import thinking_format


async def render_chat(chat: Chat, tokenizer: Tokenizer, tenant: str) -> tuple[str, Outline]:
    """The chat's prompt, and the outline of the template that wrote it."""
    variables = chat.variables

    async def render(messages: Sequence[Message], **changes: Any) -> str:
        return await tokenizer.render_async(messages, variables | changes, tenant)

    with overloaded_on_timeout():
        outline = await tokenizer.outline(variables, tenant)
        _require_abilities(chat, outline)
        if chat.reasoning_effort and (thinking := thinking_format(outline)):
            effort = chat.reasoning_effort
            variables["reasoning_effort"] = dict(thinking.efforts).get(effort, effort)
        tools = variables.get("tools")
        variables = extra_variables(tools, outline) | variables
        given = [normalize(message) for message in chat.messages]
        messages = fit_history(given, tools, outline, tokenizer)
        try:
            return await render_all_text(messages, outline, render), outline
        except TemplateRefusal:  # The chat is changed further only for a template that needs it.
            completed = _with_all_fields(tools)
            renamed = [with_short_ids(message) for message in messages]
            if renamed == messages and completed == tools and not other_histories(messages):
                raise
        variables["tools"] = completed
        try:
            return await render_all_text(renamed, outline, render), outline
        except TemplateRefusal:
            for history in other_histories(renamed):
                with suppress(TemplateRefusal):
                    return await render_all_text(history, outline, render), outline
            raise


@contextmanager
def overloaded_on_timeout() -> Iterator[None]:
    """Raise Overloaded if a chat that is rendered within has waited too long for its turn."""
    try:
        yield
    except TimeoutError as cause:
        raise Overloaded(str(cause)) from cause


def _require_abilities(chat: Chat, outline: Outline) -> None:
    """Refuse documents and a reasoning effort that the template would ignore."""
    if chat.documents and "documents" not in outline.variables:
        raise RequestError("This model's chat template has no documents.", "documents")
    can_think = thinking_format(outline) or "reasoning_effort" in outline.variables
    if chat.reasoning_effort not in (None, "none") and not can_think:
        raise RequestError("This model's chat template has no thinking.", "reasoning_effort")


def _with_all_fields(tools: Any) -> Any:
    """The tools with an empty description and parameters where those are missing.

    OpenAI's API may leave them out, but gpt-oss's template needs the one and Hermes's the other.
    """
    if not isinstance(tools, list):
        return tools
    empty = {"description": "", "parameters": {"type": "object", "properties": {}}}
    completed = []
    for tool in tools:
        match tool:
            case {"function": dict(function)}:
                missing = {name: value for name, value in empty.items() if not function.get(name)}
                completed.append({**tool, "function": function | missing})
            case _:
                completed.append(tool)
    return completed
