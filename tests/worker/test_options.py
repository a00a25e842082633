"""The options that HTTP and `LLM` share."""

import pickle

import pytest

from lorafleet.models.errors import RequestError
from lorafleet.worker.options import GenerationOptions


def test_the_models_defaults_fill_only_what_the_caller_left_out_even_after_pickling():
    sent = pickle.loads(pickle.dumps(GenerationOptions(temperature=1.0)))
    resolved = sent.resolve({"temperature": 0, "top_k": 5}, None, 100)
    assert (resolved.temperature, resolved.top_k, resolved.top_p) == (1.0, 5, 1.0)
    assert resolved.seed == sent.seed


@pytest.mark.parametrize(
    ("given", "max_new_tokens", "room", "wanted"),
    [
        ({}, None, 100, 100),
        ({}, 7, 100, 7),
        ({}, 700, 100, 100),
        ({"min_tokens": 9}, 7, 100, 9),
        ({"max_tokens": 500}, 7, 100, 500),
        ({}, None, -3, 1),
    ],
)
def test_an_answer_without_max_tokens_gets_the_models_or_the_room(
    given, max_new_tokens, room, wanted
):
    assert GenerationOptions(**given).resolve({}, max_new_tokens, room).max_tokens == wanted


def test_min_tokens_that_cannot_fit_are_refused():
    with pytest.raises(RequestError, match="above the 5 tokens"):
        GenerationOptions(min_tokens=6).resolve({}, None, 5)


@pytest.mark.parametrize("given", [{}, {"seed": -1}])
def test_a_request_without_a_seed_gets_its_own(given):
    assert GenerationOptions(**given).seed != GenerationOptions(**given).seed


def test_the_schema_has_ranges_and_shows_no_neutral_value_as_a_default():
    fields = GenerationOptions.model_json_schema()["properties"]
    assert not any("default" in fields[name] for name in ("temperature", "max_tokens", "seed"))
    assert (fields["seed"]["minimum"], fields["top_p"]["maximum"]) == (-(2**63), 1)
