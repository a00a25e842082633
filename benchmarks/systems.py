"""Starts a system by its name, such as `llama-q4_0`, `lorafleet-int4-avx2` or `engine-int4`."""

import argparse
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from . import load, servers
from .baseline import Baseline
from .in_process import Driver

Runner = Callable[[Sequence[str], load.Workload], load.Result]
"""It takes the model that each client asks for."""


@contextmanager
def serving(
    system: str,
    args: argparse.Namespace,
    context: int = servers.CONTEXT,
    slots: int = servers.SLOTS,
) -> Iterator[tuple[str, servers.Server]]:
    family, *options = system.split("-")
    with tempfile.TemporaryDirectory() as data:
        if family == "llama":
            program = str(args.llama / "bin" / "llama-server")
            server = servers.llama_cpp(
                program, args.workdir, *options, args.threads, context, slots
            )
            server.command.extend(args.llama_options)
        elif family == "vllm":
            server = servers.vllm(args.vllm_python, args.workdir, args.vllm_dtype)
        else:
            server = servers.lorafleet(
                args.lorafleet, args.workdir, options[0], Path(data), context
            )
            server.command.extend(f"--cpu-isa={isa}" for isa in options[1:])
        with servers.running(server, args.workdir / f"{system}.log") as url:
            yield url, server


@contextmanager
def started(system: str, args: argparse.Namespace) -> Iterator[Runner]:
    family, _, kind = system.partition("-")
    adapters = [args.workdir / "adapters" / name for name in servers.ADAPTERS]
    if family == "peft":
        yield Baseline(args.workdir, args.peft_dtype, args.threads, adapters).run
    elif family == "engine":
        with closing(Driver(args.workdir / "model", kind, adapters)) as driver:
            yield driver.run
    else:
        with serving(system, args) as (url, server):
            yield lambda models, work: load.run(url, [server.fields(m) for m in models], work)
