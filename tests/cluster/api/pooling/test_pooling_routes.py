"""Classifiers and embedders over HTTP: their replies, their errors, and what all requests have."""

import base64
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from unittest.mock import patch

import in_process
import numpy as np
import pytest
import task_adapters
import tiny
import torch
import towers
from servers import wait_for

from lorafleet.cluster.api import inference
from lorafleet.cluster.api.pooling import requests
from lorafleet.cluster.api.pooling.encoding import EncodingFields
from lorafleet.models.errors import RequestError
from lorafleet.models.limits import LIMITS
from lorafleet.worker.frontend.async_engine import AsyncEngine

TEXTS = ["the user asks and the assistant answers", "many adapters", "one base model"]
CHAT = [{"role": "user", "content": "the user asks"}, {"role": "assistant", "content": "no"}]
TASKS = {"router": "classify", "reward": "classify", "tagger": "token_classify", "plain": "embed"}
SAVED_EMBEDDERS = {"retriever": "embed", "chatty": "embed"}
close = partial(np.testing.assert_allclose, atol=2e-4)


@pytest.fixture(scope="module")
def tokenizer():
    return tiny.make_tokenizer()


@pytest.fixture(scope="module")
def peft(base, root, tokenizer):
    """Gives PEFT's answer for an adapter's name, and a text or token ids."""
    make = task_adapters.make
    models = {
        "router": make(root / "router", base, "SEQ_CLS"),
        "reward": make(root / "reward", base, "SEQ_CLS", classes=1),
        "tagger": make(root / "tagger", base, "TOKEN_CLS"),
        "plain": make(root / "plain", base, "FEATURE_EXTRACTION"),
    }
    (root / "router/config.json").write_text(json.dumps({"id2label": dict(enumerate("xyz"))}))
    task_adapters.add_modules(shutil.copytree(root / "plain", root / "retriever"))
    chatty = task_adapters.add_modules(shutil.copytree(root / "plain", root / "chatty"))
    output = {"method": "forward", "method_output_name": "last_hidden_state"}
    tiny.edit_json(
        chatty / "sentence_bert_config.json",
        max_seq_length=100,
        modality_config={"text": output, "message": output | {"format": "flat"}},
        module_output_name="token_embeddings",
        processing_kwargs={"chat_template": {"add_generation_prompt": True}},
    )

    def answer(name, text):
        ids = tokenizer.encode(text) if isinstance(text, str) else text
        return task_adapters.answer(models[name], ids)

    return answer


@pytest.fixture(scope="module")
def server(base, root, peft, tmp_path_factory):
    flags = [f"--adapter={name}={root / name}" for name in TASKS | SAVED_EMBEDDERS]
    with in_process.serving(base, tmp_path_factory.mktemp("tasks") / "data", *flags) as running:
        yield running
        assert "Traceback" not in running.log, running.log


@pytest.fixture
def post(server):
    """Gives the JSON of a reply, which must have that status."""

    def send(path, model, status=200, **fields):
        reply = server.http.post(path, content=json.dumps({"model": model} | fields))
        assert reply.status_code == status, reply.text
        return reply.json() if status == 200 else reply.json()["error"]

    return send


def column(reply, key):
    assert [item["index"] for item in reply["data"]] == list(range(len(reply["data"])))
    return [item[key] for item in reply["data"]]


def softmax(logits):
    return torch.tensor(np.array(logits)).softmax(-1).numpy()


def cosine(a, b):
    return a @ b / np.linalg.norm(a) / np.linalg.norm(b)


def test_a_classifier_gives_pefts_classes_in_vllms_reply(post, peft, tokenizer):
    logits = [peft("router", text) for text in TEXTS]
    reply = post("/classify", "router@1", input=TEXTS, request_id="mine", user="u", priority=0)
    close(column(reply, "probs"), softmax(logits))
    assert column(reply, "label") == ["xyz"[row.argmax()] for row in logits]
    assert column(reply, "num_classes") == [3] * 3
    assert (reply["id"], reply["object"], reply["model"]) == ("classify-mine", "list", "router@1")
    tokens = sum(map(len, tokenizer(TEXTS).input_ids))
    assert reply["usage"]["prompt_tokens"] == reply["usage"]["total_tokens"] == tokens
    close(column(post("/classify", "router", input=TEXTS, use_activation=False), "probs"), logits)


