"""pydantic's models as schemas: it accepts every answer, and its own values can be answered."""

import enum
import ipaddress
import json
import math
import uuid
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Literal
from zoneinfo import ZoneInfo

import jsonschema
import numpy as np
import openai
import pydantic
import pytest
from jobs import job_of, serving
from pydantic import BaseModel, Discriminator, Field, Tag, WithJsonSchema

from lorafleet.cluster.api.openai.tools import Function
from lorafleet.worker.structured.compiler import Compiler, advance
from lorafleet.worker.structured.grammar import Grammar, lark_json
from lorafleet.worker.structured.schemas import narrow

BYTES = Compiler(json.dumps({"tokens": list(map(chr, range(256))), "added": {}}).encode())
ODDS = np.array([8 if chr(byte) in '",}]' else 1 if byte < 128 else 0.02 for byte in range(256)])
ODDS[list(b"eE")] = 1e-6  # A long exponent is valid JSON, and infinite in Python.


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    colour: Literal["black"] = "black"


class WhiteCat(BaseModel):
    kind: Literal["cat"] = "cat"
    colour: Literal["white"] = "white"


class Dog(BaseModel):
    barks: bool = True
    kind: Literal["dog", "puppy"] = "dog"


class Leaf(BaseModel):
    arity: Literal[0] = 0


class Negation(BaseModel):
    arity: Literal[1] = 1
    term: Annotated["Leaf | Negation", Field(discriminator="arity")]


class Colour(enum.StrEnum):
    RED = "red"
    BLUE = "blue"


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2


def tag_of(value):
    return "dog" if isinstance(value, dict | Dog) else "count"


