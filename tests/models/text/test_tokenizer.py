"""An adapter's text settings are its own, and copies of the base's cost nothing."""

import asyncio
import json
import shutil

import llguidance
import pytest
import tiny
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import AutoTokenizer, LlamaTokenizer, PreTrainedTokenizerFast

from lorafleet.models.adapter.report import inspect_adapter
from lorafleet.models.checkpoint.base import BaseCheckpoint
from lorafleet.models.errors import AdapterError, RequestError
from lorafleet.models.text.tokenizer import Tokenizers

CHAT = [{"role": "user", "content": "héllo 1234 <tool>"}]
SETTINGS, GENERATION = "tokenizer_config.json", "generation_config.json"
TEMPLATE = "chat_template.jinja"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tiny.make_base(tmp_path_factory.mktemp("base"))
    tiny.edit_json(folder / GENERATION, eos_token_id=[tiny.EOS, 7], temperature=0.7, top_k=20)
    return folder


@pytest.fixture
def tokenizers(base):
    return Tokenizers(base)


def with_tool_token(base, folder):
    saved = AutoTokenizer.from_pretrained(base)
    saved.add_special_tokens({"eos_token": "<tool>"})
    saved.chat_template = "{{ bos_token }}Q: {{ messages[0].content }}{{ eos_token }}"
    saved.save_pretrained(folder)
    return saved


def render(tokenizer):
    return asyncio.run(tokenizer.render_async(CHAT, {}))


def chat_ids(tokenizer):
    return tokenizer.encode(render(tokenizer), add_special_tokens=False)


def expected_ids(tokenizer):
    return tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]


def test_adapters_tokens_template_and_settings_apply_to_it_alone(tmp_path, base, tokenizers):
    saved = with_tool_token(base, tmp_path)
    (tmp_path / GENERATION).write_text('{"eos_token_id": 9, "temperature": 0.1, "top_k": null}')
    adapter = tokenizers.for_adapter(tmp_path)
    assert chat_ids(adapter) == expected_ids(saved)
    assert adapter.end_ids == {tiny.EOS, 7, 9, saved.eos_token_id}
    assert adapter.defaults == {"temperature": 0.1, "top_k": 20}
    assert chat_ids(tokenizers.base) == expected_ids(AutoTokenizer.from_pretrained(base))
    assert saved.eos_token_id not in chat_ids(tokenizers.base)
    assert tokenizers.base.end_ids == {tiny.EOS, 7}
    assert tokenizers.base.defaults == {"temperature": 0.7, "top_k": 20}


@pytest.mark.parametrize("family", ["llama", "qwen2", "gemma", "phi3"])
@pytest.mark.parametrize("copy", ["none", "bytes", "saved-again", "after-training"])
def test_copy_of_the_bases_tokenizer_shares_its_vocabulary(tmp_path, base, family, copy):
    base, folder = shutil.copytree(base, tmp_path / "base"), tmp_path / "adapter"
    tiny.edit_json(base / "config.json", model_type=family)
    folder.mkdir()
    if copy == "bytes":
        for name in ("tokenizer.json", SETTINGS, TEMPLATE):
            shutil.copy(base / name, folder)
    elif copy != "none":
        saved = AutoTokenizer.from_pretrained(base)
        if copy == "after-training":
            saved.pad_token = saved.eos_token
            saved("the user", truncation=True, padding="max_length", max_length=3)
        saved.save_pretrained(folder)
    tokenizers = Tokenizers(base)
    adapter = tokenizers.for_adapter(folder)
    assert adapter.vocabulary is tokenizers.base.vocabulary
    assert chat_ids(adapter) == chat_ids(tokenizers.base)


PROSE = "the user  asks 12345.\n\n    and the <turn> assistant ANSWERS"


def with_own_pipeline(folder, family, named):
    """As Phi-4 is saved: its settings name a class that would split text in another way."""
    core = Tokenizer.from_file(str(folder / "tokenizer.json"))
    bytes_only = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    split = pre_tokenizers.Split(Regex(r"\w{1,2}"), "isolated")
    core.pre_tokenizer = pre_tokenizers.Sequence([split, bytes_only])
    core.save(str(folder / "tokenizer.json"))
    tiny.edit_json(folder / SETTINGS, tokenizer_class=named, unk_token="<pad>")
    tiny.edit_json(folder / "config.json", model_type=family)
    return core


