"""Memory and decoding speed of each checkpoint format, beside --quantization of the same width.

Each engine runs in a new process, with no HTTP. Memory is what that process gains by loading the
model, before any KV page is touched.
"""

import argparse
import multiprocessing
import os
import random
import shutil
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lorafleet.models.checkpoint.base import BaseCheckpoint
from lorafleet.models.parallel import Parallelism
from lorafleet.worker.engine.engine import Engine
from lorafleet.worker.engine.request import Request
from lorafleet.worker.options import GenerationOptions
from lorafleet.worker.runner.follower import follow
from lorafleet.worker.settings import EngineSettings

from . import prepare, quantizers

# Groups of 64, since SmolLM2's width is no multiple of the usual 128.
FORMATS = {
    "GPTQ 4-bit": quantizers.gptq(4, 64),
    "GPTQ 4-bit, act-order": quantizers.gptq(4, 64, sym=False, act_order=True),
    "AWQ": quantizers.awq(64),
    "W4A16": quantizers.w4a16(64),
    "NF4": quantizers.nf4(),
    "GPTQ 8-bit": quantizers.gptq(8, 64),
    "W8A8": quantizers.w8a8(),
    "FP8": quantizers.fp8(),
}
MB = 10**6


@dataclass(frozen=True)
class Figures:
    """What one engine measured. Memory is in bytes."""

    resident: list[int]
    """The memory that each rank gained by loading the model."""
    peak: int
    tokens_per_second: list[float]
    """The decoding speed with 1 stream, and with 16."""


def _memory(field: str, pid: int | str = "self") -> int:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(f"{field}:"))


def _warm_up(model: Path) -> int:
    """Import what opening a model imports, and return the memory then in use."""
    BaseCheckpoint(model)
    return _memory("RssAnon")


def _pool(workers: int = 1) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"))


def _decode(engine: Engine, streams: int, tokens: int) -> float:
    for index in range(streams):
        prompt = tuple(random.choices(range(100, 30_000), k=8))
        engine.add(Request(index, prompt, GenerationOptions(max_tokens=tokens, temperature=0)))
    seconds = []
    for _ in range(tokens):
        start = time.perf_counter()
        outputs = engine.step()
        seconds.append(time.perf_counter() - start)
        if len(outputs) != streams or any(output.error for output in outputs):
            raise RuntimeError(f"a step gave {outputs}")
    return streams / statistics.median(seconds)


def _measure(model: Path, fields: dict[str, Any]) -> Figures:
    with _pool() as other:
        ranks = fields.get("parallelism", Parallelism())
        before = [
            _warm_up(model),
            *(other.submit(_warm_up, model).result() for _ in range(1, ranks.ranks)),
        ]
        threads = max(1, len(os.sched_getaffinity(0)) // ranks.tensor)
        settings = EngineSettings(threads=threads, max_model_len=512, **fields)
        idle = _memory("VmRSS")
        engine = Engine(
            BaseCheckpoint(model), settings, start_rank=lambda rank: other.submit(follow, rank)
        )
        peak, pids = _memory("VmHWM") - idle, [os.getpid(), *engine.status().rank_pids]
        resident = [_memory("RssAnon", pid) - old for pid, old in zip(pids, before, strict=True)]
        speeds = [_decode(engine, streams, 64) for streams in (1, 16)]
        engine.close()
    return Figures(resident, peak, speeds)


def measure(model: Path, **fields: Any) -> Figures:
    with _pool() as pool:
        return pool.submit(_measure, model, fields).result()


def _row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workdir", type=Path, default=Path(".cache/bench"))
    workdir = parser.parse_args().workdir.resolve()
    model, packed = workdir / "model", workdir / "quantized"
    if not model.exists():
        prepare.download(prepare.MODEL, model)

    _row("Weights", "Disk, MB", "Resident, MB", "Peak, MB", "1 stream, tokens/s", "16 streams")
    _row(*["---"] * 6)
    for bits in (4, 8):
        plain = measure(model, quantization=f"int{bits}")
        memory = (f"{size / MB:.0f}" for size in (plain.resident[0], plain.peak))
        _row(
            f"`--quantization int{bits}`",
            "",
            *memory,
            *(f"{x:.0f}" for x in plain.tokens_per_second),
        )
        for name, format_ in FORMATS.items():
            if format_.bits != bits:
                continue
            shutil.rmtree(packed, ignore_errors=True)
            disk = (quantizers.write(model, packed, format_) / "model.safetensors").stat().st_size
            got = measure(packed)
            resident = f"{got.resident[0] / MB:.0f} ({got.resident[0] / disk:.2f})"
            pairs = zip(got.tokens_per_second, plain.tokens_per_second, strict=True)
            speeds = (f"{speed:.0f} ({speed / ours:.2f})" for speed, ours in pairs)
            _row(name, f"{disk / MB:.0f}", resident, f"{got.peak / MB:.0f}", *speeds)

    print()
    shutil.rmtree(packed)
    quantizers.write(model, packed, FORMATS["GPTQ 4-bit"])
    _row("Ranks, on GPTQ 4-bit", "Resident MB of each", "1 stream, tokens/s", "16 streams")
    _row(*["---"] * 4)
    for name, ranks in {"1": (1, 1), "2, tensor": (2, 1), "2, pipeline": (1, 2)}.items():
        got = measure(packed, parallelism=Parallelism(*ranks))
        resident = ", ".join(f"{size / MB:.0f}" for size in got.resident)
        _row(name, resident, *(f"{speed:.0f}" for speed in got.tokens_per_second))
    shutil.rmtree(packed)


if __name__ == "__main__":
    main()
