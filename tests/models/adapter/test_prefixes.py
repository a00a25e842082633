"""One adapter of a multimodal base's decoder, under each name that trainers give its modules."""

import re
import shutil

import pytest
import tiny
import torch

from lorafleet.models.adapter.registration.checks import read_new_adapter
from lorafleet.models.checkpoint.base import BaseCheckpoint
from lorafleet.models.errors import AdapterError

CONFIG = "adapter_config.json"
PREFIXES = [
    ("model.language_model.", "lm_head"),
    ("model.language_model.model.", "model.language_model.lm_head"),
    ("language_model.model.", "language_model.lm_head"),
    ("language_model.", "lm_head"),
    ("", "lm_head"),
]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A text-only base, and an adapter whose config names its modules in full."""
    root = tmp_path_factory.mktemp("prefixes")
    base = tiny.make_base(root / "base", "gemma3_text", head_dim=16)
    options = {
        "target_modules": r"model\.layers\.\d\.self_attn\.[qv]_proj|lm_head",
        "rank_pattern": {r"^model.layers.1.self_attn.q_proj": 2},
        "alpha_pattern": {r"^model.layers.1.self_attn.q_proj": 5},
        "modules_to_save": ["model.norm"],
    }
    return BaseCheckpoint(base), tiny.make_adapter(root / "adapter", base, **options)


def renamed(folder, target, *pairs):
    def rename(key):
        for old, new in pairs:
            key = re.sub(old, new, key)
        return key

    shutil.copytree(folder, target)
    tiny.edit_tensors(target, lambda tensors: {rename(key): t for key, t in tensors.items()})
    return target


def assert_same_updates(folder, original, base):
    found, expected = (read_new_adapter(f, base).weights.updates for f in (folder, original))
    assert found.keys() == expected.keys()
    for site, update in expected.items():
        torch.testing.assert_close(vars(found[site]), vars(update), atol=0, rtol=0)


@pytest.mark.parametrize("outer", ["base_model.model.", ""])
@pytest.mark.parametrize(("decoder", "head"), PREFIXES)
def test_keys_may_have_another_prefix_than_the_config(trained, tmp_path, outer, decoder, head):
    base, original = trained
    pairs = (r"^base_model\.model\.", ""), (r"^model\.", decoder), ("^lm_head", head), ("^", outer)
    assert_same_updates(renamed(original, tmp_path / "renamed", *pairs), original, base)


def test_a_pair_that_the_config_targets_under_no_prefix_is_refused(trained, tmp_path):
    base, original = trained
    folder = renamed(original, tmp_path / "renamed")
    tiny.edit_json(folder / CONFIG, target_modules=r".*language_model\.layers\.0\..*|lm_head")
    with pytest.raises(AdapterError, match=r"drop its trained pair for model\.layers\.1"):
        read_new_adapter(folder, base)


def test_an_alpha_that_may_or_may_not_have_applied_is_refused(trained, tmp_path):
    base, original = trained
    folder = renamed(original, tmp_path / "renamed")
    tiny.edit_json(folder / CONFIG, alpha_pattern={r"language_model\.layers\.0\..*": 3})
    with pytest.raises(AdapterError, match=r"only under another prefix"):
        read_new_adapter(folder, base)


def test_an_alpha_for_the_wrapped_decoder_leaves_the_head_alone(trained, tmp_path):
    base, original = trained
    folder = renamed(original, tmp_path / "new", (r"model\.layers", "model.language_model.layers"))
    tiny.edit_json(folder / CONFIG, alpha_pattern={r".*language_model.*": 16})
    updates = read_new_adapter(folder, base).weights.updates
    assert updates[base.site_map.head.sites[0].number].scale == 2


@pytest.mark.parametrize("head", ["model.unembed_tokens", "model.language_model.embed_tokens"])
def test_tinkers_names_reach_the_head_and_attention(trained, tmp_path, head):
    base, _ = trained
    original = tiny.make_adapter(
        tmp_path / "peft", base.folder, target_modules=["lm_head", "o_proj"]
    )
    tiny.edit_tensors(original, lambda tensors: {k: t for k, t in tensors.items() if "lora" in k})
    folder = renamed(original, tmp_path / "tinker", ("lm_head", head), ("self_attn", "attn"))
    tiny.edit_json(folder / CONFIG, target_modules="all-linear")
    assert_same_updates(folder, original, base)
