"""An adapter's virtual tokens take room in the context, and show nowhere in a reply."""

import in_process
import pytest
import soft_prompts
import tiny
from failover import continuing

pytestmark = pytest.mark.slow

CONTEXT, VIRTUAL = 400, 20
PROMPT = [1, *range(50, 79)]


@pytest.fixture(scope="module")
def model(base, root):
    return soft_prompts.save(root / "soft", tiny.load_model(base), VIRTUAL)


@pytest.fixture(scope="module")
def server(base, root, model, tmp_path_factory):
    flags = "--replicas=2", f"--max-model-len={CONTEXT}", f"--adapter-root={root}"
    with in_process.serving(base, tmp_path_factory.mktemp("server") / "data", *flags) as running:
        assert running.put("soft", root / "soft").status_code == 201
        yield running


def test_a_reply_lists_scores_and_counts_only_real_tokens(server, model):
    reply = server.complete("soft", PROMPT, echo=True, logprobs=0).json()
    choice, scores = reply["choices"][0], reply["choices"][0]["logprobs"]["token_logprobs"]
    answer = tiny.greedy(model, PROMPT, 6)
    assert (choice["prompt_token_ids"], choice["token_ids"]) == (PROMPT, answer)
    assert scores[0] is None
    assert scores[1:] == pytest.approx(soft_prompts.logprobs(model, PROMPT + answer), abs=1e-3)
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["total_tokens"]) == (30, 36)


def test_virtual_tokens_count_against_the_context(server):
    room = CONTEXT - VIRTUAL
    chat = {"model": "soft", "messages": [{"role": "user", "content": "?" * (room - 20)}]}
    unlimited = server.http.post("/v1/chat/completions", json=chat | {"ignore_eos": True}).json()
    assert unlimited["usage"]["total_tokens"] == room
    refused = server.complete("soft", [7] * (room - 3), max_tokens=4)
    assert refused.status_code == 400
    assert f"{CONTEXT} tokens, of which the adapter's virtual tokens take {VIRTUAL}" in refused.text
    cut = server.complete("soft", [7] * CONTEXT, truncate_prompt_tokens=-1).json()
    assert cut["usage"]["total_tokens"] == room
    counted = server.http.post("/tokenize", json={"model": "soft", "prompt": "the user"}).json()
    assert counted["max_model_len"] == room


def test_no_caller_can_send_a_virtual_token(server):
    assert "outside this model's vocabulary" in server.complete("soft", [1, 2**30]).text


def test_an_adapter_that_fills_the_context_is_refused(server, base, root):
    soft_prompts.save(root / "long", tiny.load_model(base), CONTEXT)
    refused = server.put("long", root / "long")
    assert refused.status_code == 400 and "leave no room" in refused.text


def test_a_seeded_stream_goes_on_unchanged_on_another_replica(server):
    with continuing(server, "soft") as replica:
        server.kill_replica(replica["id"])
