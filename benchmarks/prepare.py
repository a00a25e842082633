"""Download the model and write the benchmark's adapters and GGUF files."""

from __future__ import annotations

import argparse
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, PretrainedConfig

from . import to_gguf
from .servers import ADAPTERS

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
LORA_RANK = 16
OWN_TABLES = 4
WEIGHT_STD = 0.06  # Enough to change greedy output, too little to ruin the model.


def download(name: str, target: Path) -> None:
    source = Path(snapshot_download(name, allow_patterns=["*.json", "*.safetensors", "merges.txt"]))
    shutil.copytree(source, target)


def write_adapters(name: str, model: Path, target: Path, names: Sequence[str] = ADAPTERS) -> None:
    config = LoraConfig(
        r=LORA_RANK, lora_alpha=LORA_RANK, target_modules="all-linear", task_type="CAUSAL_LM"
    )
    tuned = get_peft_model(AutoModelForCausalLM.from_pretrained(model), config)
    tuned.peft_config["default"].base_model_name_or_path = name
    folders = [target / adapter for adapter in names]
    for seed, folder in enumerate(folders):
        generator = torch.Generator().manual_seed(seed)
        for key, weight in tuned.named_parameters():
            if ".lora_" in key:
                weight.data.normal_(std=WEIGHT_STD, generator=generator)
        tuned.save_pretrained(str(folder), save_embedding_layers=False)


def write_own_tables(model: Path, adapters: Path, target: Path) -> None:
    """The first adapters again, each with a whole embedding and head of its own, in bfloat16."""
    table = load_file(model / "model.safetensors")["model.embed_tokens.weight"]
    for seed, name in enumerate(ADAPTERS[:OWN_TABLES]):
        folder, generator = target / f"own-{name}", torch.Generator().manual_seed(seed)
        config = LoraConfig.from_pretrained(adapters / name)
        config.modules_to_save = ["embed_tokens", "lm_head"]
        config.save_pretrained(folder)
        weights = load_file(adapters / name / "adapter_model.safetensors")
        for module in ("model.embed_tokens", "lm_head"):
            noise = 0.01 * torch.randn(table.shape, generator=generator)
            weights[f"base_model.model.{module}.weight"] = (table + noise).bfloat16()
        save_file(weights, folder / "adapter_model.safetensors")


def write_random(config: PretrainedConfig, target: Path) -> None:
    with torch.device("meta"):
        shapes = AutoModelForCausalLM.from_config(config).named_parameters()
    weights = {name: torch.ones(tensor.shape, dtype=torch.bfloat16) for name, tensor in shapes}
    generator = torch.Generator().manual_seed(0)
    for name, weight in weights.items():
        if "norm" not in name:
            weight.uniform_(-0.035, 0.035, generator=generator)
    config.save_pretrained(target)
    save_file(weights, target / "model.safetensors")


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
