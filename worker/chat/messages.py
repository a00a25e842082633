"""A chat as its caller gave it, and its messages in the one form that templates get."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ...models.errors import RequestError
from ...models.text.tokenizer import Message
from .markers import MARKS

PLAIN_NAME = rf'[^\s"<>{{}}\[\](){MARKS}]+'
"""The pattern of a tool's name that every format can write."""


@dataclass(frozen=True)
class ToolUse:
    """Which tools an answer may call, and how strictly a grammar enforces that."""

    schemas: Mapping[str, Mapping[str, Any]]
    """The JSON schema that a grammar enforces on each tool's arguments, by the tool's name."""
    forced: bool
    """Whether the answer must be a call."""
    guarded: bool
    """Whether a call that the model chooses to make must fit its tool's schema."""
    parallel: bool
    """Whether the answer may have several calls."""
    parameters: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """Each tool's schema as it was given, which has the types that some formats do not mark."""


@dataclass(frozen=True)
class Chat:
    """A prompt that is given as messages. It stays unrendered until it reaches the tokenizer."""

    messages: tuple[Message, ...]
    template_options: Mapping[str, Any] = field(default_factory=dict)
    """The keywords of transformers' `apply_chat_template`, such as `tools`."""
    tools: ToolUse | None = None
    """Which tools the answer may or must call. With None, the answer is not parsed for calls."""
    documents: tuple[Mapping[str, Any], ...] = ()
    reasoning_effort: str | None = None

    @property
    def variables(self) -> dict[str, Any]:
        """Everything that the template gets beside the messages."""
        variables = dict(self.template_options)
        if self.documents:
            variables["documents"] = list(self.documents)
        if self.reasoning_effort:
            variables.setdefault("enable_thinking", self.reasoning_effort != "none")
            variables["reasoning_effort"] = self.reasoning_effort
        return variables


def normalize(message: Message) -> Message:
    """The message as templates expect it, whether it came in OpenAI's form or in transformers'.

    Fields that are None are dropped, since a template would take them for present. The thinking of
    an earlier answer is put under both of its usual names, `reasoning` and `reasoning_content`.
    """
    fields = {name: value for name, value in message.items() if value is not None}
    fields["content"] = fields.get("content") or ""
    thinking = fields.get("reasoning", fields.get("reasoning_content"))
    if thinking:
        fields |= {"reasoning": thinking, "reasoning_content": thinking}
    calls = fields.pop("tool_calls", None)
    if calls:  # Llama's template takes even an empty list for a call.
        fields["tool_calls"] = [_normalize_call(call) for call in calls]
    return fields


def _normalize_call(call: Mapping[str, Any]) -> Mapping[str, Any]:
    """Convert an earlier tool call to the form that templates expect.

    Templates expect the arguments as an object, whereas OpenAI's API has them as JSON text.
    """
    function = call.get("function")
    if not isinstance(function, Mapping):
        return call
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments.strip() or "{}")
        except (ValueError, RecursionError) as cause:
            message = f"The text of a call's arguments is not valid JSON: {cause}."
            raise RequestError(message, "messages") from cause
    return {
        "id": call.get("id") or "",
        "type": "function",
        "function": {"name": function.get("name"), "arguments": arguments},
    }
