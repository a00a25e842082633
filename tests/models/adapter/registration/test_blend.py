"""Blends, as PEFT loads them, against PEFT's own `cat` and the sum of the parts' changes."""

from pathlib import Path

import pytest
import tiny
import torch
import towers
from peft import PeftModel

from lorafleet.models.adapter.registration.blend import Part, write_blend
from lorafleet.models.adapter.registration.checks import read_new_adapter
from lorafleet.models.checkpoint.base import BaseCheckpoint
from lorafleet.models.errors import AdapterError, AdapterTooLarge
from lorafleet.models.text.tokenizer import Tokenizers

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

IDS = [1, 40, 50, 60, 7, 99, 23]
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]


def blend(target, base, weights, limit=2**30):
    target.mkdir()
    parts = [Part(folder.name, folder, weight) for folder, weight in weights.items()]
    write_blend(parts, target, BaseCheckpoint(base), Tokenizers(base), limit)
    read_new_adapter(target, BaseCheckpoint(base))
    return target


def assert_sum_of_changes(folder, base, weights, oracle=tiny.oracle):
    """Check that the blend, merged by PEFT, moves each weight as far as its parts do together."""

    def changes(adapter):
        merged = oracle(base, adapter).merge_and_unload().state_dict()
        return torch.cat([(merged[key] - value).flatten() for key, value in original.items()])

    original = oracle(base).state_dict()
    expected = sum(weight * changes(part) for part, weight in weights.items())
    torch.testing.assert_close(changes(folder), expected, atol=1e-6, rtol=1e-5)


def test_a_blend_is_pefts_cat(tmp_path, untied_base):
    patterns = {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"up_proj": 3}}
    options = [
        {"r": 6, "use_rslora": True, **patterns},
        {"r": 3, "lora_alpha": 5, "target_modules": ["v_proj", *tiny.TABLES]},
        {"target_modules": ["o_proj"]},
    ]
    a, b, c = (
        tiny.make_adapter(tmp_path / f"part{n}", untied_base, seed=n, **fields)
        for n, fields in enumerate(options)
    )
    tiny.edit_tensors(a, lambda tensors: {key: t.bfloat16() for key, t in tensors.items()})
    weights = {a: 0.7, b: -1.3, c: 0}
    folder = blend(tmp_path / "blend", untied_base, weights)

    model = PeftModel.from_pretrained(tiny.load_model(untied_base), a, a.name)
    for part in (b, c):
        model.load_adapter(part, part.name)
    model.add_weighted_adapter([p.name for p in weights], [*weights.values()], "cat", "cat")
    model.set_adapter("cat")
    found = tiny.logprobs(tiny.oracle(untied_base, folder), IDS)
    assert found == pytest.approx(tiny.logprobs(model.eval(), IDS), abs=2e-5)
    assert tiny.wrong_answers(untied_base, {"blend": (folder, model)}, backends=["cpu"]) == {}


def test_experts_routers_and_mlx_lms_folders_blend(tmp_path):
    fixture = Path(__file__).parents[1] / "methods/mlx-lm"
    base = tmp_path / "base"
    tiny.make_tokenizer().save_pretrained(base)
    for file in (fixture / "model").iterdir():
        (base / file.name).symlink_to(file)
    fused = {"target_modules": ["q_proj"], "target_parameters": [*EXPERTS, "gate.weight"]}
    a = tiny.make_adapter(tmp_path / "a", base, **fused)
    b = tiny.make_adapter(tmp_path / "b", base, r=2, **fused | {"target_parameters": EXPERTS[1:]})
    weights = {a: 0.5, b: 2}
    assert_sum_of_changes(blend(tmp_path / "blend", base, weights), base, weights)

    alone = blend(tmp_path / "alone", base, {fixture / "lora": 1})
    cases = {"mlx-lm": (fixture / "lora", tiny.oracle(base, alone))}
    assert tiny.wrong_answers(base, cases, backends=["cpu"]) == {}


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("family", "fields", "parameters"),
    [
        ("phi3", {}, None),
        (
            "gpt_oss",
            {"num_local_experts": 4, "num_experts_per_tok": 2},
            [*EXPERTS, "router.weight"],
        ),
    ],
)
def test_fused_modules_blend_at_the_sum_of_their_ranks(tmp_path, family, fields, parameters):
    base = tiny.make_base(tmp_path / "base", family, **fields)
    options = {"target_modules": ["qkv_proj", "o_proj"], "target_parameters": parameters}
    weights = {tiny.make_adapter(tmp_path / f"r{r}", base, r=r, **options): r - 3 for r in (2, 5)}
    folder = blend(tmp_path / "blend", base, weights)
    assert_sum_of_changes(folder, base, weights)
    updates = read_new_adapter(folder, BaseCheckpoint(base)).weights.all_updates
    assert {update.a.shape[-2] for update in updates} == {7}


@pytest.mark.exhaustive
def test_towers_blend(tmp_path):
    base = towers.make_base(tmp_path / "base", "gemma3")
    others = {"target_modules": ["patch_embedding", "position_embedding", "v_proj", "lm_head"]}
    weights = {
        towers.make_adapter(tmp_path / "a", base, target_modules=["q_proj", "v_proj"]): 0.6,
        towers.make_adapter(tmp_path / "b", base, seed=1, **others): 0.4,
    }
    assert_sum_of_changes(blend(tmp_path / "blend", base, weights), base, weights, towers.oracle)

    dora = towers.make_adapter(tmp_path / "dora", base, target_modules=["fc1"], use_dora=True)
    with pytest.raises(AdapterError, match="it has DoRA"):
        blend(tmp_path / "refused", base, {dora: 1})


def test_a_blend_that_cannot_be_written_is_refused(tmp_path, untied_base):
    a, b = (tiny.make_adapter(tmp_path / name, untied_base) for name in "ab")
    with pytest.raises(AdapterTooLarge):
        blend(tmp_path / "large", untied_base, {a: 1}, limit=10_000)
    with pytest.raises(AdapterError, match="weights are too large"):
        blend(tmp_path / "infinite", untied_base, {a: 1e300})

    (b / "chat_template.jinja").write_text("{{ messages[0].content }}")
    with pytest.raises(AdapterError, match='"a" and "b" have different chat templates'):
        blend(tmp_path / "mixed", untied_base, {a: 1, b: 1})
    (a / "chat_template.jinja").write_text("{{ messages[0].content }}")
    agreed = blend(tmp_path / "agreed", untied_base, {a: 1, b: 1})
    assert (agreed / "chat_template.jinja").read_text() == "{{ messages[0].content }}"


def test_a_blend_has_all_end_tokens_and_only_the_sampling_defaults_that_agree(
    tmp_path, untied_base
):
    a, b = (tiny.make_adapter(tmp_path / n, untied_base, target_modules=["q_proj"]) for n in "ab")
    tokenizers = Tokenizers(untied_base)
    (a / "generation_config.json").write_text('{"temperature": 0.5, "eos_token_id": 40}')
    for theirs, defaults in [(0.5, {"temperature": 0.5}), (0.7, {})]:
        (b / "generation_config.json").write_text(
            f'{{"temperature": {theirs}, "eos_token_id": 50}}'
        )
        found = tokenizers.for_adapter(blend(tmp_path / str(theirs), untied_base, {a: 1, b: 1}))
        assert found.end_ids == tokenizers.base.end_ids | {40, 50}
        assert found.defaults == {**tokenizers.base.defaults, **defaults}
