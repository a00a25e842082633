"""Classifiers and embedders of each kind of family, against transformers with PEFT, and TRL."""

import json
import random
import warnings

import layer_kinds
import numpy as np
import pytest
import task_adapters
import tiny
import torch
import towers
from engines import driving
from peft import AdaLoraConfig, IA3Config, LNTuningConfig, LoraConfig, PeftModel

from lorafleet.models.parallel import Parallelism
from lorafleet.models.tasks.pooled import PooledRange
from lorafleet.worker.local import LLM

pytestmark = pytest.mark.slow

ALL = ("SEQ_CLS", "TOKEN_CLS", "FEATURE_EXTRACTION")
NO_TOKEN_CLASS, NO_CLASS = ALL[::2], ALL[2:]
GEMMA = {"head_dim": 32, "sliding_window": 8}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24, "head_dim": 16}
FAMILIES = {
    "qwen3_5": (ALL, {}),
    "gemma3_text": (NO_TOKEN_CLASS, GEMMA),
    "gemma4_text": (NO_CLASS, {}),
    "mistral": (ALL, {"sliding_window": 8, "pad_token_id": None}),
    "gemma2": (ALL, GEMMA | {"final_logit_softcapping": 0.5}),
    "phi3": (ALL, {}),
    "qwen3_moe": (ALL, EXPERTS),
    "gpt_oss": (ALL, {}),
    "gemma3": (NO_TOKEN_CLASS, {}),
    "gemma4": (NO_CLASS, {}),
    "qwen2_5_vl": (NO_CLASS, {}),
    "qwen3_vl": (NO_CLASS, {}),
    "qwen3_5_moe": (NO_CLASS, {}),
    "qwen2_audio": (NO_CLASS, {}),
}
"""The tasks for which transformers has a class in each family, and the fields of its config."""
IN_EVERY_RUN = ("qwen3_5", "gemma3_text")


def serving(base, adapters):
    with warnings.catch_warnings(action="ignore"):
        return LLM(
            base, adapters, dtype="float32", kv_cache_gib=0.02, max_num_batched_tokens=16,
            max_num_seqs=8, threads=1,
        )  # fmt: skip


def served_answer(llm, name, task, ids):
    if task == "FEATURE_EXTRACTION":
        return llm.embed([ids], name)[0].embedding
    call = llm.classify if task == "SEQ_CLS" else llm.classify_tokens
    return call([ids], name, use_activation=False)[0].probs


def assert_equal_to_peft(root, base, cases, last_token=200):
    """`cases` gives each adapter's task and options by name."""
    models = {
        name: task_adapters.make(root / name, base, task, **options)
        for name, (task, options) in cases.items()
    }
    text = [*random.Random(0).choices(range(4, 300), k=30), 0, 5, 9]
    with serving(base, {name: root / name for name in cases}) as llm:
        for name, (task, options) in cases.items():
            last = options.get("vocab_size", last_token + 1) - 1
            for ids in ([*text, last], [*text, 0, 0], [0, 0, 0]):  # 0 is the pad token.
                expected = task_adapters.answer(models[name], ids)
                found = served_answer(llm, name, task, ids)
                np.testing.assert_allclose(found, expected, atol=3e-4, err_msg=name)


@pytest.mark.parametrize(
    "family",
    [pytest.param(name, marks=() if name in IN_EVERY_RUN else pytest.mark.exhaustive)
     for name in FAMILIES],
)  # fmt: skip
def test_each_task_of_a_family_gives_the_answers_of_peft(tmp_path, family):
    tasks, fields = FAMILIES[family]
    has_tower = family in (*towers.IMAGE_FAMILIES, *towers.FAMILIES)
    make_base = towers.make_base if has_tower else layer_kinds.make_base
    base = make_base(tmp_path / "base", family, **fields)
    # A tower's modules of these names would never see a text.
    targets = r"(model\.)?(language_model\.)?layers\..*\.(o_proj|in_proj_qkv|down_proj)"
    options = {"target_modules": targets, "rank_pattern": {r"layers\.1\..*": 2}}
    if family in ("qwen3_moe", "gpt_oss"):
        options = {"target_modules": ["o_proj"], "target_parameters": ["experts.gate_up_proj"]}
    assert_equal_to_peft(tmp_path, base, {task: (task, options) for task in tasks})


def test_other_methods_than_lora_train_classifiers_and_embedders(tmp_path, untied_base):
    ia3 = {"method": IA3Config, "feedforward_modules": ["o_proj", "down_proj"]}
    norms = {"method": LNTuningConfig, "target_modules": ["input_layernorm", "norm"]}
    cases = {
        "ia3": ("SEQ_CLS", ia3),
        "ia3-embedder": ("FEATURE_EXTRACTION", ia3),
        "adalora": ("TOKEN_CLS", {"method": AdaLoraConfig, "total_step": 9}),
        "norms": ("FEATURE_EXTRACTION", norms),
        "mlp": ("SEQ_CLS", {"modules_to_save": ["mlp"]}),
    }
    assert_equal_to_peft(tmp_path, untied_base, cases)


