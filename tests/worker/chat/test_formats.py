"""Each family's calls and thinking are read, and enforced, in its own format."""
# ruff: noqa: RUF001 (DeepSeek's markers have full-width bars.)

import json
from contextlib import closing
from functools import cache
from random import Random

import jsonschema
import pytest
from answers import MARKER_KINDS, Answers, tool, with_markers

from lorafleet.models.errors import RequestError
from lorafleet.models.text.template_process import outline
from lorafleet.models.text.tokenizer import Tokenizers
from lorafleet.worker.chat import formats
from lorafleet.worker.structured.grammar import Grammar

TYPED = {"code": {"type": "string"}, "days": {"type": "array", "items": {"type": "integer"}}}
TOOLS = [tool("look-up", {"type": "object", "properties": TYPED}), tool("now", {})]
STRICT = [tool("look-up", {"type": "object", "properties": TYPED}, strict=True), TOOLS[1]]
CALLS = [("look-up", {"code": " 12", "days": [1, 2]}), ("now", {})]
JSON = '{"code": " 12", "days": [1, 2]}'
OBJECT, NOW = f'{{"name": "look-up", "arguments": {JSON}}}', '{"name": "now", "arguments": {}}'
NEXT = "<|end|><|start|>assistant"
ANALYSIS = f"<|channel|>analysis<|message|>Hm.{NEXT}"
DEEPSEEK = "<｜tool▁call▁begin｜>function<｜tool▁sep｜>"

ANSWERS = {
    "hermes": (
        f"<think>Hm.</think><tool_call>\n{OBJECT}\n</tool_call>\n<tool_call>\n{NOW}\n</tool_call>"
    ),
    "llama": "<|python_tag|>" + OBJECT.replace("arguments", "parameters"),
    "internlm": f"<|action_start|><|plugin|>\n{OBJECT}<|action_end|>",
    "phi": f"<|tool_call|>[{OBJECT}, {NOW}]<|/tool_call|>",
    "mistral-list": f'[TOOL_CALLS] [{OBJECT[:-1]}, "id": "abcDEF123"}}, {NOW}]',
    "mistral-ids": f"[TOOL_CALLS]look-up[CALL_ID]abcDEF123[ARGS]{JSON}[TOOL_CALLS]now[ARGS]{{}}",
    "mistral": f"[THINK]Hm.[/THINK][TOOL_CALLS]look-up[ARGS]{JSON}[TOOL_CALLS]now[ARGS]{{}}",
    "qwen": (
        "<think>Hm.</think>\n\n<tool_call>\n<function=look-up>\n<parameter=days>\n[1, 2]\n"
        "</parameter>\n<parameter=code>\n 12\n</parameter>\n</function>\n</tool_call>\n"
        "<tool_call>\n<function=now>\n</function>\n</tool_call>"
    ),
    "gemma": (
        '<|channel>thought\nHm.<channel|><|tool_call>call:look-up{code:<|"|> 12<|"|>,days:[1,2]}'
        "<tool_call|><|tool_call>call:now{}<tool_call|>"
    ),
    "gpt-oss": (
        f"{ANALYSIS}<|channel|>commentary to=functions.look-up <|constrain|>json<|message|>{JSON}"
    ),
    "deepseek": (
        f"<｜tool▁calls▁begin｜>{DEEPSEEK}look-up\n```json\n{JSON}\n```<｜tool▁call▁end｜>\n"
        f"{DEEPSEEK}now\n```json\n{{}}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>"
    ),
    "glm": (
        "<tool_call>look-up<arg_key>code</arg_key><arg_value> 12</arg_value><arg_key>days</arg_key>"
        "<arg_value>[1, 2]</arg_value></tool_call><tool_call>now</tool_call>"
    ),
    "lfm": '<|tool_call_start|>[look-up(code=" 12", days=[1, 2]), now()]<|tool_call_end|>',
}
"""An answer in each format. With a look at `tools`, each is also a template that shows it."""


@pytest.fixture(scope="module")
def answers(base):
    """The answers to a chat in one of the formats, whose markers are tokens of one kind."""

    @cache
    def tokenizer(family, kind):
        return with_markers(tokenizers.base, ANSWERS[family] + "<|call|><|tool_response>", kind)

    def make(family, tools=TOOLS, choice="auto", kind="special", **fields):
        template = "{{ tools }}{% raw %}" + ANSWERS[family] + "{% endraw %}"
        return Answers(tokenizer(family, kind), template, tools, choice, **fields)

    with closing(Tokenizers(base)) as tokenizers:
        make.tokenizer = tokenizers.base
        yield make


