"""The fields of a request that a chat template reads. Every route that takes chats has them."""

from collections.abc import Collection, Iterable
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from ....models.errors import RequestError
from ....models.limits import LIMITS
from ....models.spec import MediaKind
from ....worker.chat.messages import Chat, ToolUse
from ...budget import Share
from ..bodies import Body
from .parts import read_files, template_content
from .tools import Tool, ToolCall

ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class Message(Body, extra="allow"):
    """One turn of a chat. Unknown fields are passed on to the template."""

    role: str = Field(min_length=1, examples=["user"])
    content: str | list[Any] = Field("", description="A text, or text, image and audio parts.")
    tool_calls: list[ToolCall] = Field([], fail_fast=True)

    @model_validator(mode="after")
    def _require_content(self) -> Self:
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise RequestError("Only an assistant's message may have no content.", "messages")
        return self

    def for_template(self) -> dict[str, Any]:
        """The message as plain data, without the files of its media parts."""
        fields = {"role": self.role, "content": template_content(self.content)}
        fields |= self.model_extra or {}
        if self.tool_calls:
            fields["tool_calls"] = [call.model_dump() for call in self.tool_calls]
        return fields


def refuse_many_parts(messages: list[Any]) -> None:
    """Count the parts of messages in their raw JSON, before pydantic spends time on each."""
    count = 0
    for message in messages[: LIMITS.request.messages]:
        if isinstance(message, dict):
            fields = message.get("content"), message.get("tool_calls")
            count += sum(len(field) for field in fields if isinstance(field, list))
    if count > LIMITS.request.message_parts:
        raise RequestError(
            f"The messages have more than {LIMITS.request.message_parts} parts and tool calls."
        )


class TemplateFields(Body):
    """The options of a chat template."""

    tools: list[Tool] = Field([], max_length=LIMITS.request.tools, fail_fast=True)
    documents: list[dict[str, Any]] = Field([], max_length=LIMITS.request.messages, fail_fast=True)
    reasoning_effort: ReasoningEffort | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    add_special_tokens: bool = False

    def chats_of(
        self, conversations: Iterable[list[Message]], tools: ToolUse | None = None
    ) -> tuple[Chat, ...]:
        """Build the `Chat`s for a job, which share one copy of the options.

        `tools` says which tool calls an answer may make.
        """
        options = self.chat_template_kwargs | self._ending_options()
        if self.tools:
            options["tools"] = [tool.for_template() for tool in self.tools]
        shared = options, tools, tuple(self.documents), self.reasoning_effort
        return tuple(
            Chat(tuple(message.for_template() for message in messages), *shared)
            for messages in conversations
        )

    def _ending_options(self) -> dict[str, bool]:
        """The template's options that say how the prompt ends."""
        return {
            "add_generation_prompt": self.add_generation_prompt,
            "continue_final_message": self.continue_final_message,
        }


class ChatFields(TemplateFields):
    """A chat's messages, and the options of its template."""

    messages: list[Message] = Field(
        min_length=1, max_length=LIMITS.request.messages, fail_fast=True
    )

    @field_validator("messages", mode="before")
    @classmethod
    def _refuse_many_parts(cls, messages: Any) -> Any:
        if isinstance(messages, list):
            refuse_many_parts(messages)
        return messages

    async def read_media(
        self, kind: MediaKind | None, hosts: Collection[str], memory: Share
    ) -> tuple[bytes, ...]:
        """Decode or download the files of the messages' media parts.

        Raises RequestError for any content part that is malformed, or that the base cannot take.
        """
        return await read_files([message.content for message in self.messages], kind, hosts, memory)

    def chat(self, tools: ToolUse | None = None) -> Chat:
        """Build the `Chat` for a job. `tools` says which tool calls the answer may make."""
        return self.chats_of([self.messages], tools)[0]