Pet = Annotated[Cat | Dog, Field(discriminator="kind")]
Cats = Annotated[Cat | WhiteCat, Field(discriminator="colour")]
OLDER_DECIMAL = {"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}
ID = uuid.UUID("6fa459ea-ee8a-4ca4-894e-db77e160355e")

TYPES = {
    "tagged union": (Pet, [Cat(), Dog(kind="puppy")]),
    "optional list of them": (list[Pet] | None, [[Dog(), Cat()], None]),
    "nested": (Annotated[Cats | Dog, Field(discriminator="kind")], [WhiteCat(), Dog()]),
    "recursive": (Negation, [Negation(term=Negation(term=Leaf()))]),
    "tagged by a function": (
        Annotated[Annotated[int, Tag("count")] | Annotated[Dog, Tag("dog")], Discriminator(tag_of)],
        [3, Dog()],
    ),
    "uuid": (uuid.UUID, [ID]),
    "uuid1": (pydantic.UUID1, ["c232ab00-9414-11ec-b3c8-9f6bdeced846"]),
    "uuid4": (pydantic.UUID4, [ID]),
    "path": (Path, ["a b/é.txt"]),
    "bytes": (bytes, [b"abc"]),
    "secret": (pydantic.SecretStr, ["x"]),
    "base64": (pydantic.Base64Bytes, [b"YQ==", b"YWI=", b"+/+/"]),
    "date": (date, [date(2024, 2, 29), date(2000, 2, 29), date(1999, 12, 31)]),
    "time": (time, [time(23, 59, 59, 5, UTC)]),
    "datetime": (datetime, [datetime(2025, 1, 31, tzinfo=UTC)]),
    "timedelta": (timedelta, [timedelta(40, 3661), timedelta(0)]),
    "time zone": (ZoneInfo, ["UTC"]),
    "fraction": (Fraction, ["-1/3"]),
    "older decimal": (
        Annotated[Decimal, WithJsonSchema({"anyOf": [{"type": "number"}, OLDER_DECIMAL]})],
        [],
    ),
    "infinite default": (Annotated[bool | float, Field(default=math.inf)], [True]),
    "address": (pydantic.IPvAnyAddress, ["10.0.0.255", "::1", "2001:db8::8:1"]),
    "interface": (pydantic.IPvAnyInterface, ["10.0.0.7/24", "fe80::1/64"]),
    "ipv4 network": (ipaddress.IPv4Network, ["172.16.0.0/12", "0.0.0.0/0", "10.1.2.3/32"]),
    "ipv6 network": (ipaddress.IPv6Network, ["2001:db8:0:ab00::/56", "fe80::/10", "::/0"]),
    "enum keys": (dict[Colour, bool], [{"red": True, "blue": False}, {"blue": True}]),
    "uuid keys": (dict[uuid.UUID, bool], [{ID: True}]),
    "patterned keys": (dict[Annotated[str, Field(pattern="^a+$")], bool], [{"aa": True}]),
    "short keys": (dict[Annotated[str, Field(max_length=2)], bool], [{"ab": True}]),
    "set": (Annotated[set[Colour], Field(min_length=1)], [{"red", "blue"}]),
}


def compiled(schema):
    return BYTES.compile(BYTES.translate("json", Grammar.json_schema(schema).text))


def random_answers(schema, count=12):
    start, rng = compiled(schema), np.random.default_rng(0)
    for _ in range(count):
        matcher, answer = start.deep_copy(), bytearray()
        while not (fit := advance(matcher, []))[1]:
            odds = np.unpackbits(np.frombuffer(fit[0], np.uint8), bitorder="little")[:256] * ODDS
            answer.append(rng.choice(256, p=odds / odds.sum()))
            matcher.consume_token(answer[-1])
        yield answer.decode()


def allows(schema, text):
    matcher = compiled(schema)
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


def as_strict_tool(model):
    function = openai.pydantic_function_tool(model)["function"]
    return Function(name="f", parameters=function["parameters"]).enforced_schema()


@pytest.mark.parametrize("name", TYPES)
def test_pydantic_accepts_every_answer_and_its_own_values_can_be_answered(name):
    kind, values = TYPES[name]
    model = pydantic.create_model("Model", value=(kind, ...))
    for schema in (model.model_json_schema(), as_strict_tool(model)):
        for answer in random_answers(schema, 6):
            model.model_validate_json(answer)
            jsonschema.validate(json.loads(answer), schema)
        for value in values:
            assert allows(schema, model(value=value).model_dump_json())


@pytest.mark.parametrize(
    ("kind", "url"),
    [
        (pydantic.HttpUrl, "https://a-b.example:8443/x?y=1#z"),
        (pydantic.WebsocketUrl, "wss://example.org/feed"),
        (pydantic.PostgresDsn, "postgres://me@db:5432/shop"),
    ],
)
def test_a_url_needs_a_scheme(kind, url):
    schema = pydantic.TypeAdapter(kind).json_schema()
    assert [allows(schema, f'"{text}"') for text in (url, "example.org")] == [True, False]


def test_patterned_keys_leave_room_for_those_that_another_schema_lists():
    listed = {"properties": {"id": {"type": "integer"}}, "required": ["id"]}
    schema = {"type": "object", "allOf": [listed, {"patternProperties": {"^x-": {"const": 1}}}]}
    assert allows(schema, '{"id":3,"x-a":1}')


def test_integer_keys_are_spelled_as_text():
    schema = pydantic.TypeAdapter(dict[Level, bool]).json_schema()
    assert [allows(schema, f'{{"{key}":true}}') for key in "123"] == [True, True, False]


@pytest.mark.parametrize(
    ("form", "right", "wrong"),
    [
        ("date", "2400-02-29", "2100-02-29"),
        ("date", "0001-01-01", "0000-01-01"),
        ("time", "23:59:59Z", "23:59:60Z"),
        ("email", "a.b+c@mail.example.org", "a@b"),
        ("name-email", "Zoë O'Neil <z@example.org>", "Zoë"),
        ("ipv4network", "10.0.0.128/25", "10.0.0.64/25"),
    ],
)
def test_a_format_excludes_what_python_cannot_read(form, right, wrong):
    schema = {"type": "string", "format": form}
    assert [allows(schema, f'"{text}"') for text in (right, wrong)] == [True, False]


def test_a_format_and_a_pattern_both_hold():
    schema = {"type": "string", "format": "uuid4", "pattern": "^00"}
    for answer in random_answers(schema):
        assert answer.startswith('"00') and uuid.UUID(json.loads(answer)).version == 4


def test_data_that_looks_like_a_schema_is_left_alone():
    data = {"format": "path", "deprecated": True}
    schema = {"properties": {"format": {"const": data}, "deprecated": {"type": "null"}}}
    assert narrow(json.loads(json.dumps(schema))) == schema


@pytest.mark.parametrize(
    "branches",
    [
        [Cat.model_json_schema(), Cat.model_json_schema()],
        [Cat.model_json_schema(), {"type": "object"}],
        [{"type": "integer"}, {"type": "number"}],
    ],
)
def test_branches_that_overlap_are_still_refused(branches):
    with pytest.raises(ValueError, match="oneOf"):
        compiled({"oneOf": branches, "discriminator": {"propertyName": "kind"}})


class Order(BaseModel, extra="forbid"):
    pet: Annotated[Leaf | Negation, Field(discriminator="arity")]
    id: pydantic.UUID4
    file: Path


@pytest.mark.slow
def test_a_model_is_enforced_as_the_answer_and_as_a_tools_arguments(base):
    arguments = lark_json(as_strict_tool(Order))
    grammars = [Grammar.json_schema(Order.model_json_schema()), Grammar.lark(f"start: {arguments}")]
    with serving(base) as jobs:
        ending = {"logit_bias": dict.fromkeys(jobs.tokenizer.encode('"}', False), 6.0)}
        for grammar in grammars:
            job = job_of("order", n=3, max_tokens=400, grammar=grammar, **ending)
            assert all(Order.model_validate_json(said.text) for said in jobs.run(job))
