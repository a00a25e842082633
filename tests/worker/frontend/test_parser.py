"""The parser of thinking and tool calls gives one result, wherever the text is cut."""

import json
from dataclasses import replace
from itertools import pairwise

import pytest
from fuzzing import damages, json_values
from hypothesis import given
from hypothesis import strategies as st

from lorafleet.worker.chat import formats as known
from lorafleet.worker.chat.answer_format import AnswerFormat
from lorafleet.worker.chat.formats import BARE, HERMES, LLAMA
from lorafleet.worker.chat.messages import ToolUse
from lorafleet.worker.chat.thinking import GEMMA, HARMONY, THINK, thinking_after
from lorafleet.worker.frontend.detokenize import StopFilter
from lorafleet.worker.frontend.parser import AnswerParser
from lorafleet.worker.structured.grammar import Grammar

CALL = '{"name": "f", "arguments": {"a": 1}}'
F = [("name", "f"), ("arguments", '{"a": 1}')]
KEYS = {HERMES: "arguments", LLAMA: "parameters"}
FRAGMENTS = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_tag|>", "<", "</", "<t"),
    *(CALL, '{"name": "f"', ', "arguments": ', ', "parameters": ', '{"a": "}\\""}', "null"),
    *'{}"\\;, \nxé',
]
texts = st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=2), max_size=14).map("".join)
cuts = st.sets(st.integers(0, 150))


def answer(start, calls, constrained=False, thinking=THINK):
    """The format of an answer that may call the one tool `f`."""
    tools = ToolUse({"f": {}}, forced=False, guarded=False, parallel=True) if calls else None
    thinking = thinking if start != "never" or thinking.channels else None
    return AnswerFormat(Grammar.regex(".*") if constrained else None, thinking, start, tools, calls)


def forcing(form):
    return replace(form, tools=form.tools and replace(form.tools, forced=True))


formats = st.builds(
    answer,
    st.sampled_from(["never", "maybe", "begun"]),
    st.sampled_from([None, HERMES, LLAMA, BARE]),
    st.booleans(),
)


def parse(text, form, at=(), forced=False, stops=(), split=True):
    """All that is found in a text that is cut `at` those places, as a list of kinds and texts.

    Texts of one kind are joined. They come in the order of a delta's fields.
    """
    stopper = StopFilter(stops)
    parser = AnswerParser(forcing(form) if forced else form, stopper, split)
    edges = [0, *sorted(edge for edge in at if edge <= len(text)), len(text)]
    thought, said, names, arguments = "", "", [], []
    for number, (start, end) in enumerate(pairwise(edges), 2):
        reasoning, content, calls = parser.add(text[start:end], last=number == len(edges))
        assert not reasoning or not (said or names) or form.thinking.channels
        assert len({call.number for call in calls}) == len(calls)
        thought, said = thought + reasoning, said + content
        for call in calls:
            assert bool(call.name) == bool(call.id) == (call.number == len(names))
            if call.name:
                names.append(call.name), arguments.append("")
            arguments[call.number] += call.arguments
        if stopper.stopped:
            break
    found = [("reasoning", thought), ("content", said)]
    for name, written in zip(names, arguments, strict=True):
        found += ("name", name), ("arguments", written)
    return [(kind, part) for kind, part in found if part]


@pytest.mark.fuzz
@given(texts, formats, cuts, st.booleans(), st.lists(st.sampled_from(FRAGMENTS), max_size=1))
def test_any_cuts_give_the_same_pieces(text, form, at, forced, stops):
    forced |= form.calls == BARE
    whole = parse(text, form, (), forced, stops)
    assert parse(text, form, at, forced, stops) == whole
    assert parse(text, form, range(999), forced, stops) == whole


@pytest.mark.fuzz
@given(texts, formats, cuts)
def test_an_answer_that_is_not_split_stays_as_it_was_written(text, form, at):
    assert parse(text, form, at, split=False) == [("content", text)][: len(text)]


@pytest.mark.fuzz
@given(texts, st.sampled_from([HERMES, LLAMA]), cuts)
def test_text_without_a_sound_call_is_all_content(text, form, at):
    pieces = parse(text, answer("never", form), at)
    assert "name" in dict(pieces) or pieces == [("content", text)][: len(text)]


