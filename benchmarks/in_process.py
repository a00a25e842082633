"""Drives the engine in this process, without HTTP, Ray or Redis."""

import os
import time
from collections.abc import Sequence
from itertools import count
from pathlib import Path

from lorafleet.models.checkpoint.base import BaseCheckpoint
from lorafleet.worker.engine.engine import Engine
from lorafleet.worker.engine.request import AdapterRef, Output, Request
from lorafleet.worker.options import GenerationOptions
from lorafleet.worker.settings import EngineSettings

from .load import LoadError, Result, Timing, Workload, make_prompts, summarize
from .servers import CONTEXT

GREEDY = GenerationOptions(temperature=0)


class Driver:
    """Steps an engine in this process, with no front end."""

    def __init__(self, model: Path, kind: str, adapters: Sequence[Path] = ()) -> None:
        self.base, threads = BaseCheckpoint(model), len(os.sched_getaffinity(0))
        settings = EngineSettings(quantization=kind, max_model_len=CONTEXT, threads=threads)
        self._engine, self._ids = Engine(self.base, settings), count()
        self._refs = {folder.name: self._ref(folder) for folder in adapters}

    def _ref(self, folder: Path) -> AdapterRef:
        size = sum(path.stat().st_size for path in folder.iterdir())
        return AdapterRef(str(folder), folder, self.base.spec.vocab_size, size)

    def add(
        self, model: str, prompt: list[int], tokens: int, sampling: GenerationOptions = GREEDY
    ) -> int:
        options = sampling.replace(max_tokens=tokens)
        request = Request(next(self._ids), tuple(prompt), options, self._refs.get(model))
        self._engine.add(request)
        return request.id

    def step(self) -> list[Output]:
        outputs = self._engine.step()
        if errors := [output.error for output in outputs if output.error]:
            raise LoadError(str(errors[0]))
        if self._engine.stalled:  # An adapter is being loaded.
            time.sleep(0.001)
        return outputs

    def abort(self, request_id: int) -> None:
        self._engine.abort(request_id)

    def run(self, models: Sequence[str], work: Workload) -> Result:
        """The closed loop of `load.run`."""
        prompts, sent, firsts, timings = make_prompts(len(models), work), {}, {}, []

        def send(client: int) -> None:
            if prompts[client]:
                request_id = self.add(models[client], prompts[client].pop(0), work.output_tokens)
                sent[request_id] = client, time.perf_counter()

        start = time.perf_counter()
        for client in range(len(models)):
            send(client)
        while len(timings) < len(models) * work.rounds:
            for output in self.step():
                (client, began), now = sent[output.request_id], time.perf_counter()
                first = firsts.setdefault(output.request_id, now)
                if output.finish:
                    timings.append(Timing(first - began, now - began))
                    send(client)
        return summarize(timings, time.perf_counter() - start, work)

    def close(self) -> None:
        self._engine.close()