def test_every_form_of_input_gives_the_tokens_that_transformers_does(post, peft, tokenizer):
    def check(prompts, **fields):
        reply = post("/classify", "reward", use_activation=False, **fields)
        close(column(reply, "probs"), [peft("reward", ids) for ids in prompts])

    chat = partial(tokenizer.apply_chat_template, return_dict=False)
    ids = tokenizer.encode(TEXTS[0])
    check([ids], input=ids)
    check([ids, [7, 8]], input=[TEXTS[0], [7, 8]])
    check([ids[1:]], input=TEXTS[0], add_special_tokens=False)
    check([ids[:4]], input=TEXTS[0], truncate_prompt_tokens=4)
    check([ids[-4:]], input=ids, truncate_prompt_tokens=4, truncation_side="left")
    check([chat(CHAT)], messages=CHAT)
    check([chat(CHAT, add_generation_prompt=True)], messages=CHAT, add_generation_prompt=True)
    for field in ("messages", "input"):
        check([chat(CHAT), chat(CHAT[:1])], **{field: [CHAT, CHAT[:1]]})
    assert post("/tokenize", "reward", prompt=TEXTS[0])["tokens"] == ids


def test_a_chat_ends_as_the_embedder_has_saved_unless_the_caller_says_otherwise(post, tokenizer):
    def tokens(**fields):
        return post("/v1/embeddings", "chatty", **fields)["usage"]["prompt_tokens"]

    chat = partial(tokenizer.apply_chat_template, CHAT[:1], return_dict=False)
    begun, plain = len(chat(add_generation_prompt=True)), len(chat())
    assert tokens(messages=CHAT[:1]) == tokens(input=CHAT[0]["content"]) == begun > plain
    assert tokens(messages=CHAT[:1], add_generation_prompt=False) == plain
    assert tokens(messages=CHAT[:1], chat_template_kwargs={"add_generation_prompt": False}) == plain


@pytest.mark.slow
def test_an_image_in_a_chat_is_classified_as_peft_does_and_never_cut(tmp_path):
    base = towers.make_base(tmp_path / "base", "qwen2_vl")
    lora = towers.make_adapter(tmp_path / "lora", base, target_modules=["q_proj"])
    reward, score = shutil.copytree(lora, tmp_path / "reward"), torch.linspace(-1, 1, 64)[None]
    tiny.edit_json(reward / "adapter_config.json", task_type="SEQ_CLS", modules_to_save=["score"])
    tiny.edit_tensors(reward, lambda saved: saved | {"base_model.model.score.weight": score})
    file = towers.some_file("qwen2_vl", 1)
    chat = [{"role": "user", "content": [towers.part(file), {"type": "text", "text": "a"}]}]
    with in_process.serving(base, tmp_path / "data", f"--adapter=a={reward}") as server:
        body = {"model": "a", "messages": chat, "use_activation": False}
        found = column(server.http.post("/classify", json=body).json(), "probs")
        ids = torch.tensor([server.http.post("/tokenize", json=body).json()["tokens"]])
        types = (ids == towers.PLACEHOLDER).int()
        for cause, fields in {
            "a request of its own": {"messages": [chat, CHAT]},
            "would cut into its media": {"truncate_prompt_tokens": int(types.argmax()) + 1},
        }.items():
            refused = server.http.post("/classify", json=body | fields)
            assert refused.status_code == 400 and cause in refused.text
    model = towers.oracle(base, lora)
    inputs, _ = towers._inputs(model.folder, model.config, [file])
    with torch.no_grad():
        states = model.model.model(input_ids=ids, mm_token_type_ids=types, **inputs)[0]
    np.testing.assert_allclose(found[0], score @ states[0, -1], atol=3e-4)


def test_pooling_gives_a_row_for_each_token_or_any_other_tasks_result(post, peft):
    reply = post("/pooling", "tagger", input=TEXTS, task="token_classify")
    for rows, text in zip(column(reply, "data"), TEXTS, strict=True):
        close(rows, softmax(peft("tagger", text)))
    for name in TASKS:
        (found,) = column(post("/pooling", name, input=TEXTS[0], use_activation=False), "data")
        assert np.shape(found) == peft(name, TEXTS[0]).shape
        close(found, peft(name, TEXTS[0]))


