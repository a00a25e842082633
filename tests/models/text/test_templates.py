"""Chat templates give transformers' text, and a hostile one is stopped without harming others."""

import asyncio
import json
import subprocess
import sys
from contextlib import closing, suppress
from dataclasses import replace

import psutil
import pytest
import tiny
from engines import eventually
from transformers import AutoTokenizer

from lorafleet.models import sandbox
from lorafleet.models.adapter.folder import adapter_files
from lorafleet.models.adapter.report import inspect_adapter
from lorafleet.models.checkpoint.base import BaseCheckpoint
from lorafleet.models.errors import AdapterError, RequestError
from lorafleet.models.limits import LIMITS
from lorafleet.models.text.template_files import Templates
from lorafleet.models.text.tokenizer import Tokenizers
from lorafleet.worker.chat.messages import Chat
from lorafleet.worker.chat.template import render_chat

USER = {"role": "user", "content": " héllo <b> 😀\n"}
TOOLS = [{"type": "function", "function": {"name": "météo", "parameters": {"b": 1.0, "a": None}}}]
CALL = {"role": "assistant", "content": None, "tool_calls": TOOLS, "reasoning": "Cold? "}
CONTINUE = {"continue_final_message": True, "add_generation_prompt": False}
CHATS = [
    ([USER], {"enable_thinking": False, "bos_token": "^"}),
    ([USER, CALL, {"role": "tool", "content": "3°"}], {"tools": TOOLS, "documents": [{"a": "b"}]}),
    ([USER, {"role": "assistant", "content": "So far "}], CONTINUE),
    ([{"role": "assistant", "content": [{"text": "One"}, {"text": "two"}, {}]}], CONTINUE),
    ([USER, CALL], CONTINUE),
    ([USER, CALL], CONTINUE | {"continue_final_message": "reasoning_content"}),
    ([USER], CONTINUE | {"add_generation_prompt": True}),
]
# Between them they use all that transformers adds to Jinja, and all that Jinja imports late.
TEMPLATES = [
    tiny.CHAT_TEMPLATE,
    "{% for m in messages %}\n  {% if m.content %}\n{{ m.content | trim }}|\n  {% endif %}\n"
    "{{ m.reasoning_content }}{{ m.thinking }}{{ 'content' in m }}{% endfor %}\n",
    "{{ tools | tojson }}{{ documents | tojson(indent=2) }}{{ enable_thinking is defined }}"
    "{{ tools | tojson(true, none, (',', ':'), true) }}{# content #}{{ messages | pprint }}",
    "{% set ns = namespace({'n': 0}, self='') %}{% for m in messages[::-1] %}"
    "{% if m.role == 'tool' %}{% continue %}{% endif %}{% set ns.n = ns.n + 1 %}{% break %}"
    "{% endfor %}{{ ns.n }}{{ dict(a=1) }}{{ dict.fromkeys('ab') }}",
    "{% set x = 1 %}{% generation %}{% set x = 2 %}{{ messages[-1].content }}{% endgeneration %}"
    "{{ x }}{{ strftime_now('%Y') }}{{ '\\N{DEGREE SIGN}\\u00e9' | wordwrap | urlencode }}"
    "{{ '&deg;' | striptags }}{{ lipsum(1) is string }}{{ '{}'.format(1) }}",
    "{{ messages[0].content.absent.deeper }}",
]

ENDLESS = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
DOUBLING = "{% set ns = namespace(a=X, b=X) %}{% for _ in range(80) %}STEP{% endfor %}"
HOSTILE = {
    "loops": (ENDLESS, "seconds"),
    "power": ("{{ 9 ** (9 ** 9) > 1 }}", "seconds"),
    "comparison in C": (
        DOUBLING.replace("X", "[]").replace(
            "STEP", "{% set ns.a = [ns.a, ns.a] %}{% set ns.b = [ns.b, ns.b] %}"
        )
        + "{{ ns.a == ns.b }}",
        "seconds",
    ),
    "doubling": (
        DOUBLING.replace("X", "'x'").replace("STEP", "{% set ns.a = ns.a ~ ns.a %}"),
        "memory|seconds",
    ),
    "product": ("{{ 'x' * 10 ** 10 }}", "memory"),
    "center": ("{{ 'x' | center(10 ** 10) }}", "memory"),
    "indent": ("{{ 'x' | indent(10 ** 10) }}", "memory"),
    "format": ("{{ '%2000000000d' | format(1) }}", "memory"),
    "join": ("{{ range(99999) | join('x' * 99999) }}", "memory"),
    "output": ("{% for _ in range(99999) %}{{ messages }}{% endfor %}", "writes more than"),
    "recursion": ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "too deeply"),
    "nesting": ("{{" + "(" * 9999 + ")" * 9999 + "}}", "too deeply"),
    "source": ("x" * 10**6, "characters long"),
    "escape": ("{{ cycler.__init__.__globals__.os }}", "sandbox"),
    "type": ("{{ dict.__class__.mro() }}", "sandbox"),
    "hook": ("{{ namespace(__html__=range) | e }}", "sandbox"),
    "mutation": ("{{ messages.clear() }}", "sandbox"),
}