XML = (
    "<tool_call>|\n|<function=f>|\n|<parameter=a>|\n|x|\n|</parameter>|\n|</function>|</tool_call>"
)
SOUND = [
    (known.QWEN_XML, THINK, f"<think>|a|</think>|{XML}|\n|{XML}".split("|")),
    (
        known.GLM,
        THINK,
        "<tool_call> f <arg_key> a </arg_key> <arg_value> 1 </arg_value> </tool_call>",
    ),
    (
        known.GEMMA,
        GEMMA,
        '<|channel> thought \n a <channel|> <|tool_call> call:f { a : [ <|"|> x <|"|> , 1 ] } '
        "<tool_call|>",
    ),
    (known.LFM, THINK, "<|tool_call_start|> [ f ( a = ' x \\ n ' ) , f ( ) ] <|tool_call_end|>"),
    (
        known.MISTRAL_WITH_IDS,
        THINK,
        "a [TOOL_CALLS] f [CALL_ID] 1 [ARGS] { } [TOOL_CALLS] f [ARGS] {}",
    ),
    (known.MISTRAL_LIST, THINK, ["[TOOL_CALLS]", "[", CALL, ", ", CALL[:-1], ', "id": "1"}', "]"]),
    (known.PHI, THINK, ["<|tool_call|>", "[", CALL, "]", "<|/tool_call|>", "functools", "[", CALL]),
    (
        known.HARMONY,
        HARMONY,
        "<|channel|> analysis <|message|> a <|end|> <|start|> assistant <|channel|> final "
        "<|message|> b <|end|> <|start|> assistant to=functions.f <|message|> { } <|call|>",
    ),
]


@st.composite
def damaged_answers(draw):
    """A format, and an answer in it with a few pieces dropped, replaced or added."""
    calls, thinking, parts = draw(st.sampled_from(SOUND))
    parts = parts.split(" ") if isinstance(parts, str) else list(parts)
    for _ in range(draw(st.integers(0, 3))):
        place = draw(st.integers(0, len(parts) - 1))
        parts[place : place + draw(st.integers(0, 1))] = [draw(st.sampled_from([*parts, "", " "]))]
    start = draw(st.sampled_from(["maybe", "begun", "never"]))
    text = "".join(parts)
    return answer(start, calls, thinking=thinking), text[: len(text) - draw(st.integers(0, 40))]


@pytest.mark.fuzz
@given(damaged_answers(), cuts, st.booleans(), st.sampled_from([(), ("x",), ("\n",)]))
def test_every_format_gives_the_same_pieces_wherever_it_is_cut(damaged, at, forced, stops):
    form, text = damaged
    whole = parse(text, form, (), forced, stops)
    assert parse(text, form, at, forced, stops) == whole
    assert parse(text, form, range(999), forced, stops) == whole
    assert parse(text, form, at, split=False) == [("content", text)][: len(text)]


@pytest.mark.fuzz
@given(damaged_answers(), cuts)
def test_in_every_format_a_call_is_sound_or_comes_back_as_text(damaged, at):
    form, text = damaged
    form = form if form.thinking == HARMONY else replace(form, thinking=None)
    pieces = parse(text, form, at)
    assert all(isinstance(json.loads(part), dict) for kind, part in pieces if kind == "arguments")
    if "name" not in dict(pieces) and not form.thinking:
        assert pieces == [("content", text)][: len(text)]


values = st.recursive(
    st.none() | st.integers() | texts, lambda inner: st.dictionaries(texts, inner), max_leaves=4
)


@pytest.mark.fuzz
@given(st.lists(st.dictionaries(texts, values, max_size=2), min_size=1, max_size=3), st.data())
def test_calls_come_back_whatever_their_arguments_hold(calls, data):
    form, forced = data.draw(st.sampled_from([HERMES, LLAMA])), data.draw(st.booleans())
    written = [json.dumps({"name": "f", KEYS[form]: call}) for call in calls]
    text = "\n".join(f"{form.opener}{call}{form.closer}" for call in written)
    wanted = [p for call in calls for p in (("name", "f"), ("arguments", json.dumps(call)))]
    assert parse(text, answer("never", form), data.draw(cuts), forced) == wanted


@pytest.mark.fuzz
@given(st.sampled_from([HERMES, LLAMA]), json_values, json_values, st.none() | damages, cuts)
def test_whatever_comes_out_as_a_call_has_a_name_and_an_object(form, name, arguments, damage, at):
    written = [{"name": given_name, KEYS[form]: arguments} for given_name in (name, "f")]
    text = "".join(f"{form.opener}{json.dumps(call)}{form.closer}" for call in written)
    text = damage.to(text.encode()).decode(errors="replace") if damage else text
    pieces = parse(text, answer("never", form), at)
    for (kind, part), following in pairwise([*pieces, None]):
        if kind == "name":
            assert part and following[0] == "arguments"
            assert isinstance(json.loads(following[1]), dict)


