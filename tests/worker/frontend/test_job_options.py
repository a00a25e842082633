"""A job's options, as vLLM defines them, against transformers."""

import json
import shutil

import pytest
import tiny
import torch
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st
from jobs import job_of, serving, vary

from lorafleet.models.errors import RequestError
from lorafleet.models.limits import LIMITS
from lorafleet.worker.chat.messages import Chat
from lorafleet.worker.engine.request import GenerationError
from lorafleet.worker.frontend import preprocess
from lorafleet.worker.scheduler.scheduler import StepLimits

PROMPT = tuple(range(5, 45))
JOB = job_of(PROMPT, max_tokens=8, ignore_eos=True)
GREEDY = vary(JOB, temperature=0)


@pytest.fixture(scope="module")
def jobs(base):
    with serving(base, step=StepLimits(tokens=33, sequences=32)) as jobs:
        yield jobs


@pytest.fixture(scope="module")
def model(base):
    return tiny.oracle(base).requires_grad_(False)


def logits_of(model, ids):
    return model(input_ids=torch.tensor([ids])).logits[0]


def assert_scored(scored, token, expected, count):
    best = expected.topk(min(count, int(expected.isfinite().sum())))
    rank = int((expected > expected[token]).sum()) + 1
    wanted = [(token, rank), *zip(best.indices.tolist(), range(1, count + 1), strict=False)]
    found = scored.chosen, *scored.likeliest
    assert [(candidate.id, candidate.rank) for candidate in found] == wanted
    values = [float(expected[token]), *best.values.tolist()]
    assert [candidate.logprob for candidate in found] == pytest.approx(values, abs=1e-3)


@pytest.mark.parametrize("echo", [False, True])
def test_prompt_logprobs_have_their_own_count_and_ranks(jobs, model, echo):
    expected = logits_of(model, PROMPT).log_softmax(-1)
    for said in jobs.run(vary(JOB, n=2, prompt_logprobs=3, logprobs=1, echo=echo)):
        first, *others = said.deltas[0].prompt_scores
        assert (first.chosen.id, first.chosen.logprob) == (PROMPT[0], None)
        for scored, token, row in zip(others, PROMPT[1:], expected[:-1], strict=True):
            assert_scored(scored, token, row, 3)
        assert not any(delta.prompt_scores for delta in said.deltas[1:])
        assert len(said.scores) == JOB.options.max_tokens + echo * len(PROMPT)
        assert {len(score.likeliest) for score in said.scores[1:]} == {1}


@pytest.mark.parametrize("mode", ["processed_logprobs", "raw_logits", "processed_logits"])
def test_each_logprobs_mode_reports_what_transformers_computes(base, model, mode):
    shared = {"repetition_penalty": 1.3, "top_k": 9, "top_p": 0.8, "min_p": 0.05}
    warpers = [hf.MinPLogitsWarper(0.05), hf.TopKLogitsWarper(9), hf.TopPLogitsWarper(0.8)]
    job = vary(JOB, logprobs=20, prompt_logprobs=2, allowed_token_ids=frozenset(range(200)))
    with serving(base, logprobs_mode=mode) as jobs:
        asked = [vary(job, **shared, temperature=heat) for heat in (0, 0.7)]
        (greedy,), _, (drawn,) = jobs.together([asked[0], JOB, asked[1]])
    for said, more in ((greedy, []), (drawn, [hf.TemperatureLogitsWarper(0.7), *warpers])):
        ids = [*PROMPT, *said.tokens]
        steps = [hf.RepetitionPenaltyLogitsProcessor(1.3)]
        steps += [hf.SuppressTokensLogitsProcessor(range(200, tiny.VOCAB_SIZE)), *more]
        found = [*said.deltas[0].prompt_scores, *said.scores][1:]
        for place, (scored, row) in enumerate(zip(found, logits_of(model, ids), strict=False), 1):
            if (answered := place >= len(PROMPT)) and mode.startswith("processed"):
                row = hf.LogitsProcessorList(steps)(torch.tensor([ids[:place]]), row[None])[0]
            row = row.log_softmax(0) if mode.endswith("logprobs") else row
            assert_scored(scored, ids[place], row, 20 if answered else 2)


