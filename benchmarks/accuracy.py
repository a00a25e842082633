"""Compare our quantization's error with that of llama.cpp's weights of the same width.

The error is the mean absolute difference from float32 in the log-probability of each token of
Python's own help text, on the base and with one adapter. Ours is served, so it includes rounded
activations, while the peer's weights run in float32; the limits allow for that.
"""

from __future__ import annotations

import argparse
import signal
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from pydoc_data.topics import topics

import gguf
import httpx
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from . import servers

LENGTH, PASSAGES = 256, 12
MODELS = [servers.BASE, servers.ADAPTERS[0]]
PEERS = {  # The peer's format, and the multiple of its error that ours may reach.
    "int4": (gguf.GGMLQuantizationType.Q4_0, 1.1),
    "int8": (gguf.GGMLQuantizationType.Q8_0, 3.0),
}


def passages(model: Path) -> torch.Tensor:
    tokenizer = AutoTokenizer.from_pretrained(model)
    encoded = (tokenizer.encode(text[:4000]) for _, text in sorted(topics.items()))
    return torch.tensor([ids[:LENGTH] for ids in encoded if len(ids) >= LENGTH][:PASSAGES])


def scores(model: torch.nn.Module, ids: torch.Tensor) -> torch.Tensor:
    logits = (model(row[None]).logits[0, :-1].float() for row in ids)
    rows = [
        passage.log_softmax(-1).gather(1, row[1:, None])
        for passage, row in zip(logits, ids, strict=True)
    ]
    return torch.cat(rows).flatten()


@torch.no_grad()
def computed(
    workdir: Path, ids: torch.Tensor, kind: gguf.GGMLQuantizationType | None
) -> torch.Tensor:
    """Return log-probabilities, [models, tokens]."""
    model = AutoModelForCausalLM.from_pretrained(workdir / "model", dtype=torch.float32)
    for name, weight in model.named_parameters():
        if kind is not None and weight.ndim == 2:
            rounding = kind if ".layers." in name else gguf.GGMLQuantizationType.Q8_0
            weight.copy_(
                torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), rounding), rounding))
            )
    base = scores(model, ids)
    adapted = PeftModel.from_pretrained(model, workdir / "adapters" / MODELS[1])
    return torch.stack([base, scores(adapted, ids)])


def served(program: str, workdir: Path, ids: torch.Tensor, kind: str) -> torch.Tensor:
    fields = {"max_tokens": 1, "temperature": 0, "echo": True, "logprobs": 1}
    bodies = [fields | {"model": model, "prompt": row} for model in MODELS for row in ids.tolist()]
    with tempfile.TemporaryDirectory() as data:
        server = servers.lorafleet(program, workdir, kind, Path(data))
        with (
            servers.running(server, workdir / "accuracy.log") as url,
            httpx.Client(base_url=url, timeout=600, trust_env=False) as http,
        ):
            replies = [
                http.post("/v1/completions", json=body).raise_for_status() for body in bodies
            ]
    rows = [reply.json()["choices"][0]["logprobs"]["token_logprobs"][1:LENGTH] for reply in replies]
    return torch.tensor(rows).view(len(MODELS), -1)


def check(program: str, workdir: Path, kinds: Sequence[str]) -> bool:
    """Print each kind's error beside the peer's, and return whether all are within limits."""
    ids = passages(workdir / "model")
    exact = computed(workdir, ids, None)
    holds = True
    for kind in kinds:
        peer, limit = PEERS[kind]
        theirs = (computed(workdir, ids, peer) - exact).abs().mean(1)
        ours = (served(program, workdir, ids, kind) - exact).abs().mean(1)
        base, adapted = (ours / theirs).tolist()
        holds &= base <= limit and adapted <= limit
        ratios = f"base {base:.2f}, adapter {adapted:.2f}"
        print(f"{kind}: {ratios} times {peer.name}'s error (limit {limit})", flush=True)
    return holds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workdir", type=lambda path: Path(path).resolve())
    parser.add_argument("kinds", nargs="+", choices=list(PEERS))
    parser.add_argument("--lorafleet", default=servers.LORAFLEET, metavar="PROGRAM")
    args = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Stop the server too.
    sys.exit(not check(args.lorafleet, args.workdir, args.kinds))


if __name__ == "__main__":
    main()
