"""Memory, speed and rounding of each checkpoint format, beside --quantization of the same width.

Each engine runs in a new process, with no HTTP. Memory is what that process gains by loading the
model, before any KV page is touched. The two engines of a ratio take turns, a few steps at a time.
"""

import argparse
import multiprocessing
import os
import random
import shutil
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from multiprocessing.managers import BaseManager
from pathlib import Path
from typing import Any

import torch

from lorafleet.models.checkpoint.base import BaseCheckpoint
from lorafleet.models.parallel import Parallelism
from lorafleet.worker.engine.engine import Engine
from lorafleet.worker.engine.request import Request
from lorafleet.worker.local import LLM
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
    "MXFP4": quantizers.mxfp4(),
    "NVFP4": quantizers.nvfp4(),
    "GPTQ 8-bit": quantizers.gptq(8, 64),
    "W8A8": quantizers.w8a8(),
    "FP8": quantizers.fp8(),
    "FP8 in blocks": quantizers.block_fp8(),
}
LOADS = {"1 stream": (1, 4, 16), "16 streams": (16, 4, 8), "Prefill": (1, 256, 1)}
"""Each load's streams, the tokens of their prompts, and the steps that make one turn."""
TURNS, PASSAGES = 5, 4
MB = 10**6


def _memory(field: str, pid: int | str = "self") -> int:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(f"{field}:"))


def _warm_up(model: Path) -> int:
    """Import what opening a model imports, and return the memory then in use."""
    BaseCheckpoint(model)
    return _memory("RssAnon")