@pytest.mark.parametrize(
    ("form", "text", "wanted"),
    [
        (HERMES, f"Sure.\n<tool_call>\n{CALL}\n</tool_call>\n", [("content", "Sure.\n"), *F]),
        (HERMES, f"\n\n<tool_call>{CALL}</tool_call> Done", [("content", " Done"), *F]),
        (HERMES, f"<tool_call>{CALL}", F),
        (HERMES, '<tool_call>{"arguments":{"a": 1},"name":"f"}</tool_call>', F),
        (HERMES, '<tool_call>{"name": "f", "arguments": "{\\"a\\": 1}"}</tool_call>', F),
        (HERMES, '<tool_call>{"name": "g"}</tool_call>', [("name", "g"), ("arguments", "{}")]),
        (
            HERMES,
            f'<tool_call>{{"name": "f", </tool_call><tool_call>{CALL}</tool_call>',
            [("content", '<tool_call>{"name": "f", </tool_call>'), *F],
        ),
        (
            LLAMA,
            '{"type": "function", "name": "f", "parameters": {"a": 0.10000000000000000001}}',
            [("name", "f"), ("arguments", '{"a": 0.10000000000000000001}')],
        ),
        (LLAMA, f"<|python_tag|>{CALL}; {CALL}", F + F),
        (LLAMA, f"Like so: {CALL}", [("content", "Like so: "), *F]),
    ],
)
def test_calls_are_read_as_models_write_them(form, text, wanted):
    assert parse(text, answer("never", form), range(999)) == wanted


@pytest.mark.parametrize(
    ("form", "text"),
    [
        (HERMES, CALL),
        (HERMES, f"<tool_call>{CALL[:-1]}"),
        (HERMES, f"<tool_call>{CALL} junk</tool_call>"),
        (HERMES, '<tool_call>{"name": "f", "arguments": [1]}</tool_call>'),
        (HERMES, '<tool_call>{"name": "f", "arguments": {"a": NaN}}</tool_call>'),
        (HERMES, '<tool_call>{"name": "f", "arguments": {}, "note": "x"}</tool_call>'),
        (HERMES, '<tool_call>{"name": "f", "name": "g"}</tool_call>'),
        (HERMES, '<tool_call>{"name": "f", "arguments": ' + '{"a":' * 5000 + "1" + "}" * 5001),
        (LLAMA, '{"name": "Ada", "parameters": {}}'),
        (LLAMA, '{"name": "f"}'),
        (LLAMA, "<|python_tag|>print({1})"),
    ],
    ids=lambda case: case[:60] if isinstance(case, str) else "",
)
def test_malformed_call_stays_content(form, text):
    assert parse(text, answer("never", form)) == [("content", text)]


@pytest.mark.parametrize(
    ("form", "text", "wanted"),
    [
        (("maybe", None), "<think>\na\n</think>\n\nb", {"reasoning": "\na\n", "content": "\n\nb"}),
        (("maybe", None, True), "<think>a</think>\n\nb", {"reasoning": "a", "content": "b"}),
        (("maybe", None), " b <think>a</think>", {"content": " b <think>a</think>"}),
        (("maybe", None), "<think>cut off</thi", {"reasoning": "cut off</thi"}),
        (("begun", None), " a</think>b</think>", {"reasoning": " a", "content": "b</think>"}),
        (("never", None), "<think>a</think>", {"content": "<think>a</think>"}),
        (("begun", HERMES), f"<tool_call>{CALL}", {"reasoning": f"<tool_call>{CALL}"}),
    ],
)
def test_leading_thinking_is_split_off(form, text, wanted):
    assert dict(parse(text, answer(*form), range(999))) == wanted


WHOLE = f"<tool_call>\n{CALL}\n</tool_call>"


