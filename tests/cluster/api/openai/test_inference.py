"""Completions and chat through the openai client, against transformers and PEFT."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import tiny
import torch

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

TEXT = "the user asks"
MESSAGES = [{"role": "system", "content": "one base"}, {"role": "user", "content": "héllo ☃"}]
IDS = {"return_token_ids": True, "ignore_eos": True}


@pytest.fixture(scope="module")
def tokenizer():
    return tiny.make_tokenizer()


@pytest.fixture(scope="module")
def model(base):
    return tiny.oracle(base)


@pytest.fixture
def complete(server):
    def call(prompt=TEXT, model="base", extra=None, **fields):
        fields = {"max_tokens": 12, "temperature": 0, "extra_body": IDS | (extra or {})} | fields
        return server.openai.completions.create(model=model, prompt=prompt, **fields)

    return call


@pytest.fixture
def chat(server):
    def call(messages=MESSAGES, model="base", **fields):
        fields = {"max_tokens": 12, "temperature": 0, "extra_body": IDS} | fields
        return server.openai.chat.completions.create(model=model, messages=messages, **fields)

    return call


def chat_ids(tokenizer):
    return tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]


def test_completion_is_what_transformers_generates(complete, model, tokenizer):
    ids, reply = tokenizer.encode(TEXT), complete()
    (choice,) = reply.choices
    assert (reply.object, reply.model) == ("text_completion", "base")
    assert choice.token_ids == tiny.greedy(model, ids, 12)
    assert choice.text == tokenizer.decode(choice.token_ids, skip_special_tokens=True)
    assert choice.finish_reason == "length"
    usage = reply.usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (len(ids), 12)
    assert usage.total_tokens == len(ids) + 12


def test_chat_is_what_transformers_generates_from_the_template(chat, model, tokenizer):
    (choice,) = chat(logprobs=True, top_logprobs=3).choices
    ids = chat_ids(tokenizer)
    assert choice.token_ids == tiny.greedy(model, ids, 12)
    assert choice.message.role == "assistant"
    assert choice.message.content == tokenizer.decode(choice.token_ids, skip_special_tokens=True)
    scores = choice.logprobs.content
    wanted = tiny.logprobs(model, ids + choice.token_ids)[-12:]
    assert [score.logprob for score in scores] == pytest.approx(wanted, abs=1e-3)
    assert all(len(score.top_logprobs) == 3 for score in scores)
    assert all(score.top_logprobs[0].bytes == score.bytes for score in scores)


def test_content_parts_are_read_as_their_text(chat):
    parts = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in MESSAGES]
    assert chat(parts).choices[0].token_ids == chat().choices[0].token_ids


@pytest.mark.parametrize(
    "fields", [{}, {"echo": True, "logprobs": 2}, {"n": 3, "temperature": 1, "seed": 5}]
)
def test_completion_stream_joins_to_the_unstreamed_reply(complete, fields):
    fields = {"prompt": [TEXT, "é"], "max_tokens": 60, "logprobs": 0} | fields
    whole = complete(**fields)
    *chunks, last = complete(**fields, stream=True, stream_options={"include_usage": True})
    for choice in whole.choices:
        pieces = [c for chunk in chunks for c in chunk.choices if c.index == choice.index]
        assert "".join(piece.text for piece in pieces) == choice.text
        assert [token for piece in pieces for token in piece.token_ids] == choice.token_ids
        offsets = [offset for piece in pieces for offset in piece.logprobs.text_offset]
        assert offsets == choice.logprobs.text_offset
        assert [p.finish_reason for p in pieces] == [None] * (len(pieces) - 1) + ["length"]
    assert (last.choices, last.usage) == ([], whole.usage)
    assert all(chunk.usage is None and chunk.id == last.id for chunk in chunks)


def test_chat_stream_joins_to_the_unstreamed_reply(chat):
    fields = {"n": 2, "temperature": 1, "seed": 1, "max_tokens": 60}
    chunks = list(chat(**fields, stream=True))
    assert {chunk.object for chunk in chunks} == {"chat.completion.chunk"}
    for choice in chat(**fields).choices:
        deltas = [c.delta for chunk in chunks for c in chunk.choices if c.index == choice.index]
        assert deltas[0].role == "assistant"
        assert "".join(delta.content for delta in deltas) == choice.message.content


def test_stream_is_server_sent_events_that_end_with_done(server):
    reply = server.complete("base", stream=True)
    assert reply.headers["content-type"].startswith("text/event-stream")
    assert reply.text.startswith("data: {") and reply.text.endswith("}\n\ndata: [DONE]\n\n")


def test_each_of_several_prompts_gets_its_n_choices_in_order(complete, model):
    prompts = [[1, 40], [1, 41, 42]]
    reply = complete(prompts, n=2)
    assert [choice.index for choice in reply.choices] == [0, 1, 2, 3]
    wanted = [tiny.greedy(model, prompt, 12) for prompt in prompts for _ in range(2)]
    assert [choice.token_ids for choice in reply.choices] == wanted
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (5, 48)


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_echo_with_logprobs_scores_the_prompt(complete, model, tokenizer, max_tokens):
    (choice,) = complete(echo=True, logprobs=2, max_tokens=max_tokens).choices
    ids, scores = tokenizer.encode(TEXT) + choice.token_ids, choice.logprobs
    assert choice.text.startswith(TEXT) and len(choice.token_ids) == max_tokens
    assert scores.token_logprobs[0] is None and scores.top_logprobs[0] is None
    assert scores.token_logprobs[1:] == pytest.approx(tiny.logprobs(model, ids), abs=1e-3)


def test_text_offsets_point_at_each_token_in_the_text(complete):
    (choice,) = complete([40, 50, 60], echo=True, logprobs=0, max_tokens=0).choices
    pairs = zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True)
    assert all(choice.text.startswith(token, offset) for token, offset in pairs)


def test_logprobs_are_the_models_own_whatever_the_sampling(complete, model):
    sampling = {"temperature": 1.7, "seed": 3, "frequency_penalty": 1, "top_p": 0.9}
    (choice,) = complete([1, 9], logprobs=0, **sampling).choices
    wanted = tiny.logprobs(model, [1, 9, *choice.token_ids])[1:]
    assert choice.logprobs.token_logprobs == pytest.approx(wanted, abs=1e-3)


def test_seed_fixes_the_draws_and_choices_differ(complete):
    def draws(**fields):
        return [
            tuple(choice.token_ids) for choice in complete(temperature=1, n=3, **fields).choices
        ]

    assert draws(seed=7) == draws(seed=7) != draws(seed=8)
    assert len({*draws(), *draws(), *draws(seed=-1), *draws(seed=-1)}) == 12


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"min_p": 1}, {"top_p": 0}])
def test_narrowest_sampling_is_greedy(complete, narrow):
    narrowed = complete(temperature=2, extra=narrow)
    assert narrowed.choices[0].token_ids == complete().choices[0].token_ids


def test_stop_string_ends_the_answer_and_is_left_out(complete):
    text = complete(max_tokens=60).choices[0].text
    stop = next(text[i : i + 2] for i in range(10, len(text)) if text[i : i + 2].isascii())
    (choice,) = complete(max_tokens=60, stop=stop).choices
    assert (choice.text, choice.finish_reason) == (text.partition(stop)[0], "stop")
    chunks = complete(max_tokens=60, stop=["never said", stop], stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == choice.text


def test_end_token_stops_unless_ignored_or_too_early(complete):
    def ending(**extra):
        (choice,) = complete(logit_bias={tiny.EOS: 100}, extra=extra).choices
        return len(choice.token_ids), choice.finish_reason

    assert ending(ignore_eos=False) == (1, "stop")
    assert ending(ignore_eos=False, min_tokens=4) == (5, "stop")
    assert ending(ignore_eos=True) == (12, "length")
    assert ending(ignore_eos=True, stop_token_ids=[tiny.EOS]) == (1, "stop")


def test_prefix_is_reused_only_by_the_same_adapter_and_salt(complete):
    def cached(**fields):
        return complete(list(range(100, 200)), **fields).usage.prompt_tokens_details.cached_tokens

    assert cached() == 0
    assert 64 <= cached() < 100
    assert cached(model="first") == cached(extra={"cache_salt": "other"}) == 0


@pytest.mark.parametrize("stream", [False, True])
def test_headers_name_the_replica_and_the_adapters_version(server, stream):
    plain, adapted = (server.complete(name, stream=stream).headers for name in ("base", "first"))
    (replica,) = server.replicas()
    assert plain["x-lorafleet-replica"] == adapted["x-lorafleet-replica"] == replica["id"]
    assert "x-lorafleet-adapter" not in plain
    assert adapted["x-lorafleet-adapter"] == "first@1"


def test_models_lists_the_base_first_and_adapters_as_its_children(server, base):
    first, *others = server.openai.models.list()
    assert (first.id, first.root, first.parent) == ("base", str(base), None)
    assert {"first", "second", "third"} <= {card.id for card in others}
    assert all(card.parent == "base" and card.root for card in others)
    assert {card.max_model_len for card in (first, *others)} == {2**18}
    assert server.openai.models.retrieve("first").parent == "base"


@pytest.fixture(scope="module")
def added(server, new_adapter):
    """An adapter with its own tokens past the base's, chat template and end token."""
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens([f"<extra{i}>" for i in range(tiny.VOCAB_SIZE + 4 - len(tokenizer))])
    tokenizer.add_special_tokens({"additional_special_tokens": ["<ask>", "<done>"]})
    tokenizer.chat_template = "{% for m in messages %}<ask>{{ m.content }}<done>{% endfor %}"
    folder = new_adapter(vocab_size=len(tokenizer), modules_to_save=tiny.TABLES)
    tokenizer.save_pretrained(folder)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": len(tokenizer) - 1}))
    assert server.put("added", folder).status_code == 201
    return folder, tokenizer


