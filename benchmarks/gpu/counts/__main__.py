"""Compile one step for a GPU that need not be here, and print counts from each kernel's code.

Loads are given as count x bytes a thread, and loops by their instructions, the main one first.
"""

import argparse
import json
from collections import Counter

import torch
import triton

from ...random_model import FORMATS, MODELS, RandomBase
from ..workload import Load, Model, open_backend
from . import machine_code
from .compiler import CHIPS, Compiler


def counts_of(launch, disassemble=True):
    """All counts of one compiled kernel, as plain values. AMD's code is not disassembled."""
    compiled, grid, named = launch
    plain = {name: value for name, value in named.items() if isinstance(value, int | float | str)}
    plain |= {name: value.fn.__name__ for name, value in named.items() if hasattr(value, "fn")}
    counts = {"kernel": compiled.name, "grid": list(grid), "constants": plain}
    if "FORMAT" in named:
        counts["code"] = named["FORMAT"].code
    counts |= machine_code.resources(compiled)
    if disassemble and "cubin" in compiled.asm:
        tile_rows = named.get("ROWS") if {"FORMAT", "OUTS"} <= named.keys() else None
        counts |= machine_code.instruction_counts(machine_code.disassemble(compiled), tile_rows)
    return counts


def describe(counts):
    def widths(loads):
        return " ".join(f"{count}x{width}B" for width, count in loads.items()) or "none"

    constants = " ".join(f"{name}={value}" for name, value in counts["constants"].items())
    lines = [
        f"{counts['kernel']} {counts.get('code', '')} {tuple(counts['grid'])} {constants}",
        f"  {counts['registers']} registers, {counts['spilled']} bytes spilled, "
        f"{counts['shared'] / 1024:.0f} KiB shared, "
        + ("tensor cores" if counts["tensor_cores"] else "no tensor cores"),
    ]
    if "instructions" in counts:
        lines.append(f"  {counts['instructions']} instructions; loads: {widths(counts['loads'])}")
    if counts.get("loops"):
        lines.append(
            f"  loops: {counts['loops']}; main loop's loads: {widths(counts['loop_loads'])}"
        )
    if counts.get("per_weight"):
        lines.append(f"  {counts['per_weight']} instructions a weight")
    return "\n".join(lines)


def print_code(compiled, part):
    code = machine_code.disassemble(compiled)
    if part != "all":
        code = next(iter(machine_code.loops(code)), code)
    if part == "opcodes":
        names = Counter(instruction.name for instruction in code).most_common()
        print("  " + ", ".join(f"{count} {name}" for name, count in names))
    else:
        for address, opcode, operands in code:
            print(f"    {address:05x} {opcode} {operands}")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu.counts", description=__doc__)
    add = parser.add_argument
    add("kernels", nargs="*", help="parts of the names of the kernels to compile; default: all")
    add("--model", choices=MODELS, default="mistral-7b", help="default: %(default)s")
    add("--format", choices=FORMATS, default="dense", help="default: %(default)s")
    add("--target", choices=CHIPS, default="sm_90", help="default: %(default)s")
    add("--dtype", choices=("bfloat16", "float16", "float32"), default="bfloat16")
    add("--decoding", type=int, default=32, help="decoding sequences; default: %(default)s")
    add("--context", type=int, default=512, help="their earlier tokens; default: %(default)s")
    add("--prompt", type=int, action="append", default=[], help="a prompt's tokens; repeatable")
    add("--adapters", type=int, help="distinct adapters; default: one for each sequence")
    add("--rank", type=int, default=16, help="of the adapters; default: %(default)s")
    add("--code", choices=("opcodes", "loop", "all"), help="also print the main loop, or all code")
    add("--json", action="store_true", help="print a JSON line for each kernel")
    args = parser.parse_args()
    load = Load(args.decoding, tuple(args.prompt), context=args.context)
    load = load._replace(adapters=load.sequences if args.adapters is None else args.adapters)
    if triton.knobs.runtime.interpret:
        parser.error("unset TRITON_INTERPRET, since the interpreter compiles nothing")
    if args.decoding < 0 or min(args.prompt, default=1) < 1 or not load.sequences:
        parser.error("a step needs --decoding or --prompt, with positive numbers")

    def wanted(name):
        return not args.kernels or any(part in name for part in args.kernels)

    torch.set_num_threads(1)
    device = Compiler(args.target, lazy=True, wanted=wanted)
    base = RandomBase(MODELS[args.model], args.format, hollow=True, layers=1)
    model = Model(open_backend(device, base, [load], args.dtype), base, [load])
    model.install(args.rank)
    model.step(model.batch(load))
    if not device.kernels:
        parser.error(f"this step launches no kernel with {' or '.join(args.kernels)} in its name")
    for launch in device.kernels.values():
        counts = counts_of(launch)
        print(json.dumps(counts) if args.json else describe(counts))
        if args.code and "cubin" in launch.compiled.asm:
            print_code(launch.compiled, args.code)


if __name__ == "__main__":
    main()
