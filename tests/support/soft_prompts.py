"""Adapters with virtual tokens, as PEFT writes them, and PEFT's answers with them."""

from pathlib import Path

import torch
from peft import PromptEncoderConfig, PromptTuningConfig, get_peft_model

METHODS = {"prompt": PromptTuningConfig, "p": PromptEncoderConfig}


@torch.no_grad()
def save(folder, model, count=5, method="prompt", task_type="CAUSAL_LM", **options):
    """Tune `count` virtual tokens onto a transformers model, and save them.

    Returns the model as training left it, so under P-tuning its encoder still runs.
    """
    torch.manual_seed(count)
    config = METHODS[method](task_type=task_type, num_virtual_tokens=count, **options)
    tuned = get_peft_model(model, config).eval()
    for name, weight in tuned.named_parameters():
        # No gradient reaches a copy of the embedding.
        if weight.requires_grad and "embed_tokens" not in name:
            weight += 0.06 * torch.randn_like(weight)
    Path(folder).mkdir(parents=True)
    Path(folder, "README.md").write_text("---\nlibrary_name: peft\n---\n")  # As in tiny.py.
    tuned.save_pretrained(folder)
    return tuned


@torch.no_grad()
def logprobs(model, ids):
    """The log-probability of each real token after the first."""
    ids = torch.tensor([ids])
    table = model(input_ids=ids).logits[0, -ids.shape[1] : -1].log_softmax(-1)
    return table.gather(1, ids[0, 1:, None]).flatten().tolist()


def generate(model, ids, count, **options):
    """The greedy tokens of PEFT's own `generate`, which does not stop at an end token."""
    ids = torch.tensor([ids])
    options = {"max_new_tokens": count, "do_sample": False, "eos_token_id": None} | options
    answer = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **options)
    return answer[0, ids.shape[1] :].tolist()
