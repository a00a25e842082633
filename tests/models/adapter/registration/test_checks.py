"""What registration refuses because it would be a guess, and that each refusal's advice works."""

import copy
import itertools
import re
import shutil

import pytest
import tiny
import torch
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict
from peft.tuners.lora import layer as peft_layer
from safetensors.torch import load_file

from lorafleet.models.adapter.loader import read_adapter
from lorafleet.models.adapter.registration.checks import read_new_adapter
from lorafleet.models.adapter.report import inspect_adapter
from lorafleet.models.checkpoint.base import BaseCheckpoint
from lorafleet.models.errors import AdapterError
from lorafleet.models.text.tokenizer import Tokenizers

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
GROWN = tiny.VOCAB_SIZE + 4
NEW_TOKENS = list(range(tiny.VOCAB_SIZE, GROWN))


def refusal(folder, base):
    try:
        read_new_adapter(folder, BaseCheckpoint(base))
    except AdapterError as cause:
        return str(cause)
    return ""


def warned(folder, base):
    return inspect_adapter(
        folder, BaseCheckpoint(base), base.name, Tokenizers(base), "float32"
    ).warnings


def assert_served(base, **cases):
    assert {name: why for name in cases if (why := refusal(cases[name][0], base))} == {}
    assert tiny.wrong_answers(base, cases, backends=["reference"]) == {}


def wrapped(base, vocab_size=None, **options):
    torch.manual_seed(0)
    defaults = {"r": 4, "target_modules": ["q_proj", "up_proj"], "task_type": "CAUSAL_LM"}
    return get_peft_model(tiny.load_model(base, vocab_size), LoraConfig(**defaults | options))


@torch.no_grad()
def trained(model):
    for weight in model.parameters():
        if weight.requires_grad:
            weight += 0.06 * torch.randn_like(weight)
    return model.eval()


def test_ignored_fields_and_plain_inits_change_no_answer(tmp_path, untied_base):
    recipes = {
        "velora": {"velora_config": {"num_groups": 4}},
        "monteclora": {"monteclora_config": {"num_samples": 2}},
        "fan": {
            "fan_in_fan_out": True,
            "use_dora": True,
            "target_modules": ["k_proj", *tiny.TABLES],
        },
        "idle": {"lora_dropout": 0.5, "qalora_group_size": 4, "revision": "main"},
        **{init: {"init_lora_weights": init} for init in ("eva", "orthogonal", "mica", "nora")},
    }
    folders = {n: tiny.make_adapter(tmp_path / n, untied_base, **recipes[n]) for n in recipes}
    assert_served(untied_base, **{n: (f, tiny.oracle(untied_base, f)) for n, f in folders.items()})


@pytest.mark.parametrize(
    ("dropped", "fields", "message"),
    [
        (["lora_alpha"], {"alpha": 32}, '"alpha", which PEFT does not read, and no lora_alpha'),
        (["lora_alpha"], {"loraAlpha": 32}, '"loraAlpha"'),
        (["lora_alpha"], {"scaling": 2}, '"scaling"'),
        (["lora_alpha"], {"lora_parameters": {"scale": 20}}, '"lora_parameters.scale"'),
        (["lora_alpha", "peft_type"], {}, "has no lora_alpha"),
        (["use_rslora"], {"rslora": True}, '"rslora", which PEFT does not read, and no use_rslora'),
        ([], {"use_rslora": "false"}, "PEFT takes as true"),
    ],
)
def test_guessed_scale_is_refused_unless_already_stored(
    folder, untied_base, dropped, fields, message
):
    tiny.edit_json(folder / CONFIG, *dropped, **fields)
    assert message in refusal(folder, untied_base)
    assert read_adapter(folder, BaseCheckpoint(untied_base)).weights.updates


def test_scale_that_peft_defines_is_served(tmp_path, folder, untied_base):
    beside = shutil.copytree(folder, tmp_path / "beside")
    tiny.edit_json(beside / CONFIG, "use_rslora", lora_alpha=3, alpha=32, rslora=False)
    tiny.edit_json(folder / CONFIG, "lora_alpha")
    cases = {f.name: (f, tiny.oracle(untied_base, f)) for f in (folder, beside)}
    assert_served(untied_base, **cases)
    [warning] = warned(folder, untied_base)
    assert "no lora_alpha, so it is served with PEFT's default of 8" in warning


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"lora_alpha": 0}, "lora_alpha is 0"),
        ({"lora_alpha": 0, "noise": 0}, "lora_alpha is 0"),
        ({"lora_alpha": 0, "modules_to_save": ["norm"]}, "lora_alpha is 0"),
        ({"alpha_pattern": {"q_proj": 0}}, "alpha_pattern gives"),
    ],
    ids=str,
)
def test_alpha_of_zero_is_named_as_the_cause(tmp_path, untied_base, options, cause):
    tiny.make_adapter(tmp_path, untied_base, target_modules=["q_proj"], **options)
    [warning] = warned(tmp_path, untied_base)
    assert cause in warning


