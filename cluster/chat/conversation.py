"""Fits a chat to the template of the adapter that answers it, which only a replica has."""

import asyncio
import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from ...models.errors import RequestError
from ...models.tokenizer import Message, Tokenizer
from ...worker.grammar import Thinking
from ...worker.intake import render_chat
from ...worker.job import Chat, Job
from .dialect import BARE, END_THINK, PLAIN, THINK, CallFormat, Dialect, Template, thinking_after
from .tool_grammar import ToolUse, tool_grammar


@dataclass(frozen=True)
class Conversation(Chat):
    tools: ToolUse | None = None
    """None if no call is looked for."""
    documents: tuple[Mapping[str, Any], ...] = ()
    reasoning_effort: str | None = None


class Fitting:
    """One job's way through `Generator.generate`, which calls `adapt` before anything else."""

    def __init__(self) -> None:
        self.dialect = PLAIN

    async def adapt(self, job: Job, tokenizer: Tokenizer) -> Job:
        job = await rendered(job, tokenizer)
        if isinstance(chat := job.prompts[0], Conversation):
            fit = partial(with_dialect, job, chat, chat.text or "", tokenizer)
            job, self.dialect = await asyncio.to_thread(fit) if chat.tools else fit()
        return job


async def rendered(job: Job, tokenizer: Tokenizer) -> Job:
    """Its chat, if it has one, gets its text."""
    if not isinstance(chat := job.prompts[0], Conversation):
        return job
    return replace(job, prompts=(await render_chat(for_template(chat, tokenizer), tokenizer),))


def for_template(chat: Conversation, tokenizer: Tokenizer) -> Conversation:
    """The messages and options as that template reads them."""
    template, options = _template(chat, tokenizer), dict(chat.template_options)
    if chat.documents:
        if not template.reads("documents"):
            raise RequestError("This model's chat template has no documents.", "documents")
        options["documents"] = list(chat.documents)
    if effort := chat.reasoning_effort:
        if effort != "none" and not (template.thinks or template.reads("reasoning_effort")):
            raise RequestError("This model's chat template has no thinking.", "reasoning_effort")
        options = {"enable_thinking": effort != "none", **options, "reasoning_effort": effort}
    messages = chat.messages
    if "developer" not in template.text:
        messages = tuple(
            {**m, "role": "system"} if m["role"] == "developer" else m for m in messages
        )
    if "tool_calls" not in template.text:
        messages = tuple(_calls_as_content(m) if "tool_calls" in m else m for m in messages)
    return replace(chat, messages=messages, template_options=options)


def with_dialect(
    job: Job, chat: Conversation, prompt: str, tokenizer: Tokenizer
) -> tuple[Job, Dialect]:
    """`prompt` is the rendered chat. The job gets the grammar, and shows the dialect's markers."""
    template, grammar = _template(chat, tokenizer), job.grammar
    calls = _call_format(chat.tools, template) if chat.tools else None
    if not (calls or template.thinks):
        return job, PLAIN
    special = _special((THINK, END_THINK, *(calls.markers if calls else ())), tokenizer)
    if chat.tools and calls and (chat.tools.forced or chat.tools.guarded or grammar):
        grammar = tool_grammar(chat.tools, calls, special, grammar)
    options, last = chat.template_options, chat.messages[-1]["content"]
    continued = last if options.get("continue_final_message") and isinstance(last, str) else ""
    thinking = thinking_after(prompt, continued) if template.thinks else "never"
    switched_off = thinking == "maybe" and options.get("enable_thinking") is False
    # A grammar starts at the first new token, and so cannot finish a section that is half done.
    if switched_off or (grammar and continued.strip() and not prompt.rstrip().endswith(THINK)):
        thinking = "never"
    if thinking == "begun" and chat.reasoning_effort == "none":
        raise RequestError("This model's chat template always thinks.", "reasoning_effort")
    if grammar and thinking != "never":
        grammar = replace(grammar, thinking=Thinking(THINK, END_THINK))
    shown = (n for m, n in special.items() if thinking != "never" or m not in (THINK, END_THINK))
    job = replace(job, grammar=grammar, shown_tokens=frozenset(shown))
    return job, Dialect(thinking, calls, constrained=grammar is not None)


def _template(chat: Chat, tokenizer: Tokenizer) -> Template:
    return Template(tokenizer.template(chat.template_options) or "")


def _call_format(use: ToolUse, template: Template) -> CallFormat:
    if (known := template.call_format) or use.forced:
        return known or BARE
    fault = "writes tool calls in an unknown format" if template.reads("tools") else "has no tools"
    raise RequestError(
        f'This model\'s chat template {fault}, so tool_choice cannot be "auto". Require a call, '
        "or use a Hermes, Qwen or Llama 3 template.",
        "tools",
    )


def _special(markers: tuple[str, ...], tokenizer: Tokenizer) -> dict[str, int]:
    ids = {marker: tokenizer.vocabulary.core.token_to_id(marker) for marker in markers}
    return {marker: n for marker, n in ids.items() if n is not None and not tokenizer.decode([n])}


def _calls_as_content(message: Message) -> Message:
    """A template that does not know calls would drop them, and leave their results unexplained."""
    if not isinstance(message["content"], str):
        return message
    calls = (json.dumps(each["function"], ensure_ascii=False) for each in message["tool_calls"])
    return {**message, "content": "\n".join(filter(None, (message["content"], *calls)))}
