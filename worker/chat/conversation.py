"""Adds tools, documents and reasoning effort to a chat, on the replica that has its template."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from ...models.errors import RequestError
from ...models.text.template_process import Outline
from ...models.text.tokenizer import Tokenizer
from ..frontend.job import Chat, Job
from ..structured.grammar import Thinking
from .formats import BARE, PLAIN, CallFormat, Dialect, call_format
from .template import for_answer, outline_for, render_chat, special_ids
from .thinking import END_THINK, THINK, thinks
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
            template = await outline_for(chat, tokenizer, job.tenant)
            fit = partial(with_dialect, job, chat, template, tokenizer)
            job, self.dialect = await asyncio.to_thread(fit) if chat.tools else fit()
        return job


async def rendered(job: Job, tokenizer: Tokenizer) -> Job:
    """The job with the text of its chat, if it has one."""
    if not isinstance(chat := job.prompts[0], Conversation):
        return job
    chat = _with_options(chat, await outline_for(chat, tokenizer, job.tenant))
    return replace(job, prompts=(await render_chat(chat, tokenizer, job.tenant),))


def _with_options(chat: Conversation, template: Outline) -> Conversation:
    options = dict(chat.template_options)
    if chat.documents:
        if "documents" not in template.variables:
            raise RequestError("This model's chat template has no documents.", "documents")
        options["documents"] = list(chat.documents)
    if effort := chat.reasoning_effort:
        if effort != "none" and not (thinks(template) or "reasoning_effort" in template.variables):
            raise RequestError("This model's chat template has no thinking.", "reasoning_effort")
        options = {"enable_thinking": effort != "none", **options, "reasoning_effort": effort}
    return replace(chat, template_options=options)


def with_dialect(
    job: Job, chat: Conversation, template: Outline, tokenizer: Tokenizer
) -> tuple[Job, Dialect]:
    """The job with its grammar and the markers to show, and the dialect of its rendered chat."""
    job = for_answer(job, chat, template, tokenizer)
    grammar, thinking, shown = job.grammar, job.thinking, job.shown_tokens
    calls = _call_format(chat.tools, template) if chat.tools else None
    special = special_ids(calls.markers if calls else (), tokenizer)
    if chat.tools and calls and (chat.tools.forced or chat.tools.guarded or grammar):
        grammar = tool_grammar(chat.tools, calls, special, grammar)
    # A grammar starts at the first new token, and so cannot finish a section that is half done.
    if grammar and thinking == "begun" and not (chat.text or "").rstrip().endswith(THINK):
        thinking, shown = "never", frozenset()
    if thinking == "begun" and chat.reasoning_effort == "none":
        raise RequestError("This model's chat template always thinks.", "reasoning_effort")
    if grammar and thinking != "never":
        grammar = replace(grammar, thinking=Thinking(THINK, END_THINK))
    job = replace(
        job, grammar=grammar, thinking=thinking, shown_tokens=shown.union(special.values())
    )
    if not calls and thinking == "never":
        return job, PLAIN
    return job, Dialect(thinking, calls, constrained=grammar is not None)


def _call_format(use: ToolUse, template: Outline) -> CallFormat:
    if (known := call_format(template)) or use.forced:
        return known or BARE
    has_tools = "tools" in template.variables
    fault = "writes tool calls in an unknown format" if has_tools else "has no tools"
    raise RequestError(
        f'This model\'s chat template {fault}, so tool_choice cannot be "auto". Require a call, '
        "or use a Hermes, Qwen or Llama 3 template.",
        "tools",
    )