def test_generation_settings_that_do_not_apply_are_named(folder, untied_base):
    saved = folder / "generation_config.json"
    saved.write_text('{"num_beams": 1, "typical_p": 1.0, "bad_words_ids": null, "top_k": 5}')
    assert warned(folder, untied_base) == ()
    tiny.edit_json(saved, num_beams=4, no_repeat_ngram_size=3)
    [warning] = warned(folder, untied_base)
    assert "sets no_repeat_ngram_size, num_beams," in warning


ATTENTION = ["q_proj", "v_proj"]
EDITED_TARGETS = [
    {"target_modules": ["q_proj"]},
    {"target_modules": ["proj", "v_proj"]},
    {"target_modules": ["self_attn.q_proj", "v_proj", "o_proj"]},
    {"target_modules": None},
    {"target_modules": "All-Linear"},
    {"target_modules": r".*\.[qv]_proj"},
    {"target_modules": r".*\.0\..*_proj"},
    {"target_modules": r".*\.q_proj|v_proj"},
    {"exclude_modules": ["1.self_attn.v_proj"]},
    {"exclude_modules": ["self_attn", "k_proj"]},
    {"exclude_modules": r".*\.1\..*"},
    {"exclude_modules": "q_proj"},
    {"layers_to_transform": 0},
    {"layers_to_transform": []},
    {"layers_to_transform": [1]},
    {"layers_to_transform": [0, 1], "layers_pattern": ["h", "layers"]},
    {"layers_to_transform": [0], "layers_pattern": "layers"},
    {
        "layers_to_transform": [0],
        "target_modules": [*ATTENTION, *(f"model.layers.1.self_attn.{m}" for m in ATTENTION)],
    },
]


@pytest.mark.parametrize("more", [[], ["up_proj"], ["lm_head"]])
def test_config_is_refused_exactly_when_peft_would_drop_pairs(tmp_path, untied_base, more):
    model = tiny.load_model(untied_base)
    tiny.make_adapter(tmp_path, untied_base, target_modules=[*ATTENTION, *more])
    pairs = {key for key in load_file(tmp_path / WEIGHTS) if ".lora_" in key}
    original = (tmp_path / CONFIG).read_text()
    for fields in EDITED_TARGETS:
        (tmp_path / CONFIG).write_text(original)
        tiny.edit_json(tmp_path / CONFIG, **fields)
        loaded = PeftModel.from_pretrained(copy.deepcopy(model), tmp_path)
        drops = not pairs <= get_peft_model_state_dict(loaded, save_embedding_layers=False).keys()
        found = refusal(tmp_path, untied_base)
        assert ("PEFT would drop" in found, bool(found)) == (drops, drops), fields
        assert not drops or any(field in found for field in fields) or more
        assert read_adapter(tmp_path, BaseCheckpoint(untied_base)).weights.updates


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"modules_to_save": ["mlp"]}, "modules_to_save in its adapter_config.json covers"),
        ({"modules_to_save": ["score", "norm"]}, "name norm, but its weight is missing"),
        ({"target_modules": 5}, "adapter_config.json: target_modules: "),
        ({"exclude_modules": "("}, "is invalid"),
    ],
)
def test_other_disagreements_are_refused_unless_already_stored(
    folder, untied_base, fields, message
):
    tiny.edit_json(folder / CONFIG, **fields)
    assert message in refusal(folder, untied_base)
    assert read_adapter(folder, BaseCheckpoint(untied_base)).weights.updates


def test_untrained_pairs_may_be_left_out(folder, untied_base):
    tiny.edit_tensors(folder, lambda t: {k: t[k] * ("up_proj.lora_B" not in k) for k in t})
    tiny.edit_json(folder / CONFIG, exclude_modules=["up_proj"])
    assert_served(untied_base, excluded=(folder, tiny.oracle(untied_base, folder)))


