"""Tools and calls of them, as a chat request gives them."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ModelWrapValidatorHandler, PrivateAttr, field_validator, model_validator

from ....models.errors import RequestError
from ....worker.chat.tool_grammar import ToolUse
from ...names import shorten
from ..bodies import Body, parse_json

MAX_TOOLS = 1024

Name = Annotated[str, Field(min_length=1, max_length=256)]
_OPENING_KEYWORDS = {"additionalProperties", "patternProperties", "$ref", "allOf", "anyOf", "oneOf"}


class Function(Body):
    name: Name
    description: str = ""
    parameters: dict[str, Any] = {}
    strict: bool = False

    def enforced(self) -> Mapping[str, Any]:
        """A function takes no arguments but those that it lists, unless its schema says so."""
        schema = {"type": "object", **self.parameters}
        kind, listed = schema["type"], schema.get("properties", {})
        if "object" not in (kind if isinstance(kind, list) else [kind]):
            message = f'The parameters of the tool "{shorten(self.name)}" must be an object.'
            raise RequestError(message, "tools")
        required = schema.get("required", [])
        closed = (
            isinstance(listed, dict)
            and isinstance(required, list)
            and listed.keys() >= set(map(str, required))
            and _OPENING_KEYWORDS.isdisjoint(schema)
            and ("properties" in schema or not self.parameters)
        )
        return schema | {"type": "object"} | ({"additionalProperties": False} if closed else {})


class Tool(Body):
    type: Literal["function"] = "function"
    function: Function
    _given: dict[str, Any] = PrivateAttr()

    @model_validator(mode="wrap")
    @classmethod
    def _keep_given(cls, fields: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        tool = validate(fields)
        tool._given = fields
        return tool

    def for_template(self) -> dict[str, Any]:
        """In the caller's own order, since templates print it."""
        function = {k: v for k, v in self._given["function"].items() if v is not None}
        return {"type": "function", "function": function}


class FunctionName(Body):
    name: Name


class NamedTool(Body):
    type: Literal["function"] = "function"
    function: FunctionName


class AllowedTools(Body):
    mode: Literal["auto", "required"]
    tools: list[NamedTool] = Field(min_length=1, max_length=MAX_TOOLS, fail_fast=True)


class SomeTools(Body):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


ToolChoice = Literal["none", "auto", "required"] | NamedTool | SomeTools


class FunctionCall(Body):
    name: Name
    arguments: str | dict[str, Any] = {}

    @field_validator("arguments")
    @classmethod
    def _as_object(cls, arguments: str | dict[str, Any]) -> Any:
        """Templates expect an object, where OpenAI's API has its text."""
        if isinstance(arguments, dict):
            return arguments
        return parse_json(arguments.strip() or "{}", "The text of a call's arguments", "messages")


class ToolCall(Body):
    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionCall


def is_forced(choice: ToolChoice) -> bool:
    mode = choice.allowed_tools.mode if isinstance(choice, SomeTools) else choice
    return mode not in ("none", "auto")


def tool_use(tools: Sequence[Tool], choice: ToolChoice, parallel: bool) -> ToolUse | None:
    functions = {tool.function.name: tool.function for tool in tools}
    if len(functions) < len(tools):
        raise RequestError("Two tools have the same name.", "tools")
    if choice == "none" or (choice == "auto" and not tools):
        return None
    if not tools:
        raise RequestError("tool_choice asks for a call, but there are no tools.", "tool_choice")
    if isinstance(choice, NamedTool):
        names, parallel = [choice.function.name], False
    elif isinstance(choice, SomeTools):
        names = [each.function.name for each in choice.allowed_tools.tools]
    else:
        names = list(functions)
    if missing := [name for name in names if name not in functions]:
        message = f'tool_choice names "{shorten(missing[0])}", which is not among the tools.'
        raise RequestError(message, "tool_choice")
    chosen, forced = [functions[name] for name in names], is_forced(choice)
    schemas = {f.name: f.enforced() if forced or f.strict else {"type": "object"} for f in chosen}
    guarded = len(schemas) < len(tools) or any(each.strict for each in chosen)
    return ToolUse(schemas, forced, guarded, parallel)