@pytest.mark.parametrize(
    ("form", "thought", "calls"),
    [
        (HERMES, "So\n", WHOLE),
        (HERMES, "", f"{WHOLE}\n{WHOLE}\n"),
        (HERMES, f"Not {WHOLE}, but ", WHOLE),
        (LLAMA, "So ", f"<|python_tag|>{CALL}"),
        (LLAMA, "So ", CALL),
        (HERMES, f"{WHOLE} or not", ""),
        (HERMES, f"{WHOLE}<tool_call>{CALL[:-1]}", ""),
        (HERMES, f"{WHOLE}</thi", ""),
        (LLAMA, '{"name": "Ada", "parameters": {}}', ""),
    ],
)
def test_whole_calls_that_end_unclosed_thinking_are_calls(form, thought, calls):
    wanted = [("reasoning", thought)] * bool(thought) + F * calls.count(CALL)
    assert parse(f"<think>{thought}{calls}", answer("maybe", form), range(999)) == wanted
    assert parse(thought + calls, answer("begun", form)) == wanted


def test_a_call_within_closed_thinking_is_only_thought_of():
    found = parse(f"{WHOLE}\n</think>No.", answer("begun", HERMES), range(999))
    assert found == [("reasoning", f"{WHOLE}\n"), ("content", "No.")]


def test_only_what_may_be_a_marker_or_an_unproven_call_is_held_back():
    def parser(form):
        return AnswerParser(form, StopFilter(()))

    assert parser(answer("maybe", HERMES)).add("a <tool") == ("", "a ", ())
    start = '<tool_call>\n{"name": "f", "arguments": {"a'
    assert parser(answer("never", HERMES)).add(start) == ("", "", ())
    forced = parser(forcing(answer("never", HERMES)))
    _, _, (call,) = forced.add(start)
    assert (call.name, call.arguments) == ("f", '{"a')
    assert forced.add("", last=True) == ("", "", ()) and not forced.called


def test_text_and_calls_come_out_in_the_order_in_which_they_were_written():
    parser = AnswerParser(answer("never", HERMES), StopFilter(()))
    found = [parser.add(character) for character in f"So {WHOLE} Done"]
    assert "".join(text + "(f)" * len(calls) for _, text, calls in found) == "So (f) Done"


def test_without_parallel_calls_only_the_first_is_passed_on():
    form = answer("never", HERMES)
    form = replace(form, tools=replace(form.tools, parallel=False))
    for forced in (False, True):
        assert parse(f"{WHOLE}\n{WHOLE.replace('1', '2')}", form, range(999), forced) == F


def test_a_stop_string_ends_the_answer_and_lets_out_what_was_held_for_a_call():
    text = f"{WHOLE}<tool_call>{{. and more"
    found = parse(text, answer("never", HERMES), range(999), stops=["."])
    assert found == [("content", "<tool_call>{"), *F]


@pytest.mark.parametrize(
    ("thinking", "text", "stop", "wanted"),
    [
        ("maybe", "<think>a.b</think>\n\nc.d", ".", "<think>a.b</think>\n\nc"),
        ("maybe", " <think>a\n</think>\n\nb\nc", "\n", " <think>a\n</think>b"),
        ("maybe", "<think>a</think>b>c", ">", "<think>a</think>b"),
        ("maybe", "<think>a</think>b", ">b", None),
        ("maybe", "<think>a.b</thi", ".", None),
        ("maybe", "a<think>b.c", ".", "a<think>b"),
        ("maybe", "<thi.nk>", ".", "<thi"),
        ("begun", "a.b</think>c.d", ".", "a.b</think>c"),
        ("never", "<think>a.b", ".", "<think>a"),
    ],
)
def test_stop_strings_end_the_answer_and_never_the_thinking(thinking, text, stop, wanted):
    for pieces in ([text], list(text)):
        stopper, sent = StopFilter([stop]), ""
        parser = AnswerParser(answer(thinking, None), stopper, split=False)
        for number, piece in enumerate(pieces, 1):
            sent += parser.add(piece, last=number == len(pieces))[1]
            if stopper.stopped:
                break
        assert (sent, stopper.stopped) == ((wanted, stop) if wanted else (text, None))


@pytest.mark.parametrize(
    ("prompt", "continued", "thinking"),
    [
        ("user: what is <think>?\nassistant:", "", "maybe"),
        ("assistant:<think>\n", "", "begun"),
        ("assistant:<think>\n\n</think>\n\n", "", "never"),
        ("assistant:<think>So", "<think>So", "begun"),
        ("assistant:So", "So", "never"),
    ],
)
def test_the_prompts_end_says_whether_thinking_comes(prompt, continued, thinking):
    assert thinking_after(THINK, prompt, continued) == thinking
