"""Throughput with 2,000 adapters under Zipf(1) demand, beside 16, on SmolLM2-135M in int4.

Two servers take turns, so that the one with 16 adapters pays nothing for the other's 2,000.
"""

from __future__ import annotations

import json
import random
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path

import httpx
import torch
from safetensors.torch import save_file

from . import load, prepare, servers

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FEW, MANY, CLIENTS, LORA_RANK = 16, 2000, 16, 8
TURNS, ROUNDS = 12, 4
TARGET = 0.95


def write_adapter(
    model: Path, folder: Path, seed: int, lora_rank: int = LORA_RANK, tables: bool = False
) -> None:
    config = json.loads((model / "config.json").read_text())
    hidden = config["hidden_size"]
    keys = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    outputs = {"q_proj": hidden, "k_proj": keys, "v_proj": keys, "o_proj": hidden}
    generator, tensors = torch.Generator().manual_seed(seed), {}
    for layer in range(config["num_hidden_layers"]):
        for module, size in outputs.items():
            for half, shape in (("A", (lora_rank, hidden)), ("B", (size, lora_rank))):
                key = f"base_model.model.model.layers.{layer}.self_attn.{module}.lora_{half}.weight"
                tensors[key] = torch.normal(0, 0.06, shape, generator=generator).bfloat16()
    if tables:
        for module in ("model.embed_tokens", "lm_head"):
            table = torch.empty(config["vocab_size"], hidden, dtype=torch.bfloat16)
            table.uniform_(-0.1, 0.1, generator=generator)
            tensors[f"base_model.model.{module}.weight"] = table
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    fields = {"r": lora_rank, "lora_alpha": LORA_RANK, "target_modules": list(outputs)}
    fields |= {"modules_to_save": ["embed_tokens", "lm_head"] if tables else None}
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA"} | fields))


@contextmanager
def serving(workdir: Path, adapters: int) -> Iterator[str]:
    """A server with so many distinct adapters in its host cache. Its data is kept for next time."""
    model, data = workdir / "model-135m", workdir / f"zipf-{adapters}"
    command = [servers.LORAFLEET, "serve", str(model), "--data-dir", str(data)]
    command += ["--adapter-root", str(workdir), "--quantization", "int4", "--max-loras", "16"]
    command += ["--max-model-len", "512", "--kv-cache-gib", "0.25", "--adapter-cache-gib", "4"]
    with (
        servers.running(servers.Server(command, "/ready"), data.with_suffix(".log")) as url,
        httpx.Client(base_url=url, timeout=600, trust_env=False) as http,
        ThreadPoolExecutor(4) as pool,
    ):

        def warm(number: int) -> None:
            body = {"model": f"z{number}", "prompt": [100], "max_tokens": 1, "temperature": 0}
            if (reply := http.post("/v1/completions", json=body)).status_code == 404:
                with tempfile.TemporaryDirectory(dir=workdir) as holder:
                    write_adapter(model, folder := Path(holder, "adapter"), number)
                    source = {"source": str(folder)}
                    http.put(f"/v1/adapters/z{number}", json=source).raise_for_status()
                reply = http.post("/v1/completions", json=body)
            reply.raise_for_status()

        print(f"Registering and loading {adapters} adapters", file=sys.stderr)
        list(pool.map(warm, range(adapters)))
        (replica,) = http.get("/v1/cluster").json()["replicas"]
        if len(replica["adapters"]) != adapters:
            raise RuntimeError(f"the host cache holds only {len(replica['adapters'])} adapters")
        yield url


def zipf(adapters: int, seed: int) -> Callable[[], str]:
    rng, names = random.Random(seed), [f"z{number}" for number in range(adapters)]
    weights = list(accumulate(1 / rank for rank in range(1, adapters + 1)))
    return lambda: rng.choices(names, cum_weights=weights)[0]


def compare(few: str, many: str) -> bool:
    """Each turn runs both with the same prompts, and the order alternates."""
    speeds: dict[int, list[float]] = {FEW: [], MANY: []}
    for turn in range(-1, TURNS):  # The first only touches the KV cache's memory.
        for adapters, url in [(FEW, few), (MANY, many)][:: 1 if turn % 2 else -1]:
            work = load.Workload(rounds=ROUNDS, seed=turn + 1)
            result = load.run(url, [{}] * CLIENTS, work, zipf(adapters, turn + 1))
            speeds[adapters] += [result.tokens_per_second] if turn >= 0 else []
    print("| Adapters | Output tokens a second | Each turn |\n|---|---|---|")
    for adapters, measured in speeds.items():
        turns = ", ".join(f"{speed:.0f}" for speed in measured)
        print(f"| {adapters:,} | {statistics.harmonic_mean(measured):.1f} | {turns} |")
    ratio = statistics.harmonic_mean(speeds[MANY]) / statistics.harmonic_mean(speeds[FEW])
    print(f"{MANY:,} adapters keep {ratio:.1%} of the throughput; the target is {TARGET:.0%}.")
    return ratio >= TARGET


def measure(workdir: Path) -> bool:
    prepare.write_once(workdir / "model-135m", lambda target: prepare.download(MODEL, target))
    with serving(workdir, MANY) as many, serving(workdir, FEW) as few:
        return compare(few, many)
