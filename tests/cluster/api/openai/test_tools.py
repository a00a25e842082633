"""Tool calls and thinking through the openai client, from adapters that recite a script."""

import asyncio
import json
from contextlib import aclosing

import jsonschema
import openai
import pydantic
import pytest
import tiny
import torch
from openai.lib.streaming.chat import ChatCompletionStreamState
from tokenizers import AddedToken, decoders
from transformers import AutoTokenizer

from lorafleet.cluster.api.openai.replies import ChatTranslator
from lorafleet.cluster.api.openai.requests import ChatRequest
from lorafleet.cluster.metrics.request_log import RequestRecord
from lorafleet.cluster.routing.failover import Transcript
from lorafleet.models.checkpoint.base import BaseCheckpoint
from lorafleet.models.text.tokenizer import Tokenizers
from lorafleet.worker.frontend.async_engine import AsyncEngine
from lorafleet.worker.local import LLM
from lorafleet.worker.settings import EngineSettings

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

QWEN = (
    "{% if tools %}<turn>system\n{{ tools | tojson }}</s>{% endif %}"
    "{% for m in messages %}<turn>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "</s>{% endfor %}<turn>assistant\n"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n"
    "{% elif eager %}<think>{% endif %}"
)
LLAMA = (
    '{% if tools %}Answer {"name": ..., "parameters": ...} for {{ tools | tojson }}{% endif %}'
    "{% for m in messages %}<turn>{{ m.role }}\n{% if 'tool_calls' in m %}<|python_tag|>"
    "{{ m.tool_calls[0].function.arguments | tojson }}{% else %}{{ m.content }}{% endif %}</s>"
    "{% endfor %}{{ '<turn>assistant\n' }}"
)
CALL = ['\n{"name": "weather", ', '"arguments": {"city": ', '"Paris"}}\n']
THOUGHT = ["<think>", "Rain?", "</think>", "\n\n", "Let me look."]
MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_tag|>"]
MARKERS += ["<|channel|>", "<|message|>", "<|call|>", "<|tool_call>", "<tool_call|>", '<|"|>']


def tool(name, strict=None, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    function = {"name": name, "parameters": parameters} | ({"strict": True} if strict else {})
    return {"type": "function", "function": function}


WEATHER = tool("weather", city={"enum": ["Oslo", "Zürich"]})
COUNT = tool("count", upto={"$ref": "#/$defs/digit"})
COUNT["function"]["parameters"]["$defs"] = {"digit": {"enum": [1, 2, 3]}}
TOOLS = [WEATHER, COUNT]
ASK = [{"role": "user", "content": "Umbrella?"}]


def recite(folder, script, template, special, **settings):
    """Edit the tables so that a line break starts the script, and each token calls for the next."""
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens([AddedToken(word, special=special and word in MARKERS) for word in script])
    tokenizer.chat_template = template
    # As SentencePiece does, it drops the space at the start of a text.
    steps = [decoders.ByteLevel(), decoders.Strip(" ", 1, 0)]
    tokenizer.backend_tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.save_pretrained(folder)
    tiny.edit_json(folder / "tokenizer_config.json", **settings)
    ids = [*tokenizer.encode("\n")[1:], *tokenizer.convert_tokens_to_ids(script), tiny.EOS]

    def chain(tensors):
        for key, table in tensors.items():
            for place, name in enumerate(tiny.TABLES):
                if name in key:
                    table[:, : len(ids)] = 0
                    rows = ids[place : len(ids) - 1 + place]
                    table[rows] = (3 if place else 500) * torch.eye(len(rows), table.shape[1])
        return tensors

    tiny.edit_tensors(folder, chain)
    return tokenizer


@pytest.fixture(scope="module")
def tokenizers(server, new_adapter):
    hermes = [*THOUGHT, "<tool_call>", *CALL, "</tool_call>"]
    scripts = {
        "qwen": (hermes, QWEN, False),
        "special": (hermes, QWEN, True),
        "llama": (["<|python_tag|>", *CALL], LLAMA, True),
        "unclosed": ([*THOUGHT[:2], "<tool_call>", *CALL, "</tool_call>"], QWEN, True),
        "broken": (["<tool_call>", *CALL[:2], "</tool_call>"], QWEN, True),
    }
    found = {}
    for name, script in scripts.items():
        folder = new_adapter(vocab_size=tiny.VOCAB_SIZE + 8, modules_to_save=tiny.TABLES)
        found[name] = recite(folder, *script)
        assert (reply := server.put(name, folder)).status_code == 201, reply.text
    yield found
    for name in scripts:
        server.http.delete(f"/v1/adapters/{name}")


def gist(choice):
    message = choice.message
    calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or ()]
    thinking = getattr(message, "reasoning", None)
    assert getattr(message, "reasoning_content", None) == thinking
    return thinking, message.content or None, calls, choice.finish_reason


