"""A server whose data folder, with the store and Redis, is a small file system of its own."""

import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

import clusters
import in_process
import pytest
import servers

pytestmark = pytest.mark.slow

MOUNTED = ("unshare", "--map-root-user", "--mount", "sh", "-c")
MOUNTED += ('mount -t tmpfs -o size=8m none "$0" && exec "$@"',)


def fill(file, leaving):
    with file.open("ab", buffering=0) as filler:
        with suppress(OSError):
            while True:
                filler.write(bytes(2**16))
        filler.truncate(filler.tell() - leaving)


def test_a_full_disk_refuses_registrations_and_loses_nothing(
    base, root, new_adapter, expected, tmp_path
):
    (data := tmp_path / "data").mkdir()
    if not shutil.which("unshare") or subprocess.call([*MOUNTED, data, "true"]):
        pytest.skip("This machine lets no user mount a file system.")
    old, new = new_adapter(), new_adapter(r=32)
    archive = Path(shutil.make_archive(str(tmp_path / "new"), "zip", new)).read_bytes()
    program = *MOUNTED, data, *in_process.PROGRAM
    with clusters.serving(base, data, f"--adapter-root={root}", program=program) as server:
        disk = Path(f"/proc/{server.process.pid}/root{data}")
        server.put("kept", old).raise_for_status()
        before = server.http.get("/v1/adapters/kept").json()

        for leaving in (2**16, 0):
            fill(disk / "filler", leaving)
            replies = server.put("kept", new), server.http.put("/v1/adapters/b", content=archive)
            for reply in replies:
                assert reply.status_code == 503 and "No space left" in reply.text
            assert server.tokens("kept") == expected(old)

        # Redis ends at the first write that does not fit, which may be half done.
        acknowledged = 0
        for count in range(1, 200):
            if server.http.patch("/v1/adapters/kept", json={"min_replicas": count}).is_error:
                break
            acknowledged = count
        assert acknowledged < count and server.tokens("kept") == expected(old)

        (disk / "filler").unlink()
        servers.wait_for(lambda: server.http.get("/v1/adapters/kept").is_success)
        after = server.http.get("/v1/adapters/kept").json()
        assert after in (before | {"min_replicas": copies} for copies in (acknowledged, count))
        assert server.put("kept", new).json()["version"] == 2
        assert server.tokens("kept") == expected(new)
        assert len(list(disk.glob("store/adapters/*"))) == 2
        assert list(disk.glob("store/staging/*/*/")) == []
