"""Measure how far an adapter's log-probabilities are from PEFT's at each precision.

PEFT in float32 is the reference. PEFT in bfloat16 is measured against it too, for scale.
"""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

from lorafleet.models.checkpoint.hub import locate_model
from lorafleet.worker.local import LLM

from .accuracy import LENGTH, passages, scores

RANK, WEIGHT_STD = 16, 0.03
PRECISIONS: dict[str, dict[str, Any]] = {
    "--dtype float32": {"dtype": "float32"},
    "default": {},
    "--quantization int8": {"quantization": "int8"},
    "--quantization int4": {"quantization": "int4"},
}


@torch.no_grad()
def write_adapter(base: Path, folder: Path) -> None:
    torch.manual_seed(0)
    config = LoraConfig(r=RANK, lora_alpha=RANK, target_modules="all-linear", task_type="CAUSAL_LM")
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32), config)
    for weight in model.parameters():
        if weight.requires_grad:
            weight.normal_(std=WEIGHT_STD)
    model.save_pretrained(str(folder))


@torch.no_grad()
def computed(
    base: Path, adapter: Path | None, ids: torch.Tensor, dtype: torch.dtype
) -> torch.Tensor:
    """The log-probabilities of the passages, from transformers and PEFT."""
    model = AutoModelForCausalLM.from_pretrained(base, dtype=dtype)
    return scores(PeftModel.from_pretrained(model, adapter) if adapter else model, ids)


def served(base: Path, adapter: Path, ids: torch.Tensor, settings: dict[str, Any]) -> torch.Tensor:
    """The log-probabilities of the passages, from lorafleet."""
    with LLM(base, {"tuned": adapter}, max_model_len=2 * LENGTH, **settings) as llm:
        answers = llm.generate(ids.tolist(), "tuned", max_tokens=1, prompt_logprobs=True)
    return torch.tensor([(answer.prompt_logprobs or [])[1:] for answer in answers]).flatten()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    base = locate_model(parser.parse_args().model)
    ids = passages(base)
    with tempfile.TemporaryDirectory() as scratch:
        adapter = Path(scratch)
        write_adapter(base, adapter)
        exact = computed(base, adapter, ids, torch.float32)

        def show(name: str, found: torch.Tensor) -> None:
            errors = (found - exact).abs()
            print(f"{name}: mean {errors.mean():.2g}, largest {errors.max():.2g}", flush=True)

        for name, settings in PRECISIONS.items():
            show(name, served(base, adapter, ids, settings))
        show("PEFT in bfloat16", computed(base, adapter, ids, torch.bfloat16))
        show("the base without the adapter", computed(base, None, ids, torch.float32))


if __name__ == "__main__":
    main()