def test_only_allowed_tokens_come_and_bad_words_never_do(jobs, model):
    allowed = [jobs.tokenizer.encode(letter, False)[0] for letter in "xyz "]
    words = ("xx", " yzy", "z ")
    job = vary(GREEDY, max_tokens=30, allowed_token_ids=frozenset(allowed))
    ids = [jobs.tokenizer.encode(s + word.lstrip(), False) for word in words for s in ("", " ")]
    expected = model.generate(
        torch.tensor([PROMPT]),
        max_new_tokens=30,
        bad_words_ids=ids,
        prefix_allowed_tokens_fn=lambda *_: allowed,
    )
    assert jobs.run(vary(job, bad_words=words))[0].tokens == expected[0, len(PROMPT) :].tolist()
    for word in ("xx", "yzy", "z "):
        free, held = (
            "|".join(
                said.text for said in jobs.run(vary(job, n=16, temperature=9, bad_words=banned))
            )
            for banned in ((), words)
        )
        assert word in free and word not in held


@pytest.mark.parametrize(("kept", "length"), [(5, 5), (-1, 512 - JOB.options.max_tokens)])
def test_a_truncated_prompt_keeps_its_end(jobs, kept, length):
    long = PROMPT * 20
    (said,) = jobs.run(vary(JOB, prompts=(long,), truncate_prompt_tokens=kept))
    assert said.deltas[0].usage.prompt_ids == long[-length:]
    assert said.tokens == jobs.run(vary(JOB, prompts=(long[-length:],)))[0].tokens


def test_an_echo_shows_only_what_was_kept(jobs):
    job = vary(JOB, prompts=("1234567",), truncate_prompt_tokens=3, echo=True, max_tokens=0)
    assert jobs.run(job)[0].text == "567"


@pytest.mark.parametrize("inclusive", [False, True])
def test_a_choice_says_what_stopped_it(jobs, inclusive):
    (x,) = jobs.tokenizer.encode("x", False)
    job = vary(JOB, logit_bias={x: 99.0}, include_stop_str_in_output=inclusive)
    cases = [
        (vary(job, stop=("y", "xxx", "xx")), "xx" * inclusive, "xx"),
        (vary(job, stop_token_ids=frozenset([x])), "x" * inclusive, x),
        (vary(job, logit_bias={tiny.EOS: 99.0}, ignore_eos=False), "", None),
    ]
    for job, text, reason in cases:
        (said,) = jobs.run(job)
        assert (said.text, said.finish, said.deltas[-1].stop_reason) == (text, "stop", reason)


@settings(derandomize=True, database=None, deadline=None, max_examples=30)
@given(
    st.integers(0, 999),
    st.lists(st.text("aé你\ufffd", min_size=1, max_size=3), max_size=6),
    st.booleans(),
)
def test_a_stream_is_the_decoded_answer_up_to_its_first_stop(jobs, seed, stops, inclusive):
    tokens = frozenset(jobs.tokenizer.encode("aé你<turn>", False))
    job = vary(JOB, seed=seed, max_tokens=24, allowed_token_ids=tokens)
    whole = jobs.tokenizer.decode(jobs.run(job)[0].tokens)
    ends = [(whole.index(stop) + len(stop), whole.index(stop)) for stop in stops if stop in whole]
    expected = whole[: min(ends)[not inclusive]] if ends else whole
    job = vary(job, stop=tuple(stops), include_stop_str_in_output=inclusive)
    for stream in (False, True):
        assert jobs.run(vary(job, stream=stream))[0].text == expected


