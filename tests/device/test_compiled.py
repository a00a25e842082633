"""What the compiler makes of each kernel, in the configurations that a replica launches."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.random_model import FORMATS

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
OLDEST_TRITON = ROOT / ".cache/triton-3.6.0"
"""Where `make test` puts the oldest Triton that pyproject.toml allows."""
# sm_86 and sm_89 take sm_80's tiles, with less shared memory than its own 163 KiB.
SHARED_KIB = {"sm_80": 99, "sm_90": 227, "sm_100": 227, "gfx942": 64}

DENSE, EXPERTS = "mistral-7b/dense/bfloat16", "qwen3-30b-a3b/dense/bfloat16"
PACKED = [f"mistral-7b/{form}/bfloat16" for form in FORMATS if form != "dense"]
OTHERS = ["gemma-2-9b/dense/bfloat16", "qwen3-30b-a3b/gptq-4/bfloat16"]
OTHERS += ["mistral-7b/gptq-4/float16", "mistral-7b/gptq-4/float32", "qwen3-30b-a3b/dense/float32"]
RECURRENT = "qwen3.5-9b/dense/bfloat16"
OTHERS += [f"{model}/dense/bfloat16" for model in ("gemma-4-e2b", "gemma-4-26b-a4b", "gpt-oss-20b")]
OTHERS += ["qwen3.5-35b-a3b/dense/bfloat16", "qwen3.5-9b/dense/float32"]

ALWAYS_FLOAT32 = ("replace_logits",)
"""The kernel for the rows of the head that an adapter replaces, which are kept in float32."""

MOST_PER_WEIGHT = {"gptq-4": 3, "w8a8": 3, "fp8": 3, "int4": 3.1, "int8": 3.6}
MOST_PER_WEIGHT |= {
    "nf4": 4.3,
    "gptq-8-act-order": 4.3,
    "fp8-blocks": 3.7,
    "mxfp4": 3.5,
    "nvfp4": 3.7,
}
"""The instructions of a decoding step's main loop on sm_90, for each packed weight that it reads.

The aim is three. The limits above it hold what formats with small groups or a table have reached.
"""


def cases(**by_extent):
    return [f"{case}/{extent}" for extent, some in by_extent.items() for case in some]


RUNS = [
    pytest.param(
        (
            "sm_90",
            False,
            cases(start=[DENSE], steps=[EXPERTS], product=PACKED, recurrent=[RECURRENT]),
        ),
        id="sm_90",
    ),
    pytest.param(
        (
            "sm_90",
            True,
            cases(steps=[DENSE], product=PACKED, recurrent=[RECURRENT], wholes=[EXPERTS]),
        ),
        id="sm_90, oldest Triton",
    ),
    *(
        pytest.param(
            (
                target,
                oldest,
                cases(start=[DENSE, EXPERTS, RECURRENT], steps=PACKED + OTHERS, wholes=[EXPERTS]),
            ),
            id=f"{target}, {'oldest Triton, ' * oldest}in full",
            marks=pytest.mark.exhaustive,
        )
        for target in ("sm_90", "sm_80", "sm_100", "gfx942")
        for oldest in (False, True)
    ),
]


@pytest.fixture(scope="module", params=RUNS)
def compiled(request):
    """The counts that tests/support/compiling.py prints, one dict for each compiled kernel."""
    target, oldest, cases = request.param
    if oldest and not OLDEST_TRITON.is_dir():
        pytest.skip(f"`make {OLDEST_TRITON.relative_to(ROOT)}` fetches the oldest Triton")
    path = os.pathsep.join([str(OLDEST_TRITON)] * oldest + [str(ROOT), *sys.path])
    env = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": path}
    output = subprocess.check_output([sys.executable, "-m", "compiling", target, *cases], env=env)
    kernels = [json.loads(line) | {"target": target} for line in output.splitlines()]
    assert {"{model}/{format}/{dtype}/{extent}".format_map(k) for k in kernels} == set(cases)
    assert not oldest or {kernel["triton"] for kernel in kernels} == {"3.6.0"}
    return kernels


def test_no_request_waits_for_a_kernel_to_compile(compiled):
    assert [k for k in compiled if k["extent"] == "start" and not k["at_start"]] == []


def test_matrix_products_use_tensor_cores_unless_those_would_round_float32(compiled):
    def expected(kernel):
        is_exact = kernel["dtype"] == "float32" or kernel["kernel"] in ALWAYS_FLOAT32
        return not is_exact or kernel["target"] == "gfx942"

    products = [kernel for kernel in compiled if kernel["has_dot"]]
    assert products and [k for k in products if k["tensor_cores"] != expected(k)] == []


def test_nothing_spills_registers(compiled, request):
    """The assembler may choose to spill a few, so that one more program fits a multiprocessor."""
    most_bytes = 16 if request.node.get_closest_marker("exhaustive") else 0
    assert [kernel for kernel in compiled if kernel["spilled"] > most_bytes] == []


def test_shared_memory_fits_the_device(compiled):
    assert [k for k in compiled if k["shared"] > SHARED_KIB[k["target"]] * 1024] == []


@pytest.fixture
def disassembled(compiled):
    """The kernels that read nearly all bytes, in 16 bits on sm_90."""
    if compiled[0]["target"] != "sm_90":
        pytest.skip("only sm_90's code is disassembled")
    return [kernel for kernel in compiled if "loops" in kernel and kernel["dtype"] == "bfloat16"]


def test_a_packed_weight_takes_few_instructions_in_decoding(disassembled):
    most = dict.fromkeys(MOST_PER_WEIGHT, 0)
    for kernel in disassembled:
        if kernel.get("code", "dense") != "dense" and kernel["constants"]["ROWS"] == 16:
            most[kernel["format"]] = max(most[kernel["format"]], kernel["per_weight"])
    assert {form: n for form, n in most.items() if not 1 < n <= MOST_PER_WEIGHT[form]} == {}


def test_main_loops_load_nearly_all_bytes_sixteen_at_a_time(disassembled):
    def wide_share(loads):
        return 16 * loads.get("16", 0) / sum(int(width) * n for width, n in loads.items())

    assert {"multiply", "shrink", "attend_pages"} <= {kernel["kernel"] for kernel in disassembled}
    assert [kernel for kernel in disassembled if wide_share(kernel["loop_loads"]) < 0.85] == []


def test_mistrals_kernels_keep_their_short_loops_and_leave_room_for_other_programs(disassembled):
    """At 168 registers, three programs of four warps share a multiprocessor."""
    most = {("multiply", 16): (160, 168), ("shrink", None): (130, 168)}
    most |= {("attend_pages", 16): (360, 168), ("attend_pages", 128): (560, 255)}
    seen = set()
    for kernel in disassembled:
        key = kernel["kernel"], kernel["constants"].get("ROWS")
        if (kernel["model"], kernel["format"]) == ("mistral-7b", "dense") and key in most:
            seen.add(key)
            assert kernel["loops"][0] <= most[key][0] and kernel["registers"] <= most[key][1], (
                kernel
            )
    assert seen == most.keys()
