"""Tokens with one text stay apart in every shape of log-probabilities."""

from lorafleet.cluster.api.openai.logprobs import as_text, for_chat, for_completion
from lorafleet.worker.frontend.delta import Candidate, Scored

LIKELIEST = (
    Candidate(b"A", -1.0, 68),
    Candidate(b"A", -2.0, 300),
    Candidate(b" ", -3.0, 35),
    Candidate(b" ", -4.0, 301),
    Candidate(b"token_id:68", -5.0, 302),
    Candidate(b"\xc3", -6.0, 198),
)
NAMES = ["token_id:68", "A", " ", "token_id:301", "token_id:302", "bytes:\\xc3"]
SCORES = [Scored(LIKELIEST[1], LIKELIEST)]


def test_completion_has_an_entry_for_each_token_and_the_chosen_one_keeps_its_text():
    found = for_completion(SCORES, as_text, [0])
    assert (found["tokens"], found["token_logprobs"]) == (["A"], [-2])
    assert found["top_logprobs"] == [dict(zip(NAMES, range(-1, -7, -1), strict=True))]


def test_chosen_token_outside_the_likeliest_takes_no_others_entry():
    found = for_completion([Scored(LIKELIEST[1], LIKELIEST[:1])], as_text, [0])
    assert found["top_logprobs"] == [{"token_id:68": -1, "A": -2}]


def test_chat_names_them_alike_and_keeps_their_bytes():
    [found] = for_chat(SCORES, as_text)["content"]
    assert found["token"] == "A"
    assert [(token["token"], bytes(token["bytes"])) for token in found["top_logprobs"]] == [
        (name, candidate.token) for name, candidate in zip(NAMES, LIKELIEST, strict=True)
    ]
