"""A chat reaches its template as in transformers, and in another form only to lose no text."""

import asyncio
from contextlib import closing
from dataclasses import replace

import pytest
from answers import tool, with_markers
from transformers import AutoTokenizer

from lorafleet.models.errors import RequestError
from lorafleet.models.text.template_process import outline
from lorafleet.models.text.tokenizer import Templates, Tokenizers
from lorafleet.worker.chat import formats
from lorafleet.worker.chat.messages import Chat
from lorafleet.worker.chat.template import render_chat
from lorafleet.worker.chat.thinking import thinking_format


def each_message(body):
    return "{% for m in messages %}<{{ m.role }}>" + body + "{% endfor %}"


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


def parts(*texts, **fields):
    return [{"type": "text", "text": text, **fields} for text in texts]


PLAIN = each_message("{{ m.content }}")
ALL_PARTS = "{% for p in m.content %}{{ p.lang }}{{ p.text }};{% endfor %}"
EITHER = "{% if m.content is string %}{{ m.content }}{% else %}" + ALL_PARTS + "{% endif %}"
CHAT = [said("system", parts("a", "b")), said("user", parts("c", "d", lang="sv:"))]
IMAGE = {"type": "image"}


@pytest.fixture(scope="module")
def render(base):
    def call(template, messages, markers="", effort=None, **options):
        tokenizer = replace(tokenizers.base, templates=Templates(template))
        if markers:
            tokenizer = with_markers(tokenizer, markers, "special")
        chat = Chat(tuple(messages), options, reasoning_effort=effort)
        return asyncio.run(render_chat(chat, tokenizer, ""))[0]

    with closing(Tokenizers(base)) as tokenizers:
        yield call


@pytest.mark.parametrize(
    "template",
    [
        each_message(ALL_PARTS),
        each_message(EITHER),
        each_message("{{ m.content | map(attribute='text') | join(' & ') | upper }}"),
        each_message("{% for p in m.content %}{{ p[p.type] }}{% endfor %}"),
        "{{ messages | tojson }}",
    ],
)
def test_template_that_reads_parts_gets_them_as_in_transformers(base, render, template):
    oracle = AutoTokenizer.from_pretrained(base, chat_template=template)
    assert render(template, CHAT) == oracle.apply_chat_template(CHAT, tokenize=False)


@pytest.mark.parametrize(
    "body",
    [
        "{{ m.content }}",
        "{{ m.content | trim }}",
        "{{ '' + m.content }}",
        "{% if m.content is string %}{{ m.content }}{% endif %}",
        "{{ m.content if m.content is string else m.content[0].text }}",
        "{{ m.content[0].text }}",
    ],
)
def test_parts_are_joined_for_a_template_that_would_spoil_or_drop_them(render, body):
    assert render(each_message(body), CHAT) == "<system>a\nb<user>c\nd"


def test_each_message_gets_the_form_that_its_role_needs(render):
    body = "{% if m.role == 'system' %}{{ m.content }}{% else %}" + ALL_PARTS + "{% endif %}"
    chat = [*CHAT, said("assistant", "e")]
    assert render(each_message(body), chat) == "<system>a\nb<user>sv:c;sv:d;<assistant>e;"


def test_text_is_not_taken_for_shown_because_the_template_has_the_same_word(render):
    assert render(each_message(ALL_PARTS), [said("user", "user")]) == "<user>user;"


def test_last_part_can_be_continued(render):
    chat = [said("assistant", parts("a", "b "))]
    assert render(each_message(EITHER), chat, continue_final_message=True) == "<assistant>a;b "
    assert render(PLAIN, chat, continue_final_message=True) == "<assistant>a\nb "


@pytest.mark.parametrize(
    ("body", "chat", "cause"),
    [
        (
            "{% if m.role != 'system' %}{{ m.content }}{% endif %}",
            [said("user", "a"), said("system", "b")],
            r"messages\[1\] because of its role",
        ),
        (
            "{% if m.role in ('user', 'assistant') %}{{ m.content }}{% endif %}",
            [said("user", "Add."), said("assistant", "Is it 4?"), said("tool", "4")],
            r"messages\[2\] because of its role",
        ),
        (
            "{% if loop.first or m.role != 'system' %}{{ m.content }}{% endif %}",
            [said("user", "Be brief."), said("system", "Be brief.")],
            r"messages\[1\] because of its role",
        ),
        (
            "{{ '<image>' if m.content[0].type == 'image' else m.content[0].text }}",
            [said("user", [IMAGE, *parts("b")])],
            r"messages\[0\] beside its media",
        ),
        ("{{ raise_exception('No ' ~ m.content) }}", [said("user", parts("way"))], "No way"),
    ],
)
def test_text_that_no_form_shows_is_refused(render, body, chat, cause):
    with pytest.raises(RequestError, match=cause):
        render(each_message(body), chat)