@pytest.mark.parametrize("kind", MARKER_KINDS)
@pytest.mark.parametrize("family", ANSWERS)
def test_an_answer_is_read_and_allowed_in_its_own_format(answers, family, kind):
    text = ANSWERS[family]
    wanted = ("Hm." * ("Hm." in text), "", CALLS[: 1 + ("now" in text)])
    assert answers(family, kind=kind).read(text) == wanted
    for bound in answers(family, STRICT, kind=kind), answers(family, TOOLS, "required", kind):
        assert bound.read(text) == wanted and bound.allows(text)
        assert not bound.allows(text.replace("2]", "2.5]"))
        assert not bound.allows(text.replace("look-up", "look"))
    single = answers(family, TOOLS, "required", kind, parallel=False)
    assert single.allows(text) == ("now" not in text) and not single.allows("Hello.")
    assert answers(family, kind=kind, parallel=False).read(text)[2] == CALLS[:1]


@pytest.mark.parametrize("family", ["qwen", "gemma", "gpt-oss", "mistral-list"])
def test_an_answer_that_moves_goes_on_with_the_same_deltas(answers, family):
    for chat in answers(family), answers(family, choice="required"):
        unmoved = chat.deltas(ANSWERS[family])
        assert unmoved[-1].called
        for moved_after in range(1, len(unmoved), 9):
            assert chat.deltas(ANSWERS[family], moved_after) == unmoved[moved_after:]


@pytest.mark.parametrize("family", [name for name in ANSWERS if name != "gpt-oss"])
def test_a_call_that_is_cut_off_comes_back_as_it_was_written(answers, family):
    text = ANSWERS[family].partition("Hm.")[2].split(">", 1)[-1].removeprefix("[/THINK]")
    text = (text or ANSWERS[family]).partition("2]")[0]
    assert answers(family).read(text) == ("", text, [])


@pytest.mark.parametrize("family", ["hermes", "qwen", "gemma", "gpt-oss", "mistral"])
def test_a_required_calls_string_is_streamed_before_it_ends(answers, family):
    deltas = answers(family, choice="required").deltas(ANSWERS[family].partition(" 12")[0] + " 1")
    assert "".join(call.arguments for d in deltas for call in d.calls).endswith('"code": " 1')
    assert not deltas[-1].called


@pytest.mark.parametrize("family", ["hermes", "gemma", "gpt-oss", "mistral"])
def test_a_special_marker_that_is_spelled_with_other_tokens_is_text(answers, family):
    spelled = answers(family, kind="plain").encode(ANSWERS[family])
    assert answers(family).read(spelled) == ("", ANSWERS[family], [])


def test_a_stray_special_marker_is_shown_only_on_request(answers):
    text = 'a<channel|>b<|"|><tool_call|>'
    assert answers("gemma").read(text)[1] == "ab"
    assert answers("gemma").read(text, skip_special_tokens=False)[1] == text


def test_a_stop_string_may_name_a_special_marker(answers):
    last = answers("gemma").deltas(ANSWERS["gemma"], stop=["<tool_call|>"])[-1]
    assert (last.stop_reason, last.called) == ("<tool_call|>", True)


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "  true\n", "  true\n"),
        ({"type": "string"}, "a\n</parameter>\nb", "a\n</parameter>\nb"),
        ({"type": "string"}, "", ""),
        ({"type": "boolean"}, "True", True),
        ({"type": "integer"}, str(2**70), 2**70),
        ({"type": "integer"}, "many", "many"),
        ({"type": "object"}, "{'a': [None]}", {"a": [None]}),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12", "12"),
        ({"type": ["string", "integer"], "minimum": 5}, "4", "4"),
        ({"type": ["string", "integer"], "minimum": 5}, "5", 5),
        ({"enum": ["1", 2, True]}, "1", "1"),
        ({"type": "array"}, r"['\d\\\n']", ["\\d\\\n"]),
        ({"$ref": "#/$defs/count"}, "3", 3),
        ({"$ref": "#/properties/a"}, "3", 3),
        ({"type": 7, "anyOf": 7}, "[1]", [1]),
    ],
)
def test_the_schema_gives_the_type_of_a_value_in_xml(answers, schema, text, value):
    parameters = {"properties": {"a": schema}, "$defs": {"count": {"type": "integer"}}}
    call = (
        f"<function=f>\n<parameter=a>\n{text}\n</parameter>\n<parameter=b>1</parameter></function>"
    )
    found = answers("qwen", [tool("f", parameters)]).read(f"<tool_call>{call}</tool_call>")
    assert found[2] == [("f", {"a": value, "b": "1"})]