@pytest.mark.parametrize("copy", ["truncating", "alone", "renamed", "slow", "saved", "added"])
@pytest.mark.parametrize(
    ("family", "named"),
    [
        ("phi3", "GPT2Tokenizer"),
        ("phi3", "LlamaTokenizer"),
        ("qwen2", "LlamaTokenizerFast"),
        ("qwen2", "PreTrainedTokenizerFast"),
    ],
)
def test_resaved_tokenizer_gives_the_bases_tokens_whatever_class_it_names(
    tmp_path, base, family, named, copy
):
    base, folder = shutil.copytree(base, tmp_path / "base"), tmp_path / "adapter"
    core, oracle = with_own_pipeline(base, family, named), AutoTokenizer.from_pretrained(base)
    folder.mkdir()
    if copy != "alone":
        shutil.copy(base / SETTINGS, folder)
    if copy in ("renamed", "slow"):
        tiny.edit_json(folder / SETTINGS, tokenizer_class="GPT2TokenizerFast")
    if copy == "added":
        core.add_tokens(["ANSWERS"])
        oracle.add_tokens(["ANSWERS"])
    if copy == "slow":
        core.model.save(str(folder))
    elif copy == "saved":
        oracle.save_pretrained(folder)
    else:
        core.enable_truncation(5)
        core.save(str(folder / "tokenizer.json"))
    tokenizers = Tokenizers(base)
    adapter, ids = tokenizers.for_adapter(folder), oracle.encode(PROSE)
    assert adapter.encode(PROSE) == ids
    assert adapter.decode(ids, False) == oracle.decode(ids)
    assert (adapter.vocabulary is tokenizers.base.vocabulary) == (copy != "added")


@pytest.mark.parametrize("legacy", [False, True])
def test_resaved_llama_tokenizer_keeps_the_bases_space_after_special_tokens(tmp_path, legacy):
    base, folder, text = tmp_path / "base", tmp_path / "adapter", "<s>a"
    pieces = {"<unk>": 0, "<s>": 1, "</s>": 2, "▁": 3, "a": 4}
    LlamaTokenizer(pieces, []).save_pretrained(base)
    tiny.edit_json(base / SETTINGS, legacy=legacy)
    (base / "config.json").write_text('{"model_type": "llama"}')
    oracle = AutoTokenizer.from_pretrained(base)
    oracle.save_pretrained(folder)
    ids = Tokenizers(base).for_adapter(folder).encode(text)
    assert ids == oracle.encode(text) == ([1, 3, 4] if legacy else [1, 4])


@pytest.mark.parametrize("change", ["normalizer", "split_special_tokens"])
def test_adapter_that_changed_the_pipeline_keeps_its_own(tmp_path, base, change):
    base, folder = shutil.copytree(base, tmp_path / "base"), tmp_path / "adapter"
    saved = tiny.make_tokenizer()
    if change == "normalizer":
        tiny.edit_json(base / "config.json", model_type="qwen2")
        saved.backend_tokenizer.normalizer = normalizers.Lowercase()
    saved.save_pretrained(folder)
    tiny.edit_json(folder / SETTINGS, split_special_tokens=change == "split_special_tokens")
    tokenizers, ids = Tokenizers(base), AutoTokenizer.from_pretrained(folder).encode(PROSE)
    assert tokenizers.for_adapter(folder).encode(PROSE) == ids != tokenizers.base.encode(PROSE)


@pytest.mark.parametrize(
    ("bases", "saved", "temperatures"),
    [
        (True, {"do_sample": False}, (0.7, 0)),
        (True, {"do_sample": False, "temperature": 0.5}, (0.7, 0)),
        (True, {"do_sample": "false"}, (0.7, 0)),
        (None, {"do_sample": ["perhaps"]}, (0.7, 0.7)),
        (False, {}, (0, 0)),
        (False, {"do_sample": True}, (0, 0.7)),
        (False, {"temperature": 0.5}, (0, 0.5)),
    ],
)
def test_do_sample_false_makes_the_default_greedy(tmp_path, base, bases, saved, temperatures):
    base = shutil.copytree(base, tmp_path / "base")
    tiny.edit_json(base / GENERATION, do_sample=bases)
    (tmp_path / GENERATION).write_text(json.dumps(saved))
    tokenizers = Tokenizers(base)
    found = [model.defaults for model in (tokenizers.base, tokenizers.for_adapter(tmp_path))]
    assert found == [{"temperature": value, "top_k": 20} for value in temperatures]