class Measured:
    """An engine that measures itself. `in_new_process` gives it a process of its own."""

    def __init__(self, model: Path, processor_time: bool, **fields: Any) -> None:
        self._other = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._clock = time.process_time if processor_time else time.perf_counter
        ranks = fields.get("parallelism", Parallelism())
        before = [
            _warm_up(model),
            *(self._other.submit(_warm_up, model).result() for _ in range(1, ranks.ranks)),
        ]
        threads = 1 if processor_time else max(1, len(os.sched_getaffinity(0)) // ranks.tensor)
        settings = EngineSettings(threads=threads, max_model_len=512, **fields)
        idle = _memory("VmRSS")
        start_rank = partial(self._other.submit, follow)
        self._engine = Engine(BaseCheckpoint(model), settings, start_rank=start_rank)
        self._peak, pids = _memory("VmHWM") - idle, [os.getpid(), *self._engine.status().rank_pids]
        pairs = zip(pids, before, strict=True)
        self._resident = [_memory("RssAnon", pid) - old for pid, old in pairs]

    def memory(self) -> tuple[list[int], int]:
        """The bytes that each rank gained by loading the model, and rank 0's peak."""
        return self._resident, self._peak

    def turn(self, streams: int, prompt: int, steps: int) -> float:
        """Tokens a second in the median step, which is the prompt's if there is only one."""
        options = GenerationOptions(max_tokens=steps, temperature=0, ignore_eos=True)
        for index in range(streams):
            ids = tuple(random.choices(range(100, 30_000), k=prompt))
            self._engine.add(Request(index, ids, options))
        seconds = []
        for _ in range(steps):
            start = self._clock()
            outputs = self._engine.step()
            seconds.append(self._clock() - start)
            if len(outputs) != streams or any(output.error for output in outputs):
                raise RuntimeError(f"a step gave {outputs}")
        return streams * (prompt if steps == 1 else 1) / statistics.median(seconds)

    def close(self) -> None:
        self._engine.close()
        self._other.shutdown()


class _Process(BaseManager):
    """A child process that holds a `Measured`."""


_Process.register("Measured", Measured)


@contextmanager
def in_new_process(model: Path, processor_time: bool, **fields: Any) -> Iterator[Measured]:
    process: Any = _Process(ctx=multiprocessing.get_context("spawn"))
    with process:
        engine = process.Measured(model, processor_time, **fields)
        yield engine
        engine.close()


def _speed(engine: Measured, load: Sequence[int]) -> str:
    return f"{statistics.median(engine.turn(*load) for _ in range(TURNS)):.0f}"


def _speed_beside(engine: Measured, plain: Measured, load: Sequence[int]) -> str:
    turns = [(engine.turn(*load), plain.turn(*load)) for _ in range(TURNS)]
    ratio = statistics.median(speed / other for speed, other in turns)
    return f"{statistics.median(speed for speed, _ in turns):.0f} ({ratio:.2f})"


def _row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def _header(*cells: str) -> None:
    print()
    _row(*cells)
    _row(*["---"] * len(cells))


Write = Callable[[str], Path]
"""A function that writes the model in the format of that name, over the last one."""


def speeds(model: Path, write: Write, names: Sequence[str], processor_time: bool) -> None:
    _header("Weights", "Disk, MB", "Resident, MB", "Peak, MB", *LOADS)
    for bits in sorted({FORMATS[name].bits for name in names}):
        with in_new_process(model, processor_time, quantization=f"int{bits}") as plain:
            (resident,), peak = plain.memory()
            cells = (_speed(plain, load) for load in LOADS.values())
            _row(f"`--quantization int{bits}`", "", resident // MB, peak // MB, *cells)
            for name in (name for name in names if FORMATS[name].bits == bits):
                folder = write(name)
                disk = (folder / "model.safetensors").stat().st_size
                with in_new_process(folder, processor_time) as engine:
                    (resident,), peak = engine.memory()
                    sizes = disk // MB, f"{resident // MB} ({resident / disk:.2f})", peak // MB
                    _row(name, *sizes, *(_speed_beside(engine, plain, x) for x in LOADS.values()))


def ranks(write: Write) -> None:
    folder = write("GPTQ 4-bit")
    _header("Ranks, on GPTQ 4-bit", "Resident MB of each", *LOADS)
    for name, sizes in {"1": (1, 1), "2, tensor": (2, 1), "2, pipeline": (1, 2)}.items():
        with in_new_process(folder, False, parallelism=Parallelism(*sizes)) as engine:
            resident = ", ".join(str(size // MB) for size in engine.memory()[0])
            _row(name, resident, *(_speed(engine, load) for load in LOADS.values()))


def errors(model: Path, write: Write, names: Sequence[str]) -> None:
    """Print the mean differences in the log-probabilities of some passages."""
    from .accuracy import LENGTH, passages  # It imports PEFT, which would count as our memory.

    ids = passages(model)[:PASSAGES].tolist()

    def logprobs(folder: Path, dtype: str) -> torch.Tensor:
        with LLM(folder, dtype=dtype, max_model_len=2 * LENGTH) as llm:
            answers = llm.generate(ids, max_tokens=1, prompt_logprobs=True)
        return torch.tensor([(answer.prompt_logprobs or [])[1:] for answer in answers])

    dense = logprobs(model, "float32")
    _header("Weights", "The format's error", "What the default `--dtype` differs by")
    for name in names:
        folder = write(name)
        exact, fast = logprobs(folder, "float32"), logprobs(folder, "auto")
        _row(name, *(f"{(exact - other).abs().mean():.3f}" for other in (dense, fast)))


def main() -> None:
    tables = "speeds", "ranks", "errors"
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--workdir", type=Path, default=Path(".cache/bench"))
    add("--formats", nargs="+", choices=FORMATS, default=list(FORMATS), help="default: all")
    add("--tables", nargs="+", choices=tables, default=tables, help="default: all")
    add("--processor-time", action="store_true", help="time one thread, as on a busy machine")
    args = parser.parse_args()
    model, packed = args.workdir.resolve() / "model", args.workdir.resolve() / "quantized"
    if not model.exists():
        prepare.download(prepare.MODEL, model)

    def write(name: str) -> Path:
        shutil.rmtree(packed, ignore_errors=True)
        return quantizers.write(model, packed, FORMATS[name])

    if "speeds" in args.tables:
        speeds(model, write, args.formats, args.processor_time)
    if "ranks" in args.tables:
        ranks(write)
    if "errors" in args.tables:
        errors(model, write, args.formats)
    shutil.rmtree(packed)


if __name__ == "__main__":
    main()