def test_only_a_short_value_is_read_as_python(answers):
    chat = answers("qwen")
    for count, kind in (2, list), (9000, str):
        value = "[" + "'a'," * count + "]"
        call = f"<function=look-up><parameter=days>{value}</parameter></function>"
        assert type(chat.read(call)[2][0][1]["days"]) is kind


FINAL = "<|channel|>final<|message|>"
TO_NOW = [("now", {})]


@pytest.mark.parametrize("kind", ["special", "plain"])
@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        (f"{ANALYSIS}{FINAL}Yes.", ("Hm.", "Yes.", [])),
        (f"{ANALYSIS}{ANALYSIS}{FINAL}Yes.<|end|>", ("Hm.\nHm.", "Yes.", [])),
        (" to=functions.now<|channel|>commentary json<|message|>{}<|call|>", ("", "", TO_NOW)),
        ("<|channel|>analysis to=functions.now code<|message|>\n{}", ("", "", TO_NOW)),
        (
            f"<|channel|>commentary<|message|>Wait.{NEXT} to=functions.now<|message|>{{}}",
            ("", "Wait.", TO_NOW),
        ),
        (f"<|channel|>analysis<|message|>Hm.{FINAL}Yes.", ("Hm.", "Yes.", [])),
        (" to=functions.now<|channel|>commentary<|message|>{no", ("", "to=functions.now {no", [])),
        ("<|channel|>analysis to=python<|message|>print(1)", ("", "to=python print(1)", [])),
        ("<|channel|>commentary to=functions.no", ("", "commentary to=functions.no", [])),
        (f"{ANALYSIS}<|channel|>fin", ("Hm.", "", [])),
        (f"{ANALYSIS}a", ("Hm.", "a", [])),
        ("No header.", ("", "No header.", [])),
    ],
)
def test_a_channels_header_says_what_its_message_is(answers, text, wanted, kind):
    assert answers("gpt-oss", kind=kind).read(text) == wanted


def test_channels_are_split_without_tools_and_stop_strings_spare_the_thinking(answers):
    text = f"{ANALYSIS}{FINAL}Yes. No."
    assert answers("gpt-oss", ()).read(text, stop=["."]) == ("Hm.", "Yes", [])


@pytest.mark.parametrize(
    ("family", "marker"), [("gpt-oss", "<|call|>"), ("gemma", "<|tool_response>")]
)
def test_an_answer_ends_where_the_model_waits_for_a_result(answers, family, marker):
    chat = answers(family)
    assert chat.form.end_ids == set(chat.encode(marker))


@pytest.mark.parametrize("kind", MARKER_KINDS)
@pytest.mark.parametrize(
    ("family", "opening", "closing", "header"),
    [
        ("hermes", "<think>", "</think>\n\n", ""),
        ("mistral", "[THINK]", "[/THINK]", ""),
        ("gemma", "<|channel>thought\n", "<channel|>", ""),
        ("gpt-oss", "<|channel|>analysis<|message|>", NEXT, FINAL),
    ],
)
def test_thinking_is_free_and_the_answer_after_it_is_not(
    answers, family, opening, closing, header, kind
):
    """The answer's pattern could also match the start of a thought."""

    def chat(prompt, **fields):
        grammar = Grammar.regex(r"[^\d\n]{0,9}\d")
        return answers(family, (), kind=kind, prompt=prompt, grammar=grammar, **fields)

    thought, answer = f"any 12 text\n{{é{closing}", f"{header}x1"
    unopened, opened = chat(f"{opening} is a tag"), chat(f"a{opening}")
    off = chat("a", template_options={"enable_thinking": False})
    assert unopened.read(opening + thought + answer) == ("any 12 text\n{é", "x1", [])
    assert unopened.allows(opening + thought + answer) and unopened.allows(answer)
    assert opened.allows(thought + answer) and off.allows(answer)
    assert not (
        unopened.allows(thought + answer) or unopened.allows(f"{opening}{thought}{answer}1")
    )
    assert not (opened.allows(answer) or opened.allows(thought + thought + answer))
    assert not off.allows(opening + thought + answer)