def test_the_bases_older_token_map_does_not_undo_an_adapters_end_token(tmp_path, base):
    model = shutil.copytree(base, tmp_path / "model")
    (model / "special_tokens_map.json").write_text('{"eos_token": "</s>"}')
    saved = AutoTokenizer.from_pretrained(model)
    saved.eos_token = "<turn>"
    saved.save_pretrained(tmp_path / "adapter")
    (tmp_path / "adapter/tokenizer.json").unlink()
    adapter = Tokenizers(model).for_adapter(tmp_path / "adapter")
    assert saved.eos_token_id in adapter.end_ids
    assert chat_ids(adapter) == expected_ids(saved)


def test_spare_rows_are_spelled_apart(tokenizers):
    assert tokenizers.base.token_bytes(tiny.VOCAB_SIZE - 1) == b"token_id:319"


def test_end_token_changed_in_the_settings_alone_stops_the_adapter(tmp_path, base, tokenizers):
    shutil.copy(base / SETTINGS, tmp_path)
    tiny.edit_json(tmp_path / SETTINGS, eos_token="<turn>")
    assert tokenizers.for_adapter(tmp_path).end_ids == {tiny.EOS, 7, 3}


def test_lone_vocabulary_keeps_the_special_tokens_that_the_template_needs(
    tmp_path, base, tokenizers
):
    with_tool_token(base, tmp_path)
    for name in (SETTINGS, TEMPLATE):
        (tmp_path / name).unlink()
    adapter = tokenizers.for_adapter(tmp_path)
    assert len(adapter.encode("<tool>", add_special_tokens=False)) == 1
    assert render(adapter) == render(tokenizers.base)


def test_partial_copy_of_the_vocabulary_files_is_completed_from_the_base(tmp_path, base):
    base = shutil.copytree(base, tmp_path / "base")
    tiny.make_tokenizer().backend_tokenizer.model.save(str(base))
    for name in ("vocab.json", "merges.txt", SETTINGS):
        shutil.copy(base / name, tmp_path)
    tiny.edit_json(tmp_path / SETTINGS, padding_side="left")
    tokenizers = Tokenizers(base)
    assert tokenizers.for_adapter(tmp_path).vocabulary is tokenizers.base.vocabulary


