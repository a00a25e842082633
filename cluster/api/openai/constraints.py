"""The ways in which a request can ask for structured output, each as a grammar."""

from typing import Annotated, Any, Literal

from pydantic import Field

from ....models.errors import RequestError
from ....worker.structured.grammar import Grammar
from ..bodies import Body, parse_json

Schema = dict[str, Any] | str
Choices = Annotated[list[str], Field(min_length=1, fail_fast=True)]


class NamedSchema(Body):
    name: str = ""
    description: str = ""
    json_schema: dict[str, Any] | bool = Field(alias="schema")
    strict: bool = Field(False, description="The schema is enforced either way.")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def grammar(self) -> Grammar | None:
        if self.type != "json_schema":
            return Grammar.json_object() if self.type == "json_object" else None
        if self.json_schema is None:
            raise RequestError("response_format needs a json_schema.", "response_format")
        return Grammar.json_schema(self.json_schema.json_schema)


class StructuredOutputs(Body):
    unserved = dict.fromkeys(
        (
            *("structural_tag", "whitespace_pattern"),
            *("disable_any_whitespace", "disable_additional_properties"),
        ),
        (False, ""),
    )
    json_schema: Schema | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Choices | None = None
    grammar: str | None = None


class Constrained(Body):
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs = StructuredOutputs(json=None)
    guided_json: Schema | None = None
    guided_regex: str | None = None
    guided_choice: Choices | None = None
    guided_grammar: str | None = None

    def grammar(self) -> Grammar | None:
        own, param = self.structured_outputs, "structured_outputs"
        asked: list[tuple[Any, Any, str]] = [
            (_json_schema, own.json_schema, param),
            (_json_schema, {"type": "object"} if own.json_object else None, param),
            (Grammar.regex, own.regex, param),
            (Grammar.choice, own.choice, param),
            (Grammar.lark, own.grammar, param),
            (_json_schema, self.guided_json, "guided_json"),
            (Grammar.regex, self.guided_regex, "guided_regex"),
            (Grammar.choice, self.guided_choice, "guided_choice"),
            (Grammar.lark, self.guided_grammar, "guided_grammar"),
        ]
        found: list[Grammar] = [make(v, name) for make, v, name in asked if v not in (None, "")]
        form = self.response_format
        # Clients often ask for any object beside a schema, which is one demand.
        implied = form and form.type == "json_object" and found and found[0].kind == "json"
        if form and not implied and (grammar := form.grammar()):
            found.append(grammar)
        if len(found) > 1:
            message = "A request may ask for only one kind of structured output."
            raise RequestError(message, found[0].param)
        return found[0] if found else None


def _json_schema(schema: Schema, param: str) -> Grammar:
    fields = parse_json(schema, "The schema", param) if isinstance(schema, str) else schema
    return Grammar.json_schema(fields, param)
