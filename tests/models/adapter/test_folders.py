"""Folders as people have them: each is read right, or refused with its cause."""

import json
import os
import random
import shutil

import pytest
import tiny
import torch
from safetensors.torch import load_file

from lorafleet.models.adapter.folder import adapter_files
from lorafleet.models.adapter.loader import read_adapter
from lorafleet.models.checkpoint.base import BaseCheckpoint
from lorafleet.models.errors import AdapterError

CONFIG, WEIGHTS, BIN = "adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"
MODEL = "base_model.model.model"
Q = f"{MODEL}.layers.0.self_attn.q_proj"
A, B = f"{Q}.lora_A.weight", f"{Q}.lora_B.weight"
HEAD, EMBEDDING = "base_model.model.lm_head.weight", f"{MODEL}.embed_tokens.weight"
ROWS = f"{MODEL}.embed_tokens.token_adapter.trainable_tokens_delta"
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"


@pytest.fixture(scope="module")
def read(untied_base):
    base = BaseCheckpoint(untied_base)
    return lambda folder: read_adapter(adapter_files(folder)[0].parent, base).weights


def contents(weights):
    return {site: (u.a.tolist(), u.b.tolist(), u.scale) for site, u in weights.updates.items()}


def configured(**fields):
    return lambda folder: tiny.edit_json(folder / CONFIG, **fields)


def holding_only(*names):
    def change(folder):
        shutil.rmtree(folder)
        folder.mkdir()
        for name in names:
            (folder / name).touch()

    return change


def holding(tensors, **fields):
    """Adds or replaces tensors, and removes those given as None."""

    def change(folder):
        tiny.edit_tensors(
            folder, lambda t: {k: v for k, v in (t | tensors).items() if v is not None}
        )
        tiny.edit_json(folder / CONFIG, **fields)

    return change


def renamed(old, new):
    return lambda f: tiny.edit_tensors(f, lambda t: {k.replace(old, new): t[k] for k in t})


def rewritten(name, edit):
    return lambda folder: (folder / name).write_bytes(edit((folder / name).read_bytes()))


def encoded(encoding):
    return rewritten(CONFIG, lambda data: data.decode().replace("\n", "\r\n").encode(encoding))


def pickled(edit=dict):
    def change(folder):
        torch.save(edit(load_file(folder / WEIGHTS)), folder / BIN)
        (folder / WEIGHTS).unlink()

    return change


def nested(*names):
    def change(folder):
        for name in names:
            (folder / name).mkdir(parents=True)
            for file in (CONFIG, WEIGHTS):
                shutil.copy(folder / file, folder / name)
        (folder / CONFIG).unlink()

    return change


SAME = {
    "no-prefix": renamed("base_model.model.", ""),
    "adapter-name": renamed(".weight", ".default.weight"),
    "compiled": renamed("base_model.model.", "_orig_mod.base_model.model._orig_mod."),
    "data-parallel": renamed("base_model.", "module.base_model."),
    "fsdp": renamed(".mlp.", "._fsdp_wrapped_module._checkpoint_wrapped_module.mlp."),
    "bin": pickled(),
    "bom": encoded("utf-8-sig"),
    "utf-16": encoded("utf-16"),
    "unknown-fields": configured(from_the_future={"x": 1}, lora_dropout=0.5, task_type=None),
    "unset-options": configured(layer_replication=[], use_bdlora={}, rank_pattern=None),
    "short-config": rewritten(CONFIG, lambda _: b'{"r": 4, "lora_alpha": 8.0}'),
    "nested": nested("run/checkpoint-20"),
}


@pytest.mark.parametrize("form", SAME)
def test_other_forms_of_a_folder_are_the_same_adapter(folder, read, form):
    expected = contents(read(folder))
    SAME[form](folder)
    assert contents(read(folder)) == expected


def test_one_file_may_mix_float_types(folder, untied_base):
    types = [torch.float16, torch.bfloat16, torch.float32]
    tiny.edit_tensors(folder, lambda t: {k: t[k].to(types[i % 3]) for i, k in enumerate(sorted(t))})
    cases = {"mixed": (folder, tiny.oracle(untied_base, folder))}
    assert tiny.wrong_answers(untied_base, cases) == {}


def test_only_the_top_level_adapters_own_files_are_read(folder):
    shutil.copytree(folder, folder / "checkpoint-1")
    for name in (BIN, "optimizer.pt", "training_args.bin", "model.safetensors", "vocab.json"):
        (folder / name).write_text("x")
    assert adapter_files(folder) == [folder / name for name in (CONFIG, WEIGHTS, "vocab.json")]


def test_pickled_code_never_runs(tmp_path, folder, read):
    class Code:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    pickled(lambda tensors: tensors | {"code": Code()})(folder)
    with pytest.raises(AdapterError, match="never run"):
        read(folder)
    assert not (tmp_path / "ran").exists()


