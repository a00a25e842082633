"""The OpenAPI page is true, and no request that schemathesis draws from it is a server error."""

import os
from unittest.mock import patch

import in_process
import pytest
import schemathesis
import servers
import task_adapters
import tiny
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi import checks

EXAMPLES = int(os.environ.get("SCHEMATHESIS_EXAMPLES", 8))
KEY = {"authorization": "Bearer key"}
CHECKS = [
    not_a_server_error,
    checks.status_code_conformance,
    checks.content_type_conformance,
    checks.response_schema_conformance,
]
TOOL = {"type": "function", "function": {"name": "f"}}
SCORES = {"max_tokens": 60, "prompt_logprobs": 1, "return_token_ids": True}
ALIASES = {"/v1/score", "/rerank", "/v2/rerank"}
POOLING = {
    "POST /classify": {"model": "reward", "input": ["hi", [1, 50]]},
    "POST /pooling": {"model": "tagger", "input": "hi"},
    "POST /v1/embeddings": {"model": "embedder", "input": "hi"},
    "POST /score": {"model": "reward", "queries": "hi", "documents": ["a"]},
    "POST /v1/score": {"model": "embedder", "queries": "hi", "documents": ["a"]},
    "POST /rerank": {"model": "reward", "query": "hi", "documents": ["a"]},
    "POST /v1/rerank": {"model": "embedder", "query": "hi", "documents": ["a"]},
    "POST /v2/rerank": {
        "model": "reward",
        "query": "",
        "documents": "a",
        "return_documents": False,
    },
}


@pytest.fixture(scope="module")
def fuzzed(tmp_path_factory):
    """A server of its own: drawn requests delete adapters, and their sources must reach no hub."""
    folder = tmp_path_factory.mktemp("fuzzed")
    base = tiny.make_base(folder / "base", max_position_embeddings=96)
    flags = ["--api-key", "key", "--adapter-root", tiny.make_adapter(folder / "root", base)]
    tasks = {"reward": "SEQ_CLS", "tagger": "TOKEN_CLS", "embedder": "FEATURE_EXTRACTION"}
    for name, task in tasks.items():
        task_adapters.make(folder / name, base, task, classes=1)
        flags.append(f"--adapter={name}={folder / name}")
    with (
        patch("huggingface_hub.constants.HF_HUB_OFFLINE", True),
        in_process.serving(base, folder / "data", *flags) as server,
    ):
        server.http.headers.update(KEY)
        server.root = str(folder / "root")
        yield server
        assert "Traceback" not in server.log, server.log


@pytest.fixture(scope="module")
def schema(fuzzed):
    return schemathesis.openapi.from_dict(fuzzed.http.get("/openapi.json").json())


def send(server, case):
    url = str(server.http.base_url)
    return case.call_and_validate(url, headers=KEY, checks=CHECKS, timeout=servers.PATIENCE)


def test_page_lists_bodies_and_keys_and_no_422(fuzzed, schema):
    assert "/openapi.json" in fuzzed.http.get("/docs").text
    for path, operations in schema.raw_schema["paths"].items():
        for method, operation in operations.items():
            assert "422" not in operation["responses"]
            takes_body = method in ("post", "put", "patch") and path != "/ping"
            assert ("requestBody" in operation) == takes_body
            keyless = fuzzed.http.request(method, path, headers={"authorization": ""})
            assert (keyless.status_code == 401) == bool(operation["security"]) or path == "/metrics"


def test_every_sound_reply_has_the_shape_on_the_page(fuzzed, schema):
    chat = {"model": "a", "messages": [{"role": "user", "content": "hi"}], "logprobs": True}
    bodies = POOLING | {
        "PUT /v1/adapters/{name}": {"source": fuzzed.root},
        "PATCH /v1/adapters/{name}": {"version": 1},
        "POST /v1/completions": {"model": "a", "prompt": "hi", "echo": True, "logprobs": 1}
        | SCORES,
        "POST /v1/chat/completions": chat | {"tools": [TOOL], "tool_choice": TOOL} | SCORES,
        "POST /tokenize": {"prompt": "hi", "return_token_strs": True},
        "POST /detokenize": {"tokens": [50]},
        "POST /v1/load_lora_adapter": {"lora_name": "b", "lora_path": fuzzed.root},
        "POST /v1/unload_lora_adapter": {"lora_name": "b"},
    }
    operations = [result.ok() for result in schema.get_all_operations()]
    order = ["put", "post", "patch", "get", "delete"]
    for operation in sorted(operations, key=lambda listed: order.index(listed.method)):
        names = {parameter.name: "a" for parameter in operation.path_parameters}
        body = bodies.get(operation.label)
        sent = {"body": body, "media_type": "application/json"} if body else {}
        case = operation.Case(path_parameters=names, **sent)
        assert send(fuzzed, case).status_code in (200, 201), operation.label


@pytest.mark.slow
@pytest.mark.parametrize("mode", schemathesis.GenerationMode)
def test_drawn_requests_get_only_the_replies_on_the_page(fuzzed, schema, mode):
    operations = [result.ok() for result in schema.get_all_operations()]
    drawn = [operation for operation in operations if operation.path not in ALIASES]
    for operation in (
        listed for listed in drawn if listed.body or listed.path_parameters or listed.query
    ):

        @seed(EXAMPLES)
        @settings(
            max_examples=EXAMPLES, deadline=None, database=None, suppress_health_check=HealthCheck
        )
        @given(operation.as_strategy(generation_mode=mode), st.integers(0, 7))
        def check(case, odd):
            if odd and isinstance(case.body, dict) and "model" in case.body:
                # Or nearly all would end at the 404, or at the wrong task.
                case.body["model"] = POOLING.get(case.operation.label, {}).get("model", "base")
            send(fuzzed, case)

        check()