@pytest.fixture(scope="module")
def shared(untied_base):
    with closing(Tokenizers(untied_base)) as tokenizers:
        yield tokenizers


@pytest.fixture
def fresh(untied_base):
    with closing(Tokenizers(untied_base)) as tokenizers:
        yield tokenizers


def using(tokenizers, template):
    return replace(tokenizers.base, templates=Templates(template))


def render(tokenizer, messages, options):
    return asyncio.run(tokenizer.render_async(messages, options))


@pytest.mark.parametrize("template", TEMPLATES, ids=range(len(TEMPLATES)))
def test_text_and_refusals_are_those_of_transformers(shared, untied_base, template):
    oracle = AutoTokenizer.from_pretrained(untied_base, chat_template=template)
    for messages, options in CHATS:
        expected = found = None
        with suppress(Exception):
            flags = {"add_generation_prompt": True, "tokenize": False}
            expected = oracle.apply_chat_template(messages, **flags | options)
        with suppress(RequestError):
            found = render(using(shared, template), messages, options)
        assert found == expected
        assert found or "continue_final_message" in options or "absent" in template


@pytest.mark.parametrize("form", ["files", "config", "store"])
def test_tools_go_to_the_tool_use_template(shared, untied_base, folder, tmp_path, form):
    saved = AutoTokenizer.from_pretrained(untied_base)
    saved.chat_template = {"default": "plain", "tool_use": "{{ tools | length }} tools", "rag": "x"}
    saved.save_pretrained(folder, save_jinja_files=form != "config")
    if form == "store":
        files, folder = adapter_files(folder), tmp_path
        for path in files:
            path.rename(folder / path.name)
        assert len(adapter_files(folder)) == len(files)
    adapter = shared.for_adapter(folder)
    for tools in (None, [], TOOLS):
        expected = saved.apply_chat_template([USER], tools, tokenize=False)
        assert render(adapter, [USER], {"tools": tools}) == expected


def test_only_a_copy_of_the_bases_template_inherits_its_tool_use_template(tmp_path):
    base, tokenizer = tiny.make_base(tmp_path / "base"), tiny.make_tokenizer()
    for name, template in {"base": {"default": "a", "tool_use": "b"}, "a": "a", "c": "c"}.items():
        tokenizer.chat_template = template
        tokenizer.save_pretrained(tmp_path / name)
    for flag, expected in ((None, ["b", "b", "c"]), ("flag", ["flag", "flag", "c"])):
        found = map(Tokenizers(base, flag).for_adapter, (base, tmp_path / "a", tmp_path / "c"))
        assert [tokenizer.template({"tools": []}) for tokenizer in found] == expected


@pytest.mark.slow
@pytest.mark.parametrize(("template", "cause"), HOSTILE.values(), ids=HOSTILE)
def test_hostile_template_is_refused_and_the_next_one_renders(shared, monkeypatch, template, cause):
    monkeypatch.setattr(LIMITS.template, "render_seconds", 0.3 if "seconds" in cause else 2)
    with pytest.raises(AdapterError, match=cause):
        shared.try_templates(using(shared, template))
    with pytest.raises(RequestError, match=cause):
        asyncio.run(render_chat(Chat((USER,)), using(shared, template), ""))
    assert USER["content"] in render(shared.base, [USER], {})


@pytest.mark.parametrize("name", ["chat_template.jinja", "tool_use.jinja"])
def test_registration_tries_each_template_but_lets_it_be_choosy(shared, untied_base, folder, name):
    (folder / name).write_text("{{ raise_exception('A system message comes first.') }}")
    report = inspect_adapter(folder, BaseCheckpoint(untied_base), "base", shared, "auto")
    assert "chat_template" in report.features
    (folder / name).write_text(HOSTILE["output"][0])
    with pytest.raises(AdapterError, match="The chat template was stopped"):
        inspect_adapter(folder, BaseCheckpoint(untied_base), "base", shared, "auto")


