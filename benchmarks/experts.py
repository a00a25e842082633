"""Decoding speed of a mixture of experts on the CPU, as a share of the memory's ceiling.

The model has Qwen3-30B-A3B's layer shape, with random weights, few layers and a small vocabulary.
The real engine runs it, without HTTP. A step's bytes are the weights that it must read: attention,
routers and the head, each expert that some token chose, once, and the adapters' pairs for those.
Keys and values are not counted. The ceiling is measured before and after every few steps, and the
higher of the two counts for them. Four layers take 7 GB of memory and as much disk.
"""

import argparse
import json
import multiprocessing
import random
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import torch
from safetensors.torch import save_file
from torch import Tensor

from lorafleet.kernels import select
from lorafleet.kernels.cpu.backend import CpuBackend
from lorafleet.kernels.interface import Norm
from lorafleet.kernels.quantize import quantize
from lorafleet.worker.options import GenerationOptions

from . import machine
from .in_process import Driver
from .servers import CONTEXT

HIDDEN, HEADS, KV_HEADS, HEAD_SIZE = 2048, 32, 4, 128
EXPERTS, CHOSEN, EXPERT_SIZE = 128, 8, 768
VOCAB_SIZE = 2048
STREAMS, LORA_RANK, PROMPT_TOKENS = 16, 8, 4
MOST_TOKENS = CONTEXT - PROMPT_TOKENS
STEPS_BETWEEN_CEILINGS = 8

CONFIG = {
    "model_type": "qwen3_moe",
    "architectures": ["Qwen3MoeForCausalLM"],
    "vocab_size": VOCAB_SIZE,
    "hidden_size": HIDDEN,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "head_dim": HEAD_SIZE,
    "num_experts": EXPERTS,
    "num_experts_per_tok": CHOSEN,
    "moe_intermediate_size": EXPERT_SIZE,
    "norm_topk_prob": True,
    "tie_word_embeddings": False,
}
# What `--quantization int4` makes, already packed, which saves a minute at each start.
INT4_WEIGHTS = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group"}
INT4_CONFIG = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "config_groups": {"all": {"targets": ["Linear"], "weights": INT4_WEIGHTS | {"group_size": 32}}},
    "ignore": ["lm_head", "re:.*mlp.gate$"],
}
FORMATS = ("int4", "bfloat16")

ATTENTION_SHAPES = {
    "q_proj": (HEADS * HEAD_SIZE, HIDDEN),
    "k_proj": (KV_HEADS * HEAD_SIZE, HIDDEN),
    "v_proj": (KV_HEADS * HEAD_SIZE, HIDDEN),
    "o_proj": (HIDDEN, HEADS * HEAD_SIZE),
}
EXPERT_SHAPES = {
    "gate_proj": (EXPERT_SIZE, HIDDEN),
    "up_proj": (EXPERT_SIZE, HIDDEN),
    "down_proj": (HIDDEN, EXPERT_SIZE),
}


def random_weight(outputs: int, inputs: int) -> Tensor:
    return (torch.randn(outputs, inputs) * inputs**-0.5).bfloat16()


@cache
def stored_tensors(form: str, outputs: int, inputs: int) -> dict[str, Tensor]:
    """A random weight as a checkpoint holds it, by the last part of each key."""
    weight = random_weight(outputs, inputs)
    if form == "bfloat16":
        return {"weight": weight}
    quantized = quantize(weight, 4)
    nibbles = quantized.codes[:, 0::2] | quantized.codes[:, 1::2] << 4
    return {"weight_packed": nibbles.view(torch.int32), "weight_scale": quantized.scales}


def layer_tensors(form: str) -> Iterator[tuple[str, Tensor]]:
    """One layer's tensors. Weights of one shape are rotations of each other, which is quick."""
    shapes = {f"self_attn.{name}": shape for name, shape in ATTENTION_SHAPES.items()}
    for expert in range(EXPERTS):
        shapes |= {f"mlp.experts.{expert}.{name}": shape for name, shape in EXPERT_SHAPES.items()}
    for module, shape in shapes.items():
        shift = random.randrange(shape[0])
        for name, values in stored_tensors(form, *shape).items():
            yield f"{module}.{name}", values.roll(shift, 0)
        if form == "int4":
            yield f"{module}.weight_shape", torch.tensor(shape)
    yield "mlp.gate.weight", random_weight(EXPERTS, HIDDEN)
    for name in ("input_layernorm", "post_attention_layernorm"):
        yield f"{name}.weight", torch.ones(HIDDEN)
    for name in ("q_norm", "k_norm"):
        yield f"self_attn.{name}.weight", torch.ones(HEAD_SIZE)