def test_openais_client_gets_the_same_embeddings_in_both_formats(server, peft):
    def embed(model="plain", texts=TEXTS, **fields):
        reply = server.openai.embeddings.create(model=model, input=texts, **fields)
        return np.array([item.embedding for item in reply.data])

    close(embed(), [peft("plain", text) for text in TEXTS])
    close(embed(encoding_format="float"), embed())
    close(embed(texts=[[1, 50, 60]]), [peft("plain", [1, 50, 60])])  # As LangChain sends them.
    first = embed("retriever")[:, :3]
    close(embed("retriever", dimensions=3), first / np.linalg.norm(first, axis=1, keepdims=True))
    prompted = embed("retriever", [f"Find: {text}" for text in TEXTS])
    close(embed("retriever", extra_body={"prompt_name": "query"}), prompted)


@pytest.mark.parametrize(
    ("dtype", "order", "written"),
    [
        ("float32", "little", "0000c03f000000c0"),
        ("float32", "big", "3fc00000c0000000"),
        ("float16", "big", "3e00c000"),
        ("bfloat16", "little", "c03f00c0"),
        ("fp8_e4m3", "big", "3cc0"),
        ("fp8_e5m2", "native", "3ec0"),
    ],
)
def test_base64_has_the_type_and_the_byte_order_that_are_asked_for(dtype, order, written):
    fields = EncodingFields(encoding_format="base64", embed_dtype=dtype, endianness=order)
    rows = np.array([[1.5, 9], [-2, 9]], np.float32)[:, :1]
    assert base64.b64decode(fields.encoded(rows)).hex() == written


def test_a_result_that_its_type_cannot_hold_is_refused():
    fields = EncodingFields(encoding_format="base64", embed_dtype="fp8_e4m3")
    with pytest.raises(RequestError, match=r"reaches 500\. Ask for float32"):
        fields.encoded(np.array([1, -500], np.float32))


def test_a_reranker_reads_pairs_and_an_embedder_reads_the_query_once(post, peft, tokenizer):
    query = "the user"
    pairs = [tokenizer(query, text).input_ids for text in TEXTS]
    logits = torch.tensor([peft("reward", ids)[0] for ids in pairs])
    for names in ("queries documents", "queries items", "text_1 text_2", "data_1 data_2"):
        reply = post("/score", "reward", **dict(zip(names.split(), (query, TEXTS), strict=True)))
        close(column(reply, "score"), logits.sigmoid())

    vectors = [peft("plain", text) for text in TEXTS]
    reply = post("/v1/score", "plain", text_1=[query], text_2=TEXTS)
    close(column(reply, "score"), [cosine(peft("plain", query), vector) for vector in vectors])
    assert reply["usage"]["prompt_tokens"] == sum(map(len, tokenizer([query, *TEXTS]).input_ids))
    reply = post("/score", "plain", queries=TEXTS[:2], documents=TEXTS[1:])
    close(column(reply, "score"), [cosine(*vectors[:2]), cosine(*vectors[1:])])


@pytest.mark.parametrize("model", ["reward", "retriever"])
def test_rerank_takes_coheres_and_jinas_bodies_and_puts_the_best_first(post, model):
    scores = column(post("/score", model, queries="the user", documents=TEXTS), "score")
    order = np.argsort(scores)[::-1].tolist()
    rerank = partial(post, model=model, query="the user")
    results = rerank("/v2/rerank", documents=TEXTS, max_tokens_per_doc=4096, top_n=9)["results"]
    assert [(one["index"], one["document"]) for one in results] == [
        (index, {"text": TEXTS[index]}) for index in order
    ]
    close([one["relevance_score"] for one in results], sorted(scores, reverse=True))
    objects = [{"text": text, "title": "unread"} for text in TEXTS]
    fields = {"top_n": 1, "return_documents": False, "rank_fields": ["text"]}
    (best,) = rerank("/v1/rerank", documents=objects, max_chunks_per_doc=None, **fields)["results"]
    assert best.keys() == {"index", "relevance_score"} and best["index"] == order[0]
    cut = rerank("/rerank", documents=TEXTS[:1], max_tokens_per_doc=1, max_tokens_per_query=1)
    assert (
        cut["usage"]["total_tokens"]
        < rerank("/rerank", documents=TEXTS[:1])["usage"]["total_tokens"]
    )


