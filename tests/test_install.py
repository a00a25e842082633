"""A wheel, built from an sdist of the tracked files, serves outside the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import psutil
import pytest
import servers
import tiny

pytestmark = pytest.mark.slow

CHECKOUT = Path(__file__).parents[1]


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def install(folder, **env):
    """Returns a new environment that borrows this one's libraries, but not its lorafleet."""
    source, venv = folder / "source", folder / "venv"
    for name in run("git", "ls-files", "-z", cwd=CHECKOUT).split("\0"):
        if (CHECKOUT / name).is_file():
            (source / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, source / name)
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, source]
    run(*build, cwd=folder, env=os.environ | env)
    shutil.rmtree(source)
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    pip = [sys.executable, "-m", "pip", "--python", venv / "bin/python"]
    run(*pip, "install", "--no-deps", "--no-index", *folder.glob("*.whl"), cwd=folder)
    # Python reads no further .pth files from this folder, so the editable install stays out.
    (site,) = venv.glob("lib/*/site-packages")
    (site / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    return venv


@pytest.mark.parametrize("native", [True, False], ids=["native", "without-a-compiler"])
def test_installed_wheel_serves_and_names_its_kernels(tmp_path, native):
    compiler, kernels = tmp_path / "compiler", "cpu" if native else "reference (slow"
    if native:  # Optimizing takes minutes, and the other tests run on an optimized build.
        compiler.write_text('#!/bin/sh\nexec c++ "$@" -O0\n')
        compiler.chmod(0o755)
    venv = install(tmp_path, CC=str(compiler), CXX=str(compiler))
    where = "import lorafleet.cluster as package; print(package.__file__)"
    assert Path(run(venv / "bin/python", "-c", where, cwd=tmp_path).strip()).is_relative_to(venv)

    base = tiny.make_base(tmp_path / "base")
    adapter = tiny.make_adapter(tmp_path / "adapter", base, modules_to_save=tiny.TABLES)
    program = [venv / "bin/lorafleet"]
    with servers.serving(base, tmp_path / "data", f"--adapter=a={adapter}", program=program) as up:
        assert up.tokens("a") == tiny.greedy(tiny.oracle(base, adapter), [1, 50, 60], 6)
        (replica,) = up.replicas()
        assert replica["kernels"].startswith(kernels) and f"Kernels:  {kernels}" in up.log
        if sys.platform == "linux":
            mapped = (each.path for each in psutil.Process(replica["pids"][0]).memory_maps())
            folders = {Path(path).parent for path in mapped if "/kernels/cpu/_" in path}
            assert [each.is_relative_to(venv) for each in folders] == ([True] if native else [])
