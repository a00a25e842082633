"""Every data folder that a release has written opens whole.

tests/stored has one of a dense base for each format, and format 1 also has one of a base with
experts and one of a vision base. For a new format, `python -m
tests.cluster.registry.test_stored_data NAME`, with tests/support on the PYTHONPATH, adds a folder.
Those that exist never change.
"""

import contextlib
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import in_process
import pytest
import tiny
import towers
from servers import wait_for

from lorafleet.cluster.start.programs import installed

STORED = Path(__file__).parents[2] / "stored"


@contextlib.contextmanager
def serving_in(folder):
    """A server on the folder, with the installed Redis, since one on the PATH may be too old."""
    path = f"{installed('redis-server', 'redis-server').parent}:{os.environ['PATH']}"
    with pytest.MonkeyPatch.context() as patches:
        patches.setenv("PATH", path)
        patches.chdir(folder)
        with in_process.serving("base", folder / "data", "--keep-versions=3") as server:
            yield server


def upload(server, name, folder, **query):
    archive = Path(shutil.make_archive(str(server.data.with_name("upload")), "zip", folder))
    reply = server.http.put(f"/v1/adapters/{name}", content=archive.read_bytes(), params=query)
    return reply.raise_for_status().json()


def records(server):
    names = (adapter["name"] for adapter in server.http.get("/v1/adapters").json()["data"])
    return {name: server.http.get(f"/v1/adapters/{name}").json() for name in names}


def within(new, old):
    """Whether `new` has all that `old` has. A later release may show more fields."""
    if isinstance(old, dict):
        return all(key in new and within(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(within, new, old))
    return new == old


@pytest.mark.slow  # Each folder of format 1 takes 10 s.
@pytest.mark.parametrize("release", sorted(STORED.iterdir()), ids=lambda path: path.name)
def test_a_released_data_folder_opens_whole(release, tmp_path):
    folder = shutil.copytree(release, tmp_path / "copy")
    recorded = json.loads((folder / "records.json").read_text())
    oracle = towers.oracle if release.name.endswith("vision") else tiny.oracle
    with serving_in(folder) as server:
        found = records(server)
        assert found.keys() == recorded.keys() and within(found, recorded)
        for name, record in recorded.items():
            for version in record["versions"]:
                (files,) = release.glob(f"data/store/adapters/{version['digest']}-*")
                wanted = tiny.greedy(oracle(folder / "base", files), [1, 50, 60], 6)
                assert server.tokens(f"{name}@{version['version']}") == wanted
            assert server.tokens(name) == server.tokens(f"{name}@{record['version']}")
        wait_for(lambda: server.replicas()[0]["slots"]["used"])
        # Only the dense folders have had that name, whose versions then go on counting.
        assert upload(server, "deleted", files)["version"] == (2 if "support" in recorded else 1)
        for name in (*recorded, "deleted"):
            server.http.delete(f"/v1/adapters/{name}").raise_for_status()
        wait_for(lambda: not any(server.data.glob("store/adapters/*")))


def write(target):
    """Write a folder with dropped, staged and rolled-back versions, a pin and a deleted name."""
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        base = tiny.make_base(Path("base"), hidden_size=32, intermediate_size=32)
        options = {"target_modules": ["q_proj", "v_proj"], "noise": 0.3}
        plain = [tiny.make_adapter(Path(f"{n}"), base, seed=n, **options) for n in range(4)]
        whole = tiny.make_adapter(Path("whole"), base, modules_to_save=["lm_head"], **options)
        (whole / "chat_template.jinja").write_text("{{ messages[0].content }}")
        with serving_in(Path(scratch)) as server:
            for adapter in plain:
                upload(server, "support", adapter, activate=adapter != plain[-1])
            server.http.patch("/v1/adapters/support", json={"version": 2})
            others = {"team/head": whole, "twin": plain[1], "deleted": plain[2]}
            for name, adapter in others.items():
                upload(server, name, adapter)
            server.http.patch("/v1/adapters/team/head", json={"pinned": True, "min_replicas": 1})
            server.http.delete("/v1/adapters/deleted")
            wait_for(lambda: len(list(server.data.glob("store/adapters/*"))) == 4)
            recorded = records(server)
        for part in ("base", "data"):
            shutil.copytree(part, target / part, ignore=shutil.ignore_patterns("*.log"))
    (target / "records.json").write_text(json.dumps(recorded, indent=1) + "\n")


if __name__ == "__main__":
    write(STORED.absolute() / sys.argv[1])
