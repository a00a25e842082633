"""vLLM's fields and routes, and every route through the sync and the async openai client."""

import asyncio
import json
import re

import jsonschema
import openai
import pytest
import tiny
import torch

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

TEXT = "the user asks"
ASK = [{"role": "user", "content": "héllo"}]
SCHEMA = {"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"]}
SCHEMA |= {"additionalProperties": False}


@pytest.fixture(scope="module")
def tokenizer():
    return tiny.make_tokenizer()


@pytest.fixture
def complete(server):
    def call(prompt=TEXT, **fields):
        extra = {"max_tokens": 40, "temperature": 0, "return_token_ids": True} | fields
        return server.openai.completions.create(model="base", prompt=prompt, extra_body=extra)

    return lambda *prompt, **fields: call(*prompt, **fields).choices[0]


@pytest.fixture
def chat(server):
    def call(messages=ASK, **fields):
        extra = {"max_tokens": 8, "temperature": 0, "return_token_ids": True} | fields
        create = server.openai.chat.completions.create
        return create(model="base", messages=messages, extra_body=extra)

    return call


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
        {"structured_outputs": {"json": SCHEMA, "regex": None, "disable_any_whitespace": False}},
        {"guided_json": json.dumps(SCHEMA), "response_format": {"type": "json_object"}},
    ],
)
def test_every_way_to_give_a_schema_enforces_it(complete, chat, fields):
    jsonschema.validate(json.loads(complete(**fields).text), SCHEMA)
    content = chat(max_tokens=40, **fields).choices[0].message.content
    jsonschema.validate(json.loads(content), SCHEMA)


@pytest.mark.parametrize(
    ("kind", "value"),
    [("regex", "x[12]"), ("choice", ["x1", "x2"]), ("grammar", 'root ::= "x" ("1" | "2")')],
)
def test_patterns_hold_under_their_new_and_old_names(complete, kind, value):
    for fields in ({"structured_outputs": {kind: value}}, {f"guided_{kind}": value}):
        choice = complete(**fields)
        assert re.fullmatch("x[12]", choice.text) and choice.finish_reason == "stop"


def test_a_schemas_whole_numbers_may_have_a_point(complete):
    schema = {"type": "array", "items": {"type": "null"}, "minItems": 2.0, "maxItems": 2.0}
    assert json.loads(complete(guided_json=schema).text) == [None, None]


def test_json_object_starts_an_object(complete):
    assert complete(response_format={"type": "json_object"}).text.startswith("{")
    assert complete(structured_outputs={"json_object": True}).text.startswith("{")


@torch.no_grad()
def test_prompt_logprobs_are_transformers_by_id_with_ranks(complete, chat, base):
    model = tiny.oracle(base)
    for reply in (complete(prompt_logprobs=2), chat(prompt_logprobs=2)):
        ids, (first, *others) = reply.prompt_token_ids, reply.prompt_logprobs
        table = model(input_ids=torch.tensor([ids])).logits[0].log_softmax(-1)
        assert first is None
        for token, found, row in zip(ids[1:], others, table[:-1], strict=True):
            assert set(map(int, found)) == {token, *row.topk(2).indices.tolist()}
            for key, entry in found.items():
                assert entry["logprob"] == pytest.approx(row[int(key)].item(), abs=1e-3)
                assert entry["rank"] == 1 + (row > row[int(key)]).sum()


def test_a_large_reply_is_written_in_slices_that_join_to_the_same_json(server, base):
    prompt = [4 + 7 * n % 300 for n in range(600)]
    fields = {"echo": True, "logprobs": 3, "prompt_logprobs": 20, "n": 2, "max_tokens": 0}
    choices = server.complete("base", prompt, **fields).json()["choices"]
    wanted = pytest.approx(tiny.logprobs(tiny.oracle(base), prompt), abs=1e-3)
    assert len(choices) == 2
    for choice in choices:
        ranked, echoed = choice["prompt_logprobs"][1:], choice["logprobs"]
        pairs = zip(ranked, prompt[1:], strict=True)
        assert [position[str(token)]["logprob"] for position, token in pairs] == wanted
        assert echoed["token_logprobs"][1:] == wanted
        assert {len(position) for position in ranked} <= {20, 21}
        assert {len(position) for position in echoed["top_logprobs"][1:]} <= {3, 4}