def test_template_may_still_choose_among_turns(render):
    chat = [said("user", "a"), said("assistant", "b"), said("user", "c")]
    assert render("{{ messages[-1].content }}", chat) == "c"


@pytest.mark.parametrize(
    ("opening", "role"),
    [
        ("You help a developer.", "system"),
        ("{{ 'developer' }}{# developer #}", "system"),
        ("{% if messages[0].role == 'developer' %}{% endif %}", "developer"),
        ("{% set r = ['system', 'developer'] %}{{ messages[0].role in r }}", "developer"),
        ("{{ messages | selectattr('role', 'eq', 'developer') | list | length }}", "developer"),
        ("{{ {'developer': 1}[messages[0].role] }}", "developer"),
    ],
)
def test_developer_is_system_unless_the_templates_code_knows_it(render, opening, role):
    assert render(opening + PLAIN, [said("developer", "a")]).endswith(f"<{role}>a")


def exchange(call_id):
    call = {"id": call_id, "function": {"name": "f", "arguments": {}}}
    return [said("assistant", "", tool_calls=[call]), said("tool", "a", tool_call_id=call_id)]


@pytest.mark.parametrize(
    ("opening", "knows"),
    [
        ("Never write tool_calls.{# tool_calls #}{{ 'tool_calls' }}", False),
        ("{{ messages[0].tool_calls | length }}", True),
        ("{{ messages[0]['tool_calls'] | length }}", True),
        ("{{ messages[0].get('tool_calls') | length }}", True),
        ("{{ 'tool_calls' in messages[0] }}", True),
    ],
)
def test_calls_become_text_unless_the_templates_code_reads_them(render, opening, knows):
    text = "" if knows else '{"name": "f", "arguments": {}}'
    assert render(opening + PLAIN, exchange("1")).endswith(f"<assistant>{text}<tool>a")


def test_any_call_ids_pass_a_template_that_wants_nine_letters_and_others_see_them_as_given(render):
    ids = "{% set id = m.tool_calls[0].id if m.tool_calls else m.tool_call_id %}"
    check = "{% if id | length != 9 or not id.isalnum() %}{{ raise_exception('9') }}{% endif %}"
    shown = "{% for m in messages %}" + ids + "CHECK{{ id }} {{ m.content }} {% endfor %}"
    given = ["call_" + "0" * 24, "call_" + "0" * 23 + "1", "abcDEF123"]
    chat = [message for call_id in given for message in exchange(call_id)]
    found = render(shown.replace("CHECK", check), chat).split()
    assert found[::3] == found[1::3] and len(set(found[::3])) == 3 and found[6] == given[2]
    assert render(shown.replace("CHECK", ""), chat).split()[::3] == given


TOOLS = [tool("f", {})]
LISTED = '[{"name": "f", "parameters": {}}]'


def test_phi_gets_its_tools_in_the_system_message_and_its_calls_as_it_writes_them(render):
    body = "{{ m.content }}{% if 'tools' in m %}<|tool|>{{ m.tools }}<|/tool|>{% endif %}"
    assert render(each_message(body), exchange("1"), tools=TOOLS) == (
        f"<system><|tool|>{LISTED}<|/tool|>"
        '<assistant><|tool_call|>[{"name": "f", "arguments": {}}]<|/tool_call|><tool>a'
    )


def test_internlm_gets_its_tools_and_their_results_under_its_own_roles(render):
    chat, template = [said("system", "s"), *exchange("1")], "<|im_start|>" + PLAIN
    assert render(template, chat, "<|action_start|><|plugin|>", tools=TOOLS) == (
        f"<|im_start|><system>s<system name=<|plugin|>>{LISTED}<assistant><|action_start|>"
        '<|plugin|>\n{"name": "f", "parameters": {}}<|action_end|><environment name=<|plugin|>>a'
    )
    assert "plugin" not in render(template, chat, tools=TOOLS)