@pytest.mark.parametrize("tied", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_the_embedding_may_change_though_there_is_no_lm_head(tmp_path, tied):
    base = tiny.make_base(tmp_path / "base", "qwen2", tie_word_embeddings=tied)
    embeds = "FEATURE_EXTRACTION"
    cases = {
        "grown": ("SEQ_CLS", {"vocab_size": 330}),
        "shrunk": ("TOKEN_CLS", {"vocab_size": 312, "modules_to_save": [*tiny.TABLES, "norm"]}),
        "rows": ("SEQ_CLS", {"vocab_size": 322, "trainable_token_indices": [9, 321]}),
        "lora": (embeds, {"target_modules": ["embed_tokens", "v_proj"], "use_dora": True}),
        "whole": (embeds, {"vocab_size": 330, "modules_to_save": ["embed_tokens", "norm"]}),
        "unnamed-embedder": (embeds, {"task_type": None, "target_modules": "all-linear"}),
        "unnamed-classifier": ("SEQ_CLS", {"task_type": None, "modules_to_save": ["score"]}),
        "unnamed-tagger": ("TOKEN_CLS", {"task_type": None, "modules_to_save": ["score"]}),
    }
    assert_equal_to_peft(tmp_path, base, cases)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [
        ({"parallelism": Parallelism(2, 2)}, 3e-4),
        ({"dtype": "auto"}, 0.1),
        pytest.param({"kernels": "triton"}, 3e-4, marks=pytest.mark.triton),
    ],
    ids=["ranks", "auto", "triton"],
)
def test_a_vocabulary_without_an_lm_head_runs_beside_generation(tmp_path, settings, tolerance):
    base = tiny.make_base(tmp_path / "base", tie_word_embeddings=True)
    whole = {"modules_to_save": ["embed_tokens"]}
    cases = {"grown": (400, {}), "whole": (400, whole), "shrunk": (100, {})}
    with driving(base, kv_cache_bytes=2**24, threads=1, **settings) as driver:
        requests, expected = [driver.request([1, 50, 60], 3)], []
        for name, (size, options) in cases.items():
            model = task_adapters.make(tmp_path / name, base, "SEQ_CLS", vocab_size=size, **options)
            ids, adapter = [1, 70, size - 1], driver.ref(tmp_path / name)
            requests.append(driver.request(ids, adapter=adapter, pooled=PooledRange(2, 3)))
            expected.append([task_adapters.answer(model, ids)])
        generated, *classified = driver.run(requests)
    assert generated.tokens == tiny.greedy(tiny.oracle(base), [1, 50, 60], 3)
    np.testing.assert_allclose([each.pooled for each in classified], expected, atol=tolerance)


def test_a_reward_model_from_trl_scores_as_in_peft_or_with_its_config_as_in_training(tmp_path):
    """The tokenizer has no pad token, so TRL pads with the token that ends every chat."""
    from datasets import Dataset
    from trl import RewardConfig, RewardTrainer

    base = tiny.make_base(tmp_path / "base", pad_token_id=None)
    tiny.edit_json(base / "tokenizer_config.json", "pad_token")
    question = {"role": "user", "content": "the user asks"}
    chats = {
        side: [question, {"role": "assistant", "content": text}]
        for side, text in (("chosen", "many adapters share one base"), ("rejected", "model"))
    }
    arguments = RewardConfig(
        tmp_path / "run", max_steps=4, learning_rate=0.01, per_device_train_batch_size=2,
        use_cpu=True, bf16=False, gradient_checkpointing=False, save_strategy="no",
        report_to="none", disable_tqdm=True, model_init_kwargs={"dtype": "float32"},
    )  # fmt: skip
    trainer = RewardTrainer(
        str(base),
        arguments,
        train_dataset=Dataset.from_list([chats] * 4),
        peft_config=LoraConfig(r=4, target_modules="all-linear", task_type="SEQ_CLS"),
    )
    trainer.train()
    trainer.save_model(folder := tmp_path / "reward")
    fresh = task_adapters.load_model(base, "SEQ_CLS", num_labels=1)
    reloaded = PeftModel.from_pretrained(fresh, folder).eval()

    def rewards(llm, model):
        found = llm.classify(list(chats.values()), "reward", use_activation=False)
        ids = [trainer.train_dataset[0][f"{side}_ids"] for side in chats]
        assert [each.prompt_token_ids for each in found] == ids
        expected = [task_adapters.answer(model, each) for each in ids]
        np.testing.assert_allclose([each.probs for each in found], expected, atol=3e-4)
        return torch.tensor(np.concatenate(expected))

    with serving(base, {}) as llm:
        with pytest.warns(UserWarning, match=r'RewardTrainer.*\{"pad_token_id": 2\}'):
            llm.add_adapter("reward", folder)
        as_loaded = rewards(llm, reloaded)
        (folder / "config.json").write_text(json.dumps({"pad_token_id": tiny.EOS}))
        with pytest.warns(UserWarning, match="is 2, and the base's is unset"):
            llm.add_adapter("reward", folder)
        chosen, rejected = as_trained = rewards(llm, trainer.model.eval())
    assert chosen > rejected + 1
    assert (as_trained - as_loaded).abs().min() > 0.01
