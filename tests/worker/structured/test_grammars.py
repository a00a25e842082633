"""Random models say anything, so only the masks can make these answers fit."""

import asyncio
import gc
import json
import re
import shutil
from contextlib import suppress

import jsonschema
import psutil
import pytest
import regex
import tiny
import torch
import uvloop
from engines import eventually, page_bytes
from jobs import by_choice, job_of, serving, vary
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from lorafleet.cluster.routing.failover import Transcript
from lorafleet.models import sandbox
from lorafleet.models.errors import RequestError
from lorafleet.models.parallel import Parallelism
from lorafleet.worker.chat.answer_grammar import AnswerGrammar
from lorafleet.worker.chat.thinking import THINK
from lorafleet.worker.structured import matcher_process, matchers, trial_process
from lorafleet.worker.structured.grammar import Grammar, lark_json

pytestmark = pytest.mark.slow  # They start processes.

JOB = job_of("the user asks", n=6, max_tokens=400)
GREEDY = {"temperature": 0}
SCHEMA = {
    "type": "object",
    "properties": {
        "naïve 你": {"type": "string", "maxLength": 5},
        "age": {"type": "integer", "minimum": 3, "maximum": 120},
        "tags": {"type": "array", "items": {"$ref": "#/$defs/tag"}, "maxItems": 3},
    },
    "required": ["naïve 你", "age", "tags"],
    "additionalProperties": False,
    "$defs": {"tag": {"enum": ["a", None, 1.5]}},
}
DIGITS = Grammar.regex(r"\d{1,40}")
TEXT_TOKENS = ["<think>", "</think>", "<yes>", "tall tale"]
SPECIAL_TOKENS = ["<|call|>", "<|end|>", "[T]", "[/T]"]


@pytest.fixture(scope="module")
def jobs(base):
    with serving(base) as jobs:
        yield jobs


