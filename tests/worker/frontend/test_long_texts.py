"""A text that is far too long costs no more than one that fits."""

import asyncio
from types import SimpleNamespace

import pytest

from lorafleet.models.errors import RequestError
from lorafleet.worker.frontend.job import Job
from lorafleet.worker.frontend.long_texts import LongTexts

CONTEXT = 2**17


def check(*texts, must_fit=True, seen=None):
    def encode(text, _):
        if seen is not None:
            seen.append(len(text))
        return text.split()

    tokenizer = SimpleNamespace(encode=encode)
    asyncio.run(LongTexts(CONTEXT).require_bounded(Job(texts), texts, tokenizer, must_fit))


def test_counting_stops_soon_after_twice_the_context():
    with pytest.raises(RequestError, match=r"length is 131072 tokens.* than 262144 tokens"):
        check("short", "a " * 2**21, seen=(seen := []))
    assert seen == [2**16] * 9


def test_prompts_that_fit_pass_though_slices_cut_their_words():
    check(*["eleven-long " * CONTEXT] * 3)


def test_short_prompts_are_not_counted():
    check("a " * 2**17, seen=(seen := []))
    assert seen == []


def test_a_text_that_need_not_fit_has_limits_of_its_own():
    check("a " * 2**20, "-" * 2**22, must_fit=False)
    for text, limit in ("a " * 2**20 + "a", "1048576 tokens"), ("-" * 2**22 + "-", "4194304 char"):
        with pytest.raises(RequestError, match=limit):
            check(text, must_fit=False)