@pytest.fixture
def chat(server, tokenizers):
    """The gist of each choice, which must be the same when the client joins a stream."""

    def call(model, extra=None, **fields):
        fields = {"messages": ASK, "temperature": 0, "max_tokens": 200, "seed": 1} | fields
        create, joined = server.openai.chat.completions.create, ChatCompletionStreamState()
        whole = list(map(gist, create(model=model, extra_body=extra, **fields).choices))
        for chunk in create(model=model, extra_body=extra, stream=True, **fields):
            joined.handle_chunk(chunk)
        assert list(map(gist, joined.current_completion_snapshot.choices)) == whole
        return whole if "n" in fields else whole[0]

    return call


PARIS = [("weather", '{"city": "Paris"}')]
SPOKEN = "\n\nLet me look.<tool_call>" + "".join(CALL) + "</tool_call>"


def assert_valid(calls):
    schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in TOOLS}
    assert calls
    for name, arguments in calls:
        jsonschema.validate(json.loads(arguments), schemas[name])


@pytest.mark.parametrize("model", ["qwen", "special"])
def test_thinking_content_and_call_come_apart_whatever_the_markers_are(chat, model):
    wanted = ("Rain?", "\n\nLet me look.", PARIS, "tool_calls")
    assert chat(model, tools=TOOLS) == wanted
    assert chat(model, {"chat_template_kwargs": {"eager": True}}, tools=TOOLS) == wanted
    assert chat(model, {"include_reasoning": False}, tools=TOOLS) == (None, *wanted[1:])
    unthinking = (None, "Let me look.", PARIS, "tool_calls")
    off = {"chat_template_kwargs": {"enable_thinking": False}}
    assert chat(model, off, tools=TOOLS) == unthinking
    assert chat(model, tools=TOOLS, reasoning_effort="none") == unthinking
    assert chat(model, max_tokens=2) == ("Rain?", None, [], "length")


def test_whole_call_that_ends_unclosed_thinking_is_a_call(chat):
    assert chat("unclosed", tools=TOOLS) == ("Rain?", None, PARIS, "tool_calls")


@pytest.mark.parametrize("model", ["qwen", "special"])
def test_stop_strings_apply_to_the_answer_and_not_to_the_thinking(chat, model):
    assert chat(model, stop=["?", " look"]) == ("Rain?", "\n\nLet me", [], "stop")
    assert chat(model, stop=["\n", "."]) == ("Rain?", "Let me look", [], "stop")


def test_format_is_that_of_the_adapter_that_answers(chat):
    assert chat("llama", tools=TOOLS) == (None, None, PARIS, "tool_calls")
    with pytest.raises(openai.BadRequestError, match="chat template has no tools"):
        chat("base", tools=TOOLS)


def test_no_call_is_looked_for_unless_one_may_be_made(chat):
    assert chat("qwen", tools=TOOLS, tool_choice="none") == ("Rain?", SPOKEN, [], "stop")
    assert chat("qwen") == ("Rain?", SPOKEN, [], "stop")


def test_malformed_or_cut_off_call_is_content(chat):
    text = "<tool_call>" + "".join(CALL[:2])
    assert chat("broken", tools=TOOLS) == (None, f"{text}</tool_call>", [], "stop")
    assert chat("qwen", tools=TOOLS, max_tokens=8)[1:] == (f"\n\nLet me look.{text}", [], "length")


@pytest.mark.parametrize("model", ["qwen", "special", "llama", "base"])
def test_required_and_named_calls_fit_their_schemas(chat, model):
    thinking = "Rain?" if model in ("qwen", "special") else None
    fields = {"tools": TOOLS, "temperature": 1, "n": 4, "max_tokens": 1000}
    for found in chat(model, tool_choice="required", parallel_tool_calls=False, **fields):
        assert (found[0], found[1], len(found[2]), found[3]) == (thinking, None, 1, "tool_calls")
        assert_valid(found[2])
    named = {"type": "function", "function": {"name": "count"}}
    for _, content, calls, finish in chat(model, tool_choice=named, **fields):
        assert (content, [name for name, _ in calls], finish) == (None, ["count"], "stop")
        assert_valid(calls)


def test_required_may_make_several_calls_each_with_its_own_id(server, chat):
    fields = {"tools": TOOLS, "tool_choice": "required", "logit_bias": {tiny.EOS: -100}}
    _, _, calls, finish = chat("broken", **fields)
    assert len(calls) > 2 and finish == "length"
    assert_valid(calls[:-1])
    reply = server.openai.chat.completions.create(
        model="broken", messages=ASK, max_tokens=200, **fields
    )
    ids = [call.id for call in reply.choices[0].message.tool_calls]
    assert len(set(ids)) == len(ids) > 1
    assert all(
        len(call_id) == 9 and call_id.isalnum() for call_id in ids
    )  # As Mistral's templates ask.