def test_options_cannot_blow_up_the_bases_template_and_long_chats_fit(shared):
    with pytest.raises(RequestError, match="writes more than"):
        render(shared.base, [USER] * 1000, {"eos_token": "x" * 10**5})
    assert len(render(shared.base, [USER | {"content": "x" * 1000}] * 1000, {})) > 10**6


def test_a_refusal_is_short_and_can_be_sent(shared):
    with pytest.raises(RequestError) as refusal:
        render(using(shared, "{{ raise_exception('\\ud800' * 99999) }}"), [USER], {})
    assert len(str(refusal.value).encode()) < 2000


@pytest.mark.slow
def test_one_templates_constants_never_take_anothers_memory(shared, monkeypatch):
    monkeypatch.setattr(LIMITS.template, "render_seconds", 20)
    for index in range(3):
        hoard = f"{{% set x = 'x' * 30000000 %}}{index}"
        assert render(using(shared, hoard), [USER], {}) == str(index)
    needy = using(shared, "{{ ('x' * size) | length }}")
    assert render(needy, [USER], {"size": 430 * 2**20}) == str(430 * 2**20)


@pytest.mark.slow
def test_a_flood_on_slow_templates_delays_no_other_and_ends(fresh, monkeypatch):
    monkeypatch.setattr(LIMITS.template, "wait_seconds", 4)
    slow = [using(fresh, ENDLESS + str(index % 2)) for index in range(100)]

    async def flood():
        tasks = [asyncio.create_task(tokenizer.render_async([USER], {})) for tokenizer in slow]
        for _ in range(20):
            await fresh.base.render_async([USER], {})
            await asyncio.to_thread(int)
        assert sum(task.done() for task in tasks) < 3
        return await asyncio.gather(*tasks, return_exceptions=True)

    assert set(map(type, asyncio.run(flood()))) == {RequestError, TimeoutError}


def test_adapters_with_one_template_share_its_outline(shared):
    first, second = (using(shared, "{{ tools }}") for _ in range(2))
    outline = asyncio.run(first.outline({}))
    assert outline.variables == ["tools"] and asyncio.run(second.outline({})) is outline


def test_a_tenant_with_many_chats_and_templates_takes_turns_with_the_others(
    untied_base, monkeypatch
):
    monkeypatch.setattr(sandbox, "POOL_PROCESSES", 1)  # So that the chats end in their turns.
    done = []
    with closing(Tokenizers(untied_base)) as tokenizers:
        for tenant, count in (("flood", 200), ("other", 1)):
            for index in range(count):
                reply = using(tokenizers, str(index % 50)).submit([USER], {}, tenant)
                reply.add_done_callback(lambda _, tenant=tenant: done.append(tenant))
        before = len(done)
        eventually(lambda: len(done) == 201)
    assert done.index("other") <= before + 1


@pytest.mark.slow
def test_cancelled_requests_are_never_rendered(fresh):
    slow = using(fresh, f"{{% if spin %}}{ENDLESS}{{% endif %}}")
    for future in [slow.submit([USER], {"spin": True}) for _ in range(50)]:
        future.cancel()
    assert render(slow, [USER], {}) == ""  # Or else its turn would come too late.


@pytest.mark.slow
def test_the_sandbox_has_no_keys_or_files_and_is_replaced_if_it_dies(fresh, monkeypatch):
    monkeypatch.setenv("LORAFLEET_API_KEY", "secret")
    others = set(psutil.Process().children())
    text = render(fresh.base, [USER], {})
    [child] = set(psutil.Process().children()) - others
    assert "secret" not in json.dumps(child.environ())
    assert child.rlimit(psutil.RLIMIT_NOFILE) == (0, 0)
    child.kill()
    eventually(lambda: child.status() == psutil.STATUS_ZOMBIE)
    assert render(fresh.base, [USER], {}) == text
    waiting = [using(fresh, ENDLESS).submit([USER], {}) for _ in range(9)]
    fresh.close()
    assert all(future.done() for future in waiting)
    assert set(psutil.Process().children()) <= others


@pytest.mark.slow
def test_sandboxes_end_when_their_parent_is_killed():
    script = f"""
from lorafleet.models.text.chat_template import Renderer
renderer = Renderer()
renderer.submit({ENDLESS!r}, {{"messages": []}})
print(renderer.submit("ready", {{"messages": []}}).result().text, flush=True)
input()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as parent:
        assert parent.stdout.readline() == b"ready\n"
        children = psutil.Process(parent.pid).children()
        parent.kill()

    def ended(child):
        with suppress(psutil.NoSuchProcess):
            return child.status() == psutil.STATUS_ZOMBIE
        return True

    assert len(children) == 2
    eventually(lambda: all(map(ended, children)), patience=60)
