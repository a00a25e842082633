"""What an adapter may hold, against PEFT, and what it costs."""

import shutil

import pytest
import tiny
import torch
from engines import driving
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file

from lorafleet.kernels.weights import Footprint
from lorafleet.models.adapter.report import inspect_adapter
from lorafleet.models.checkpoint.base import BaseCheckpoint
from lorafleet.models.text.tokenizer import Tokenizers

CONFIG, PREFIX = "adapter_config.json", "base_model.model."
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
GROWN, SHRUNKEN = tiny.VOCAB_SIZE + 3, tiny.VOCAB_SIZE - 8
NEW_TOKENS = [GROWN - 1, GROWN - 3, GROWN - 2]
ON_TABLES = {"target_modules": ["v_proj", *tiny.TABLES]}
FEATURES = {
    "rank-1": {"r": 1, "lora_alpha": 0.5},
    "wider-than-the-layer": {"r": 100, "use_rslora": True},
    "first-pattern-wins": {
        "rank_pattern": {r"0\.self_attn\.q_proj": 2, "q_proj": 6, "proj": 9},
        "alpha_pattern": {r"^model\.layers\.1\..*": 3, "v_proj": 20},
    },
    "one-layer": {"target_modules": ["q_proj", "up_proj"], "layers_to_transform": [1]},
    "regex": {"target_modules": r".*\.0\..*(k|down)_proj", "init_lora_weights": "gaussian"},
    "dora": {"use_dora": True, "bias": "lora_only"},
    "biases": {"target_modules": ["q_proj", "o_proj", "lm_head"], "bias": "all", "lora_bias": True},
    "norms": {"modules_to_save": ["norm"]},
    "table-lora": ON_TABLES,
    "table-dora-grown": {**ON_TABLES, "use_dora": True, "vocab_size": GROWN},
    "table-dora-shrunken": {**ON_TABLES, "use_dora": True, "vocab_size": SHRUNKEN},
    "head": {"modules_to_save": ["lm_head"]},
    "embedding": {"modules_to_save": ["embed_tokens"]},
    "embedding-kept-tied": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "tables-grown": {"modules_to_save": tiny.TABLES, "vocab_size": GROWN},
    "tables-shrunken": {"modules_to_save": tiny.TABLES, "vocab_size": SHRUNKEN},
    "only-resized": {"vocab_size": GROWN},
    "rows": {"trainable_token_indices": [200, 5]},
    "rows-apart": {"trainable_token_indices": {"embed_tokens": [9, 5], "lm_head": [200]}},
    "rows-grown": {"trainable_token_indices": {"embed_tokens": NEW_TOKENS}, "vocab_size": GROWN},
}


def inspect(folder, base, name="base"):
    return inspect_adapter(folder, BaseCheckpoint(base), name, Tokenizers(base), "float32")


def add_tables(folder, **tables):
    keys = {"embedding": PREFIX + EMBEDDING, "head": PREFIX + HEAD}
    tiny.edit_tensors(folder, lambda old: old | {keys[k]: v for k, v in tables.items()})
    return folder


@pytest.fixture(scope="module", params=["untied_base", "tied_base"])
def featured(request, tmp_path_factory):
    base, root = request.getfixturevalue(request.param), tmp_path_factory.mktemp("features")
    cases = {"base": (None, tiny.oracle(base))}
    for seed, (name, options) in enumerate(FEATURES.items()):
        folder = tiny.make_adapter(root / name, base, seed=seed, **options)
        cases[name] = folder, tiny.oracle(base, folder, options.get("vocab_size"))
    return base, cases


def test_every_feature_gives_pefts_answer_in_one_batch(featured):
    assert tiny.wrong_answers(*featured) == {}


def test_every_feature_stays_close_to_peft_in_the_default_precision(featured):
    assert tiny.wrong_answers(*featured, tolerance=0.25, dtype="auto") == {}


