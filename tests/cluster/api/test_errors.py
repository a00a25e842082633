"""Bad requests get OpenAI's error with the right status, and harm nothing else."""

import json
import shutil

import pytest
import servers
import tiny
from safetensors.torch import load_file, save_file

from lorafleet.cluster.api.openai.requests import ChatRequest, CompletionRequest

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
SOUND = {"model": "first", "prompt": "hi", "messages": [{"role": "user", "content": "hi"}]}
SOUND |= {"max_tokens": 2, "temperature": 0}
HUGE, SURROGATE = 10**400, "\ud800"


def error(reply, status):
    assert reply.status_code == status, reply.text
    (fields,) = reply.json().values()
    assert fields.keys() == {"message", "type", "param", "code"} and fields["message"]
    return fields


def post(server, route, **fields):
    return server.http.post(route, content=json.dumps(SOUND | fields))


@pytest.fixture(autouse=True)
def others_are_unharmed(server):
    yield
    assert post(server, COMPLETIONS).status_code == 200


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "model", ["nobody", "", "first@2", "first@0", "first@", "base@1", "First", "first\n", "a\0b"]
)
def test_unknown_model_is_404_and_never_the_base(server, model, stream):
    for route in (COMPLETIONS, CHAT):
        reply = post(server, route, model=model, stream=stream)
        assert error(reply, 404)["code"] == "model_not_found"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("param", "values"),
    {
        "model": [None, 3],
        "prompt": [None, [], [[]], [-1], [tiny.VOCAB_SIZE], [HUGE], [1.5], [True], ["a", 1], {}],
        "n": [0, 10**6, HUGE, "many", True],
        "max_tokens": [0, -1, servers.LONG_CONTEXT, HUGE, 1.5],
        "min_tokens": [3, -1, HUGE],
        "temperature": [-1, float("nan"), float("inf"), HUGE, "hot"],
        "top_p": [2, float("nan")],
        "repetition_penalty": [0, float("inf")],
        "seed": [HUGE],
        "logprobs": [-1, 10**6, False],
        "logit_bias": [{"x": 1}, {"999": 1}, {"-1": 1}, {"5": 1e9}, {str(HUGE): 1}],
        "stop": [[1], {}, ["x"] * 1000],
        "response_format": [
            *({"type": kind} for kind in ("xml", "json_schema", "structural_tag")),
            {"type": "json_schema", "json_schema": {"name": "x", "schema": {"type": "nothing"}}},
        ],
        "structured_outputs": [
            *({"regex": "("}, {"choice": []}, {"json": "{"}, {"grammar": "start: missing"}),
            *({"regex": "a", "choice": ["a"]}, {"whitespace_pattern": " "}, {"regex": SURROGATE}),
        ],
        "guided_json": ["[]", {"const": SURROGATE}, {"minimum": float("nan")}],
        "prompt_logprobs": [-1, 21],
        "allowed_token_ids": [[], [-1], [HUGE], [tiny.VOCAB_SIZE]],
        "bad_words": [[""], [1], [SURROGATE]],
        "truncate_prompt_tokens": [0, -2],
        "best_of": [3],
    }.items(),
)
def test_invalid_field_is_400_and_named(server, param, values, stream):
    for value in values:
        reply = post(server, COMPLETIONS, stream=stream, **{param: value})
        assert error(reply, 400)["param"] == param, value


UNSERVED = {
    "suffix": "x",
    "use_beam_search": True,
    "functions": [{"name": "f"}],
    "function_call": {"name": "f"},
    "modalities": ["text", "audio"],
    "web_search_options": {},
    "thinking_token_budget": 0,
    "truncation_side": "right",
    "priority": 1,
    "chat_template": "{{ 1 }}",
    "documents": [{"text": "x"}],
    "reasoning_effort": "high",
    "tool_choice": "required",
    "tools": [{"type": "function", "function": {"name": "f"}}],
}


@pytest.mark.parametrize("route", [COMPLETIONS, CHAT])
def test_field_that_cannot_be_honoured_is_400_but_nulls_and_strangers_pass(server, route):
    for param, value in UNSERVED.items():
        assert error(post(server, route, **{param: value}), 400)["param"] == param
    nulls = dict.fromkeys({*UNSERVED, *ChatRequest.model_fields} - SOUND.keys())
    harmless = {"user": "u", "metadata": {}, "priority": 0, "tools": [], "never_heard_of": [1]}
    answers = [post(server, route, **fields).json()["choices"] for fields in ({}, nulls, harmless)]
    assert answers[0] == answers[1] == answers[2]


