"""Works out from a rendered chat how its answer marks thinking and tool calls, and its grammar."""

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
    """How a job's answers are constrained, decoded and parsed.

    The defaults suit a plain completion, which has no chat template.
    """

    grammar: Grammar | None = None
    """The caller's own grammar, with room added for thinking and for tool calls."""
    thinking: ThinkingStart = "never"
    tools: ToolUse | None = None
    calls: CallFormat | None = None
    """How the model writes a call of one of `tools`."""
    shown_tokens: frozenset[int] = frozenset()
    """The ids of special tokens that mark thinking or tool calls, which decoding must not skip."""
    decoded_alone: bool = False
    """Whether the answer is detokenized by itself, and not as a continuation of the prompt."""


def answer_format(
    chat: Chat, prompt: str, outline: Outline, tokenizer: Tokenizer, grammar: Grammar | None
) -> AnswerFormat:
    """Work out the format of the answer to a chat.

    `prompt` is the rendered chat, and `outline` describes the template that rendered it. `grammar`
    is the structured output that the caller asked for.
    """
    continued = _continued_text(chat)
    # A continued or constrained answer may need the space at its start.
    decoded_alone = not (continued or grammar)
    tools, calls, markers = chat.tools, None, dict[str, int]()
    if tools:
        calls = _call_format(tools, outline)
        markers = special_ids(calls.markers, tokenizer)
        if tools.forced or tools.guarded or grammar:
            grammar = tool_grammar(tools, calls, markers, grammar)

    thinking: ThinkingStart = thinking_after(prompt, continued) if thinks(outline) else "never"
    if thinking == "maybe" and chat.variables.get("enable_thinking") is False:
        thinking = "never"
    # A grammar starts at the first new token, so it cannot finish thinking that the prompt has half
    # written.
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
    """The start of the answer that `continue_final_message` has put into the prompt, if any."""
    field = chat.template_options.get("continue_final_message")
    if not field:
        return ""
    return THINK if field in REASONING_FIELDS else text_of(chat.messages[-1])


def _call_format(tools: ToolUse, outline: Outline) -> CallFormat:
    """The format in which the template writes tool calls. Raises RequestError if it is unknown.

    A forced call needs no known format, since a grammar dictates one.
    """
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
