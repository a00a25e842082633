"""Runs the real `lorafleet serve`, with Ray, and watches its processes from outside.

A start takes about 20 s. Prefer `in_process`, or add to a file that already has a cluster.
"""

import ipaddress
import os
import shutil
import socket
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import psutil
import servers
from servers import EXACT, PATIENCE, PROGRAM, SMALL, Server

START_SECONDS = 180
"""The limit of a wait for something that may need new processes."""

wait_for = partial(servers.wait_for, seconds=START_SECONDS)


def braked(folder):
    """The environment in which a server's engines heed the files in `folder`; see brakes/."""
    return {"PYTHONPATH": str(Path(__file__).with_name("brakes")), "BRAKES": str(folder)}


class Cluster(Server):
    """A server's tree of processes.

    The tree has a session and a temporary folder to itself, which show what it leaves behind.
    """

    patience = START_SECONDS

    def __init__(self, model, data, flags, program, env):
        self.data, self._log = data, data.with_name(f"{data.name}.log")
        self.brakes = env.get("BRAKES") and Path(env["BRAKES"])
        # Short, or the server would put its sockets elsewhere.
        self.temporary = Path(tempfile.mkdtemp(prefix="lf-", dir="/tmp"))
        command = [*program, "serve", model, "--port", "0", "--data-dir", data, *flags]
        private = {"TMPDIR": str(self.temporary), "CUDA_VISIBLE_DEVICES": ""}
        private["XDG_STATE_HOME"] = str(data.parent / "state")  # It remembers data folders there.
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                list(map(str, command)),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=data.parent,
                env=os.environ | private | env,
                start_new_session=True,
            )

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    def has_ended(self):
        return self.process.poll() is not None

    @contextmanager
    def slowly(self):
        """Delay each step of every engine. The server must have been started `braked`."""
        (self.brakes / "slow").touch()
        try:
            yield
        finally:
            (self.brakes / "slow").unlink()

    def refuses_connections(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) != 0

    def files_with(self, *secrets):
        """The temporary files, such as Ray's and Serve's logs, that hold any of the secrets."""
        files = [path for path in self.temporary.rglob("*") if path.is_file()]
        assert any(path.name == "raylet.out" for path in files)
        return [path for path in files if any(s.encode() in path.read_bytes() for s in secrets)]

    def processes(self):
        """The living processes of the server's session."""
        found = []
        for process in psutil.process_iter(["name"]):
            with suppress(psutil.Error, OSError):
                ours = os.getsid(process.pid) == self.process.pid
                if ours and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found

    def pids(self):
        return {process.pid for process in self.processes()}

    def assert_listens_only_on_loopback(self):
        sockets = [found for process in self.processes() for found in process.net_connections()]
        listeners = [found.laddr for found in sockets if found.status == psutil.CONN_LISTEN]
        assert len(listeners) > 3
        for listener in listeners:
            address = ipaddress.ip_address(listener.ip)
            assert (getattr(address, "ipv4_mapped", None) or address).is_loopback, listener

    def kill_one(self, name):
        """Kill the server's only process of that name."""
        (process,) = (process for process in self.processes() if process.info["name"] == name)
        process.kill()

    def assert_drains(self, stop, holder, model, wanted):
        """Check that a request that was accepted before `stop()` is still answered after it.

        The server must have one slot, which a request to `holder` keeps until the port has closed.
        """
        with ThreadPoolExecutor(1) as pool:
            with self.send(holder):
                self.wait_for_load(running=1)
                accepted = pool.submit(self.tokens, model)
                self.wait_for_load(running=1, waiting=1)
                stop()
                wait_for(self.refuses_connections)
            assert accepted.result() == wanted

    def assert_exit(self, status):
        """Wait for the server to end with `status`, leaving no process, folder or traceback."""
        assert self.process.wait(PATIENCE) == status, self.log
        assert self.processes() == []
        assert list(self.temporary.glob("lorafleet*")) == []
        assert "Traceback" not in self.log, self.log

    def assert_clean_exit(self):
        self.assert_exit(0)
        assert "SIGTERM received" not in self.log, self.log

    def close(self):
        self.disconnect()
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(60)
        for process in self.processes():
            with suppress(psutil.Error):
                process.kill()
        shutil.rmtree(self.temporary, ignore_errors=True)


@contextmanager
def starting(model, data, *flags, program=PROGRAM, env=None):
    """Yield a server whose start has only just begun, with exactly these flags."""
    cluster = Cluster(model, data, flags, program, env or {})
    try:
        yield cluster
    finally:
        cluster.close()


@contextmanager
def serving(model, data, *flags, key="unused", **options):
    """Yield a ready server in float32, whose base is named `base`."""
    with starting(model, data, *EXACT, *SMALL, *flags, **options) as cluster:
        cluster.connect(key=key)
        yield cluster
