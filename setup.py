"""Builds the native CPU kernels: one source, one library for each instruction set.

The libraries use neither Python's nor torch's headers. All are optional, so that an install
without a compiler succeeds and serves on the reference back end.
"""

import copy
import platform
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

NATIVE = Path("kernels/cpu/native")
FLAGS = ["-std=c++17", "-O3", "-g0", "-pthread", "-fvisibility=hidden", "-ffp-contract=fast"]
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
TARGETS = {"portable": []}
if platform.machine().lower() in ("x86_64", "amd64"):
    TARGETS |= {"avx2": AVX2, "avx512bw": AVX512, "avx512": [*AVX512, "-mavx512vnni"]}


class BuildApart(build_ext):
    """Builds each library in a folder of its own, since their object files have one name."""

    def build_extension(self, extension: Extension) -> None:
        builder = copy.copy(self)
        builder.build_temp = str(Path(self.build_temp, extension.name))
        build_ext.build_extension(builder, extension)


if __name__ == "__main__":
    setup(
        ext_modules=[
            Extension(
                f"lorafleet.kernels.cpu._{name}",
                sources=[str(NATIVE / "library.cpp")],
                depends=[str(header) for header in sorted(NATIVE.glob("*.h"))],
                extra_compile_args=FLAGS + flags,
                extra_link_args=["-pthread"],
                language="c++",
                py_limited_api=True,
                optional=True,
            )
            for name, flags in TARGETS.items()
        ],
        cmdclass={"build_ext": BuildApart},
        options={"build_ext": {"force": True, "parallel": len(TARGETS)}},
    )
