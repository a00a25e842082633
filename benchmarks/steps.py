"""What own heads, sampling and another model's shape do to the engine's steps, at int4."""

import argparse
import math
import statistics
import time
from collections.abc import Sequence
from contextlib import closing
from functools import partial

from transformers import AutoConfig, Qwen2Config

from lorafleet.models.checkpoint.base import BaseCheckpoint
from lorafleet.worker.options import GenerationOptions

from . import load, machine, prepare, report
from .baseline import Baseline
from .compare import medians
from .in_process import GREEDY, Driver
from .servers import ADAPTERS, BASE, SLOTS

STEPS = 192
SAMPLED = GenerationOptions(
    temperature=0.8, top_p=0.9, repetition_penalty=1.1, presence_penalty=0.5, frequency_penalty=0.5
)
QWEN_1_5B = Qwen2Config(
    vocab_size=151_936,
    hidden_size=1536,
    intermediate_size=8960,
    num_hidden_layers=28,
    num_attention_heads=12,
    num_key_value_heads=2,
    tie_word_embeddings=True,
)

Case = tuple[Driver, Sequence[str], GenerationOptions]
"""An engine, the model of each of its streams, and how they sample."""


def values(base: BaseCheckpoint, kind: str) -> int:
    """How many the base's modules of one kind hold."""
    return sum(
        math.prod(module.shape) for module in base.site_map.modules.values() if module.kind == kind
    )


def step_seconds(*cases: Case) -> list[float]:
    """Each case's median decoding step. They take turns step by step, so noise hits all alike."""
    requests = []
    for driver, models, sampling in cases:
        prompts = load.make_prompts(len(models), load.Workload(rounds=1))
        for model, [prompt] in zip(models, prompts, strict=True):
            requests.append((driver, driver.add(model, prompt, STEPS + 64, sampling)))
        while len(driver.step()) < len(models):
            pass
    times: list[list[float]] = [[] for _ in cases]
    for _ in range(STEPS):
        for case_times, (driver, models, _) in zip(times, cases, strict=True):
            start = time.perf_counter()
            if len(driver.step()) != len(models):
                raise load.LoadError("a step left out a stream")
            case_times.append(time.perf_counter() - start)
    for driver, request_id in requests:
        driver.abort(request_id)
    return [statistics.median(case_times) for case_times in times]


def own_heads(args: argparse.Namespace) -> None:
    model, adapters, tables = (args.workdir / name for name in ("model", "adapters", "own-tables"))
    prepare.write_once(tables, partial(prepare.write_own_tables, model, adapters))
    groups = [adapters / name for name in ADAPTERS[: prepare.OWN_TABLES]], sorted(tables.iterdir())
    batches = [[folder.name for folder in group] * (SLOTS // len(group)) for group in groups]
    with (
        closing(Driver(model, "int4", groups[0])) as first,
        closing(Driver(model, "int4", groups[1])) as second,
    ):
        plain, whole = step_seconds((first, batches[0], GREEDY), (second, batches[1], GREEDY))
    ceilings, extra = (
        machine.ceilings(args.workdir),
        prepare.OWN_TABLES * 2 * values(first.base, "head"),
    )
    reads = f"{(whole - plain) * ceilings.bytes_read / extra:.2f}" if ceilings else ""
    rows = [["lorafleet-int4", f"{1000 * plain:.1f}", f"{1000 * whole:.1f}", reads]]
    if "peft" in args.systems:
        work = load.Workload(rounds=1, output_tokens=16)
        peers = (Baseline(args.workdir, args.peft_dtype, args.threads, group) for group in groups)
        times = (
            peer.run(batch, work).median_tpot_ms for peer, batch in zip(peers, batches, strict=True)
        )
        rows.append(["peft", *(f"{time_ms:.1f}" for time_ms in times), ""])
    header = ["System", "Without, ms", "With, ms", f"Extra, in reads of {extra / 1e6:.0f} MB"]
    report.table("A step of 16 streams, over 4 adapters with their own heads", header, rows)


def sampling_cost(args: argparse.Namespace) -> None:
    workdir = args.workdir
    config = AutoConfig.from_pretrained(workdir / "model", vocab_size=QWEN_1_5B.vocab_size)
    prepare.write_once(workdir / "large-vocabulary", partial(prepare.write_random, config))
    rows = []
    for model in (workdir / "model", workdir / "large-vocabulary"):
        with closing(Driver(model, "int4")) as first, closing(Driver(model, "int4")) as second:
            batches = [BASE], [BASE] * SLOTS
            pairs = [step_seconds((first, b, GREEDY), (second, b, SAMPLED)) for b in batches]
        losses = (f"{1 - greedy / sampled:.1%}" for greedy, sampled in pairs)
        rows.append([str(first.base.spec.vocab_size), *losses])
    title = "Decoding speed lost to temperature, top-p and three penalties"
    report.table(title, ["Vocabulary", "1 stream", "16 streams"], rows)


def larger_model(args: argparse.Namespace) -> None:
    model, rows = args.workdir / "qwen-shape", []
    prepare.write_once(model, partial(prepare.write_random, QWEN_1_5B))
    for bits in (4, 8):
        with closing(Driver(model, f"int{bits}")) as driver:
            layers, head = values(driver.base, "linear"), values(driver.base, "head")
            size, runs = (layers * (bits + 0.5) + head * 8.5) / 8, []
            driver.run([BASE], load.Workload(rounds=1, output_tokens=4, seed=args.repeats))
            for seed in range(args.repeats):
                work = load.Workload(rounds=1, seed=seed)
                result, ceilings = driver.run([BASE], work), machine.ceilings(args.workdir)
                decoding = 1000 / result.median_tpot_ms
                prefill = 1000 * work.prompt_tokens / result.median_ttft_ms
                memory, products, _ = ceilings or (math.nan,) * 3
                shares = {"memory": decoding * size / memory, "int8": prefill * layers / products}
                runs.append({"decoding": decoding, "prefill": prefill} | shares)
        cells = "{decoding:.1f} {memory:.0%} {prefill:.0f} {int8:.0%}".format_map(medians(runs))
        rows.append([f"int{bits}", *cells.split()])
    header = [
        "Weights",
        "Decoding, tokens/s",
        "Of the memory ceiling",
        "Prefill",
        "Of the int8 one",
    ]
    report.table("One stream on random weights of Qwen2.5-1.5B's shape", header, rows)