@pytest.mark.parametrize("model", ["qwen", "special", "llama"])
def test_strict_or_allowed_tools_bind_a_call_that_the_model_chooses(chat, model):
    strict = tool("weather", strict=True, **WEATHER["function"]["parameters"]["properties"])
    _, content, calls, _ = chat(model, tools=[strict], parallel_tool_calls=False)
    assert content == (None if model == "llama" else "Let me look.")
    assert_valid(calls)
    prose = {"logit_bias": {50: 50, tiny.EOS: 100}, "extra": {"min_tokens": 2}}
    assert chat(model, tools=[strict], **prose) == (None, "OO", [], "stop")
    some = {"mode": "required", "tools": [{"type": "function", "function": {"name": "count"}}]}
    choice = {"type": "allowed_tools", "allowed_tools": some}
    assert chat(model, tools=TOOLS, tool_choice=choice)[2][0][0] == "count"


class Verdict(pydantic.BaseModel):
    wet: bool


@pytest.mark.parametrize("model", ["qwen", "special"])
def test_structured_output_follows_free_thinking(server, chat, model):
    choice = {"structured_outputs": {"choice": ["yes"]}}
    assert chat(model, choice) == ("Rain?", "yes", [], "stop")
    (parsed,) = server.openai.chat.completions.parse(
        model=model, messages=ASK, response_format=Verdict, temperature=0
    ).choices
    assert isinstance(parsed.message.parsed, Verdict) and parsed.message.reasoning == "Rain?"


def test_beside_a_format_the_answer_is_a_call_or_fits_it(chat, tokenizers):
    form = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"const": [1]}}}
    fields = {"tools": [tool("now", strict=True)], "response_format": form}
    tag = tokenizers["llama"].convert_tokens_to_ids("<|python_tag|>")
    assert chat("llama", **fields)[2][0][0] == "now"
    bracket = tokenizers["llama"].convert_tokens_to_ids("[")
    _, content, calls, _ = chat("llama", logit_bias={tag: -100, bracket: 100}, **fields)
    assert (json.loads(content), calls) == ([1], [])


@pytest.mark.parametrize("model", ["qwen", "llama"])
def test_a_reply_sent_back_is_rendered_as_transformers_does(server, tokenizers, model):
    fields = {"model": model, "tools": TOOLS, "extra_body": {"return_token_ids": True}}
    create = server.openai.chat.completions.create
    said = create(messages=ASK, temperature=0, **fields).choices[0].message
    result = {"role": "tool", "tool_call_id": said.tool_calls[0].id, "content": "wet"}
    done = {"role": "assistant", "content": "Yes."}
    sent = [*ASK, said, result, done | {"tool_calls": []}]
    call = {"function": {"name": "weather", "arguments": {"city": "Paris"}}}
    turn = {"role": "assistant", "content": said.content or "", "tool_calls": [call]}
    turns = [*ASK, turn | {"reasoning_content": said.reasoning}, result, done]
    wanted = tokenizers[model].apply_chat_template(turns, tools=TOOLS)["input_ids"]
    assert create(messages=sent, max_tokens=1, **fields).prompt_token_ids == wanted


@pytest.fixture(scope="module")
def llm(base):
    with LLM(base, kv_cache_gib=0.02, max_model_len=512, threads=1) as llm:
        yield llm


@pytest.fixture
def both(server, llm, new_adapter):
    """Adds a reciting adapter named "both" to the server and to the Python class."""

    def add(*script, **settings):
        folder = new_adapter(vocab_size=tiny.VOCAB_SIZE + 8, modules_to_save=tiny.TABLES)
        recite(folder, *script, **settings)
        assert (reply := server.put("both", folder)).is_success, reply.text
        llm.add_adapter("both", folder)
        return AutoTokenizer.from_pretrained(folder)

    yield add
    server.http.delete("/v1/adapters/both")


@pytest.mark.parametrize(("cleans", "text"), [(False, "Yes , sir"), (True, "Yes, sir")])
def test_a_chats_text_is_what_transformers_decodes(server, llm, chat, both, cleans, text):
    insisting = "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"
    settings = {"clean_up_tokenization_spaces": True, insisting: cleans}
    oracle = both([" Yes ", ", sir"], tiny.CHAT_TEMPLATE, False, **settings)
    [answer] = llm.chat(ASK, "both", temperature=0)
    assert oracle.decode(answer.token_ids, skip_special_tokens=True) == text
    assert chat("both")[1] == answer.text == text
    begun = [*ASK, {"role": "assistant", "content": "So\n"}]
    options = {"continue_final_message": True, "add_generation_prompt": False}
    [answer] = llm.chat(begun, "both", chat_template_kwargs=options, temperature=0)
    assert chat("both", options, messages=begun)[1] == answer.text == " Yes , sir"


