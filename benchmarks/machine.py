"""What this machine is, and how fast it can be."""

import os
import platform
import re
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple


class Ceilings(NamedTuple):
    """The most that all cores together can do in a second."""

    bytes_read: float
    int8_products: float
    float_products: float


def ceilings(workdir: Path) -> Ceilings | None:
    """Build and run limits.c in `workdir`. Returns None on a processor without AVX2."""
    if not has("avx2"):
        return None
    figures = re.findall(r"([\d.]+) G", subprocess.check_output(_build(workdir), text=True))
    return Ceilings(*(1e9 * float(figure) for figure in figures))


@contextmanager
def read_ceiling(workdir: Path) -> Iterator[Callable[[], float]]:
    """Give a function that measures the bytes that all cores can read in a second, at that moment.

    A virtual machine's ceiling can double or halve within seconds, as its cores are moved.
    """
    command, pipe = [_build(workdir), "on-demand"], subprocess.PIPE
    sleeping = os.environ | {"OMP_WAIT_POLICY": "passive"}  # Or its threads would spin afterwards.
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=sleeping) as reader:

        def measure() -> float:
            print(file=reader.stdin, flush=True)
            return float(reader.stdout.readline())

        yield measure


def _build(workdir: Path) -> Path:
    program, source = workdir / "limits", Path(__file__).with_name("limits.c")
    subprocess.run(["cc", "-O3", "-march=native", "-fopenmp", source, "-o", program], check=True)
    return program


def has(flag: str) -> bool:
    """Whether the processor has a flag of /proc/cpuinfo."""
    return flag in _facts().get("flags", "").split()


def describe() -> str:
    """The processor's name, with its family and model, since virtual machines blur the name."""
    name = platform.processor() or platform.machine()
    with suppress(KeyError):
        name = "{model name} (family {cpu family}, model {model})".format_map(_facts())
    return f"{name}, {os.cpu_count()} logical cores"


def _facts() -> dict[str, str]:
    lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    return {key.strip(): value.strip() for key, _, value in lines}
