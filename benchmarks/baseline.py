"""The baseline: transformers and PEFT in this process, one mixed batch per round."""

from __future__ import annotations

import time
from collections.abc import Sequence
from pathlib import Path

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from .load import LoadError, Result, Timing, Workload, make_prompts, summarize
from .servers import BASE


class _Clock:
    """A streamer that notes when the prompt and then each token arrives."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


class Baseline:
    """The base with its adapters in transformers and PEFT, with no server."""

    def __init__(self, workdir: Path, dtype: str, threads: int, adapters: Sequence[Path]) -> None:
        torch.set_num_threads(threads)
        base = AutoModelForCausalLM.from_pretrained(workdir / "model", dtype=dtype)
        base.generation_config.eos_token_id = None
        first, *others = adapters
        self.model = PeftModel.from_pretrained(base, first, first.name)
        for folder in others:
            self.model.load_adapter(folder, folder.name)
        self.model.eval()

    @torch.inference_mode()
    def run(self, models: Sequence[str], work: Workload) -> Result:
        timings: list[Timing] = []
        start = time.perf_counter()
        for batch in zip(*make_prompts(len(models), work), strict=True):
            ids, clock, sent = torch.tensor(batch), _Clock(), time.perf_counter()
            self.model.generate(
                input_ids=ids,
                attention_mask=torch.ones_like(ids),
                adapter_names=["__base__" if name == BASE else name for name in models],
                do_sample=False,
                max_new_tokens=work.output_tokens,
                max_time=work.timeout - (sent - start),
                streamer=clock,
            )
            if len(clock.times) != 1 + work.output_tokens:
                raise LoadError(f"not finished after {work.timeout:g} s")
            timings += [Timing(clock.times[1] - sent, clock.times[-1] - sent)] * len(models)
        return summarize(timings, time.perf_counter() - start, work)