def test_gpt_oss_sees_all_of_a_reply_that_is_sent_back(render):
    """Its template shows one call of a message, and refuses text beside thinking."""
    template = "<|channel|>{{ reasoning_effort }}{{ '' + tools[0].function.description }}"
    template += each_message(
        "{% if m.content and m.thinking %}{{ raise_exception('Both.') }}{% endif %}"
        "{{ m.thinking }}{{ m.content }}{{ m.tool_calls[0].function.name if m.tool_calls }}"
    )
    calls = [{"id": name, "function": {"name": name, "arguments": {}}} for name in "fg"]
    chat = [said("assistant", "Wait.", reasoning="Hm.", tool_calls=calls)]
    chat += [said("tool", f"from {name}", tool_call_id=name) for name in "gf"]
    assert render(template, chat, effort="max", tools=TOOLS) == (
        "<|channel|>high<assistant>Hm.\nWait.f<tool>from f<assistant>g<tool>from g"
    )


def two_calls(content=""):
    calls = [{"id": name, "function": {"name": name, "arguments": {"a": 1}}} for name in "fg"]
    results = [said("tool", f"from {name}", tool_call_id=name) for name in "fg"]
    return [said("user", "u"), said("assistant", content, tool_calls=calls), *results]


def test_gemmas_turn_stays_open_after_a_reply_with_text_and_calls(render):
    """Its template writes a message's text after the results, and then ends the turn."""
    body = "{{ '(' + m.reasoning + ')' if m.reasoning }}{{ m.tool_calls | length }}{{ m.content }}"
    template = "{# <|tool_call> #}" + each_message(body)
    assert render(template, 2 * two_calls("Wait.")).split("<user>0u")[1:] == [
        f"<assistant>{reply}<tool>0from f<tool>0from g" for reply in ("2Wait.", "(Wait.)2")
    ]


def test_a_template_that_takes_one_call_at_a_time_gets_each_with_its_result(render):
    body = "{{ raise_exception('One.') if m.tool_calls | length > 1 }}{{ m.content }}"
    template = each_message(body + "{{ m.tool_calls[0].function.name if m.tool_calls }}")
    assert (
        render(template, two_calls()) == "<user>u<assistant>f<tool>from f<assistant>g<tool>from g"
    )


def test_a_template_that_joins_arguments_to_text_gets_them_as_text(render):
    template = each_message(
        "{% for c in m.tool_calls %}{{ '>' + c.function.arguments }}{% endfor %}"
    )
    assert render(template, two_calls()[1:2]) == '<assistant>>{"a": 1}>{"a": 1}'


def test_deepseek_sees_its_calls_although_its_template_wants_a_null_content_beside_them(render):
    opener = formats.DEEPSEEK.opener
    body = "{% if m.content is none %}" + opener + "```json{{ m.tool_calls }}{% endif %}"
    prompt = render(each_message(body + "{{ m.content }}"), two_calls())
    assert prompt.count(opener) == 1 and prompt.count('\n```json\n{"a": 1}\n```') == 2


def test_a_tool_gets_the_fields_that_it_may_leave_out_if_its_template_needs_them(render):
    template = "{{ tools | map(attribute='function.parameters.properties') | tojson }}" + PLAIN
    tools = [{"type": "function", "function": {"name": "f"}}]
    assert render(template, [said("user", "u")], tools=tools) == "[{}]<user>u"


def test_firefunction_gets_its_tools_as_a_text(render):
    template = "functools[ {{ functions + datetime[:2] }}" + PLAIN
    assert render(template, [said("user", "u")], tools=TOOLS) == f"functools[ {LISTED}20<user>u"


def test_mistral_gets_earlier_thinking_as_a_part(render):
    part = "{{ '[THINK]' + p.thinking + '[/THINK]' if p.type == 'thinking' else p.text }}"
    template = each_message("{% for p in m.content %}" + part + "{% endfor %}")
    chat = [said("assistant", "Yes.", reasoning="Hm.")]
    assert render(template, chat) == "<assistant>[THINK]Hm.[/THINK]Yes."


@pytest.mark.parametrize(
    ("template", "wanted"),
    [
        ("{% if enable_thinking %}/think{% endif %}", True),
        ("{{ content.split('</think>')[-1] }}", True),
        ("assistant\n<think>\n", True),
        ("Reason between <think> and </think> tags.", True),
        ("{# Markers: <think> #}", True),
        ("You have no enable_thinking switch.{{ 'enable_thinking' }}", False),
        ("{% set enable_thinking = false %}{{ enable_thinking }}", False),
        ("Never write a <think> tag.", False),
        ("{# It has no <think> section. #}", False),
    ],
)
def test_thinking_is_told_from_code_and_markers_and_not_from_prose(template, wanted):
    assert bool(thinking_format(outline(template))) == wanted
