"""Download the model and write the benchmark's adapters and GGUF files."""

from __future__ import annotations

import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, PretrainedConfig

from . import shapes
from .servers import ADAPTERS

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
LORA_RANK = 16
OWN_TABLES = 4
LABELS = 4
WEIGHT_STD = 0.06  # Enough to change greedy output, too little to ruin the model.


def download(name: str, target: Path) -> None:
    source = Path(snapshot_download(name, allow_patterns=["*.json", "*.safetensors", "merges.txt"]))
    shutil.copytree(source, target)


def write_adapters(name: str, model: Path, target: Path, names: Sequence[str] = ADAPTERS) -> None:
    config = LoraConfig(
        r=LORA_RANK, lora_alpha=LORA_RANK, target_modules="all-linear", task_type="CAUSAL_LM"
    )
    with torch.device("meta"):
        base = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model))
        tuned = get_peft_model(base, config)
    config = tuned.peft_config["default"]
    config.base_model_name_or_path = name
    factors = get_peft_model_state_dict(tuned, save_embedding_layers=False)
    for seed, adapter in enumerate(names):
        generator = torch.Generator().manual_seed(seed)
        weights = {
            key: torch.empty(factor.shape).normal_(std=WEIGHT_STD, generator=generator)
            for key, factor in factors.items()
        }
        config.save_pretrained(target / adapter)
        save_file(weights, target / adapter / "adapter_model.safetensors")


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


def write_classifiers(workdir: Path, names: Sequence[str], target: Path) -> None:
    """The adapters again, as classifiers with random heads."""
    hidden = AutoConfig.from_pretrained(workdir / "model").hidden_size
    for seed, (name, source) in enumerate(zip(names, ADAPTERS, strict=True)):
        config = LoraConfig.from_pretrained(workdir / "adapters" / source)
        config.task_type, config.modules_to_save = "SEQ_CLS", ["classifier", "score"]
        config.save_pretrained(target / name)
        weights = load_file(workdir / "adapters" / source / "adapter_model.safetensors")
        head = torch.randn(LABELS, hidden, generator=torch.Generator().manual_seed(seed))
        weights["base_model.model.score.weight"] = head / hidden**0.5
        save_file(weights, target / name / "adapter_model.safetensors")


def write_activated(workdir: Path, invocations: Mapping[str, list[int]], target: Path) -> None:
    """The first adapters again, each as activated LoRA with its invocation."""
    for (name, invocation), source in zip(invocations.items(), ADAPTERS, strict=False):
        shutil.copytree(workdir / "adapters" / source, target / name)
        config = LoraConfig.from_pretrained(target / name)
        config.alora_invocation_tokens = invocation
        config.save_pretrained(target / name)


def write_random(config: PretrainedConfig, target: Path) -> None:
    with torch.device("meta"):
        tensors = AutoModelForCausalLM.from_config(config).state_dict()
    if config.tie_word_embeddings:
        del tensors["lm_head.weight"]
    weights = {name: torch.ones(t.shape, dtype=torch.bfloat16) for name, t in tensors.items()}
    generator = torch.Generator().manual_seed(0)
    for weight in weights.values():
        if weight.ndim > 1:
            weight.uniform_(-0.035, 0.035, generator=generator)
    config.save_pretrained(target)
    save_file(weights, target / "model.safetensors")


def write_shape(shape: str, target: Path) -> None:
    config = shapes.config_of(shape)
    write_random(config, target)
    shapes.write_tokenizer(config.vocab_size, target)


def write_gguf(model: Path, adapters: Path, target: Path, llama: Path) -> None:
    """Convert the model and its adapters with llama.cpp's own programs."""

    def run(*command: object) -> None:
        words = list(map(str, command))
        done = subprocess.run(words, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise RuntimeError(f"{' '.join(words)} failed:\n{done.stderr[-2000:]}")

    target.mkdir()
    (source,) = llama.glob("llama_cpp_python-*/vendor/llama.cpp")
    full, to_f16 = target / "base-f16.gguf", ("--outtype", "f16", "--outfile")
    config = json.loads((model / "config.json").read_bytes())
    options = ["--no-mtp"] if "mtp_num_hidden_layers" in config else []
    with tempfile.TemporaryDirectory() as folder:
        # llama.cpp merges some of Qwen3.5's weights unless they are marked as quantized, and it
        # cannot load an adapter for a merged weight.
        marked = Path(folder)
        for file in model.iterdir():
            if file.name != "config.json":
                (marked / file.name).symlink_to(file.resolve())
        config["quantization_config"] = {"quant_method": None}
        (marked / "config.json").write_text(json.dumps(config))
        run(sys.executable, source / "convert_hf_to_gguf.py", marked, *options, *to_f16, full)
    for kind in ("q4_0", "q8_0"):
        run(llama / "bin/llama-quantize", full, target / f"base-{kind}.gguf", kind)
    full.unlink()
    for name in ADAPTERS:
        arguments = adapters / name, "--base", model, *to_f16, target / f"{name}.gguf"
        run(sys.executable, source / "convert_lora_to_gguf.py", *arguments)


def write_once(target: Path, write: Callable[[Path], None]) -> None:
    """Write a missing folder under another name first, so that one that exists is whole."""
    if target.is_dir():
        return
    print(f"Writing {target}", file=sys.stderr)
    partial = target.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    write(partial)
    partial.rename(target)


def prepare(workdir: Path, llama: Path | None, name: str = MODEL) -> None:
    """Write what the folder lacks, for a model of the hub or one of `SHAPES`.

    `llama` is the folder that `install-llama` has filled. Without it, leave out the GGUF files.
    """
    workdir.mkdir(parents=True, exist_ok=True)
    model, adapters = workdir / "model", workdir / "adapters"
    write_model = write_shape if name in shapes.SHAPES else download
    write_once(model, lambda target: write_model(name, target))
    write_once(adapters, lambda target: write_adapters(name, model, target))
    if llama:
        write_once(workdir / "gguf", lambda target: write_gguf(model, adapters, target, llama))
