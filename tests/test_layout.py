"""The rules of the source tree: which folder may import which, and what gets installed."""

import ast
import tomllib
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

LAYERS = [["cluster"], ["worker"], ["models"], ["kernels"]]
"""From the top down. No folder imports from a level above its own."""

CLUSTER_LAYERS = [
    ["cluster/commands", "cluster/start"],
    ["cluster/api"],
    ["cluster/metrics"],
    ["cluster/routing"],
    ["cluster/replicas"],
    ["cluster/adapters"],
    ["cluster/registry"],
    ["cluster/store"],
]

CLUSTER_LIBRARIES = {"ray", "redis", "fastapi", "starlette", "uvicorn"}


def imports(folder):
    """Yield each source file under `folder` with the absolute name of each thing it imports."""
    files = list((ROOT / folder).rglob("*.py"))
    assert files, f"{folder} has no source."
    for file in files:
        relative = file.relative_to(ROOT)
        package = ".".join(("lorafleet", *relative.parent.parts))
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                for alias in node.names:
                    yield str(relative), alias.name
            elif isinstance(node, ast.ImportFrom):
                module = resolve_name("." * node.level + (node.module or ""), package)
                for alias in node.names:
                    yield str(relative), f"{module}.{alias.name}"


def package_name(folder):
    return ".".join(("lorafleet", *Path(folder).parts))


@pytest.mark.parametrize("layers", [LAYERS, CLUSTER_LAYERS], ids=["top-level", "cluster"])
def test_imports_point_downward(layers):
    above, upward = (), []
    for level in layers:
        for folder in level:
            upward += [pair for pair in imports(folder) if f"{pair[1]}.".startswith(above)]
        above += tuple(f"{package_name(folder)}." for folder in level)
    assert upward == []


def test_every_folder_of_the_cluster_has_a_level():
    folders = {f"cluster/{file.parent.name}" for file in ROOT.glob("cluster/*/*.py")}
    assert folders == {folder for level in CLUSTER_LAYERS for folder in level}


@pytest.mark.parametrize("folder", ["worker", "models", "kernels"])
def test_only_the_cluster_knows_ray_redis_and_http(folder):
    found = [pair for pair in imports(folder) if pair[1].partition(".")[0] in CLUSTER_LIBRARIES]
    assert found == []


def test_pyproject_lists_every_source_package():
    """An editable install finds a package that is not listed, and a wheel would lack it."""
    files = [file for (folder,) in LAYERS for file in (ROOT / folder).rglob("*.py")]
    packages = {package_name(file.parent.relative_to(ROOT)) for file in files}
    pyproject = tomllib.loads((ROOT / "pyproject.toml").read_text())
    assert set(pyproject["tool"]["setuptools"]["packages"]) == packages