def test_tying_adapts_the_head_that_the_config_does_not_name(tmp_path, tied_base):
    targets = ["q_proj", "embed_tokens"]
    tiny.make_adapter(tmp_path, tied_base, target_modules=targets, ensure_weight_tying=True)
    assert refusal(tmp_path, tied_base) == ""
    tiny.edit_json(tmp_path / CONFIG, ensure_weight_tying=False)
    assert "drop its trained pair for lm_head" in refusal(tmp_path, tied_base)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"r": 1},
        {"use_dora": True},
        {"modules_to_save": ["norm"], "bias": "all"},
        {"modules_to_save": tiny.TABLES, "vocab_size": GROWN},
    ],
    ids=str,
)
def test_copy_that_stopped_at_any_disk_block_is_refused(tmp_path, untied_base, options):
    tiny.make_adapter(tmp_path, untied_base, **{"r": 16} | options)
    whole = (tmp_path / WEIGHTS).read_bytes()
    data = 8 + int.from_bytes(whole[:8], "little")
    blocks = range(data + -data % 4096, len(whole), 4096)
    for end in (data, len(whole) // 2 + data // 2, *blocks[::9], *blocks[-3:]):
        (tmp_path / WEIGHTS).write_bytes(whole[:end].ljust(len(whole), b"\0"))
        assert "interrupted copy" in refusal(tmp_path, untied_base), end


@pytest.mark.parametrize(
    "zeroed",
    [slice(-77, None), slice(-256, None), slice(-20_001, -9_000)],
    ids=["tail", "last rows", "hole"],
)
def test_zeros_from_within_a_tensor_are_refused_unless_already_stored(folder, untied_base, zeroed):
    data = bytearray((folder / WEIGHTS).read_bytes())
    data[zeroed] = bytes(len(data[zeroed]))
    (folder / WEIGHTS).write_bytes(data)
    assert "interrupted copy" in refusal(folder, untied_base)
    assert read_adapter(folder, BaseCheckpoint(untied_base)).weights.updates


def test_template_that_ends_in_zeros_is_refused(folder, untied_base):
    (folder / "chat_template.jinja").write_text("{{ bos_token }}".ljust(200, "\0"))
    assert "chat_template.jinja is incomplete" in refusal(folder, untied_base)


LAST = "layers.1.self_attn.v_proj"
EVERYTHING = (slice(None),)
SOUND_ZEROS = {
    "untrained": {"lora_B": EVERYTHING},
    "last B untrained": {f"{LAST}.lora_B": EVERYTHING},
    "last layer untrained": {"layers.1.*lora_B": EVERYTHING},
    "a few last rows": {f"{LAST}.lora_B": (slice(-5, None),)},
    "last rows in every layer": {"v_proj.lora_B": (slice(-16, None),)},
    "padded rank": {"lora_A": (slice(2, None),), "lora_B": (slice(None), slice(2, None))},
    "padded rank and rows": {"B": (slice(None), slice(2, None)), "lora_B": (slice(-5, None),)},
    "modules that an extraction found unchanged": {"v_proj": EVERYTHING},
}


@pytest.mark.parametrize("name", SOUND_ZEROS)
def test_zeros_that_training_leaves_are_served(folder, untied_base, name):
    def zero(tensors):
        for (pattern, where), key in itertools.product(SOUND_ZEROS[name].items(), tensors):
            if re.search(pattern, key):
                tensors[key][where] = 0
        return tensors

    tiny.edit_tensors(folder, zero)
    assert (folder / WEIGHTS).read_bytes().endswith(bytes(8))
    assert refusal(folder, untied_base) == ""


def test_pruned_pairs_and_padded_tables_are_served(tmp_path, folder, untied_base):
    padded = shutil.copytree(folder, tmp_path / "padded")
    head = torch.randn(tiny.VOCAB_SIZE, 64).bfloat16()  # The narrowest type comes last in a file.
    head[-8:] = 0
    tiny.edit_tensors(padded, lambda t: t | {"base_model.model.lm_head.weight": head})
    assert refusal(padded, untied_base) == ""
    torch.manual_seed(0)
    tiny.edit_tensors(folder, lambda t: {k: t[k].where(torch.rand_like(t[k]) < 0.05, 0) for k in t})
    assert refusal(folder, untied_base) == ""


def test_advice_for_meant_zeros_works(tmp_path, untied_base):
    model = trained(wrapped(untied_base))
    for name, weight in model.named_parameters():
        if "layers.1." in name and ".lora_" in name:
            weight.data.zero_()
    model.save_pretrained(tmp_path / "refused")
    assert "safe_serialization=False" in refusal(tmp_path / "refused", untied_base)
    model.save_pretrained(tmp_path / "advised", safe_serialization=False)
    assert_served(untied_base, advised=(tmp_path / "advised", model))


def test_advice_to_convert_works(tmp_path, untied_base):
    init = "pissa_niter_4"
    model = wrapped(untied_base, init_lora_weights=init)
    model.peft_config["default"].init_lora_weights = True
    model.save_pretrained(tmp_path / "initial")
    model.peft_config["default"].init_lora_weights = init
    trained(model).save_pretrained(tmp_path / "refused")
    assert "path_initial_model_for_weight_conversion" in refusal(tmp_path / "refused", untied_base)
    initial = str(tmp_path / "initial")
    model.save_pretrained(tmp_path / "advised", path_initial_model_for_weight_conversion=initial)
    assert_served(untied_base, advised=(tmp_path / "advised", model))


def rounding_loftq(weight, num_bits, reduced_rank, num_iter):
    """LoftQ's step with plain rounding, since PEFT's own needs bitsandbytes."""
    rounded = (weight * 2**num_bits).round() / 2**num_bits
    u, s, vh = torch.linalg.svd(weight - rounded, full_matrices=False)
    return rounded, vh[:reduced_rank].contiguous(), (u * s)[:, :reduced_rank].contiguous()


@pytest.mark.parametrize(
    ("init", "options"),
    [
        ("loftq", {}),
        ("pissa_niter_2", {"modules_to_save": ["lm_head", "norm"], "use_dora": True}),
        ("pissa_niter_2", {"target_modules": ["q_proj", "embed_tokens"]}),
    ],
)
def test_advice_to_serve_the_rewritten_base_works(tmp_path, tied_base, monkeypatch, init, options):
    monkeypatch.setattr(peft_layer, "loftq_init", rounding_loftq)
    config = LoraConfig(**{"r": 4, "target_modules": ["q_proj", "up_proj"]} | options)
    config.init_lora_weights, config.loftq_config = init, {"loftq_bits": 4, "loftq_iter": 1}
    model = trained(get_peft_model(tiny.load_model(tied_base), config))
    folder, base = tmp_path / "adapter", tmp_path / "base"
    model.save_pretrained(folder)
    found = refusal(folder, tied_base)
    assert "unload().save_pretrained" in found and "path_initial_model" not in found
    copy.deepcopy(model).unload().save_pretrained(base)
    tiny.make_tokenizer().save_pretrained(base)
    tiny.edit_json(folder / CONFIG, init_lora_weights=True)
    assert_served(base, advised=(folder, model))


@pytest.mark.parametrize(
    "options",
    [
        {"trainable_token_indices": NEW_TOKENS[1:]},
        {"trainable_token_indices": NEW_TOKENS},
        {"modules_to_save": ["lm_head"]},
        {"target_modules": tiny.TABLES},
    ],
    ids=str,
)
def test_advice_to_save_resized_tables_works(tmp_path, untied_base, options):
    model = trained(wrapped(untied_base, GROWN, **options))
    model.save_pretrained(tmp_path, save_embedding_layers=False)
    assert "save_embedding_layers=True" in refusal(tmp_path, untied_base)
    model.save_pretrained(tmp_path, save_embedding_layers=True)
    assert_served(untied_base, advised=(tmp_path, model))


@pytest.mark.parametrize(("adapted", "other"), [tiny.TABLES, tiny.TABLES[::-1]])
def test_advice_for_lora_on_one_resized_table_works(
    tmp_path, untied_base, tied_base, adapted, other
):
    model = trained(wrapped(untied_base, GROWN, target_modules=[adapted]))
    for saves in (False, True):
        model.save_pretrained(tmp_path, save_embedding_layers=saves)
        assert re.search(f"from modules_to_save.*{other} there", refusal(tmp_path, untied_base))
    for base, copied in ((untied_base, [other]), (tied_base, None)):
        model = trained(wrapped(base, GROWN, target_modules=[adapted], modules_to_save=copied))
        model.save_pretrained(tmp_path, save_embedding_layers=True)
        assert_served(base, advised=(tmp_path, model))


@pytest.mark.parametrize("vocab_size", [None, GROWN])
@pytest.mark.parametrize("ensure_weight_tying", [False, True])
def test_trls_chat_template_path_on_a_tied_base_is_named(
    tmp_path, tied_base, vocab_size, ensure_weight_tying
):
    """TRL sets these two. Each of the ways out is among the features in test_adapters.py."""
    options = {"trainable_token_indices": {"embed_tokens": [315]}, "modules_to_save": ["lm_head"]}
    model = wrapped(tied_base, vocab_size, ensure_weight_tying=ensure_weight_tying, **options)
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="unknown layer type"):
        tiny.logprobs(model, [1, 2])
    assert "PEFT itself cannot run that. TRL's chat_template_path" in refusal(tmp_path, tied_base)


def test_a_whole_head_that_float16_cannot_hold_is_refused_only_under_that_dtype(
    untied_base, tmp_path
):
    model = trained(wrapped(untied_base, modules_to_save=["lm_head"]))
    model.base_model.model.lm_head.modules_to_save["default"].weight.data[3, 3] = -1e5
    model.save_pretrained(tmp_path)
    base = BaseCheckpoint(untied_base), untied_base.name, Tokenizers(untied_base)
    inspect_adapter(tmp_path, *base, "auto")
    with pytest.raises(AdapterError, match=r"lm_head holds values up to 1e\+05.* bfloat16"):
        inspect_adapter(tmp_path, *base, "float16")
