"""`LLM.chat` and the HTTP API render the same prompt, and draw the same tokens for it."""

import json

import pytest
import tiny

from lorafleet.worker.local import LLM

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

OPENING = "You help a developer."  # Prose, which says nothing of the roles that a template knows.
PLAIN = (
    OPENING + "{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}</s>{% endfor %}"
    "<turn>assistant\n"
)
THINKING = (
    "{% for m in messages %}<turn>{{ m.role }}\n{{ m.reasoning_content }}{{ m.content }}"
    "{% if 'tool_calls' in m %}{{ m.tool_calls | tojson }}{% endif %}</s>{% endfor %}"
    "{{ '<turn>assistant\n<think>' }}"
)
ASK = {"role": "user", "content": "Umbrella?"}
CALL = {"id": "1", "function": {"name": "weather", "arguments": '{"city":"Oslo"}'}}
HISTORY = [
    {"role": "developer", "content": [{"type": "text", "text": text} for text in "ab"]},
    {"role": "assistant", "content": "Hello.", "tool_calls": []},
    {"role": "assistant", "content": None, "reasoning": "Rain?", "tool_calls": [CALL]},
    {"role": "tool", "content": "Wet.", "tool_call_id": "1"},
    ASK,
]


@pytest.fixture(scope="module")
def tokenizer():
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>"], special_tokens=True)
    return tokenizer


@pytest.fixture(scope="module")
def llm(base, server, new_adapter, tokenizer):
    """An `LLM` with the adapters "plain" and "thinking", which the server has too."""
    folders = {}
    for name, template in {"plain": PLAIN, "thinking": THINKING}.items():
        folders[name] = new_adapter(vocab_size=tiny.VOCAB_SIZE + 8, modules_to_save=tiny.TABLES)
        tokenizer.chat_template = template
        tokenizer.save_pretrained(folders[name])
        assert (reply := server.put(name, folders[name])).is_success, reply.text
    with LLM(base, folders, dtype="float32", kv_cache_gib=0.02, threads=1) as llm:
        yield llm
    for name in folders:
        server.http.delete(f"/v1/adapters/{name}")


def over_http(server, model, messages, **fields):
    body = {"model": model, "messages": messages, "return_token_ids": True, **fields}
    reply = server.http.post("/v1/chat/completions", json=body)
    assert reply.is_success, reply.text
    return reply.json()["prompt_token_ids"], reply.json()["choices"][0]


@pytest.mark.parametrize(
    ("model", "shown_call"),
    [
        ("plain", '\n{"name": "weather", "arguments": {"city": "Oslo"}}</s>'),
        ("thinking", 'Rain?[{"id": "1", "type": "function", "function": {"name": "weather", "arg'),
    ],
)
def test_roles_and_earlier_calls_give_one_prompt(server, llm, tokenizer, model, shown_call):
    options = {"seed": 3, "top_p": 0.9, "frequency_penalty": 1, "min_tokens": 9, "max_tokens": 12}
    [answer] = llm.chat(HISTORY, model, **options)
    prompt_ids, choice = over_http(server, model, HISTORY, **options)
    assert (answer.prompt_token_ids, answer.token_ids) == (prompt_ids, choice["token_ids"])
    prompt = tokenizer.decode(prompt_ids)
    assert "<turn>system\na\nb</s><turn>assistant\nHello.</s>" in prompt and shown_call in prompt


def test_a_schema_leaves_the_thinking_free(server, llm, tokenizer):
    schema = {"enum": [[1], "two"]}
    soon_done = {tokenizer.convert_tokens_to_ids("</think>"): 3}
    options = {"seed": 1, "logit_bias": soon_done, "max_tokens": 300}
    [answer] = llm.chat([ASK], "thinking", json_schema=schema, **options)
    _, choice = over_http(server, "thinking", [ASK], guided_json=schema, **options)
    assert answer.token_ids == choice["token_ids"]
    assert answer.reasoning and answer.reasoning == choice["message"]["reasoning"]
    assert answer.text == choice["message"]["content"]
    assert json.loads(answer.text) in schema["enum"]


def test_a_seed_of_minus_one_is_random(server, llm):
    options = {"seed": -1, "max_tokens": 20, "ignore_eos": True}
    local = [llm.chat([ASK], "plain", **options)[0].token_ids for _ in range(2)]
    served = [over_http(server, "plain", [ASK], **options)[1]["token_ids"] for _ in range(2)]
    assert len(set(map(tuple, local + served))) == 4