def test_the_wrong_task_is_400_and_names_the_right_route_without_asking_a_replica(server):
    right = {"base": "/v1/chat/completions", "router": "/classify", "tagger": "/pooling"}
    right["plain"] = "/v1/embeddings"
    for path, fields, accepted in [
        ("/v1/chat/completions", {"messages": CHAT, "stream": True}, {"base"}),
        ("/v1/completions", {"prompt": "a"}, {"base"}),
        ("/classify", {"input": "a"}, {"router"}),
        ("/v1/embeddings", {"input": "a"}, {"plain"}),
        ("/pooling", {"input": "a"}, {"router", "tagger", "plain"}),
        ("/pooling", {"input": "a", "task": "token_classify"}, {"tagger"}),
        ("/score", {"queries": "a", "documents": "b"}, {"router", "plain"}),
        ("/v1/rerank", {"query": "a", "documents": "b"}, {"router", "plain"}),
    ]:
        for model in right.keys() - accepted:
            reply = server.http.post(path, json={"model": model} | fields)
            assert reply.status_code == 400 and "x-lorafleet-replica" not in reply.headers
            error = reply.json()["error"]
            assert right[model] in error["message"] and error["param"] == "model"


def test_a_classifier_of_several_outputs_gives_no_score(post):
    assert "/classify" in post("/score", "router", 400, queries="a", documents="b")["message"]


@pytest.mark.parametrize(
    ("path", "sound", "faults"),
    [
        (
            "/v1/embeddings",
            {"input": "a"},
            {
                "input": [None, [], "", [[]], ["a", []], [10**6], [-1], 5, {"a": 1}, ["a"] * 2049],
                "dimensions": [0, 65, True],
                "encoding_format": ["bytes"],
                "embed_dtype": ["int8"],
                "prompt_name": ["none"],
                "truncate_prompt_tokens": [0, -2],
                "normalize": [False, True],
                "priority": [1],
                "padding": ["max_length"],
                "chat_template": ["{{ 1 }}"],
            },
        ),
        (
            "/pooling",
            {"messages": CHAT},
            {
                "messages": [[[]], [CHAT, 5], [{"role": "user"}], [CHAT] * 2049, "a"],
                "input": ["a"],
                "task": ["token_embed"],
            },
        ),
        (
            "/v1/rerank",
            {"query": "a", "documents": ["b"]},
            {
                "query": [None, ["a"]],
                "documents": [[], [5], [{"content": []}], [{"text": "a", "image": "b"}]],
                "top_n": [-1],
                "rank_fields": [["title"]],
                "instruction": ["Judge."],
            },
        ),
        ("/score", {"documents": ["a"] * 2046}, {"queries": [["a"] * 2, ["a"] * 2046]}),
    ],
)
def test_an_invalid_or_unserved_field_is_400_and_named(post, path, sound, faults):
    for field, values in faults.items():
        for value in values:
            assert post(path, "plain", 400, **sound | {field: value})["param"] == field, value


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("path", "kind", "sound"),
    [
        ("/classify", requests.ClassifyRequest, {"model": "router", "messages": CHAT}),
        ("/pooling", requests.AnyTaskRequest, {"model": "retriever", "input": "a"}),
        ("/score", requests.ScoreRequest, {"model": "reward", "queries": "a", "documents": "b"}),
        ("/rerank", requests.RerankRequest, {"model": "plain", "query": "a", "documents": "b"}),
    ],
)
def test_no_value_in_any_field_is_a_server_error(server, path, kind, sound):
    values = [10**30, -(10**30), 1, 1e308, float("nan"), True, "", "\ud800", "\0", [10**30]]
    values += [["\ud800"], [None], [[]], {"text": "\ud800"}, {"role": 1}, [{"role": "\ud800"}]]
    failures = []
    for field, value in product(kind.model_fields, values):
        reply = server.http.post(path, content=json.dumps(sound | {field: value}))
        if reply.status_code not in (200, 400, 404):
            failures.append((field, value, reply.text))
    assert failures == []


def test_listings_show_each_models_task(server):
    cards = {card.id: card.task for card in server.openai.models.list()}
    listed = {one["name"]: one["task"] for one in server.http.get("/v1/adapters").json()["data"]}
    assert listed == TASKS | SAVED_EMBEDDERS and cards == listed | {"base": "generate"}


