"""Time what the host does in a decoding step, which a GPU would have to wait for.

The real engine runs on the Triton back end, over a device that takes no time: launches and graphs
do nothing. So a step's time is that of planning it, building and encoding its batch, preparing the
draws and applying the results. A second figure adds the ops of the head and the sampler, which are
launched one by one. The sampler's torch calls do run, on a tiny vocabulary, and stand in for the
cost of launching them.
"""

import argparse
import gc
import pickle
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from random import Random
from unittest.mock import patch

from transformers import LlamaConfig

from lorafleet.kernels.triton.backend import TritonBackend
from lorafleet.kernels.triton.device import Device
from lorafleet.models.checkpoint.base import BaseCheckpoint
from lorafleet.worker.engine.engine import Engine
from lorafleet.worker.engine.request import AdapterRef, Request
from lorafleet.worker.options import GenerationOptions
from lorafleet.worker.runner.leader import Followers
from lorafleet.worker.scheduler.scheduler import StepLimits
from lorafleet.worker.settings import EngineSettings

from . import prepare, report

ADAPTERS = 32
STEPS = 400
ANSWER = 2000  # Long enough that the first answer outlasts the last prompt, and the timing.
TINY = LlamaConfig(
    vocab_size=8,
    hidden_size=16,
    intermediate_size=32,
    num_hidden_layers=1,
    num_attention_heads=1,
    max_position_embeddings=2**17,
)
SAMPLINGS = {
    "greedy": GenerationOptions(temperature=0),
    "temperature and top-p": GenerationOptions(temperature=0.8, top_p=0.9),
}


class IdleDevice(Device):
    """A device on which kernels and graphs do nothing."""

    def __init__(self):
        pass

    def launch(self, kernel, grid, *arguments, **named):
        pass

    def capture(self, work):
        return lambda: None


class IdleBackend(TritonBackend):
    """The Triton back end, which also times the ops that no graph holds: head and sampler."""

    eager_seconds = 0.0

    def logits(self, x, head, batch):
        with self._timed():
            return super().logits(x, head, batch).zero_()  # No kernel has written them.

    def likeliest(self, logits):
        with self._timed():
            return super().likeliest(logits)

    def sample(self, logits, picks):
        with self._timed():
            return super().sample(logits, picks)

    @contextmanager
    def _timed(self):
        start = time.perf_counter()
        yield
        IdleBackend.eager_seconds += time.perf_counter() - start


@dataclass(frozen=True)
class IdleSettings(EngineSettings):
    """Settings that give an engine an `IdleBackend`."""

    def backend(self, base, rank=0):
        sites, step = len(base.site_map.sites), self.step
        return IdleBackend(IdleDevice(), "auto", ADAPTERS, sites, step.tokens, step.sequences)


def write_models(folder):
    """A tiny base and one adapter, which is then served under many digests."""
    prepare.write_random(TINY, folder / "model")
    prepare.write_adapters("tiny", folder / "model", folder, names=["adapter"])


def start_decoding(folder, sequences, context, sampling):
    """An engine in which every sequence decodes, with at least `context` tokens behind it."""
    step = StepLimits(tokens=16384, sequences=sequences, context=2**17)
    settings = IdleSettings(max_loras=ADAPTERS, kv_cache_bytes=2**30, step=step)
    engine, random = Engine(BaseCheckpoint(folder / "model"), settings), Random(0)
    for number in range(sequences):
        adapter = AdapterRef(str(number % ADAPTERS), folder / "adapter", TINY.vocab_size, 1)
        # Lengths differ, so that the sequences do not all need a new page in the same step.
        prompt = tuple(random.choices(range(TINY.vocab_size), k=context + number % 16))
        engine.add(Request(number, prompt, sampling.replace(max_tokens=ANSWER), adapter))
    while len(outputs := engine.step()) < sequences:
        if errors := [output.error for output in outputs if output.error]:
            raise errors[0]
    return engine


def measure(engine, sequences):
    """A step's mean milliseconds, less and with the eager ops, and the bytes of its plan."""
    IdleBackend.eager_seconds = seconds = 0.0
    for _ in range(STEPS):
        start = time.perf_counter()
        outputs = engine.step()
        seconds += time.perf_counter() - start
        if sum(len(output.tokens) for output in outputs) != sequences:
            raise RuntimeError("A step left out a sequence.")
    times = seconds - IdleBackend.eager_seconds, seconds
    with patch.object(Followers, "send_plan") as send_plan:
        engine.step()
    sent = len(pickle.dumps(send_plan.call_args.args[0].for_followers()))
    return *(f"{1000 * total / STEPS:.2f}" for total in times), f"{sent:,}"


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.host", description=__doc__)
    parser.add_argument("--sequences", type=int, default=256, help="default: 256")
    parser.add_argument("--contexts", type=int, nargs="+", default=[512, 4096], metavar="TOKENS")
    args = parser.parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as name:
        write_models(Path(name))
        gc.freeze()  # As a replica does, so that no collection walks through the libraries.
        for context in args.contexts:
            for label, sampling in SAMPLINGS.items():
                engine = start_decoding(Path(name), args.sequences, context, sampling)
                rows.append([f"{context:,}", label, *measure(engine, args.sequences)])
                engine.close()
        gc.unfreeze()  # At exit, Triton would print what is frozen as leaks.
    title = f"Host time for a decoding step of {args.sequences} sequences on {ADAPTERS} adapters"
    header = ["Context", "Sampling", "ms", "With the head and sampler", "Plan's bytes"]
    report.table(title, header, rows)


if __name__ == "__main__":
    main()