def write_model(folder: Path, form: str, layers: int) -> None:
    """Write a checkpoint, one file for each layer, and its config last."""
    folder.mkdir(parents=True, exist_ok=True)
    files = {}

    def save(name: str, tensors: dict[str, Tensor]) -> None:
        save_file(tensors, folder / name)
        files.update(dict.fromkeys(tensors, name))

    tables = {
        "model.embed_tokens.weight": torch.randn(VOCAB_SIZE, HIDDEN).bfloat16(),
        "model.norm.weight": torch.ones(HIDDEN),
        "lm_head.weight": random_weight(VOCAB_SIZE, HIDDEN),
    }
    save("tables.safetensors", tables)
    for layer in range(layers):
        tensors = {f"model.layers.{layer}.{key}": values for key, values in layer_tensors(form)}
        save(f"layer-{layer}.safetensors", tensors)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    config = CONFIG | {"num_hidden_layers": layers}
    if form == "int4":
        config["quantization_config"] = INT4_CONFIG
    (folder / "config.json").write_text(json.dumps(config))


def write_adapters(folders: list[Path], layers: int) -> None:
    """Write one adapter on attention and on all experts, as PEFT fuses them, under many names."""
    pairs = {f"self_attn.{name}": (*shape, LORA_RANK) for name, shape in ATTENTION_SHAPES.items()}
    pairs["mlp.experts.base_layer"] = 2 * EXPERT_SIZE, HIDDEN, EXPERTS * LORA_RANK
    pairs["mlp.experts"] = HIDDEN, EXPERT_SIZE, EXPERTS * LORA_RANK
    tensors = {}
    for layer in range(layers):
        for module, (outputs, inputs, rows) in pairs.items():
            key = f"base_model.model.model.layers.{layer}.{module}"
            tensors[f"{key}.lora_A.weight"] = random_weight(rows, inputs)
            tensors[f"{key}.lora_B.weight"] = 0.1 * random_weight(outputs, rows)
    config = {
        "peft_type": "LORA",
        "r": LORA_RANK,
        "lora_alpha": LORA_RANK,
        "target_modules": list(ATTENTION_SHAPES),
        "target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"],
    }
    original = folders[0] / "adapter_model.safetensors"
    for folder in folders:
        folder.mkdir(parents=True)
        (folder / "adapter_config.json").write_text(json.dumps(config))
        if folder == folders[0]:
            save_file(tensors, original)
        else:
            (folder / original.name).hardlink_to(original)


def adapter_bytes(layers: int) -> int:
    """The bytes of its adapter that one token reads."""
    attention, expert = (sum(map(sum, s.values())) for s in (ATTENTION_SHAPES, EXPERT_SHAPES))
    return layers * (attention + CHOSEN * expert) * LORA_RANK * torch.bfloat16.itemsize


class CountingBackend(CpuBackend):
    """The CPU back end, which also keeps what tells the bytes that a step has read."""

    latest: "CountingBackend"

    def __init__(self, *arguments, **named):
        super().__init__(*arguments, **named)
        self.dense_bytes: dict[int, int] = {}
        self.layers: dict[int, tuple[Tensor, int]] = {}
        """By site: a layer's scores in the last step, and the bytes of one of its experts."""
        CountingBackend.latest = self

    def project(self, x, parts, batch, out):
        self.dense_bytes |= {part.site: part.weight.memory.nbytes for part in parts}
        super().project(x, parts, batch, out)

    def mix_experts(self, x, scores, experts, batch, out, shared=None):
        # Layers share one buffer of scores. A norm is a recorded op that copies their order.
        kept, site = torch.zeros_like(scores), experts.gate.site
        self.normalize(scores, Norm(torch.ones(EXPERTS), site, 1e-6), batch, kept)
        self.layers[site] = kept, sum(part.weight.memory.nbytes for part in experts.parts_of(0))
        super().mix_experts(x, scores, experts, batch, out, shared)

    def base_bytes(self, tokens: int) -> int:
        """The bytes of the base that the last step read."""
        total = sum(self.dense_bytes.values())
        for scores, expert_bytes in self.layers.values():
            total += len(scores[:tokens].topk(CHOSEN).indices.unique()) * expert_bytes
        return total