@pytest.mark.parametrize(
    ("name", "features"),
    [
        ("wider-than-the-layer", {"rslora"}),
        ("dora", {"dora", "biases"}),
        ("norms", {"norms"}),
        ("table-lora", {"embedding_lora", "head_lora"}),
        ("head", {"whole_head"}),
        ("rows-grown", {"embedding_rows", "head_rows", "resized_vocabulary"}),
    ],
)
def test_report_says_what_an_adapter_holds(featured, name, features):
    base, cases = featured
    report = inspect(cases[name][0], base, base.name)
    assert (set(report.features), report.warnings) == ({"lora", *features}, ())


def test_no_request_samples_past_its_own_vocabulary(featured):
    base, cases = featured
    sizes = {"base": tiny.VOCAB_SIZE, "tables-grown": GROWN, "rows-grown": GROWN}
    sizes |= {"tables-shrunken": SHRUNKEN, "table-dora-shrunken": SHRUNKEN}
    with driving(base, threads=1) as driver:
        requests = []
        for name, size in sizes.items():
            # Nearly every draw lands on the last few ids that exist.
            bias = dict.fromkeys(range(size - 2), -100.0)
            adapter = cases[name][0] and driver.ref(cases[name][0])
            requests.append(driver.request([1, 5], 8, adapter, temperature=1, logit_bias=bias))
        answers = driver.run(requests)
    for size, answer in zip(sizes.values(), answers, strict=True):
        assert answer.tokens and set(answer.tokens) <= {size - 2, size - 1}


@torch.no_grad()
def test_trained_rows_alone_can_grow_a_vocabulary(tmp_path, tied_base):
    options = LoraConfig(target_modules=["q_proj"], trainable_token_indices=[5, *NEW_TOKENS])
    model = get_peft_model(tiny.load_model(tied_base, GROWN), options)
    for weight in model.parameters():
        weight += 0.06 * torch.randn_like(weight) * weight.requires_grad
    model.save_pretrained(tmp_path, save_embedding_layers=False)
    cases = {"rows": (tmp_path, tiny.oracle(tied_base, tmp_path, GROWN))}
    assert tiny.wrong_answers(tied_base, cases) == {}


def test_extracted_adapter_with_bias_differences_restores_the_fine_tune(folder, untied_base):
    """The folder is laid out as mergekit-extract-lora writes it."""
    tuned, tensors, ranks = tiny.load_model(untied_base).requires_grad_(False), {}, {}
    for index, (name, weight) in enumerate(tuned.named_parameters()):
        module = name.rpartition(".")[0]
        if name.endswith("proj.weight"):
            ranks[module] = 10 + index
            a = tensors[f"{module}.lora_A.weight"] = 0.1 * torch.randn(10 + index, weight.shape[1])
            b = tensors[f"{module}.lora_B.weight"] = 0.1 * torch.randn(len(weight), len(a))
            weight += b @ a
        else:
            weight += (change := 0.1 * torch.randn_like(weight))
            tensors |= {f"{module}.lora_B.bias": change} if "bias" in name else {name: weight}
    tiny.edit_tensors(folder, lambda _: {PREFIX + key: value for key, value in tensors.items()})
    (folder / CONFIG).write_text('{"peft_type": "LORA", "r": 64, "lora_alpha": 64}')
    whole = [*tiny.TABLES, "norm"]
    tiny.edit_json(folder / CONFIG, rank_pattern=ranks, alpha_pattern=ranks, modules_to_save=whole)
    tiny.edit_json(folder / CONFIG, target_modules=list(ranks))
    assert tiny.wrong_answers(untied_base, {"extracted": (folder, tuned)}) == {}
    [warning] = inspect(folder, untied_base).warnings
    assert "6 bias differences" in warning


def test_table_equal_to_the_bases_costs_nothing(folder, untied_base):
    plain = inspect(folder, untied_base).footprint
    tables = load_file(untied_base / "model.safetensors")
    add_tables(folder, embedding=tables[EMBEDDING].float(), head=tables[HEAD])
    assert inspect(folder, untied_base).footprint == plain
    cases = {"equal": (folder, tiny.oracle(untied_base, folder))}
    assert tiny.wrong_answers(untied_base, cases, max_heads=0) == {}


