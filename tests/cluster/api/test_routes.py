"""A route is declared in one place, and a new protocol needs only a body and a translator."""

import json
import logging
from contextlib import nullcontext
from unittest.mock import MagicMock

import numpy as np
import pytest
from fastapi.sse import format_sse_event
from fastapi.testclient import TestClient

from lorafleet.cluster.api.bodies import Body
from lorafleet.cluster.api.errors import Failure
from lorafleet.cluster.api.inference import add_inference_route
from lorafleet.cluster.api.middleware.keys import Keys
from lorafleet.cluster.api.routes import Access, Route, Router
from lorafleet.cluster.api.server import assemble
from lorafleet.cluster.api.shapes import Shape, to_json, to_json_in_slices
from lorafleet.cluster.api.translator import StreamTranslator
from lorafleet.cluster.holdings import Holdings
from lorafleet.cluster.routing.call import Reply
from lorafleet.cluster.settings import Settings
from lorafleet.worker.engine.request import GenerationError
from lorafleet.worker.frontend.delta import Delta, Usage
from lorafleet.worker.frontend.job import Job

USER = {"authorization": "Bearer user"}


class Ask(Body):
    model: str = "base"
    text: str
    live: bool = False
    tasks: tuple[str, ...] = ("generate",)
    choices: int = 1
    cache_salt: str = ""

    async def read_media(self, kind, hosts, memory):
        return ()

    def job(self, adapter, tenant, cache_salt, media):
        return Job((self.text,), adapter=adapter, stream=self.live, tenant=tenant)


class Said(Shape):
    said: str
    tokens: int


class Oops(Shape):
    oops: int


class AskTranslator(StreamTranslator[Ask]):
    """A protocol that has nothing in common with OpenAI's."""

    body_type = Ask
    reply_shape = event_shape = Said
    reply_note = "What was said."
    id = "ask-1"

    def whole(self, deltas):
        return {"said": "".join(d.text for d in deltas), "tokens": self.record.completion_tokens}

    def frames(self, delta):
        return format_sse_event(event="said", data_str=delta.text)

    def closing_frames(self):
        return format_sse_event(event="end")

    def error_frames(self, failure):
        return format_sse_event(event="oops", data_str=failure.message)

    @staticmethod
    def error_body(failure: Failure) -> Oops:
        return {"oops": failure.status}


@pytest.fixture(scope="module")
def http():
    async def generate(job, on_move):
        yield Reply("replica", [Delta(0, "a", 5, usage=Usage((1, 2, 3), 0))])
        if job.prompts == ("fail",):
            yield Reply("replica", [], GenerationError("No."))
        yield Reply("replica", [Delta(0, "b", 6, finish="stop")])

    settings = Settings(model="base", api_key="user", admin_key="admin")
    gateway = MagicMock(settings=settings, keys=Keys(settings), holdings=Holdings(), media=None)
    gateway.catalog.using = lambda *_: nullcontext()
    gateway.replicas.generate = generate
    router = Router("Asking")
    add_inference_route(router, gateway, "/ask", "Ask", AskTranslator, {"text": "hi"})

    @router.add(Route("POST", "/reset", "Reset", Access.CHANGE))
    async def reset() -> Oops:
        return {"oops": 0}

    return TestClient(assemble(gateway, [router]), "http://localhost")


def test_a_protocol_writes_its_own_replies_and_streams(http):
    def ask(**body):
        return http.post("/ask", json=body, headers=USER)

    assert ask(text="hi").json() == {"said": "ab", "tokens": 2}
    first = "event: said\ndata: a\n\n"
    assert ask(text="hi", live=True).text == f"{first}event: said\ndata: b\n\nevent: end\n\n"
    assert ask(text="fail", live=True).text == f"{first}event: oops\ndata: No.\n\n"


@pytest.mark.parametrize(
    ("body", "headers", "status"),
    [({"text": "hi"}, {}, 401), ({}, USER, 400), ({"text": "fail"}, USER, 500)],
)
def test_each_error_has_its_protocols_shape_and_one_line(http, caplog, body, headers, status):
    with caplog.at_level(logging.INFO, "lorafleet.cluster.metrics.request_log"):
        reply = http.post("/ask", json=body, headers=headers)
    assert (reply.status_code, reply.json()) == (status, {"oops": status})
    lines = [record.fields for record in caplog.records if record.message == "request"]
    assert [line["status"] for line in lines] == [status]


def test_a_routes_own_access_rule_decides_who_may_call_it(http):
    assert http.post("/reset", headers=USER).status_code == 401
    assert http.post("/reset", headers={"authorization": "Bearer admin"}).status_code == 200


@pytest.mark.parametrize(("path", "with_key"), [("/ask", 405), ("/nowhere", 404)])
def test_a_wrong_method_or_path_needs_a_key_too(http, path, with_key):
    assert http.get(path).status_code == 401
    assert http.get(path, headers=USER).status_code == with_key


def test_the_openapi_page_is_made_from_the_declarations(http):
    page = http.get("/openapi.json", headers=USER).json()

    def shape(part):
        name = part["content"]["application/json"]["schema"]["$ref"].rpartition("/")[2]
        return page["components"]["schemas"][name]

    ask, reset = (page["paths"][path]["post"] for path in ("/ask", "/reset"))
    assert (ask["summary"], ask["tags"], ask["security"]) == ("Ask", ["Asking"], [{"key": []}])
    parts = ask["requestBody"], ask["responses"]["200"], ask["responses"]["401"]
    assert [shape(part)["title"] for part in parts] == ["Ask", "Said", "Oops"]
    assert shape(reset["responses"]["200"])["title"] == "Oops"
    # Or the tests that hold replies to the page would miss a field that it lacks.
    assert shape(ask["responses"]["200"])["additionalProperties"] is False


def test_a_reply_that_is_encoded_in_slices_is_the_same_text():
    choice = {"text": "é\ud800", "logprobs": {"tokens": [{"a": [n]} for n in range(600)]}}
    reply = {"choices": [choice, {"token_ids": []}], "usage": None}
    assert to_json_in_slices(reply) == to_json(reply).encode()


def test_arrays_are_encoded_with_their_exact_values():
    extremes = np.array([0, -0.0, 1e-45, 1e-7, 0.1, 1e16, -3.4e38], np.float32)
    arrays = [extremes, np.tile(extremes, 2000), np.tile(extremes, (2000, 1))]
    written = json.loads(to_json_in_slices({"data": [{"data": array} for array in arrays]}))
    assert [item["data"] for item in written["data"]] == [array.tolist() for array in arrays]


def test_under_a_path_prefix_each_route_keeps_its_access_rule(http):
    prefixed = TestClient(http.app, "http://localhost", root_path="/fleet")
    assert prefixed.post("/fleet/ask", json={"text": "hi"}, headers=USER).status_code == 200
    assert prefixed.post("/fleet/reset", headers=USER).status_code == 401