def test_stop_reason_names_the_stop_and_its_text_can_be_kept(complete):
    whole = complete(ignore_eos=True)
    stop = re.search("[!-~]{2}", whole.text[3:])[0]
    kept = complete(ignore_eos=True, stop=stop, include_stop_str_in_output=True)
    assert (kept.text, kept.stop_reason) == (whole.text.partition(stop)[0] + stop, stop)
    assert complete(stop_token_ids=whole.token_ids[:1]).stop_reason == whole.token_ids[0]
    assert whole.stop_reason is None


def test_tokens_can_be_named_by_id(complete, chat):
    choice = complete(logprobs=1, return_tokens_as_token_ids=True)
    assert choice.logprobs.tokens == [f"token_id:{token}" for token in choice.token_ids]
    (choice,) = chat(logprobs=True, top_logprobs=1, return_tokens_as_token_ids=True).choices
    names = [score.top_logprobs[0].token for score in choice.logprobs.content]
    assert names == [f"token_id:{token}" for token in choice.token_ids]


def test_tokens_and_words_can_be_ruled_out(complete, tokenizer):
    x, y = tokenizer.convert_tokens_to_ids(["x", "y"])
    assert set(complete(allowed_token_ids=[x, y]).token_ids) <= {x, y}
    fields = {"allowed_token_ids": [x, y], "logit_bias": {x: 100}}
    assert complete(bad_words=["xx"], **fields).text == "xy" * 20


def test_truncation_keeps_the_prompts_end(complete):
    assert complete([1, 7, 8, 9], truncate_prompt_tokens=2).token_ids == complete([8, 9]).token_ids


def test_chat_echo_repeats_only_a_message_that_is_continued(chat):
    begun = [*ASK, {"role": "assistant", "content": "Well"}]
    fields = {"continue_final_message": True, "add_generation_prompt": False}
    plain, echoed = (chat(begun, echo=e, **fields).choices[0].message for e in (False, True))
    assert echoed.content == "Well" + plain.content
    assert chat(echo=True).choices[0].message == chat().choices[0].message


def test_developer_is_system_to_a_template_that_knows_none(chat):
    system, developer = ([{"role": role, "content": "x"}] for role in ("system", "developer"))
    assert chat(developer).prompt_token_ids == chat(system).prompt_token_ids


def test_request_id_ends_the_replys_id(chat):
    assert chat(request_id="mine").id == "chatcmpl-mine"


@pytest.fixture(scope="module")
def added_tokenizer(server, new_adapter):
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<ask>"]})
    tokenizer.chat_template = "{% for m in messages %}<ask>{{ m.content }}{{ mood }}{% endfor %}"
    tokenizer.save_pretrained(folder := new_adapter())
    assert server.put("team/own", folder).status_code == 201
    yield tokenizer
    server.http.delete("/v1/adapters/team/own")


@pytest.fixture(params=["sync", "async"])
def through(request, server):
    """Calls `use(client)`, and gives its result with any stream or page read to its end."""

    async def with_async(use):
        http = openai.DefaultAsyncHttpxClient(trust_env=False)
        url = server.openai.base_url
        async with openai.AsyncOpenAI(base_url=url, api_key="unused", http_client=http) as client:
            result = await use(client)
            return [item async for item in result] if hasattr(result, "__aiter__") else result

    def with_sync(use):
        result = use(server.openai)
        many = isinstance(result, openai.Stream | openai.pagination.SyncPage)
        return list(result) if many else result

    return with_sync if request.param == "sync" else lambda use: asyncio.run(with_async(use))


