"""Seeded random mixes of PEFT's options."""

import random

import pytest
import tiny

LINEAR = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def draw_options(seed, tied):
    rng = random.Random(seed)

    def some(names, chance):
        return [name for name in names if rng.random() < chance]

    size = tiny.VOCAB_SIZE + rng.choice([0, 0, 7, -8])
    tokens = rng.sample([5, 9, 200, size - 1, size - 2], 3)
    use = {table: rng.choice(["none", "lora", "whole", "rows"]) for table in tiny.TABLES}
    lora, whole, rows = ([t for t in use if use[t] == kind] for kind in ("lora", "whole", "rows"))
    options = {
        "r": rng.choice([1, 3, 8, 70]),
        "lora_alpha": rng.choice([1, 2.5, 8]),
        "target_modules": sorted({rng.choice(LINEAR), *some(LINEAR, 0.4), *lora}),
        "modules_to_save": whole + some(["input_layernorm", "model.norm"], 0.3) or None,
        "use_rslora": rng.random() < 0.3,
        "use_dora": rng.random() < 0.4,
        "bias": rng.choice(["none", "lora_only", "all"]),
        "rank_pattern": dict.fromkeys(some(["q_proj", r"1\.mlp\..*", "lm_head"], 0.3), 5),
        "alpha_pattern": dict.fromkeys(some(["v_proj", r"0\.mlp\..*", "embed_tokens"], 0.3), 3),
        "ensure_weight_tying": tied and rng.random() < 0.4,
        "vocab_size": None if size == tiny.VOCAB_SIZE else size,
    }
    if not options["use_dora"] and "embed_tokens" not in lora:
        options["lora_bias"] = rng.random() < 0.3
    if rows == ["embed_tokens"] and rng.random() < 0.5:
        options["trainable_token_indices"] = tokens
    elif rows:
        options["trainable_token_indices"] = {t: rng.choice([tokens, tokens[:2]]) for t in rows}
    return options


@pytest.mark.slow
@pytest.mark.parametrize("tied", [False, True])
def test_random_mixes_of_features_give_pefts_answers_in_one_batch(
    tmp_path, tied, tied_base, untied_base
):
    base = tied_base if tied else untied_base
    # PEFT itself fails on some mixes, or leaves new rows unsaved. These are not among them.
    seeds = [1, 2, 3, 4, 5, 6, 12, 39, 46, 52, 77, 83] if tied else [*range(5), *range(6, 14)]
    cases = {"base": (None, tiny.oracle(base))}
    for seed in seeds:
        options = draw_options(seed, tied)
        folder = tiny.make_adapter(tmp_path / str(seed), base, seed=seed, **options)
        cases[seed] = folder, tiny.oracle(base, folder, options["vocab_size"])
    assert tiny.wrong_answers(base, cases) == {}