@pytest.mark.parametrize("special", [False, True])
def test_the_python_class_gives_the_servers_prompt_and_stops_where_it_does(
    server, llm, both, special
):
    both(THOUGHT, tiny.CHAT_TEMPLATE + "{% if enable_thinking %}{% endif %}", special)
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": {"a": 1}}}
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": text} for text in "ab"]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        *ASK,
    ]
    fields = {"temperature": 0, "stop": ["?", " look"]}
    [answer] = llm.chat(messages, "both", **fields)
    reply = server.openai.chat.completions.create(
        model="both", messages=messages, extra_body={"return_token_ids": True}, **fields
    )
    assert answer.prompt_token_ids == reply.prompt_token_ids
    assert answer.token_ids == reply.choices[0].token_ids
    assert answer.text == ("Rain?" if special else "<think>Rain?</think>") + "\n\nLet me"


def test_gpt_oss_stops_at_the_end_of_its_call(chat, both):
    header = [" to=functions.weather", "<|channel|>", "commentary json", "<|message|>"]
    both([*header, PARIS[0][1], "<|call|>", "Too far."], "{{ tools }}<|channel|>\n\n", True)
    assert chat("both", tools=TOOLS) == (None, None, PARIS, "tool_calls")


def test_gemmas_required_call_is_in_its_own_format_and_fits(chat, both):
    script = ["<|tool_call>", "call:weather{", "city:", '<|"|>', "Paris", "<tool_call|>"]
    both(script, "{{ tools }}<|tool_call>\n\n", True)
    _, content, calls, finish = chat(
        "both", tools=TOOLS, tool_choice="required", parallel_tool_calls=False
    )
    assert (content, calls[0][0], finish) == (None, "weather", "tool_calls")
    assert_valid(calls)


def test_template_without_calls_still_shows_them(server):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a":1}'}}
    body = {"messages": [*ASK, {"role": "assistant", "tool_calls": [call]}]}
    ids = server.http.post("/tokenize", json=body).json()["tokens"]
    assert '{"name": "f", "arguments": {"a": 1}}' in tiny.make_tokenizer().decode(ids)


@pytest.mark.parametrize(
    ("param", "fields"),
    [
        ("tools", {"tools": [WEATHER, WEATHER]}),
        ("tools", {"tools": [{"type": "custom", "custom": {"name": "f"}}]}),
        ("tools", {"tools": [tool("f", a={"type": "nothing"})], "tool_choice": "required"}),
        ("tool_choice", {"tool_choice": {"type": "function", "function": {"name": "other"}}}),
        ("tool_choice", {"tool_choice": "any"}),
        ("guided_regex", {"extra": {"guided_regex": "a"}}),
        (
            "messages",
            {
                "messages": [
                    ASK[0] | {"tool_calls": [{"function": {"name": "f", "arguments": "{"}}]}
                ]
            },
        ),
    ],
)
def test_unsound_tools_are_400(chat, param, fields):
    with pytest.raises(openai.BadRequestError) as refusal:
        chat("qwen", **{"tools": TOOLS} | fields)
    assert refusal.value.param == param


@pytest.mark.slow
def test_a_stream_that_moves_at_any_token_joins_to_the_same_calls(base):
    fields = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False, "seed": 3}
    request = ChatRequest(
        model="base", messages=ASK, stream=True, reasoning_effort="none", **fields
    )
    tokenizers = Tokenizers(base, QWEN)
    settings = EngineSettings(kv_cache_bytes=2**24, max_model_len=1024, threads=1)
    generator = AsyncEngine(BaseCheckpoint(base), tokenizers, settings)

    async def run(move_at):
        job, translator, chunks = request.job(None), ChatTranslator(request, RequestRecord("")), []
        transcript = Transcript(job)
        for most in (move_at, None):
            async with aclosing(generator.generate(transcript.rest())) as news:
                deltas = [delta async for message in news for delta in message][:most]
            transcript.record(deltas)
            events = (translator.frames(delta).removeprefix(b"data: ") for delta in deltas)
            chunks += (json.loads(event)["choices"][0] for event in events)
        calls = [call for chunk in chunks for call in chunk["delta"].get("tool_calls", ())]
        ids = [call.pop("id") for call in calls if "id" in call]
        assert len(ids) == 1
        return chunks

    async def run_all():
        unmoved = await run(0)
        calls = [call["function"] for c in unmoved for call in c["delta"].get("tool_calls", ())]
        assert_valid([(calls[0]["name"], "".join(call["arguments"] for call in calls))])
        for move_at in range(1, len(unmoved), 5):
            assert await run(move_at) == unmoved

    try:
        asyncio.run(run_all())
    finally:
        generator.close()
        tokenizers.close()
