"""Many classifiers on one base, against one classifier and against transformers with PEFT."""

import argparse
import asyncio
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from pathlib import Path

import httpx
import torch
from peft import PeftModel
from transformers import AutoModelForSequenceClassification
from transformers.utils import logging

from . import load, prepare, report, servers

TOKENS, ROUNDS = 128, 2
NAMES = [f"classifier-{name}" for name in servers.ADAPTERS]
ONE, DISTINCT = "lorafleet, one classifier", "lorafleet, 16 classifiers"
MIXED, SWITCHING = "PEFT, a mixed batch", "PEFT, switching adapters"
MOST_DIFFERENCE = 0.25
"""How far logits may be from PEFT's, as a share of their size.

On texts of 8 tokens, int8 moves them by 0.06, and leaving out the LoRA weights by 0.6.
"""

Texts = list[list[list[int]]]
"""Token ids, by client and round."""
Classify = Callable[[Texts], torch.Tensor]
"""It returns the logits, as [clients, rounds, labels]."""


async def _over_http(url: str, models: Sequence[str], texts: Texts) -> torch.Tensor:
    async def client(http: httpx.AsyncClient, model: str, own: list[list[int]]) -> list[object]:
        bodies = ({"model": model, "input": text, "use_activation": False} for text in own)
        replies = [await http.post("/classify", json=body) for body in bodies]
        return [reply.raise_for_status().json()["data"][0]["probs"] for reply in replies]

    async with load.connect(url) as http:
        return torch.tensor(await asyncio.gather(*map(partial(client, http), models, texts)))


class Baseline:
    """The classifiers in transformers and PEFT, in the two ways in which it can run them all."""

    def __init__(self, args: argparse.Namespace, folder: Path) -> None:
        torch.set_num_threads(args.threads)
        logging.disable_progress_bar()
        logging.set_verbosity_error()  # It would report that the base has no classifier's head.
        base = AutoModelForSequenceClassification.from_pretrained(
            args.workdir / "model", dtype=args.peft_dtype, num_labels=prepare.LABELS
        )
        self._model = PeftModel.from_pretrained(base, folder / NAMES[0], NAMES[0])
        for name in NAMES[1:]:
            self._model.load_adapter(folder / name, name)
        self._model.eval()

    @torch.no_grad()
    def mixed(self, texts: Texts) -> torch.Tensor:
        """Run each round's texts as one batch."""
        batches = torch.tensor(texts).unbind(1)
        outputs = (self._model(ids, adapter_names=NAMES, use_cache=False) for ids in batches)
        return torch.stack([output.logits for output in outputs], 1)

    @torch.no_grad()
    def switching(self, texts: Texts) -> torch.Tensor:
        """Run the classifiers in turn, each on all its texts."""
        logits = []
        for name, own in zip(NAMES, texts, strict=True):
            self._model.set_adapter(name)
            logits.append(self._model(torch.tensor(own), use_cache=False).logits)
        return torch.stack(logits)


def _race(systems: dict[str, Classify], repeats: int) -> dict[str, list[float]]:
    """Each system's texts a second in each turn. No text is sent twice, so none is cached."""
    seeds, speeds = count(), defaultdict(list)

    def texts(rounds: int, tokens: int) -> Texts:
        return load.make_prompts(len(NAMES), load.Workload(rounds, tokens, seed=next(seeds)))

    short = texts(1, 8)
    logits = {name: classify(short) for name, classify in systems.items()}  # It warms them up too.
    expected = logits[SWITCHING].float()
    for name in (DISTINCT, MIXED):
        difference = (logits[name] - expected).norm() / expected.norm()
        if difference.isnan() or difference > MOST_DIFFERENCE:
            raise load.LoadError(f'the logits of "{name}" are off by {difference:.0%}')
    for name, classify in [*systems.items()] * repeats:
        work, start = texts(ROUNDS, TOKENS), time.perf_counter()
        classify(work)
        speeds[name].append(len(NAMES) * ROUNDS / (time.perf_counter() - start))
    return speeds


def measure(args: argparse.Namespace) -> None:
    folder = args.workdir / "classifiers"
    prepare.write_once(folder, partial(prepare.write_classifiers, args.workdir, NAMES))
    baseline, adapters = Baseline(args, folder), [folder / name for name in NAMES]
    with tempfile.TemporaryDirectory() as data:
        server = servers.lorafleet(
            args.lorafleet, args.workdir, "int8", Path(data), adapters=adapters
        )
        with servers.running(server, args.workdir / "classifiers.log") as url:

            def served(models: Sequence[str]) -> Classify:
                return lambda texts: asyncio.run(_over_http(url, models, texts))

            systems = {
                ONE: served(NAMES[:1] * len(NAMES)),
                DISTINCT: served(NAMES),
                MIXED: baseline.mixed,
                SWITCHING: baseline.switching,
            }
            speeds = _race(systems, args.repeats)
    distinct, rows = statistics.median(speeds[DISTINCT]), []
    for name, turns in speeds.items():
        median, spread = statistics.median(turns), f"{min(turns):.2f} to {max(turns):.2f}"
        rows.append([name, f"{median:.2f}", spread, f"{distinct / median:.2f}"])
    header = ["System", "Texts a second", "Range", f"{DISTINCT} / this"]
    report.table(f"Texts of {TOKENS} tokens from {len(NAMES)} clients, at int8", header, rows)