@pytest.mark.parametrize(
    ("name", "content"),
    [
        (TEMPLATE, "own\r\n{{ bos_token }}"),
        ("chat_template.json", json.dumps({"chat_template": "own\n<s>"})),
        (SETTINGS, json.dumps({"chat_template": "own\n{{ bos_token }}", "bos_token": "<s>"})),
        (SETTINGS, json.dumps({"chat_template": [{"name": "default", "template": "own\n<s>"}]})),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_template_is_read_wherever_it_was_saved(tmp_path, tokenizers, name, content, encoding):
    (tmp_path / name).write_bytes(content.encode(encoding))
    assert render(tokenizers.for_adapter(tmp_path)) == "own\n<s>"


def test_servers_template_replaces_copies_of_the_bases_but_no_other(tmp_path, base):
    tokenizers = Tokenizers(base, "server")
    tiny.make_tokenizer().save_pretrained(tmp_path / "copy")
    with_tool_token(base, tmp_path / "own")
    assert render(tokenizers.for_adapter(tmp_path / "copy")) == "server"
    assert render(tokenizers.for_adapter(tmp_path / "own")).startswith("<s>Q: ")


@pytest.mark.parametrize("listed", [False, True])
def test_tokenizer_code_never_runs(tmp_path, base, tokenizers, listed):
    saved = with_tool_token(base, tmp_path)
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    classes = ["own.Slow", "own.Fast"]
    code = classes if listed else {"AutoTokenizer": classes}
    tiny.edit_json(tmp_path / SETTINGS, tokenizer_class="Slow", auto_map=code)
    assert chat_ids(tokenizers.for_adapter(tmp_path)) == expected_ids(saved)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tokenizer.json", "{}", "cannot be loaded"),
        ("tokenizer.json", "version https://git-lfs.github.com/spec/v1", "LFS pointer"),
        (TEMPLATE, "version https://git-lfs.github.com/spec/v1", "LFS pointer"),
        (TEMPLATE, "{% if %}", "not valid Jinja"),
        (SETTINGS, "{", "not valid JSON"),
        (GENERATION, '{"temperature": -1}', "temperature"),
        (GENERATION, '{"eos_token_id": "</s>"}', "eos_token_id"),
    ],
)
def test_broken_text_file_refuses_the_adapter(tmp_path, tokenizers, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(AdapterError, match=message):
        tokenizers.try_templates(tokenizers.for_adapter(tmp_path))


def test_added_token_without_saved_rows_warns(folder, untied_base):
    with_tool_token(untied_base, folder)
    name, tokenizers = untied_base.name, Tokenizers(untied_base)
    report = inspect_adapter(folder, BaseCheckpoint(untied_base), name, tokenizers, "auto")
    assert {"added_tokens", "chat_template", "end_tokens"} <= set(report.features)
    assert ['1 added tokens, such as "<tool>"' in warning for warning in report.warnings] == [True]


def test_bad_text_and_refused_messages_are_the_requests_fault(base):
    tokenizer = Tokenizers(base, "{{ raise_exception('no users') }}").base
    with pytest.raises(RequestError, match="surrogate"):
        tokenizer.encode("\ud800")
    with pytest.raises(RequestError, match="no users"):
        render(tokenizer)


def sentencepiece_style():
    pieces = ["<unk>", "▁", "a", "b", "▁a", "▁b", "▁a▁b", *(f"<0x{n:02X}>" for n in range(256))]
    merges = [("▁", "a"), ("▁", "b"), ("▁a", "▁b")]
    core = Tokenizer(models.BPE({p: i for i, p in enumerate(pieces)}, merges, byte_fallback=True))
    core.normalizer = normalizers.Replace(" ", "▁")
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    core.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)])
    return PreTrainedTokenizerFast(tokenizer_object=core)


@pytest.mark.parametrize(
    ("make", "marker"), [(tiny.make_tokenizer, "<begin▁of▁text>"), (sentencepiece_style, "<go>")]
)
def test_bytes_of_the_tokens_join_into_the_text(tmp_path, tokenizers, make, marker):
    saved = make()
    saved.add_tokens([marker], special_tokens=True)
    saved.save_pretrained(tmp_path)
    tokenizer, text = tokenizers.for_adapter(tmp_path), f" a b  the é😀\n\ufffd{marker}a"
    ids = tokenizer.encode(text, add_special_tokens=False)
    assert b"".join(map(tokenizer.token_bytes, ids)) == text.encode()
    assert tokenizer.token_bytes(10_000) == b"token_id:10000"


@pytest.mark.parametrize("make", [tiny.make_tokenizer, sentencepiece_style])
def test_every_token_has_the_bytes_that_llguidance_reads_from_the_file(tmp_path, tokenizers, make):
    saved = make()
    saved.add_tokens(["<think>", "tall tale", "é你"])
    saved.add_tokens(["<|call|>"], special_tokens=True)
    saved.save_pretrained(tmp_path)
    tokenizer, ids = tokenizers.for_adapter(tmp_path), range(len(saved))
    oracle = llguidance.LLTokenizer(tokenizer.vocabulary.core.to_str())
    expected = [oracle.decode_bytes([token]) or b"\xff" for token in ids]  # It reserves that byte.
    assert list(map(tokenizer.token_bytes, ids)) == expected
    skipped = {t for t in ids if saved.decode([t]) and not saved.decode([t], True)}
    assert tokenizer.special_ids == skipped >= {saved.convert_tokens_to_ids("<|call|>")}


def test_empty_template_leaves_the_bases_in_place(tmp_path, tokenizers):
    (tmp_path / TEMPLATE).touch()
    assert tokenizers.for_adapter(tmp_path).chat_template == tiny.CHAT_TEMPLATE