ones = torch.ones
REFUSED = {
    "peft_type is LOHA": configured(peft_type="LOHA"),
    "task_type is QUESTION_ANS": configured(task_type="QUESTION_ANS"),
    "score.weight is missing": configured(task_type="SEQ_CLS"),
    r"peft_type is \?,": configured(peft_type="\ud800"),
    "layer_replication": configured(layer_replication=[[0, 2], [1, 2]]),
    "use_qalora": configured(use_qalora=True),
    "use_bdlora": configured(use_bdlora={"nblocks": 2}),
    "arrow_config": configured(arrow_config={"top_k": 2}),
    "kasa_config": configured(kasa_config={"beta": 1}),
    "target_parameters name .q_proj": configured(target_parameters=["q_proj.weight"]),
    "has no experts": configured(target_parameters=["experts.down_proj"]),
    "pissa_niter_4.*path_initial_model": configured(init_lora_weights="pissa_niter_4"),
    "loftq": configured(init_lora_weights="loftq"),
    "the rank 8.*lora_A": configured(r=8),
    "json: r: ": configured(r=0),
    "json: lora_alpha: ": configured(lora_alpha=1e300),
    "pattern .* is invalid": configured(alpha_pattern={"(": 1}),
    "no lora_magnitude_vector": configured(use_dora=True),
    "lm_head, but its weight is missing": configured(modules_to_save=["lm_head"]),
    "their rows are missing": configured(trainable_token_indices=[5]),
    r"another base.*q_proj.lora_A.*\[4, 80\].*\[4, 64\]": holding({A: ones(4, 80)}),
    r"another base.*q_proj.lora_B": holding({B: ones(80, 4)}),
    "layers.7.* matches no module": renamed("layers.1", "layers.7"),
    "score.weight matches no module": holding({"base_model.model.score.weight": ones(2, 64)}),
    "lora_E is an unknown kind": holding({f"{Q}.lora_E": ones(4)}),
    "half a pair.* no lora_B": holding({B: None}),
    "half a pair.* no lora_A": holding({A: None}),
    "lora_A.* not finite": holding({A: ones(4, 64).tril() / ones(4, 64).tril()}),
    "lora_B.* not finite": holding({B: ones(64, 4) * -torch.inf}),
    "is empty": holding({A: ones(0)}),
    "torch.int8": holding({A: ones(4, 64, dtype=torch.int8)}),
    "the same weight": holding({A.removeprefix("base_model.model."): ones(4, 64)}),
    "no such bias": holding({f"{Q}.bias".replace("q_proj", "o_proj"): ones(64)}),
    "differ in size": holding({HEAD: ones(321, 64), EMBEDDING: ones(322, 64)}),
    "new rows of model.embed_tokens": holding({HEAD: ones(321, 64)}),
    "new rows of lm_head": holding({ROWS: ones(1, 64)}, trainable_token_indices=[320]),
    "name token 330": holding({ROWS: ones(1, 64)}, trainable_token_indices=[330]),
    "has 2 rows": holding({ROWS: ones(2, 64)}, trainable_token_indices=[5]),
    "holds no tensors": lambda folder: tiny.edit_tensors(folder, lambda _: {}),
    "truncated": rewritten(WEIGHTS, lambda data: data[:-100]),
    "safetensors is a Git LFS pointer": rewritten(WEIGHTS, lambda _: POINTER),
    "json is a Git LFS pointer": rewritten(CONFIG, lambda _: POINTER),
    "not valid JSON": rewritten(CONFIG, lambda data: data[:50]),
    "a JSON object": rewritten(CONFIG, lambda _: b"[]"),
    "dictionary of tensors": pickled(list),
    "not an ordinary tensor": pickled(lambda tensors: tensors | {"step": 3}),
    "no weights file": lambda folder: (folder / WEIGHTS).unlink(),
    "no adapter_config.json": nested(),
    "mlx-lm's": holding_only("adapters.npz"),
    "a whole model": holding_only("config.json", "model.safetensors"),
    "checkpoint-10, checkpoint-20": nested("checkpoint-10", "checkpoint-20"),
    "vit.safetensors": lambda folder: (folder / "vit.safetensors").touch(),
    "does not exist": shutil.rmtree,
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusal_names_its_cause(folder, read, message):
    REFUSED[message](folder)
    with pytest.raises(AdapterError, match=message):
        read(folder)


def damage(folder, rng):
    """Put one random tensor or config value in the folder."""
    if rng.random() < 0.3:
        values = [None, True, -1, 0.5, 10**400, "", "x", [], [-1], [[]], {"": 1}, {"x": [None]}]
        field = rng.choice(sorted(json.loads((folder / CONFIG).read_text())))
        return tiny.edit_json(folder / CONFIG, **{field: rng.choice(values)})
    modules = [Q, f"{MODEL}.norm", f"{MODEL}.embed_tokens", "base_model.model.lm_head"]
    suffixes = ["lora_A.weight", "lora_B.weight", "lora_B.bias", "lora_magnitude_vector", "weight"]
    suffixes += ["bias", "original_module.weight", "token_adapter.trainable_tokens_delta"]
    shape = rng.choices([1, 4, 64, 320, 321], k=rng.choice([0, 1, 1, 2, 2, 2, 3]))
    tensor = rng.choice([torch.ones, torch.zeros])(shape[:2] + [2] * (len(shape) > 2))
    return holding({f"{rng.choice(modules)}.{rng.choice(suffixes)}": tensor})(folder)


def test_damaged_folder_raises_nothing_but_a_refusal(tmp_path, folder, read):
    refused = 0
    for seed in range(100):
        damaged = shutil.copytree(folder, tmp_path / str(seed))
        damage(damaged, random.Random(seed))
        try:
            read(damaged)
        except AdapterError:
            refused += 1
    assert 50 < refused < 100