def test_filled_spare_rows_cost_those_rows(folder, untied_base):
    plain = inspect(folder, untied_base).memory_bytes
    tables = load_file(untied_base / "model.safetensors")
    embedding, head = (tables[key].clone() for key in (EMBEDDING, HEAD))
    embedding[-3:], head[-3:] = 0.3, -0.2
    add_tables(folder, embedding=embedding, head=head)
    row_bytes = 4 * tiny.SIZES["hidden_size"]
    assert 6 * row_bytes <= inspect(folder, untied_base).memory_bytes - plain < 7 * row_bytes
    cases = {"padded": (folder, tiny.oracle(untied_base, folder))}
    assert tiny.wrong_answers(untied_base, cases, max_heads=0) == {}


def test_equal_tables_are_held_once_whatever_their_type(tmp_path, folder, untied_base):
    plain = inspect(folder, untied_base).memory_bytes
    table = torch.randn(tiny.VOCAB_SIZE, tiny.SIZES["hidden_size"]).bfloat16()
    other = add_tables(shutil.copytree(folder, tmp_path / "other"), head=table.float())
    add_tables(folder, embedding=table, head=table)
    footprints = [inspect(path, untied_base).footprint for path in (folder, other)]
    assert Footprint.total(footprints) == 2 * plain + table.nbytes


def test_dora_without_its_config_field_is_served_as_dora(tmp_path, untied_base):
    folder = tiny.make_adapter(tmp_path, untied_base, use_dora=True)
    cases = {"torchtune": (folder, tiny.oracle(untied_base, folder))}
    tiny.edit_json(folder / CONFIG, "use_dora", "base_model_name_or_path")
    tiny.edit_tensors(folder, lambda t: {k.replace("vector", "vector.weight"): t[k] for k in t})
    assert tiny.wrong_answers(untied_base, cases) == {}
    assert "served as DoRA" in inspect(folder, untied_base).warnings[0]


@pytest.mark.parametrize(
    ("named", "served", "warns"),
    [
        ("unsloth/Tiny-bnb-4bit", "maker/Tiny", True),
        ("C:\\models\\tiny\\", "maker/Tiny", False),
        (None, "maker/Tiny", False),
        ("maker/Tiny", "/runs/Tiny/merged", True),
        ("/models/maker", "maker/Tiny", True),
        ("maker/Tiny", "/hub/models--maker--Tiny/snapshots/0a1b", False),
        ("/hub/models--maker--Tiny/snapshots/0a1b/", "maker/Tiny", False),
        ("/hub/models--maker--Other/snapshots/0a1b", "maker/Tiny", True),
    ],
)
def test_another_name_for_the_base_only_warns(folder, untied_base, named, served, warns):
    tiny.edit_json(folder / CONFIG, base_model_name_or_path=named)
    warnings = inspect(folder, untied_base, served).warnings
    assert [named in warning for warning in warnings] == [True] * warns


def test_a_parents_name_in_the_bases_config_does_not_hide_a_wrong_base(
    folder, untied_base, tmp_path_factory
):
    base = shutil.copytree(untied_base, tmp_path_factory.mktemp("bases") / "Tiny-Instruct")
    tiny.edit_json(base / "config.json", _name_or_path="maker/Tiny")
    tiny.edit_json(folder / CONFIG, base_model_name_or_path="maker/Tiny")
    [warning] = inspect(folder, base, "maker/Tiny-Instruct").warnings
    assert 'names "maker/Tiny"' in warning and "fine-tune of it" in warning
    tiny.edit_json(folder / CONFIG, base_model_name_or_path="maker/Tiny-Instruct")
    assert not inspect(folder, base, ".").warnings


def test_untrained_adapter_never_answers_as_the_base_in_silence(tmp_path, untied_base):
    folder = tiny.make_adapter(tmp_path, untied_base, noise=0, modules_to_save=tiny.TABLES)
    [warning] = inspect(folder, untied_base, untied_base.name).warnings
    assert "change nothing" in warning


def test_tables_smaller_than_the_tokenizer_warn(tmp_path, untied_base):
    folder = tiny.make_adapter(tmp_path, untied_base, vocab_size=100)
    [warning] = inspect(folder, untied_base, untied_base.name).warnings
    assert "only 100 rows" in warning
