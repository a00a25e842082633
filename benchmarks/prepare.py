"""Download the model and write the benchmark's adapters and GGUF files."""

from __future__ import annotations

import argparse
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from . import to_gguf
from .servers import ADAPTERS

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
LORA_RANK = 16
WEIGHT_STD = 0.06  # Enough to change greedy output, too little to ruin the model.


def download(name: str, target: Path) -> None:
    source = Path(snapshot_download(name, allow_patterns=["*.json", "*.safetensors", "merges.txt"]))
    shutil.copytree(source, target)


def write_adapters(name: str, model: Path, target: Path) -> None:
    config = LoraConfig(
        r=LORA_RANK, lora_alpha=LORA_RANK, target_modules="all-linear", task_type="CAUSAL_LM"
    )
    tuned = get_peft_model(AutoModelForCausalLM.from_pretrained(model), config)
    tuned.peft_config["default"].base_model_name_or_path = name
    folders = [target / adapter for adapter in ADAPTERS]
    for seed, folder in enumerate(folders):
        generator = torch.Generator().manual_seed(seed)
        for key, weight in tuned.named_parameters():
            if ".lora_" in key:
                weight.data.normal_(std=WEIGHT_STD, generator=generator)
        tuned.save_pretrained(str(folder), save_embedding_layers=False)


def write_gguf(model: Path, adapters: Path, target: Path, quantizer: str) -> None:
    target.mkdir()
    full = target / "base-f16.gguf"
    to_gguf.write_model(model, full)
    for kind in ("q4_0", "q8_0"):
        command = [quantizer, str(full), str(target / f"base-{kind}.gguf"), kind]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise RuntimeError(f"{quantizer} failed:\n{done.stderr[-2000:]}")
    full.unlink()
    for name in ADAPTERS:
        to_gguf.write_adapter(model, adapters / name, target / f"{name}.gguf")


def write_once(target: Path, write: Callable[[Path], None]) -> None:
    """Write a missing folder under another name first, so that one that exists is whole."""
    if target.is_dir():
        return
    print(f"Writing {target}", file=sys.stderr)
    partial = target.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    write(partial)
    partial.rename(target)


def prepare(workdir: Path, quantizer: str | None, name: str = MODEL) -> None:
    """Write what the folder lacks. Without llama-quantize, leave out the GGUF files."""
    workdir.mkdir(parents=True, exist_ok=True)
    model, adapters = workdir / "model", workdir / "adapters"
    write_once(model, lambda target: download(name, target))
    write_once(adapters, lambda target: write_adapters(name, model, target))
    if quantizer:
        write_once(workdir / "gguf", lambda target: write_gguf(model, adapters, target, quantizer))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workdir", type=Path, help="its model, adapters and gguf are replaced")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--llama-quantize", default="llama-quantize", metavar="PROGRAM")
    args = parser.parse_args()
    if not shutil.which(args.llama_quantize):
        parser.error(f"{args.llama_quantize} not found; name it with --llama-quantize")
    for part in ("gguf", "adapters", "model"):
        shutil.rmtree(args.workdir / part, ignore_errors=True)
    prepare(args.workdir, args.llama_quantize, args.model)


if __name__ == "__main__":
    main()
