"""A wheel, built from an sdist of the tracked files, serves outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import clusters
import in_process
import psutil
import pytest
import tiny

pytestmark = pytest.mark.cluster

CHECKOUT = Path(__file__).parents[1]


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def venv(tmp_path_factory):
    """A new environment with the wheel. It borrows this one's libraries, but not its lorafleet."""
    folder = tmp_path_factory.mktemp("install")
    # Optimizing takes minutes, and the other tests run on an optimized build.
    compiler = folder / "compiler"
    compiler.write_text('#!/bin/sh\nexec c++ "$@" -O0\n')
    compiler.chmod(0o755)
    source, venv = folder / "source", folder / "venv"
    for name in run("git", "ls-files", "-z", cwd=CHECKOUT).split("\0"):
        if (CHECKOUT / name).is_file():
            (source / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, source / name)
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, source]
    run(*build, cwd=folder, env=os.environ | {"CC": str(compiler), "CXX": str(compiler)})
    shutil.rmtree(source)
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    pip = [sys.executable, "-m", "pip", "--python", venv / "bin/python"]
    run(*pip, "install", "--no-deps", "--no-index", *folder.glob("*.whl"), cwd=folder)
    # Python reads no further .pth files from this folder, so the editable install stays out.
    (site,) = venv.glob("lib/*/site-packages")
    (site / "libraries.pth").write_text(str(Path(psutil.__file__).parents[1]))
    return venv


@pytest.fixture
def tuned(tmp_path):
    """A base, the flag that registers an adapter as `a`, and PEFT's answer for that."""
    base = tiny.make_base(tmp_path / "base")
    adapter = tiny.make_adapter(tmp_path / "adapter", base, modules_to_save=tiny.TABLES)
    return base, f"--adapter=a={adapter}", tiny.greedy(tiny.oracle(base, adapter), [1, 50, 60], 6)


def test_an_installed_wheel_serves_on_its_own_native_kernels(venv, tuned, tmp_path):
    where = "import lorafleet.cluster as package; print(package.__file__)"
    assert Path(run(venv / "bin/python", "-c", where, cwd=tmp_path).strip()).is_relative_to(venv)

    base, flag, wanted = tuned
    program = [venv / "bin/lorafleet"]
    with clusters.serving(base, tmp_path / "data", flag, program=program) as server:
        assert server.tokens("a") == wanted
        (replica,) = server.replicas()
        assert replica["kernels"].startswith("cpu") and "Kernels:  cpu" in server.log
        if sys.platform == "linux":
            mapped = (region.path for region in psutil.Process(replica["pids"][0]).memory_maps())
            (folder,) = {Path(path).parent for path in mapped if "/kernels/cpu/_" in path}
            assert folder.is_relative_to(venv)


def test_without_a_compiler_the_build_succeeds_and_the_reference_serves(venv, tuned, tmp_path):
    missing, built = str(tmp_path / "no-compiler"), tmp_path / "built"
    build = [sys.executable, "setup.py", "build_ext", "--build-lib", built, "--build-temp", built]
    run(*build, cwd=CHECKOUT, env=os.environ | {"CC": missing, "CXX": missing})
    assert list(built.rglob("*.so")) == []

    # A wheel from that build would be this one without its libraries.
    bare = shutil.copytree(venv, tmp_path / "bare", True, shutil.ignore_patterns("*.so"))
    base, flag, wanted = tuned
    program = [bare / "bin/python", in_process.__file__]
    with clusters.serving(base, tmp_path / "data", flag, program=program) as server:
        assert server.tokens("a") == wanted
        assert server.replicas()[0]["kernels"].startswith("reference (slow")
