"""Checks that a request outlives its replica, for in-process servers and real ones alike."""

from collections import defaultdict
from contextlib import contextmanager

REPLICA = "x-lorafleet-replica"


def replica_of(server, model):
    """The id of the replica that answers a request for `model` now."""
    reply = server.complete(model)
    assert reply.status_code == 200, reply.text
    return reply.headers[REPLICA]


@contextmanager
def continuing(server, model):
    """Yield the replica that is amid a stream, for the test to break. The stream must go on."""
    wanted, moves = _joined(_sampled(server, model)), server.metric("request_moves_total")
    with server.slowly():
        stream = _sampled(server, model)
        begun, name = [next(stream) for _ in range(20)], stream.response.headers[REPLICA]
        steps = server.metric("steps_total")
        yield next(replica for replica in server.replicas() if replica["id"] == name)
    assert _joined([*begun, *stream]) == wanted
    assert server.metric("steps_total") > steps
    request_id = stream.response.headers["x-request-id"]
    (line,) = (line for line in server.logged_requests() if line["request_id"] == request_id)
    assert (line["outcome"], line["moves"]) == ("ok", "1") and line["replica"] != name
    assert (int(line["prompt_tokens"]), int(line["completion_tokens"])) == wanted[1:]
    assert server.metric("request_moves_total") > moves


def _sampled(server, model):
    """A stream whose rest depends on every kind of state that a move must carry over."""
    return server.openai.completions.create(
        model=model,
        prompt="the user asks",
        stream=True,
        stream_options={"include_usage": True},
        max_tokens=300,
        n=2,
        seed=7,
        echo=True,
        frequency_penalty=0.5,
        stop=["a stop that never comes"],
        extra_body={"ignore_eos": True, "return_token_ids": True},
    )


def _joined(chunks):
    """Each choice's text, tokens and finishes, and the counts of tokens."""
    answers = defaultdict(lambda: ["", [], []])
    for chunk in chunks:
        for choice in chunk.choices:
            answer = answers[choice.index]
            answer[0] += choice.text
            answer[1] += choice.token_ids
            answer[2] += filter(None, [choice.finish_reason])
    return dict(answers), chunk.usage.prompt_tokens, chunk.usage.completion_tokens
