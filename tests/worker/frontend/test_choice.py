"""A choice's deltas do not depend on how its tokens are grouped, or on where it has moved."""

import pytest
from jobs import job_of

from lorafleet.models.text.tokenizer import Tokenizers
from lorafleet.worker.chat.answer_format import AnswerFormat
from lorafleet.worker.chat.formats import HERMES
from lorafleet.worker.chat.messages import ToolUse
from lorafleet.worker.chat.thinking import THINK
from lorafleet.worker.engine.request import Output, Request
from lorafleet.worker.frontend.choice import Choice

PROMPT = (5, 6, 7)
CALL = '<tool_call>\n{"name": "f", "arguments": {"city": "Malmö"}}\n</tool_call>'


@pytest.fixture(scope="module")
def tokenizer(base):
    tokenizers = Tokenizers(base)
    yield tokenizers.base
    tokenizers.close()


def deltas(tokenizer, text, *, forced=False, moved_after=0, step=1, **options):
    """The deltas of a model that writes `text`, with each call's random id as "id"."""
    job, tokens = job_of(PROMPT, **options), tuple(tokenizer.encode(text, False))
    tools = ToolUse({"f": {}}, forced, guarded=False, parallel=True)
    form = AnswerFormat(None, THINK, "maybe", tools, HERMES, decoded_alone=True)
    request = Request(0, PROMPT, job.options, generated=tokens[:moved_after])
    choice, found = Choice(0, job, request, tokenizer, form), []
    for start in range(moved_after, len(tokens), step):
        finish = "stop" if start + step >= len(tokens) else None
        found += choice.take(Output(0, tokens[start : start + step], finish=finish))
        if found[-1].finish:
            break
    return [
        delta._replace(calls=[call._replace(id=call.id and "id") for call in delta.calls])
        for delta in found
    ]


@pytest.mark.parametrize("forced", [False, True])
def test_a_choice_that_moves_at_any_token_goes_on_with_the_same_deltas(tokenizer, forced):
    text = f"<think>Hm.</think>\n\n{CALL}\n{CALL}"
    unmoved = deltas(tokenizer, text, forced=forced)
    assert "".join(delta.reasoning for delta in unmoved) == "Hm." and unmoved[-1].called
    assert [call.number for delta in unmoved for call in delta.calls if call.id] == [0, 1]
    for moved_after in range(1, len(unmoved)):
        moved = deltas(tokenizer, text, forced=forced, moved_after=moved_after)
        assert moved == unmoved[moved_after:]


@pytest.mark.parametrize("stop", [[], ["one"]])
def test_an_output_of_several_tokens_gives_a_delta_for_each_up_to_a_stop_string(tokenizer, stop):
    text = "<think>one</think>There is one fish, and there are two birds."
    singly = deltas(tokenizer, text, stop=stop)
    assert singly[-1].stop_reason == (stop[0] if stop else None)
    for step in (2, 3, 1000):
        assert deltas(tokenizer, text, stop=stop, step=step) == singly