@pytest.mark.parametrize("kind", MARKER_KINDS)
def test_beside_strict_tools_gpt_oss_may_announce_a_call_or_answer_freely(answers, kind):
    chat = answers("gpt-oss", STRICT, kind=kind)
    call = " to=functions.look-up<|channel|>commentary json<|message|>"
    assert chat.allows(f"{ANALYSIS}{FINAL}Any text.")
    assert chat.allows(f"<|channel|>commentary<|message|>Wait.{NEXT}{call}{JSON}")
    assert not chat.allows(f"{FINAL}Any text.{NEXT}{call}{{}}")


def test_gemma_may_mark_empty_thinking_when_it_is_switched_off(answers):
    chat = answers("gemma", template_options={"enable_thinking": False})
    assert chat.read("<|channel>thought\n<channel|>Yes.") == ("", "Yes.", [])


@pytest.mark.parametrize(
    "text",
    [
        f"functools[{OBJECT}]",
        f"[{OBJECT}]",
        f"<|tool_call|> [ {OBJECT} ]",
        f"<|tool_call|>{OBJECT}<|/tool_call|>",
    ],
)
def test_phis_calls_are_read_however_it_opens_them(answers, text):
    assert answers("phi").read(text) == ("", "", CALLS[:1])
    assert answers("phi").read(f"[1] {text[:9]}") == ("", f"[1] {text[:9]}", [])


@pytest.mark.parametrize("closer", ["\n</tool_call>", ""])
def test_qwen_coders_call_is_read_without_its_opener_if_it_names_a_tool(answers, closer):
    call = f"<function=now>\n</function>{closer}"
    assert answers("qwen").read(f"Wait.\n{call}") == ("", "Wait.\n", TO_NOW)
    assert answers("qwen").read(f"<function=now></function>\n{call}") == ("", "", 2 * TO_NOW)
    for text in call.replace("now", "other"), "<function=now></function> is a tag.":
        assert answers("qwen").read(text) == ("", text, [])


def test_gemmas_keys_need_no_quotes_as_its_template_writes_none(answers):
    text = '<|tool_call>call:f{by city:{New York:1},size (m):<|"|>2<|"|>}<tool_call|>'
    tools = [tool("f", {"properties": {"by city": {"type": "object"}}})]
    assert answers("gemma", tools).read(text)[2] == [
        ("f", {"by city": {"New York": 1}, "size (m)": "2"})
    ]
    assert answers("gemma", tools, "required").allows("<|tool_call>call:f{by city:{}}<tool_call|>")


def test_a_template_that_writes_calls_but_shows_no_tools_takes_only_required_ones(answers):
    template = "{{ messages[0].tool_calls }}" + ANSWERS["deepseek"].replace("{", "")
    assert Answers(answers.tokenizer, template, TOOLS, "required").allows(ANSWERS["deepseek"])
    with pytest.raises(RequestError, match="has no tools"):
        Answers(answers.tokenizer, template, TOOLS)


SHORT = {"type": "string", "minLength": 2, "maxLength": 4}
SCHEMAS = [
    {
        "type": "object",
        "properties": {
            "text": SHORT,
            "odd key": {"enum": ["a", "1", 2, None, True]},
            "id": {"type": "string", "pattern": r"^[a-c]\d$|^z$"},
            "day": {"anyOf": [{"type": "string", "format": "date"}, {"type": "null"}]},
            "either": {"type": ["string", "integer"], "maxLength": 2, "minimum": 5, "maximum": 9},
        },
        "required": ["id", "either"],
    },
    {
        "properties": {
            "tree": {"$ref": "#/$defs/tree"},
            "pair": {"prefixItems": [SHORT, {"const": {"a": [1]}}], "items": False, "minItems": 2},
            "set": {"type": "array", "items": {"enum": ["x", "y"]}, "uniqueItems": True},
        },
        "required": ["tree"],
        "$defs": {
            "tree": {
                "type": "object",
                "properties": {
                    "of": {"type": "array", "items": {"$ref": "#/$defs/tree"}, "maxItems": 2}
                },
                "additionalProperties": False,
            }
        },
    },
    {
        "allOf": [
            {"properties": {"n": {"type": "number", "minimum": 1}}, "required": ["n"]},
            {
                "properties": {
                    "n": {"type": "integer", "maximum": 3},
                    "map": {"type": "object", "additionalProperties": {"type": "boolean"}},
                },
                "additionalProperties": False,
            },
        ],
    },
]


