"""The memory limits of containers and of systemd, under both versions of cgroups."""

import pytest

from lorafleet.worker.engine import cgroups
from lorafleet.worker.engine.memory_plan import available_memory

UNLIMITED = "9223372036854771712\n"
V1 = "5:cpu,cpuacct:/elsewhere\n4:memory:/docker/abc\n0::/\n"
SERVICE = "system.slice/lorafleet.service"
LAYOUTS = {
    "a v2 container": (
        "0::/\n",
        {"memory.max": "1000\n", "memory.stat": "anon 70\nfile 500\nshmem 30\n"},
    ),
    "systemd's MemoryMax": (
        f"0::/{SERVICE}\n",
        {f"{SERVICE}/memory.max": "900\n", f"{SERVICE}/memory.high": "max\n"},
    ),
    "systemd's MemoryHigh": (
        f"0::/{SERVICE}\n",
        {f"{SERVICE}/memory.max": "2000\n", f"{SERVICE}/memory.high": "900\n"},
    ),
    "a slice that other services fill": (
        f"0::/{SERVICE}\n",
        {
            f"{SERVICE}/memory.max": "2000\n",
            "system.slice/memory.max": "5000\n",
            "system.slice/memory.stat": "anon 4100\n",
        },
    ),
    "a v1 container": (
        V1,
        {
            "memory/memory.limit_in_bytes": "1000\n",
            "memory/memory.stat": "rss 1\ntotal_cache 500\ntotal_rss 100\n",
        },
    ),
    "a v1 host": (
        V1,
        {
            "memory/memory.limit_in_bytes": UNLIMITED,
            "memory/docker/abc/memory.limit_in_bytes": "900\n",
            "memory/elsewhere/memory.limit_in_bytes": "1\n",
        },
    ),
    "a v1 container in a limited pod": (
        V1,
        {
            "memory/memory.limit_in_bytes": UNLIMITED,
            "memory/memory.stat": "hierarchical_memory_limit 1000\ntotal_rss 100\n",
        },
    ),
}


@pytest.fixture
def lay_out(tmp_path, monkeypatch):
    monkeypatch.setattr(cgroups, "_MEMBERSHIP", tmp_path / "own")
    monkeypatch.setattr(cgroups, "_MOUNT", tmp_path)

    def lay_out(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    return lay_out


@pytest.mark.parametrize("layout", LAYOUTS)
def test_free_memory_is_what_the_tightest_limit_leaves(lay_out, layout):
    membership, files = LAYOUTS[layout]
    lay_out(files | {"own": membership})
    assert available_memory() == 900


@pytest.mark.parametrize("files", [{}, {"own": "0::/\n", "memory.max": "max\n"}])
def test_without_a_limit_the_machines_memory_counts(lay_out, files):
    lay_out(files)
    assert available_memory() > 2**24