@pytest.fixture
def call(server, through):
    def send(method, path, **body):
        url, given = f"http://127.0.0.1:{server.port}{path}", {"body": body} if body else {}
        return through(lambda client: getattr(client, method)(url, cast_to=object, **given))

    return send


def test_client_generates_and_lists(through, added_tokenizer):
    fields = {"model": "team/own", "max_tokens": 8, "temperature": 0}
    whole = through(lambda c: c.completions.create(prompt=TEXT, **fields))
    chunks = through(lambda c: c.completions.create(prompt=TEXT, stream=True, **fields))
    assert "".join(chunk.choices[0].text for chunk in chunks) == whole.choices[0].text != ""
    whole = through(lambda c: c.chat.completions.create(messages=ASK, **fields))
    options = {"include_usage": True, "continuous_usage_stats": True}
    fields |= {"stream": True, "stream_options": options}
    *chunks, last = through(lambda c: c.chat.completions.create(messages=ASK, **fields))
    assert "".join(c.choices[0].delta.content for c in chunks) == whole.choices[0].message.content
    counts = [chunk.usage.completion_tokens for chunk in chunks]
    assert counts == sorted(set(counts)) and counts[-1] == last.usage.completion_tokens
    card = through(lambda client: client.models.retrieve("team/own"))
    assert card.id == "team/own" and card in through(lambda client: client.models.list())


def test_client_tokenizes_with_the_models_own_tokenizer(call, added_tokenizer, tokenizer):
    for model, oracle in {None: tokenizer, "first": tokenizer, "team/own": added_tokenizer}.items():
        ids = oracle.encode("<ask>é ☃")
        found = call("post", "/tokenize", model=model, prompt="<ask>é ☃", return_token_strs=True)
        pieces = oracle.convert_ids_to_tokens(ids)
        assert found == {"count": len(ids), "max_model_len": 2**18} | {
            "tokens": ids,
            "token_strs": pieces,
        }
        assert call("post", "/detokenize", model=model, tokens=ids)["prompt"] == oracle.decode(ids)
        bare = call("post", "/tokenize", model=model, prompt="<ask>é ☃", add_special_tokens=False)
        assert bare["tokens"] == ids[1:]
        found = call(
            "post", "/tokenize", model=model, messages=ASK, chat_template_kwargs={"mood": 1}
        )
        wanted = oracle.apply_chat_template(ASK, add_generation_prompt=True, mood=1)
        assert found["tokens"] == wanted["input_ids"]
        info = call("get", f"/tokenizer_info?model={model}" if model else "/tokenizer_info")
        assert (info["chat_template"], info["eos_token"]) == (oracle.chat_template, "</s>")


def test_client_loads_and_unloads_and_probes(call, new_adapter):
    call("post", "/v1/load_lora_adapter", lora_name="brief", lora_path=str(new_adapter()))
    assert call("post", "/tokenize", model="brief", prompt="")["tokens"] == [tiny.BOS]
    call("post", "/v1/unload_lora_adapter", lora_name="brief")
    for path in ("/tokenize", "/detokenize"):
        with pytest.raises(openai.NotFoundError):
            call("post", path, model="brief", prompt="", tokens=[])
    assert call("get", "/version")["version"] == call("get", "/openapi.json")["info"]["version"]
    assert call("get", "/ping") == call("post", "/ping") == call("get", "/health")


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/tokenize", {}),
        ("/tokenize", {"prompt": "a", "messages": ASK}),
        ("/tokenize", {"prompt": "\ud800"}),
        ("/tokenize", {"messages": ASK, "chat_template": "{{ 1 }}"}),
        *(("/detokenize", {"tokens": [token]}) for token in (-1, tiny.VOCAB_SIZE, 10**30, "a")),
    ],
)
def test_what_cannot_be_tokenized_is_400(server, path, body):
    assert server.http.post(path, content=json.dumps(body)).status_code == 400