def test_mixed_batch_with_fewer_slots_than_adapters_equals_peft(
    server, complete, base, new_adapter, added
):
    folders = {
        "mixed-plain": new_adapter(),
        "mixed-wide": new_adapter(r=24, target_modules=["q_proj", "down_proj"]),
        "mixed-head": new_adapter(modules_to_save=["lm_head"]),
        "mixed-tables": new_adapter(modules_to_save=tiny.TABLES),
    }
    assert all(server.put(name, folder).status_code == 201 for name, folder in folders.items())
    oracles = {name: tiny.oracle(base, folder) for name, folder in folders.items()}
    oracles |= {"base": tiny.oracle(base), "added": tiny.oracle(base, added[0], len(added[1]))}
    draw = torch.Generator().manual_seed(0)
    asked = [
        (name, torch.randint(4, 300, (length,), generator=draw).tolist())
        for length in (3, 40, 300)
        for name in oracles
    ]
    with ThreadPoolExecutor(len(asked)) as pool:
        replies = [pool.submit(complete, ids, name, echo=True, logprobs=0) for name, ids in asked]
    for (name, ids), reply in zip(asked, replies, strict=True):
        (choice,) = reply.result().choices
        assert choice.token_ids == tiny.greedy(oracles[name], ids, 12), name
        wanted = tiny.logprobs(oracles[name], ids + choice.token_ids)
        assert choice.logprobs.token_logprobs[1:] == pytest.approx(wanted, abs=1e-3), name


def test_adapters_own_tokenizer_template_and_end_token_apply(chat, complete, base, added):
    folder, tokenizer = added
    ids, done = chat_ids(tokenizer), len(tokenizer) - 1
    (choice,) = chat(model="added").choices
    assert choice.prompt_token_ids == ids and done in ids
    assert choice.token_ids == tiny.greedy(tiny.oracle(base, folder, len(tokenizer)), ids, 12)
    (choice,) = complete(model="added", logit_bias={done: 100}, extra={"ignore_eos": False}).choices
    assert (choice.token_ids, choice.finish_reason) == ([done], "stop")


@pytest.mark.parametrize("other", ["base", "first"])
def test_added_tokens_are_invisible_to_other_requests(server, complete, tokenizer, added, other):
    with server.send("added"):
        server.wait_for_load(running=1)
        reply = complete("<ask>", other, temperature=50, n=8, max_tokens=200)
        assert reply.choices[0].prompt_token_ids == tokenizer.encode("<ask>")
        assert max(max(choice.token_ids) for choice in reply.choices) < tiny.VOCAB_SIZE
        with pytest.raises(openai.BadRequestError, match="outside this model's vocabulary"):
            complete([1, len(added[1]) - 1], other)
    server.wait_for_load(running=0)