@pytest.fixture(scope="module")
def folders(adapters, tmp_path_factory):
    """Adapters with tokenizers of their own."""
    root = tmp_path_factory.mktemp("tokenizers")

    def make(name, weights, tokenizer, **generation):
        tokenizer.save_pretrained(shutil.copytree(adapters[weights], root / name))
        (root / name / "generation_config.json").write_text(json.dumps(generation))

    added = tiny.make_tokenizer()
    added.add_tokens(
        [f"filler{n}" * 3**n for n in range(tiny.VOCAB_SIZE - len(added))] + TEXT_TOKENS
    )
    added.add_tokens([AddedToken(text, special=True) for text in SPECIAL_TOKENS])
    make("added", "wide", added, eos_token_id=[tiny.EOS, added.convert_tokens_to_ids("<|end|>")])
    make("narrow", "plain", added)  # It has tokens that the logits lack.

    pieces = ["<pad>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += ["▁", "▁▁", '▁"', '{"', "▁a", "▁1", "age", *"abe"]
    core = Tokenizer(models.BPE({p: n for n, p in enumerate(pieces)}, [], byte_fallback=True))
    core.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    core.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    names = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    make("sentencepiece", "plain", PreTrainedTokenizerFast(tokenizer_object=core, **names))
    return {folder.name: folder for folder in root.iterdir()}


@pytest.fixture(scope="module")
def added(jobs, folders):
    """A job for the adapter with added tokens, and a way to make it favour some."""
    find = AutoTokenizer.from_pretrained(folders["added"]).convert_tokens_to_ids

    def job(grammar, biases=(), **fields):
        sampling = {"logit_bias": {find(token): bias for token, bias in dict(biases).items()}}
        adapter = jobs.ref(folders["added"])
        return vary(JOB, adapter=adapter, grammar=grammar, **sampling, **fields)

    job.find = find
    return job


def texts(choices):
    assert {said.finish for said in choices} == {"stop"}
    return [said.text for said in choices]


def favouring(jobs, text, bias=100.0):
    return {"logit_bias": dict.fromkeys(jobs.tokenizer.encode(text, False), bias)}


def test_adapters_with_their_own_tokenizers_share_a_batch_and_all_fit_the_schema(jobs, folders):
    job = vary(JOB, grammar=Grammar.json_schema(SCHEMA))
    refs = [None, *map(jobs.ref, folders.values())]
    for choices in jobs.together([vary(job, adapter=ref) for ref in refs]):
        assert len(set(texts(choices))) == JOB.n
        for text in texts(choices):
            jsonschema.validate(json.loads(text), SCHEMA)


@pytest.mark.parametrize(
    ("grammar", "pattern"),
    [
        (Grammar.regex(r" a/\d{2}(é|你)\n?"), r" a/[0-9]{2}(é|你)\n?"),
        (Grammar.regex(r"^[\w.-]{2}$"), "[0-9A-Za-z_.-]{2}"),
        (Grammar.regex(""), ""),
        (Grammar.choice(["a", "a.b", '"\\\n', "😀", "</s>", ""]), r'a|a\.b|"\\\n|😀|</s>|'),
        (Grammar.lark('start: "(" start ")" | /<x>/ "<y>" # <z>'), r"(?P<a>\((?&a)\)|<x><y>)"),
        (Grammar.lark('?start: pair\n?pair: "a" "::=" "b"'), "a::=b"),
        (Grammar.lark('root ::= item ("," item){1,3}\nitem ::= [a-c]'), "[a-c](,[a-c]){1,3}"),
        (Grammar.lark(f'start: "=" x\nx: {lark_json({"enum": ["<s>", 1]})}'), '=("<s>"|1)'),
    ],
    ids=["regex", "anchors", "empty", "choice", "lark", "inlined rules", "gbnf", "json in lark"],
)
@pytest.mark.parametrize("name", ["added", "sentencepiece"])
def test_every_kind_of_grammar_is_enforced(jobs, folders, name, grammar, pattern):
    job = vary(JOB, adapter=jobs.ref(folders[name]), grammar=grammar, n=12)
    assert all(regex.fullmatch(pattern, text) for text in texts(jobs.run(job)))


def test_any_object_is_an_object(jobs):
    job = vary(JOB, grammar=Grammar.json_object(), **favouring(jobs, '"}:', 4.0))
    assert all(isinstance(json.loads(text), dict) for text in texts(jobs.run(job)))


@torch.no_grad()
def test_a_greedy_answer_is_pefts_best_among_the_tokens_that_fit(jobs, base, folders, added):
    pattern = r"(<yes>|tall tale|<think>|[a-e ]){12}\."
    size, tokenizer = tiny.VOCAB_SIZE + 9, AutoTokenizer.from_pretrained(folders["added"])
    model, prompt = tiny.oracle(base, folders["added"], size), tokenizer.encode(JOB.prompts[0])
    biases = torch.zeros(size).index_fill(0, torch.tensor(added.find(TEXT_TOKENS)), 1.5)
    spelled = {t: text for t in range(size) if (text := tokenizer.decode([t], True))}
    expected, text = [], ""
    while not text.endswith("."):
        logits = model(input_ids=torch.tensor([prompt + expected])).logits[0, -1] + biases
        fitting = [t for t in spelled if regex.fullmatch(pattern, text + spelled[t], partial=True)]
        expected.append(max(fitting, key=logits.__getitem__))
        text += spelled[expected[-1]]
    job = added(Grammar.regex(pattern), dict.fromkeys(TEXT_TOKENS, 1.5), n=1)
    (said,) = jobs.run(vary(job, **GREEDY))
    assert (said.tokens[:-1], said.text) == (expected, text)
    assert max(expected) >= tiny.VOCAB_SIZE


def test_special_tokens_come_only_where_they_are_named(jobs, added):
    biases = dict.fromkeys([*SPECIAL_TOKENS, "</s>", "<s>"], 100.0)
    grammar = Grammar.lark("start: /.{4}/ <|call|> <yes> /.{4}/")
    for said in jobs.run(added(grammar, biases, skip_special_tokens=False)):
        assert re.fullmatch(r".{4}<\|call\|><yes>.{4}", said.text)
        assert {added.find(text) for text in biases} & set(said.tokens[:-1]) == {
            added.find("<|call|>")
        }


@pytest.mark.parametrize("end", ["</s>", "<|end|>"])
def test_each_end_token_may_come_once_the_grammar_is_satisfied(jobs, added, end):
    for said in jobs.run(added(Grammar.regex(r"\d{3,}"), {end: 100.0})):
        assert (len(said.text), said.tokens[-1], said.finish) == (3, added.find(end), "stop")


def test_white_space_cannot_run_on(jobs):
    schema = {**SCHEMA, "x-guidance": {"whitespace_pattern": r"\s+"}}
    job = vary(JOB, grammar=Grammar.json_schema(schema), **favouring(jobs, " \n\t"))
    for text in texts(jobs.run(job)):
        jsonschema.validate(json.loads(text), SCHEMA)
        assert 1 < max(map(len, re.findall(r"\s+", text))) <= 17


@pytest.mark.parametrize(
    ("fields", "length", "finish"),
    [
        ({}, 1, "stop"),
        ({"min_tokens": 7}, 7, "stop"),
        ({"min_tokens": 99}, 40, "stop"),
        ({"ignore_eos": True}, 40, "stop"),
        ({"ignore_eos": True, "max_tokens": 41}, 40, "stop"),
        ({"ignore_eos": True, "max_tokens": 39}, 39, "length"),
        ({"ignore_eos": True, "stop_token_ids": frozenset([tiny.EOS, -1, 10**30])}, 1, "stop"),
        ({"bad_words": ("</s>",)}, 40, "stop"),
    ],
    ids=str,
)
def test_the_grammar_outranks_biases_and_lengths(jobs, fields, length, finish):
    job = vary(JOB, grammar=DIGITS, **favouring(jobs, "x</s>"), **fields)
    for said in jobs.run(job):
        assert (said.text.isdigit(), len(said.text), said.finish) == (True, length, finish)


def test_a_stop_string_still_cuts_an_answer_and_says_so(jobs):
    (said,) = jobs.run(vary(JOB, n=1, grammar=Grammar.regex("ab,cd"), stop=(",",)))
    assert (said.text, said.deltas[-1].stop_reason) == ("ab", ",")


def after_thinking(grammar, start):
    return AnswerGrammar(THINK, {}, {}).build(start, True, None, None, grammar)


def test_a_model_cannot_end_before_it_has_stopped_thinking_and_answered(jobs, added):
    grammar = after_thinking(Grammar.json_schema(SCHEMA), "begun")
    job = added(grammar, {"</think>": 3.0, "</s>": 100.0}, prompts=("a<think>\n",))
    parts = [text.partition("</think>") for text in texts(jobs.run(job))]
    assert any(thought for thought, _, _ in parts)
    for _, _, answer in parts:
        jsonschema.validate(json.loads(answer), SCHEMA)


CHAIN = {str(n): {"items": {"$ref": f"#/$defs/{n + 1}"}} for n in range(10_000)} | {"10000": {}}
DOUBLING = "".join(f"A{n + 1}: A{n} A{n}\n" for n in range(17))
BAD = {
    "too much time": Grammar.lark(f'start: A17\nA0: "ab"? "b"?\n{DOUBLING}'),
    "uniqueItems.*use a list": Grammar.json_schema({"uniqueItems": True}),
    "oneOf; use anyOf": Grammar.json_schema({"oneOf": [{"minimum": 1}, {"maximum": 2}]}),
    "Unimplemented.*not": Grammar.json_schema({"not": {}, "x-guidance": {"lenient": True}}),
    "Unimplemented.*contains": Grammar.lark(
        'start: %json {"contains": {}, "x-guidance": {"lenient": true}}'
    ),
    "Unknown format": Grammar.json_schema({"type": "string", "format": "colour"}),
    "Invalid type": Grammar.json_schema({"type": "text"}),
    "Unsatisfiable": Grammar.json_schema(False),
    "does not exist": Grammar.json_schema({"$ref": "#/nowhere"}),
    "no text matches": Grammar.json_schema({"$ref": "#"}),
    "nested too deeply": Grammar.json_schema({"$ref": "#/$defs/0", "$defs": CHAIN}),
    "more than 1048576 characters": Grammar.json_schema({"title": "x" * 2**20}),
    "unclosed group": Grammar.regex("(a"),
    "look-around": Grammar.regex("(?=a)a"),
    "surrogate": Grammar.choice(["\ud800"]),
    "no choices": Grammar.choice([]),
    "unknown name": Grammar.lark("start: missing"),
    "no token <yes>": Grammar.lark("start: <yes>"),
    r"no token <\?>": Grammar.lark("start: <\ud800>"),
    "9999": Grammar.lark("start: <[9999]>"),
    "Expected token": Grammar.lark("root is neither"),
    "No 'root' rule": Grammar.lark('start ::= "a"'),
}


def test_a_bad_grammar_is_refused_with_its_cause_before_it_reaches_the_engine(jobs):
    steps = jobs.engine.status().steps
    errors = jobs.together([vary(JOB, grammar=grammar) for grammar in BAD.values()])
    for (cause, grammar), error in zip(BAD.items(), errors, strict=True):
        assert isinstance(error, RequestError), cause
        assert re.search(cause, str(error)) and len(str(error)) < 700, str(error)
        assert error.param == grammar.param
    assert jobs.engine.status().steps == steps


def test_a_flood_of_endless_compilations_keeps_no_other_tenant_or_adapter_waiting(base, folders):
    async def beside_a_flood(others):
        hostile = vary(JOB, grammar=BAD["too much time"], tenant="loud")
        flood = [asyncio.create_task(jobs.deltas(hostile)) for _ in range(12)]
        for job in others:
            assert await jobs.deltas(job)
        assert sum(task.done() for task in flood) < 4
        for task in flood:
            task.cancel()

    with serving(base) as jobs:
        sound = vary(JOB, grammar=Grammar.regex("ab"), n=1)
        sibling = vary(sound, tenant="loud", adapter=jobs.ref(folders["added"]))
        jobs.wait(beside_a_flood([vary(sound, tenant="quiet"), sibling]))


def test_a_token_that_the_logits_lack_cannot_be_named(jobs, folders):
    job = vary(JOB, adapter=jobs.ref(folders["narrow"]), grammar=Grammar.lark("start: <yes>"))
    with pytest.raises(RequestError, match="no token <yes>"):
        jobs.run(job)
    assert set(texts(jobs.run(vary(job, grammar=Grammar.choice(["<yes>"]))))) == {"<yes>"}


def test_a_grammar_that_fails_midway_fails_alone(jobs):
    sound = vary(JOB, grammar=Grammar.json_schema(SCHEMA))
    wide = " | ".join(f'"x" r{n}' for n in range(3000))
    rules = "".join(f'r{n}: "y{n}"\n' for n in range(3000))
    ambiguous = 'start: s "\\u0000"\ns: s s | /[a-z ]/'  # Each mask is slower than the last.
    failing = [
        vary(JOB, grammar=Grammar.lark(f'start: "a" "b" "c" wide\nwide: {wide}\n{rules}')),
        vary(JOB, grammar=Grammar.regex("12x"), bad_words=("x",)),
        vary(JOB, grammar=Grammar.lark(ambiguous), n=1, bad_words=("\0",)),
    ]
    *errors, beside = jobs.together([*failing, sound])
    assert [type(error) for error in errors] == [RequestError] * 3
    assert re.search("after [1-9].* cannot be followed", str(errors[2]))
    assert "cannot be followed" in str(errors[0]) and "allow no next token" in str(errors[1])
    assert texts(beside) == texts(jobs.run(sound))


def test_a_job_with_a_grammar_goes_on_from_any_token(jobs, added):
    grammar = after_thinking(Grammar.regex(r"(你|[a-c]){4}\d?"), "maybe")
    job = added(grammar, {"<think>": 3.0, "</think>": 4.5}, n=3, max_tokens=14, bad_words=("ab",))
    whole = jobs.wait(jobs.deltas(job))
    assert any(re.search("</think>.+", said.text, re.DOTALL) for said in by_choice(whole))
    for cut in range(1, len(whole)):
        transcript = Transcript(job)
        transcript.record(whole[:cut])
        rest = jobs.wait(jobs.deltas(transcript.rest()))
        assert by_choice(whole[:cut] + rest) == by_choice(whole)


@pytest.mark.parametrize("how", ["preempted", "sharded"])
def test_an_answer_is_the_same_preempted_or_sharded(jobs, base, how):
    job = vary(JOB, grammar=Grammar.json_schema(SCHEMA), max_tokens=120)
    if how == "preempted":
        settings = {"kv_cache_bytes": 9 * page_bytes(base), "max_model_len": 128}
    else:
        settings = {"parallelism": Parallelism(tensor=2)}
    with serving(base, **settings) as other:
        assert [said.text for said in other.run(job)] == [said.text for said in jobs.run(job)]
        assert how == "sharded" or other.engine.status().preemptions


def running(program):
    """This process's children that run that module."""
    found = set()
    for process in psutil.Process().children():
        with suppress(psutil.Error):
            if program.__name__ in process.cmdline():
                found.add(process)
    return found


def test_processes_are_shared_bounded_replaced_and_end_with_the_engine(base, folders, monkeypatch):
    def grammar_processes():
        return running(matcher_process) | running(trial_process)

    monkeypatch.setattr(matchers, "KEPT_PROCESSES", 2)
    before = grammar_processes()
    with serving(base) as jobs:
        refs = [jobs.ref(folders[name]) for name in ("added", "sentencepiece")]
        for ref, count in ((None, 1), (refs[0], 2), (refs[0], 2), (refs[1], 2)):
            jobs.run(vary(JOB, adapter=ref, grammar=DIGITS))
            eventually(lambda count=count: len(running(matcher_process) - before) == count)
        for process in grammar_processes() - before:
            process.kill()
        eventually(lambda: grammar_processes() == before)
        assert texts(jobs.run(vary(JOB, adapter=refs[1], grammar=Grammar.regex("ab"))))
    assert not grammar_processes() - before


def test_a_frozen_grammar_process_holds_up_no_job_without_a_grammar(base):
    async def beside_the_frozen(process):
        process.suspend()
        waiting = asyncio.create_task(jobs.deltas(constrained))
        plain = await jobs.deltas(vary(JOB, n=1, max_tokens=40, ignore_eos=True))
        assert len(by_choice(plain)[0].tokens) == 40 and not waiting.done()
        process.resume()
        return by_choice(await waiting)

    before, constrained = running(matcher_process), vary(JOB, grammar=DIGITS)
    with serving(base) as jobs:
        expected = texts(jobs.run(constrained))
        [process] = running(matcher_process) - before
        assert texts(jobs.wait(beside_the_frozen(process))) == expected


def test_jobs_take_turns_with_the_processes_however_the_earlier_ones_end(base, monkeypatch):
    monkeypatch.setattr(sandbox, "POOL_PROCESSES", 1)
    job = vary(JOB, grammar=DIGITS, n=1)

    async def cancelled(seconds):
        with suppress(TimeoutError):
            grammar = Grammar.regex(f"{seconds}a{{999}}")
            await asyncio.wait_for(jobs.deltas(vary(job, grammar=grammar)), seconds)

    with serving(base) as jobs:
        bad = [vary(job, grammar=Grammar.regex("(")), vary(job, prompts=((),))]
        first, *errors, last = jobs.together([job, *bad, job])
        assert first == last and [type(error) for error in errors] == [RequestError] * 2
        for seconds in (0.0003, 0.001, 0.003, 0.01, 0.03):
            jobs.wait(cancelled(seconds))
        assert jobs.run(job) == first


def test_masks_and_grammars_larger_than_one_write_pass_under_a_replicas_event_loop(tmp_path):
    base = tiny.make_base(tmp_path, vocab_size=151_936)
    job = vary(JOB, grammar=Grammar.json_schema({"const": "yes", "title": "x" * 2**19}))
    with serving(base, loop_factory=uvloop.new_event_loop) as jobs:
        assert texts(jobs.run(job)) == ['"yes"'] * JOB.n


def descriptors_beside_the_pools():
    return psutil.Process().num_fds() - len(running(trial_process))


def test_an_ended_job_keeps_no_descriptor_until_a_collection(jobs):
    jobs.run(vary(JOB, grammar=DIGITS))
    gc.collect()
    before = descriptors_beside_the_pools()
    errors = jobs.together([vary(JOB, grammar=Grammar.regex("("))] * 8)
    assert all(error.__traceback__ for error in errors)  # Which holds the jobs' objects.
    assert descriptors_beside_the_pools() <= before


def test_integers_that_a_double_rounds_are_enforced_or_refused(jobs):
    for least, most in ((2**62 + 1, 2**62 + 10**4), (-(2**63), 2**63 - 1), (1 - 2**53, 2**53 - 1)):
        grammar = Grammar.json_schema({"type": "integer", "minimum": least, "maximum": most})
        for digit in "09":
            job = vary(JOB, grammar=grammar, **favouring(jobs, digit))
            assert all(least <= int(text) <= most for text in texts(jobs.run(job)))
    with pytest.raises(RequestError, match="const or enum is beyond"):
        Grammar.json_schema({"properties": {"id": {"enum": [1, [2**53 + 1]]}}})