@pytest.mark.parametrize(
    ("param", "most", "item"),
    [
        ("stop", 64, "never"),
        ("prompt", 1024, [1]),
        ("messages", 16384, {"role": "user", "content": ""}),
        ("tools", 1024, {"function": {"name": "f"}}),
    ],
)
def test_list_past_its_limit_is_400_and_names_the_limit(server, param, most, item):
    reply = post(server, COMPLETIONS if param == "prompt" else CHAT, **{param: [item] * (most + 1)})
    fields = error(reply, 400)
    assert fields["param"] == param and str(most) in fields["message"]


def test_numbers_may_be_spelled_in_other_ways(server):
    def choices(fields):
        return server.http.post(COMPLETIONS, content=f'{{"model": "base", {fields}}}').json()

    plain = choices('"prompt": [1, 50], "max_tokens": 10, "temperature": 0.5, "seed": 7')
    other = choices('"prompt": [1.0, 5e1], "max_tokens": 1E1, "temperature": "0.5", "seed": 7.0')
    assert other["choices"] == plain["choices"]


def test_a_refusal_by_a_replica_names_the_replica_and_the_field(server):
    reply = post(server, CHAT, messages=[{"role": "user", "content": "\0" * servers.LONG_CONTEXT}])
    assert error(reply, 400)["param"] == "messages"
    assert reply.headers["x-lorafleet-replica"] == server.replicas()[0]["id"]


@pytest.mark.parametrize(
    "messages",
    [
        [],
        "hi",
        ["hi"],
        [{"content": "no role"}],
        [{"role": "user", "content": 3}],
        [{"role": "user", "content": [""] * 2**14}] * 3,
        [{"role": "user", "contents": "misspelled"}],
        [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}],
    ],
    ids=lambda messages: repr(messages)[:40],
)
def test_invalid_messages_are_400(server, messages):
    assert error(post(server, CHAT, messages=messages), 400)["param"] == "messages"


def test_prompt_past_the_context_is_400(server):
    text = "x " * servers.LONG_CONTEXT
    for route in (COMPLETIONS, CHAT):
        reply = post(server, route, prompt=text, messages=[{"role": "user", "content": text}])
        assert "maximum context length" in error(reply, 400)["message"]


@pytest.mark.parametrize("route", [COMPLETIONS, CHAT, "/tokenize"])
def test_a_text_of_many_megabytes_is_refused_before_it_is_tokenized(server, route):
    text = "x " * 2**22
    for fields in {"prompt": text}, {"messages": [{"role": "user", "content": text}]}:
        if route != (CHAT if "prompt" in fields else COMPLETIONS):
            found = error(server.http.post(route, json={"model": "base"} | fields), 400)
            assert found["param"] in fields and "more than 4194304 characters" in found["message"]


def test_detokenize_takes_as_many_tokens_as_tokenize_gives(server):
    reply = server.http.post("/detokenize", json={"tokens": [5] * (2**20 + 1)})
    assert "1048576" in error(reply, 400)["message"]


@pytest.mark.slow
def test_a_job_and_a_reply_of_many_megabytes_reach_the_other_side(server):
    messages = [{"role": "user", "content": "hi", "name": "x" * 2**23}]
    assert post(server, CHAT, messages=messages).status_code == 200
    scored = {"prompt": [list(range(300))] * 48, "echo": True, "logprobs": 20, "max_tokens": 0}
    assert len(post(server, COMPLETIONS, **scored).json()["choices"]) == 48


def nested(depth):
    return "[" * depth + "]" * depth


ODD_VALUES = [
    *map(json.dumps, [HUGE, -HUGE, 2**63, 1e308, 5e-324, float("nan"), True, "", SURROGATE, "\0"]),
    *map(json.dumps, [[HUGE], [SURROGATE], [None], {SURROGATE: SURROGATE}, {"messages": 1}]),
    *map(nested, [100, 400, 900, 5000]),
]