def test_the_generation_config_gives_the_defaults(jobs, adapters, tmp_path):
    folder = shutil.copytree(adapters["plain"], tmp_path / "configured")
    config = {"top_k": 1, "repetition_penalty": 1.5, "max_new_tokens": 5, "do_sample": False}
    (folder / "generation_config.json").write_text(json.dumps(config))
    configured, bare = (vary(JOB, adapter=jobs.ref(path)) for path in (folder, adapters["plain"]))

    def tokens(job, **fields):
        return jobs.run(vary(job, **fields))[0].tokens

    explicit = tokens(bare, top_k=1, repetition_penalty=1.5)
    unbounded = job_of(PROMPT, adapter=configured.adapter, ignore_eos=True)
    assert (tokens(configured), tokens(unbounded)) == (explicit, explicit[:5])
    unfiltered = {"top_k": 0, "repetition_penalty": 1}
    assert tokens(configured, **unfiltered) == tokens(bare, temperature=0)
    assert tokens(configured, **unfiltered, temperature=1) == tokens(bare) != explicit


def test_a_seeded_job_is_the_same_beside_any_others_even_failing_ones(jobs, adapters):
    job = vary(JOB, n=3, max_tokens=20, top_p=0.9, presence_penalty=1.0)
    alone = [said.tokens for said in jobs.run(job)]
    dead_end = vary(JOB, allowed_token_ids=frozenset([2]), ignore_eos=False, min_tokens=1)
    others = [vary(job, adapter=jobs.ref(adapters[name])) for name in ("wide", "overflowing")]
    wide, overflowed, stuck, beside = jobs.together([*others, dead_end, job])
    assert [said.tokens for said in beside] == alone != [said.tokens for said in wide]
    assert (type(overflowed), type(stuck)) == (GenerationError, RequestError)


def test_only_jobs_with_one_salt_share_a_prefix(jobs):
    def cached(salt):
        return jobs.run(vary(JOB, cache_salt=salt))[0].deltas[0].usage.cached_tokens

    assert list(map(cached, ["a", "b", "a", "a ", "\ud800", "b"])) == [0, 0, 32, 0, 0, 32]


def test_tokenizing_needs_no_room_in_the_context(jobs, base):
    theirs, messages = (
        hf.AutoTokenizer.from_pretrained(base),
        [{"role": "user", "content": "é" * 400}],
    )
    job = vary(JOB, prompts=(Chat(tuple(messages)),), add_special_tokens=False)
    text = theirs.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    ids = jobs.wait(jobs.engine.tokenize(job))
    assert list(ids) == theirs.encode(text, add_special_tokens=False)
    assert jobs.wait(jobs.engine.detokenize(None, ids)) == text
    with pytest.raises(RequestError, match="outside"):
        jobs.wait(jobs.engine.detokenize(None, [2**40]))


@pytest.mark.parametrize(
    ("param", "fields"),
    [
        ("allowed_token_ids", {"allowed_token_ids": frozenset()}),
        ("allowed_token_ids", {"allowed_token_ids": frozenset([-1])}),
        ("allowed_token_ids", {"allowed_token_ids": frozenset([tiny.VOCAB_SIZE])}),
        ("allowed_token_ids", {"allowed_token_ids": frozenset([2]), "bad_words": ("</s>",)}),
        ("bad_words", {"bad_words": (" ",)}),
        ("bad_words", {"bad_words": ("x" * 257,)}),
        ("bad_words", {"bad_words": ("x",) * 1025}),
        ("prompt_logprobs", {"prompts": (PROMPT * 12,) * 8, "n": 128, "prompt_logprobs": 20}),
        ("logprobs", {"prompts": (PROMPT * 12,) * 1024, "echo": True, "logprobs": 20}),
        ("prompt", {"prompts": (PROMPT * 12,) * 1024, "n": 3}),
    ],
)
def test_what_cannot_be_done_is_refused_before_any_choice_is_made(jobs, monkeypatch, param, fields):
    monkeypatch.setattr(preprocess, "Choice", None)
    # Low enough that a job that fits the context can pass it.
    monkeypatch.setattr(LIMITS.request, "prompt_tokens", 2**20)
    with pytest.raises(RequestError) as refusal:
        jobs.run(vary(JOB, **fields))
    assert refusal.value.param == param