class Step(NamedTuple):
    seconds: float
    bytes: int
    ceiling: float
    """The bytes that the machine could read in a second, at about that moment."""


def decode(
    driver: Driver, models: list[str], steps: int, ceiling: Callable[[], float]
) -> list[Step]:
    """Run one stream for each of `models`, and measure some decoding steps."""
    for model in set(models) - {"base"}:  # Load each adapter, so that all streams start together.
        driver.add(model, [0], 1)
        while not driver.step():
            pass
    requests = []
    for seed, model in enumerate(models):
        prompt = random.Random(seed).choices(range(VOCAB_SIZE), k=PROMPT_TOKENS)
        requests.append(driver.add(model, prompt, MOST_TOKENS, GenerationOptions(seed=seed)))
    while len(driver.step()) < len(models):
        pass
    layers = len(CountingBackend.latest.layers)
    pair_bytes = adapter_bytes(layers) * sum(model != "base" for model in models)

    def timed_step() -> tuple[float, int]:
        start = time.perf_counter()
        outputs = driver.step()
        seconds = time.perf_counter() - start
        assert len(outputs) == len(models)
        return seconds, CountingBackend.latest.base_bytes(len(models)) + pair_bytes

    measured, before = [], ceiling()
    while len(measured) < steps:
        timed = [timed_step() for _ in range(min(STEPS_BETWEEN_CEILINGS, steps - len(measured)))]
        after = ceiling()
        measured += [Step(seconds, size, max(before, after)) for seconds, size in timed]
        before = after
    for request in requests:
        driver.abort(request)
    return measured


def measure(model: Path, adapters: list[Path], steps: int) -> dict[str, list[Step]]:
    """Load one checkpoint, and return what `decode` measures for each kind of batch."""
    with patch.object(select, "CpuBackend", CountingBackend):
        driver = Driver(model, "none", adapters)
    names = [folder.name for folder in adapters]
    batches = {
        "1 stream, base": (["base"], 4 * steps),
        "1 stream, adapter": (names[:1], 4 * steps),
        f"{STREAMS} streams, base": (["base"] * STREAMS, steps),
        f"{STREAMS} streams, {STREAMS} adapters": (names, steps),
    }
    with machine.read_ceiling(model.parent) as ceiling:
        measured = {name: decode(driver, *batch, ceiling) for name, batch in batches.items()}
    driver.close()
    return measured


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.experts", description=__doc__)
    add = parser.add_argument
    add("--workdir", type=Path, default=Path(".cache/bench"), help="default: .cache/bench")
    add("--formats", nargs="+", choices=FORMATS, default=FORMATS, help="default: both")
    add("--layers", type=int, default=4, help="the real model has 48; default: 4")
    add("--steps", type=int, default=40, help="timed with 16 streams, and 4 times as many with 1")
    args = parser.parse_args()
    if not 0 < 4 * args.steps < MOST_TOKENS:
        parser.error(f"--steps must be from 1 to {(MOST_TOKENS - 1) // 4}")
    if args.layers < 1:
        parser.error("--layers must be at least 1")
    if not machine.has("avx2"):
        parser.error("the memory's ceiling is measured only on processors with AVX2")
    folder = args.workdir.resolve() / f"experts-{args.layers}"
    adapters = [folder / "adapters" / f"adapter-{number}" for number in range(STREAMS)]
    if not adapters[0].exists():
        write_adapters(adapters, args.layers)
    for form in args.formats:
        if not (folder / form / "config.json").exists():
            write_model(folder / form, form, args.layers)

    results = {}
    for form in args.formats:  # Each has a process of its own, so that its memory is returned.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            results[form] = pool.submit(measure, folder / form, adapters, args.steps).result()

    print(f"{machine.describe()}\n")
    print_row("Weights", "Batch", "MB a step", "ms a step", "Ceiling, GB/s", "Of the ceiling")
    print_row(*["---"] * 6)
    for form, batches in results.items():
        for name, measured in batches.items():
            seconds, size, ceiling = map(statistics.median, zip(*measured, strict=True))
            share = statistics.median(step.bytes / step.seconds / step.ceiling for step in measured)
            cost = f"{size / 1e6:.0f}", f"{seconds * 1e3:.2f}"
            print_row(form, name, *cost, f"{ceiling / 1e9:.1f}", f"{share:.0%}")


if __name__ == "__main__":
    main()
