"""Works out from a rendered chat how its answer marks thinking and tool calls, and its grammar."""

from dataclasses import dataclass

from ...models.errors import RequestError
from ...models.text.template_process import REASONING_FIELDS, Outline
from ...models.text.tokenizer import Tokenizer
from ..structured.grammar import Grammar
from .answer_grammar import AnswerGrammar
from .contents import text_of
from .formats import BARE, HARMONY, CallFormat, call_format, has_plugin_roles, takes_tools
from .markers import Marks, marks_for, token_ids
from .messages import Chat, ToolUse
from .thinking import ThinkingFormat, ThinkingStart, thinking_after, thinking_format

_NO_MARKS = Marks({})


@dataclass(frozen=True)
class AnswerFormat:
    """How a job's answers are constrained, decoded and parsed.

    The defaults suit a plain completion, which has no chat template.
    """

    grammar: Grammar | None = None
    """The caller's own grammar, with room added for thinking and for tool calls."""
    thinking: ThinkingFormat | None = None
    """How the model marks its thinking, unless the answer is known to have no such markers."""
    start: ThinkingStart = "maybe"
    tools: ToolUse | None = None
    calls: CallFormat | None = None
    """How the model writes a call of one of `tools`."""
    marks: Marks = _NO_MARKS
    """What stands for special tokens in `thinking`, in `calls`, and in the parser's text."""
    end_ids: frozenset[int] = frozenset()
    """Tokens that end an answer of this format, which a model's files do not always list."""
    decoded_alone: bool = False
    """Whether the answer is detokenized by itself, and not as a continuation of the prompt."""


def answer_format(
    chat: Chat, prompt: str, outline: Outline, tokenizer: Tokenizer, grammar: Grammar | None
) -> AnswerFormat:
    """Work out the format of the answer to a chat.

    `prompt` is the rendered chat, and `outline` describes the template that rendered it. `grammar`
    is the structured output that the caller asked for.
    """
    thinking, tools = thinking_format(outline), chat.tools
    continued = _continued_text(chat, thinking)
    is_bound = bool(grammar or (tools and (tools.forced or tools.guarded)))
    calls = _call_format(tools, thinking, outline, tokenizer) if tools else None
    if calls and calls.closer and is_bound:  # A grammar checks only calls with all their markers.
        calls = calls._replace(other_openers=(), may_be_bare=False)

    start = thinking_after(thinking, prompt, continued) if thinking else "never"
    may_think = chat.variables.get("enable_thinking") is not False
    channels = thinking.channels if thinking else None
    cannot_skip = start == "begun" or (channels and start == "maybe" and not is_bound)
    if cannot_skip and chat.reasoning_effort == "none":
        raise RequestError("This model's chat template always thinks.", "reasoning_effort")
    if thinking and not channels:
        may_mark = may_think or (thinking.marks_empty and not is_bound)
        if start == "never" or (start == "maybe" and not may_mark):
            thinking = None

    marks = marks_for((thinking, calls), tokenizer)
    whole = grammar
    if is_bound and (thinking or tools):
        opening = token_ids([thinking.opening] if thinking else [], tokenizer)
        rules = AnswerGrammar(thinking, marks.special, opening)
        whole = rules.build(start, may_think, tools, calls, grammar)
    ends = [token for form in (channels, calls) if form for token in form.end_tokens]
    return AnswerFormat(
        whole,
        marks.apply(thinking),
        start,
        tools,
        marks.apply(calls),
        marks,
        frozenset(token_ids(ends, tokenizer).values()),
        # A continued or constrained answer may need the space at its start.
        decoded_alone=not (continued or grammar),
    )


def _continued_text(chat: Chat, thinking: ThinkingFormat | None) -> str:
    """The start of the answer that `continue_final_message` has put into the prompt, if any."""
    field = chat.template_options.get("continue_final_message")
    if not field:
        return ""
    if field in REASONING_FIELDS:
        return thinking.opening if thinking else chat.messages[-1].get(field, "")
    return text_of(chat.messages[-1])


def _call_format(
    tools: ToolUse, thinking: ThinkingFormat | None, outline: Outline, tokenizer: Tokenizer
) -> CallFormat:
    """The format in which the template writes tool calls.

    Raises RequestError if the format is unknown, or if the model does not see the tools among which
    it is to choose. A forced call needs neither, since a grammar dictates it.
    """
    known = call_format(outline, tokenizer)
    if known == HARMONY and not (thinking and thinking.channels):  # Its calls are messages.
        known = None
    shows_tools = takes_tools(outline) or has_plugin_roles(outline, tokenizer)
    if (known and shows_tools) or tools.forced:
        return known or BARE
    fault = "writes tool calls in an unknown format" if shows_tools else "has no tools"
    raise RequestError(
        f'This model\'s chat template {fault}, so tool_choice cannot be "auto". Require a call, '
        "or use a template with a known format, such as Qwen's.",
        "tools",
    )