@pytest.mark.parametrize("schema", SCHEMAS, ids=["strings", "nested", "allOf"])
@pytest.mark.parametrize(
    ("family", "kind"), [("qwen", "added"), ("gemma", "special"), ("gemma", "plain")]
)
def test_whatever_the_grammar_allows_is_read_as_arguments_that_fit(answers, family, kind, schema):
    tools = [tool("f", schema)]
    fields = {"kind": kind, "parallel": False, "template_options": {"enable_thinking": False}}
    chat, random = answers(family, tools, "required", **fields), Random(0)
    drawn = list(filter(None, (chat.draw(random, 200) for _ in range(4))))
    assert drawn
    for tokens in drawn:
        found = _, text, [(_, arguments)] = chat.read(tokens)
        jsonschema.validate(arguments, schema, format_checker=jsonschema.FormatChecker())
        assert not text and answers(family, tools, **fields).read(tokens) == found


@pytest.mark.parametrize(
    "rules", [{"maxLength": 5000}, {"pattern": "^[^@]{1,500}$"}, {"format": "uri"}], ids=json.dumps
)
def test_a_long_bounded_string_in_xml_stays_within_the_lexers_limits(answers, rules):
    tools = [tool("f", {"properties": {"a": {"type": "string", **rules}}})]
    matcher, chat = answers("qwen", tools, "required").matcher(), answers("qwen")
    call = "<function=f>\n<parameter=a>\nhttps://a.b/c?d=1\n</parameter>\n</function>"
    for token in chat.encode(f"<tool_call>\n{call}\n</tool_call>"):
        matcher.compute_bitmask()
        assert matcher.consume_token(token), matcher.get_error()


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"not": {}}, "Unimplemented.*not"),
        ({"type": "nothing"}, "Invalid type"),
        ({"type": "string", "format": "color"}, "Unknown format: color"),
        ({"$ref": "#/$defs/none"}, "leads to no part"),
        ({"oneOf": [{"minimum": 1}, {"maximum": 2}]}, "oneOf constraints"),
        ({"type": "object", "minProperties": 1}, "minProperties"),
        (False, "no arguments fit"),
    ],
    ids=json.dumps,
)
def test_what_a_spelling_cannot_enforce_is_refused_by_name(answers, schema, cause):
    tools = [tool("f", {"properties": {"a": schema}, "required": ["a"]})]
    with pytest.raises(ValueError, match=cause):
        answers("gemma", tools, "required").matcher()


def test_a_name_that_a_format_cannot_spell_is_refused(answers):
    with pytest.raises(RequestError, match="cannot spell a tool's name"):
        answers("qwen", [tool("a>b", {})], "required")
    text = '<tool_call>\n{"name": "a>\\"b", "arguments": {}}\n</tool_call>'
    chat = answers("hermes", [tool('a>"b', {})], "required")
    assert chat.allows(text) and chat.read(text)[2] == [('a>"b', {})]


@pytest.mark.parametrize(
    ("template", "form"),
    [
        ("{% if tools %}<|start_header_id|>ipython{% endif %}", formats.LLAMA),
        ("<|start_header_id|>You have no tools.{{ messages }}", None),
        ("{{ 'You have no tools.' }}<tool_call>", None),
        ("{# Not [TOOL_CALLS] #}{% if tools %}<tool_call>{% endif %}", formats.HERMES),
        ("{# <|tool_call> #}{{ tools }}", formats.GEMMA),
        ("{{ tools }}<tool_call></tool_call>: <tool_calls>[...]</tool_calls>", formats.APRIEL),
        ("<|start_header_id|>functools[...] {{ functions }}", formats.FUNCTOOLS),
        ("<|tool|>{{ messages[0].tools }}<|/tool|>", formats.PHI),
        ('{% if tools %}<tool_call><invoke name="f">{% endif %}', None),
        ('{% if tools %}Say {"name": ..., "parameters": ...}{% endif %}', formats.LLAMA),
        ('{% if tools %}{"name": f, "description": d, "parameters": p}{% endif %}', None),
        ("{% if tools %}<|start_header_id|>Say [func_name(a=1)]{% endif %}", None),
        ('{% if tools %}<|start_header_id|>Say [{"name": f, "arguments": a}]{% endif %}', None),
    ],
)
def test_format_is_told_from_the_template(answers, template, form):
    assert formats.call_format(outline(template), answers.tokenizer) == form
