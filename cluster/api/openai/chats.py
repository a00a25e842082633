"""The fields of a request that a chat template reads."""

from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from ....models.errors import RequestError
from ....worker.chat.conversation import Conversation
from ....worker.chat.tool_grammar import ToolUse
from ..bodies import Body
from .tools import MAX_TOOLS, Tool, ToolCall

MAX_MESSAGES = 16384
MAX_PARTS = 2**15
"""Content parts and tool calls, in all messages."""


class Message(Body, extra="allow"):
    role: str = Field(min_length=1, examples=["user"])
    content: str | list[Any] = Field("", description="A text, or text, image and audio parts.")
    tool_calls: list[ToolCall] = Field([], fail_fast=True)

    @model_validator(mode="after")
    def _require_content(self) -> Self:
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise RequestError("Only an assistant's message may have no content.", "messages")
        return self

    def for_template(self) -> dict[str, Any]:
        fields = {**(self.model_extra or {}), "role": self.role, "content": self.content}
        if thinking := fields.get("reasoning", fields.get("reasoning_content")):
            fields |= {"reasoning": thinking, "reasoning_content": thinking}
        if self.tool_calls:  # Llama's template takes even an empty list for a call.
            fields["tool_calls"] = [call.model_dump() for call in self.tool_calls]
        return fields


class ChatFields(Body):
    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    tools: list[Tool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    documents: list[dict[str, Any]] = Field([], max_length=MAX_MESSAGES, fail_fast=True)
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = (
        None
    )
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    add_special_tokens: bool = False

    @field_validator("messages", mode="before")
    @classmethod
    def _refuse_many_parts(cls, messages: Any) -> Any:
        some = messages[:MAX_MESSAGES] if isinstance(messages, list) else []
        held = (
            m.get(key) for m in some if isinstance(m, dict) for key in ("content", "tool_calls")
        )
        if sum(len(each) for each in held if isinstance(each, list)) > MAX_PARTS:
            raise RequestError(f"The messages have more than {MAX_PARTS} parts and tool calls.")
        return messages

    def conversation(self, use: ToolUse | None = None) -> Conversation:
        if self.continue_final_message and self.add_generation_prompt:
            message = "continue_final_message needs add_generation_prompt to be false."
            raise RequestError(message, "continue_final_message")
        options = self.chat_template_kwargs | {
            "add_generation_prompt": self.add_generation_prompt,
            "continue_final_message": self.continue_final_message,
        }
        if self.tools:
            options["tools"] = [tool.for_template() for tool in self.tools]
        return Conversation(
            tuple(message.for_template() for message in self.messages),
            options,
            tools=use,
            documents=tuple(self.documents),
            reasoning_effort=self.reasoning_effort,
        )
