"""The fields of a chat request that describe tools, the choice among them, and earlier calls."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ModelWrapValidatorHandler, PrivateAttr, field_validator, model_validator

from ....models.errors import RequestError
from ....models.limits import LIMITS
from ....worker.chat.messages import ToolUse
from ...names import shorten
from ..bodies import Body, parse_json

Name = Annotated[str, Field(min_length=1, max_length=LIMITS.request.tool_name_characters)]
# Keywords by which a schema can allow properties that it does not list.
_OPENING_KEYWORDS = {"additionalProperties", "patternProperties", "$ref", "allOf", "anyOf", "oneOf"}


class Function(Body):
    """A function that the model may call. With `strict`, its arguments always fit `parameters`."""

    name: Name
    description: str = ""
    parameters: dict[str, Any] = {}
    strict: bool = False

    def enforced_schema(self) -> Mapping[str, Any]:
        """The JSON schema that structured output enforces on this function's arguments."""
        schema = {"type": "object", **self.parameters}
        types = schema["type"] if isinstance(schema["type"], list) else [schema["type"]]
        if "object" not in types:
            message = f'The parameters of the tool "{shorten(self.name)}" must be an object.'
            raise RequestError(message, "tools")
        schema["type"] = "object"
        if self._lists_all_arguments():
            schema["additionalProperties"] = False
        return schema

    def _lists_all_arguments(self) -> bool:
        """Whether the function takes only the arguments that it lists, which is the usual meaning.

        JSON Schema would allow any others, and a model would be free to invent them.
        """
        if not self.parameters:
            return True
        listed = self.parameters.get("properties")
        required = self.parameters.get("required", [])
        return (
            isinstance(listed, dict)
            and isinstance(required, list)
            and listed.keys() >= set(map(str, required))
            and _OPENING_KEYWORDS.isdisjoint(self.parameters)
        )


class Tool(Body):
    """One entry of a request's `tools`."""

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
        """The tool as plain data, with its fields in the caller's order, as templates print it."""
        fields = self._given["function"]
        function = {name: value for name, value in fields.items() if value is not None}
        return {"type": "function", "function": function}


class FunctionName(Body):
    """A reference to one of the request's tools."""

    name: Name


class NamedTool(Body):
    """A `tool_choice` that demands one call of this tool, or an entry of `allowed_tools`."""

    type: Literal["function"] = "function"
    function: FunctionName


class AllowedTools(Body):
    """The tools that may be called, and whether one of them must be."""

    mode: Literal["auto", "required"]
    tools: list[NamedTool] = Field(min_length=1, max_length=LIMITS.request.tools, fail_fast=True)


class SomeTools(Body):
    """A `tool_choice` that allows only some of the tools which the prompt shows."""

    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


ToolChoice = Literal["none", "auto", "required"] | NamedTool | SomeTools


class FunctionCall(Body):
    """The name and arguments of an earlier call."""

    name: Name
    arguments: str | dict[str, Any] = {}

    @field_validator("arguments")
    @classmethod
    def _as_object(cls, arguments: str | dict[str, Any]) -> Any:
        """Parse arguments that are given as JSON text, under the limits of a request body."""
        if isinstance(arguments, dict):
            return arguments
        return parse_json(arguments.strip() or "{}", "The text of a call's arguments", "messages")


class ToolCall(Body):
    """A call that an earlier assistant's message made."""

    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionCall


def tool_use(tools: Sequence[Tool], choice: ToolChoice, parallel: bool) -> ToolUse | None:
    """Which calls an answer may or must make, or None if it can make none."""
    functions = {tool.function.name: tool.function for tool in tools}
    if len(functions) < len(tools):
        raise RequestError("Two tools have the same name.", "tools")
    if choice == "none" or (choice == "auto" and not tools):
        return None
    if not tools:
        raise RequestError("tool_choice asks for a call, but there are no tools.", "tool_choice")

    if isinstance(choice, NamedTool):
        names, forced, parallel = [choice.function.name], True, False
    elif isinstance(choice, SomeTools):
        names = [tool.function.name for tool in choice.allowed_tools.tools]
        forced = choice.allowed_tools.mode == "required"
    else:
        names, forced = list(functions), choice == "required"
    for name in names:
        if name not in functions:
            message = f'tool_choice names "{shorten(name)}", which is not among the tools.'
            raise RequestError(message, "tool_choice")

    schemas: dict[str, Mapping[str, Any]] = {}
    for name in names:
        enforced = forced or functions[name].strict
        schemas[name] = functions[name].enforced_schema() if enforced else {"type": "object"}
    guarded = len(schemas) < len(tools) or any(functions[name].strict for name in names)
    parameters = {name: functions[name].parameters for name in names}
    return ToolUse(schemas, forced, guarded, parallel, parameters)