@pytest.mark.slow
@pytest.mark.parametrize("route", [COMPLETIONS, CHAT])
def test_no_value_in_any_field_is_a_server_error(server, route):
    kind = ChatRequest if route == CHAT else CompletionRequest
    shapes = [{name: "@"} for name in kind.model_fields]
    if route == CHAT:
        message = SOUND["messages"][0]
        shapes += [{"messages": [message | {key: "@"}]} for key in ("role", "content", "name")]
        shapes += [{"chat_template_kwargs": {key: "@"}} for key in ("x", "bos_token", "tools")]
        function = {"name": "f", "parameters": {"properties": {"a": {"const": 1}}}}
        schemas = [{key: "@"} for key in ("type", "properties", "required")]
        odd = [{key: "@"} for key in function] + [{"parameters": schema} for schema in schemas]
        shapes += [{"tools": [{"function": function | o}], "tool_choice": "required"} for o in odd]
        calls = [{"function": {"name": "f", "arguments": "@"}}]
        shapes += [
            {"messages": [{"role": "assistant", "tool_calls": given}]} for given in ("@", calls)
        ]
    shapes += [{"structured_outputs": {key: "@"}} for key in ("json", "regex", "choice", "grammar")]
    failures = []
    for shape in shapes:
        for value in ODD_VALUES:
            body = json.dumps(SOUND | {"temperature": 1} | shape).replace('"@"', value)
            if (status := server.http.post(route, content=body).status_code) not in (200, 400, 404):
                failures.append((shape, value[:30], status))
    assert failures == []


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b"null", b"\xff\xfe\xfd", b"a=1&b=2", b'{"n":' + b"9" * 9999 + b"}"],
    ids=lambda body: repr(body[:10]),
)
def test_body_that_is_no_json_object_is_400(server, body):
    for route in (COMPLETIONS, CHAT, "/v1/load_lora_adapter", "/v1/unload_lora_adapter"):
        error(server.http.post(route, content=body), 400)
    for method in ("PUT", "PATCH"):
        error(server.http.request(method, "/v1/adapters/first", content=body), 400)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_body_is_read_in_any_unicode_encoding(server, encoding):
    text = json.dumps(SOUND | {"prompt": "é ☃", "echo": True}, ensure_ascii=False, indent=1)
    reply = server.http.post(COMPLETIONS, content=text.replace("\n", "\r\n").encode(encoding))
    assert reply.json()["choices"][0]["text"].startswith("é ☃")


def test_oversized_body_is_413(server):
    error(post(server, COMPLETIONS, prompt="x" * 17 * 2**20), 413)
    assert "brackets" in error(post(server, COMPLETIONS, junk=[[]] * 2**19), 413)["message"]


def test_unknown_route_method_and_query_have_the_error_shape(server):
    error(server.http.get("/v1/nothing"), 404)
    error(server.http.get(COMPLETIONS), 405)
    for limit in (0, 1001, "many"):
        reply = server.http.get("/v1/adapters", params={"limit": limit})
        assert error(reply, 400)["param"] == "limit"
    error(server.put("first", "adapter-1", activate="perhaps"), 400)


def test_full_queue_is_429_with_retry_after(server, slots_taken):
    crowd = [server.send("third", prompt=[[1]] * 8, n=128) for _ in range(3)]
    try:
        server.wait_for_load(running=2, waiting=3 * 1024)
        reply = server.complete("third", [[1]] * 8, n=128, stream=True)
    finally:
        for connection in crowd:
            connection.close()
        slots_taken()
    error(reply, 429)
    assert int(reply.headers["retry-after"]) > 0


@pytest.mark.parametrize(
    "name", ["base", "", "a%20b", "a@1", "%C3%A9", "a%00", "a%25", "a%FF", "x" * 201]
)
def test_invalid_adapter_name_is_400_to_register_and_404_otherwise(server, name):
    assert error(server.put(name, "adapter-1"), 400)["param"] == "name"
    for method, body in {"GET": None, "PATCH": {"version": 1}, "DELETE": None}.items():
        error(server.http.request(method, f"/v1/adapters/{name}", json=body), 404)


def test_source_outside_the_roots_is_403(server, root, tmp_path):
    outside = shutil.copytree(root / "adapter-1", tmp_path / "outside")
    (root / "link").symlink_to(outside)
    for source in (outside, tmp_path / "missing", root / "link", f"../{tmp_path.name}/outside"):
        error(server.put("stranger", source), 403)
        body = {"lora_name": "stranger", "lora_path": str(source)}
        error(server.http.post("/v1/load_lora_adapter", json=body), 403)


@pytest.mark.parametrize("source", ["missing", "", "a\0b", SURROGATE, "x" * 300, 3, None])
def test_unreadable_source_is_400(server, source):
    error(server.http.put("/v1/adapters/odd", content=json.dumps({"source": source})), 400)


def test_bad_adapter_is_400_names_the_tensor_and_leaves_no_trace(server, new_adapter):
    weights = new_adapter() / "adapter_model.safetensors"
    tensors = {key: value.clone() for key, value in load_file(weights).items()}
    key = min(tensors)
    tensors[key][0, 0] = float("nan")
    save_file(tensors, weights)
    before = set((server.data / "store").rglob("*"))
    for name in ("broken", "first"):
        message = error(server.put(name, weights.parent), 400)["message"]
        assert key in message and f'"{name}"' in message
    error(server.http.get("/v1/adapters/broken"), 404)
    assert len(server.http.get("/v1/adapters/first").json()["versions"]) == 1
    assert set((server.data / "store").rglob("*")) <= before


def test_oversized_adapter_is_413(server, new_adapter):
    weights = new_adapter() / "adapter_model.safetensors"
    with weights.open("r+b") as file:
        file.truncate(2**32)  # A hole, which takes no disk.
    error(server.put("oversized", weights.parent), 413)
    weights.unlink()
