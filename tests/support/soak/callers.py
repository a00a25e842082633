"""Requests of many kinds, each of which has a known answer."""

import json
import time
from collections import Counter, defaultdict
from dataclasses import dataclass

import pytest

from .known import MESSAGES
from .registrar import NAMES

_HUNG_SECONDS = 120
_ASKED = {"temperature": 0, "ignore_eos": True, "return_token_ids": True}
_KINDS = {
    "plain": {},
    "streamed": {"stream": True},
    "scored": {"logprobs": 0},
    "two choices": {"n": 2, "stream": True},
    "sampled": {"temperature": 1.5, "top_k": 1},
    "chat": {"messages": MESSAGES, "stream": True},
}


@dataclass(frozen=True)
class Exchange:
    model: str
    prompt: tuple
    asked: int
    sent: float
    answered: float
    status: int
    adapter: str | None
    tokens: tuple
    """Of each choice."""
    logprobs: list


class Callers:
    def __init__(self, server, registrar, base_tune, prompts, most_tokens):
        self.done = Counter()
        self._server, self._registrar, self._base_tune = server, registrar, base_tune
        self._prompts, self._most_tokens, self._exchanges = prompts, most_tokens, []

    def call(self, random):
        model = random.choice(["base", *NAMES])
        odd = {"hung up": self._hang_up, "invalid": self._invalid, "grammar": self._grammar}
        kind = random.choice([*_KINDS, *_KINDS, *odd])
        if kind in odd:
            odd[kind](model, random)
        else:
            self._ask(model, _KINDS[kind], random)
        self.done[kind] += 1

    def _ask(self, model, fields, random):
        chat = "messages" in fields
        prompt = self._prompts[0] if chat else random.choice(self._prompts)
        asked = random.randint(1, self._most_tokens[prompt])
        body = _ASKED | {"model": model, "max_tokens": asked} | fields
        body |= {} if chat else {"prompt": prompt}
        sent, reply = time.monotonic(), self._post("chat/" * chat + "completions", body)
        tokens, logprobs = defaultdict(list), []
        for choice in _choices(reply) if reply.is_success else ():
            tokens[choice["index"]] += choice.get("token_ids") or []
            logprobs += (choice.get("logprobs") or {}).get("token_logprobs", [])
        if reply.is_success:
            assert len(tokens) == fields.get("n", 1)
            assert len(logprobs) == asked * ("logprobs" in fields)
        outcome = reply.status_code, reply.headers.get("x-lorafleet-adapter")
        answer = *outcome, tuple(tokens.values()), logprobs
        self._exchanges.append(Exchange(model, prompt, asked, sent, time.monotonic(), *answer))

    def _post(self, route, body):
        began = time.monotonic()
        reply = self._server.http.post(f"/v1/{route}", json=body, timeout=_HUNG_SECONDS)
        assert time.monotonic() - began < _HUNG_SECONDS
        if reply.status_code == 503:
            assert reply.json()["error"]["code"] == "registry_unavailable", reply.text
        return reply

    def _hang_up(self, model, random):
        with self._server.send(model, stream=random.random() < 0.5, max_tokens=2000):
            time.sleep(random.random() ** 3)

    def _invalid(self, model, random):
        faults = [{"prompt": [10**6]}, {"max_tokens": 10**6}, {"top_p": 2}, {"guided_regex": "("}]
        reply = self._post("completions", {"model": model, "prompt": [1]} | random.choice(faults))
        assert reply.status_code in (400, 404, 503), reply.text

    def _grammar(self, model, random):
        text = f"answer {random.randrange(10**6)}"
        body = {"model": model, "prompt": [1], "max_tokens": 20, "guided_choice": [text]}
        reply = self._post("completions", body)
        if reply.status_code not in (404, 503):
            assert [choice["text"] for choice in _choices(reply)] == [text]

    def assert_every_answer_was_right(self):
        """Only while nothing is under way, since an answer may come before its version is known."""
        exchanges, self._exchanges = self._exchanges, []
        for each in exchanges:
            if tune := self._tune_that_answered(each):
                tokens, logprobs = zip(*tune.answers[each.prompt][: each.asked], strict=True)
                assert set(map(tuple, each.tokens)) == {tokens}, each
                assert each.logprobs in ([], pytest.approx(logprobs, abs=1e-3)), each
                self.done["checked against PEFT"] += 1

    def _tune_that_answered(self, each):
        if each.model == "base":
            assert (each.status, each.adapter) == (200, None), each
            return self._base_tune
        possible = self._registrar.could_be(each.model, each.sent, each.answered)
        if each.status in (404, 503):  # Without Redis, nobody can say that a name is unknown.
            assert None in possible, each
            return None
        assert each.status == 200, each
        name, _, version = each.adapter.partition("@")
        assert name == each.model and int(version) in possible, (each, possible)
        return self._registrar.tunes[name, int(version)]


def _choices(reply):
    assert reply.is_success, reply.text
    if "event-stream" not in reply.headers["content-type"]:
        return reply.json()["choices"]
    *events, last = (each.removeprefix("data: ") for each in reply.text.strip().split("\n\n"))
    chunks = [json.loads(each) for each in events if not each.startswith(":")]
    assert last == "[DONE]" and not any("error" in each for each in chunks), reply.text
    return [choice for each in chunks for choice in each["choices"]]
