"""The request fields that ask for structured output, and their conversion to a `Grammar`."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import Field

from ....models.errors import RequestError
from ....worker.structured.grammar import Grammar
from ..bodies import Body, parse_json

Schema = dict[str, Any] | str
"""A JSON schema, or its text."""
Choices = Annotated[list[str], Field(min_length=1, fail_fast=True)]


class NamedSchema(Body):
    """The `json_schema` of a `response_format`. Its name and description change nothing."""

    name: str = ""
    description: str = ""
    json_schema: dict[str, Any] | bool = Field(alias="schema")
    strict: bool = Field(False, description="The schema is enforced either way.")


class ResponseFormat(Body):
    """OpenAI's `response_format`: free text, any JSON object, or JSON of one schema."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def grammar(self) -> Grammar | None:
        if self.type == "text":
            return None
        if self.type == "json_object":
            return Grammar.json_object()
        if self.json_schema is None:
            raise RequestError("response_format needs a json_schema.", "response_format")
        return Grammar.json_schema(self.json_schema.json_schema)


class StructuredOutputs(Body):
    """vLLM's `structured_outputs`, of which one field may be filled."""

    unserved = {
        "structural_tag": (False, ""),
        "whitespace_pattern": (False, ""),
        "disable_any_whitespace": (False, ""),
        "disable_additional_properties": (False, ""),
    }

    json_schema: Schema | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Choices | None = None
    grammar: str | None = None


class StructuredOutputFields(Body):
    """The fields that ask for structured output: OpenAI's, vLLM's, and vLLM's older ones."""

    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs = StructuredOutputs(json=None)
    guided_json: Schema | None = None
    guided_regex: str | None = None
    guided_choice: Choices | None = None
    guided_grammar: str | None = None

    def grammar(self) -> Grammar | None:
        """The one grammar that the request asks for, if it asks for any."""
        found = self._vllm_grammars()
        form = self.response_format
        # Clients often send `json_object` together with a schema. The schema then covers both.
        implied = form and form.type == "json_object" and found and found[0].kind == "json"
        if form and not implied and (grammar := form.grammar()):
            found.append(grammar)
        if len(found) > 1:
            message = "A request may ask for only one kind of structured output."
            raise RequestError(message, found[0].param)
        return found[0] if found else None

    def _vllm_grammars(self) -> list[Grammar]:
        """A grammar for each of vLLM's fields that is filled."""
        outputs = self.structured_outputs
        any_object = {"type": "object"} if outputs.json_object else None
        fields: list[tuple[Callable[[Any, str], Grammar], Any, str]] = [
            (_json_schema, outputs.json_schema, "structured_outputs"),
            (_json_schema, any_object, "structured_outputs"),
            (Grammar.regex, outputs.regex, "structured_outputs"),
            (Grammar.choice, outputs.choice, "structured_outputs"),
            (Grammar.lark, outputs.grammar, "structured_outputs"),
            (_json_schema, self.guided_json, "guided_json"),
            (Grammar.regex, self.guided_regex, "guided_regex"),
            (Grammar.choice, self.guided_choice, "guided_choice"),
            (Grammar.lark, self.guided_grammar, "guided_grammar"),
        ]
        return [make(value, name) for make, value, name in fields if value not in (None, "")]


def _json_schema(schema: Schema, param: str) -> Grammar:
    fields = parse_json(schema, "The schema", param) if isinstance(schema, str) else schema
    return Grammar.json_schema(fields, param)
