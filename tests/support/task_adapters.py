"""Tiny classifiers and embedders, written by PEFT, and their own answers."""

import json
from pathlib import Path

import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import save_file

CLASSES = {
    "SEQ_CLS": transformers.AutoModelForSequenceClassification,
    "TOKEN_CLS": transformers.AutoModelForTokenClassification,
    "FEATURE_EXTRACTION": transformers.AutoModel,
}


def load_model(base, task, vocab_size=None, **config):
    model = CLASSES[task].from_pretrained(
        base, dtype=torch.float32, attn_implementation="eager", **config
    )
    if vocab_size:
        model.resize_token_embeddings(vocab_size, mean_resizing=False)
    return model


@torch.no_grad()
def add_noise(model):
    """Stand in for training, with noise in every weight that is trained."""
    for weight in model.parameters():
        if weight.requires_grad:
            weight += 0.06 * torch.randn_like(weight)
    return model.eval()


def make(folder, base, task, *, vocab_size=None, classes=3, method=LoraConfig, **options):
    """Save an adapter for a `task_type`, and return it as PEFT loads it again.

    `options` go to `method`, which is a config class of PEFT.
    """
    torch.manual_seed(0)
    defaults = {"target_modules": ["q_proj", "o_proj", "down_proj"], "task_type": task}
    if method is LoraConfig:
        defaults["r"] = 4
    model = load_model(base, task, vocab_size, num_labels=classes)
    model = add_noise(get_peft_model(model, method(**defaults | options)))
    Path(folder).mkdir(parents=True)
    Path(folder, "README.md").write_text(
        "---\nlibrary_name: peft\n---\n"
    )  # Quicker than a new one.
    model.save_pretrained(folder)
    fresh = load_model(base, task, vocab_size, num_labels=classes)
    return PeftModel.from_pretrained(fresh, folder).eval()


@torch.no_grad()
def answer(model, ids):
    """A classifier's logits for these tokens, or an embedder's last hidden state."""
    output = model(input_ids=torch.tensor([ids]))
    return (output.logits[0] if "logits" in output else output.last_hidden_state[0, -1]).numpy()


def add_modules(folder, width=64):
    """Write what sentence-transformers 3 saves for mean pooling, a Dense layer and Normalize."""
    kinds = ("Transformer", "Pooling", "Dense", "Normalize")
    modules = [
        {"idx": index, "name": str(index), "path": f"{index}_{kind}" if index else ""}
        | {"type": f"sentence_transformers.models.{kind}"}
        for index, kind in enumerate(kinds)
    ]
    files = {
        "modules.json": modules,
        "sentence_bert_config.json": {"max_seq_length": 24, "do_lower_case": False},
        "config_sentence_transformers.json": {
            "__version__": {"sentence_transformers": "3.4.1"},
            "prompts": {"query": "Find: "},
            "default_prompt_name": None,
            "similarity_fn_name": "cosine",
        },
        "1_Pooling/config.json": {
            "word_embedding_dimension": width,
            "pooling_mode_cls_token": False,
            "pooling_mode_mean_tokens": True,
            "include_prompt": True,
        },
        "2_Dense/config.json": {
            "in_features": width,
            "out_features": 8,
            "bias": True,
            "activation_function": "torch.nn.modules.activation.Tanh",
        },
    }
    for name, fields in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(fields))
    torch.manual_seed(0)
    dense = {"linear.weight": torch.randn(8, width) / 8, "linear.bias": torch.randn(8)}
    save_file(dense, folder / "2_Dense/model.safetensors")
    return folder