def test_a_request_is_logged_and_counted_under_its_task_and_has_no_first_token(server):
    def totals():
        names = "task_requests_total", "task_prompts_total", "task_prompt_tokens_total"
        by_task = [server.metric(name, task="classify") for name in names]
        by_task.append(server.metric("task_duration_seconds_count", task="classify"))
        names = "queue_time_seconds_count", "time_to_first_token_seconds_count"
        return np.array([*by_task, *map(server.metric, names)])

    before, body = totals(), {"model": "router", "input": [[1, 5, 6], [1, 7]]}
    reply = server.http.post("/classify", json=body)
    assert (totals() - before).tolist() == [1, 2, 5, 1, 1, 0]
    assert reply.headers["x-lorafleet-adapter"] == "router@1"
    line = server.logged_requests()[-1]
    wanted = {"task": "classify", "prompts": "2", "prompt_tokens": "5", "completion_tokens": "0"}
    assert wanted.items() <= line.items() and line["completion_id"] == reply.json()["id"]
    assert "queue_seconds" in line and "first_token_seconds" not in line


def test_cached_prefixes_are_shared_only_within_a_salt(post):
    def cached(salt):
        reply = post("/classify", "router", input=list(range(5, 70)), cache_salt=salt)
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached(salt) for salt in ("a", "a", "b" * 1024)] == [0, 64, 0]


@pytest.mark.slow
def test_a_hang_up_ends_the_inputs_that_are_left(server):
    body = json.dumps({"model": "tagger", "input": [[5] * 500] * 100}).encode()
    with server.slowly():
        with server.begin("POST /pooling", len(body), body):
            wait_for(lambda: server.replicas()[0]["waiting"])
        server.wait_for_load(running=0)
    line = server.logged_requests()[-1]
    assert line["outcome"] == "aborted" and int(line["prompts"]) < 100


@pytest.mark.slow
def test_openais_largest_batch_is_answered_in_order_and_encoded_on_a_thread(server, peft):
    prompts, threads = [[1, 4 + n % 300, 4 + n // 300] for n in range(2048)], []

    def encode(reply, to_json=inference.to_json_in_slices):
        threads.append(threading.current_thread().name)
        return to_json(reply)

    with patch.object(inference, "to_json_in_slices", encode):
        data = server.openai.embeddings.create(model="plain", input=prompts).data
    assert len(data) == 2048 and len(threads) == 1 and threads != ["server"]
    for index in (0, 1000, 2047):
        close(data[index].embedding, peft("plain", prompts[index]))


@pytest.mark.slow
def test_results_count_as_the_gateways_memory(base, root, peft, tmp_path, monkeypatch):
    monkeypatch.setattr(LIMITS.gateway, "memory_bytes", 2**20)
    with in_process.serving(base, tmp_path / "data", f"--adapter=a={root}/plain") as server:
        body = {"model": "a", "input": [[1]] * 220}
        for form, status in ("float", 413), ("base64", 200):
            reply = server.http.post("/v1/embeddings", json=body | {"encoding_format": form})
            assert reply.status_code == status


@pytest.mark.slow
def test_a_request_outlives_its_replica_and_repeats_no_finished_input(base, root, peft, tmp_path):
    prompts, jobs = [[1, 4 + n, *[9] * 254] for n in range(120)], []

    def submit(engine, job, *arguments, submit=AsyncEngine.submit):
        jobs.append(job)
        return submit(engine, job, *arguments)

    flags = "--replicas=2", f"--adapter=a={root}/router"
    with in_process.serving(base, tmp_path / "data", *flags) as server:
        body = {"model": "a", "input": prompts, "use_activation": False}
        with patch.object(AsyncEngine, "submit", submit), ThreadPoolExecutor(1) as pool:
            with server.slowly():
                sending = pool.submit(server.http.post, "/classify", json=body)
                wait_for(lambda: server.metric("queue_time_seconds_count"))
                (busy,) = (one["id"] for one in server.replicas() if one["steps"])
                server.kill_replica(busy)
            reply = sending.result()
        (line,), (spare,) = server.logged_requests(), server.replicas()
    assert (line["outcome"], line["moves"], line["prompt_tokens"]) == ("ok", "1", str(120 * 256))
    assert 0 < spare["steps"] <= 120 - len(jobs[1].progress) < 120  # An input fills one step.
    for index in (0, 60, 119):
        close(column(reply.json(), "probs")[index], peft("router", prompts[index]))
