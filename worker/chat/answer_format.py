"""What a rendered chat says about its answer: thinking, tool calls and the grammar for both."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from ...models.errors import RequestError
from ...models.text.template_process import REASONING_FIELDS, Outline
from ...models.text.tokenizer import Tokenizer
from ..structured.grammar import Grammar, Thinking
from .contents import text_of
from .formats import BARE, CallFormat, call_format
from .messages import Chat
from .thinking import END_THINK, THINK, ThinkingStart, thinking_after, thinks
from .tool_grammar import ToolUse, tool_grammar


@dataclass(frozen=True)
class AnswerFormat:
    """How a job's answers are constrained, decoded and parsed. The defaults are a completion's."""

    grammar: Grammar | None = None
    """The caller's own grammar, with room added for thinking and for tool calls."""
    thinking: ThinkingStart = "never"
    tools: ToolUse | None = None
    calls: CallFormat | None = None
    """How the model writes a call of one of `tools`."""
    shown_tokens: frozenset[int] = frozenset()
    """Special tokens that mark thinking or calls, and so are spelled out for the parser."""
    decoded_alone: bool = False
    """Whether the answer is a text of its own, as opposed to a continuation of the prompt's."""


def answer_format(
    chat: Chat, prompt: str, outline: Outline, tokenizer: Tokenizer, grammar: Grammar | None
) -> AnswerFormat:
    """The format of the answer to `prompt`, which a template of that outline made of the chat.

    `grammar` is the structured output that the caller asked for.
    """
    continued = _continued_text(chat)
    decoded_alone = not (continued or grammar)  # Either may need a space at the start.
    tools, calls, markers = chat.tools, None, dict[str, int]()
    if tools:
        calls = _call_format(tools, outline)
        markers = special_ids(calls.markers, tokenizer)
        if tools.forced or tools.guarded or grammar:
            grammar = tool_grammar(tools, calls, markers, grammar)

    thinking: ThinkingStart = thinking_after(prompt, continued) if thinks(outline) else "never"
    if thinking == "maybe" and chat.variables.get("enable_thinking") is False:
        thinking = "never"
    # A grammar starts at the first new token, and so cannot finish a section that is half done.
    if thinking == "begun" and grammar and not prompt.rstrip().endswith(THINK):
        thinking = "never"
    if thinking == "begun" and chat.reasoning_effort == "none":
        raise RequestError("This model's chat template always thinks.", "reasoning_effort")
    if thinking != "never":
        markers |= special_ids((THINK, END_THINK), tokenizer)
        if grammar:
            grammar = replace(grammar, thinking=Thinking(THINK, END_THINK))
    return AnswerFormat(grammar, thinking, tools, calls, frozenset(markers.values()), decoded_alone)


def special_ids(markers: Iterable[str], tokenizer: Tokenizer) -> dict[str, int]:
    """The ids of those markers that are special tokens, which decoding would skip."""
    found = {}
    for marker in markers:
        token = tokenizer.vocabulary.core.token_to_id(marker)
        if token is not None and not tokenizer.decode([token]):
            found[marker] = token
    return found


def _continued_text(chat: Chat) -> str:
    """What the prompt already holds of the answer, with `continue_final_message`."""
    field = chat.template_options.get("continue_final_message")
    if not field:
        return ""
    return THINK if field in REASONING_FIELDS else text_of(chat.messages[-1])


def _call_format(tools: ToolUse, outline: Outline) -> CallFormat:
    """The template's format for calls. A forced call needs none, since a grammar writes it."""
    known = call_format(outline)
    if known or tools.forced:
        return known or BARE
    has_tools = "tools" in outline.variables
    fault = "writes tool calls in an unknown format" if has_tools else "has no tools"
    raise RequestError(
        f'This model\'s chat template {fault}, so tool_choice cannot be "auto". Require a call, '
        "or use a Hermes, Qwen or Llama 3 template.",
        "tools",
    )
