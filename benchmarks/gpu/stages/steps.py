"""Times whole steps of a decoder: the batch's upload, the graphs, the greedy pick and its download.

Each step is first checked against the reference on two layers, and then timed on many. Where cuBLAS
with SDPA runs beside it, their logits must agree too.
"""

from contextlib import closing
from functools import cached_property, partial
from itertools import groupby
from typing import NamedTuple

import torch

from ...random_model import MODELS
from ..checking import CheckedModel, WatchedTriton
from ..devices import median_seconds, open_device, release_memory
from ..isolation import Starting
from ..peers.cublas import Baseline
from ..peers.racing import race_peer
from ..precompile import Precompiler
from ..rehearsal import rehearsed_config, rehearsed_load
from ..workload import Load, Model, Source, open_backend
from .ceilings import least_work

_MOST_DRIFT = 0.15
"""How far the logits of two right models may differ, after many layers that both round."""


class Step(NamedTuple):
    load: Load
    model: str = "mistral-7b"
    format: str = "dense"
    layers: int | None = None
    """The number of layers to run, or None for all."""
    beside_cublas: bool = False

    def __str__(self):
        parts = [self.model, self.format] + [f"{self.layers} layers"] * bool(self.layers)
        return f"{', '.join(parts)}: {self.load}" + ", beside cuBLAS" * self.beside_cublas


DECODING, ADAPTED_DECODING = Step(Load(32)), Step(Load(32, adapters=32))
PREFILL = Step(Load(prompts=(2048,)), beside_cublas=True)
DENSE = [
    DECODING,
    ADAPTED_DECODING,
    PREFILL,
    Step(Load(prompts=(2048,), adapters=1)),
    Step(Load(127, (385,), adapters=32)),
    Step(Load(1, adapters=1)),
    Step(Load(128, adapters=32)),
    Step(Load(256, adapters=32)),
    Step(Load(32, adapters=32, adapted="attention")),
    Step(Load(32, adapters=32, adapted="heads")),
    Step(Load(1, context=16384)),
    *(Step(Load(rows), beside_cublas=True) for rows in (32, 1, 128)),
]
_SOME = Load(1), Load(32), Load(32, adapters=32), Load(prompts=(2048,))
PACKED = [Step(load, format=form, layers=8) for form in ("gptq-4", "fp8", "nf4") for load in _SOME]
EXPERTS = [Step(load, "qwen3-30b-a3b", layers=4) for load in _SOME]
RECURRENT = [Step(load, "qwen3.5-9b", layers=8) for load in (*_SOME, Load(127, (385,), 32))]


def session(options, cases, history):
    torch.manual_seed(0)
    with closing(Precompiler(open_device())) as compiler:
        for (model, form, layers), alike in groupby(cases, lambda step: step[1:4]):
            steps, bench = list(alike), None
            source = Source(rehearsed_config(MODELS[model]), form)
            loads = [rehearsed_load(step.load) for step in steps]
            for step, load in zip(steps, loads, strict=True):
                yield Starting(step)
                release_memory()
                bench = bench or _Bench(source, layers, loads, options.rank, compiler)
                about = {"case": str(step), "tokens": load.tokens, "whole": layers is None}
                yield about | bench.measure(load, step.beside_cublas)
            bench.close()


class _Bench:
    """One base on the device, at two depths."""

    def __init__(self, source, layers, loads, lora_rank, compiler):
        self._device, self._lora_rank = open_device(), lora_rank
        self._checked = CheckedModel(self._device, source.open(2), loads)
        with self._device.dry_run() as launches:
            for load in loads:
                self._checked.install(lora_rank, load.adapted)
                _greedy_step(self._checked, self._checked.batch(load))
        variants = compiler.submit(launches)
        base = source.open(layers)
        backend = open_backend(self._device, base, loads, kind=WatchedTriton)
        self._model = Model(backend, base, loads)
        backend.fill_caches(std=1)
        compiler.faults(variants)  # Only to wait: a kernel that cannot run fails its own step.

    def close(self):
        self._checked.backend.close()
        self._model.backend.close()

    @cached_property
    def _baseline(self):
        return Baseline(self._model)

    def measure(self, load, beside_cublas):
        model, device = self._model, self._device
        for each in (self._checked, model):
            each.install(self._lora_rank, load.adapted)
        if (error := self._checked.checker(load)()) > self._checked.most_error:
            return {"error": f"its logits are wrong, with an error of {error:.3g}"}
        batch = model.batch(load)
        logits = model.step(batch)[:, : model.base.spec.vocab_size].clone()
        if not logits.isfinite().all():
            return {"error": "its logits are not finite"}
        step = partial(_greedy_step, model, batch)
        if beside_cublas:
            out, configurations = self._baseline.configurations(load)
            times = race_peer(device, step, configurations, out, logits, _MOST_DRIFT)
        else:
            times = {"seconds": median_seconds(device, [step])[0]}
        return times | {"row_error": error} | least_work(model.base, load, self._lora_rank)


def _greedy_step(model, batch):
    """Launch a step, and do not wait for it, just as the engine plans the next one meanwhile."""
    model.backend.download_later(model.backend.likeliest(model.step(batch)))
