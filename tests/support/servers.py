"""Runs `lorafleet serve` as a user would, and watches it from outside."""

import copy
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

PROGRAM = (str(Path(sys.executable).with_name("lorafleet")),)
PATIENCE = 300
"""Seconds. Only a failing test ever waits this long."""
LONG_CONTEXT = 2**18
ENDLESS = {"max_tokens": LONG_CONTEXT - 100, "ignore_eos": True, "temperature": 0}
"""On a base with LONG_CONTEXT, such a request runs until its caller hangs up."""
EXACT = ("--served-model-name", "base", "--dtype", "float32")
SMALL = ("--kv-cache-gib", "0.25", "--adapter-cache-gib", "0.25")


def wait_for(condition, pause=0.05):
    deadline = time.monotonic() + PATIENCE
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(pause)
    return found


def braked(folder):
    """The environment in which a server obeys the files in `folder`; see brakes/."""
    return {"PYTHONPATH": str(Path(__file__).with_name("brakes")), "BRAKES": str(folder)}


class Server:
    """It has a session and a temporary folder of its own, which show what it leaves behind."""

    def __init__(self, model, data, flags, program, env):
        self.data, self._log = data, data.with_name(f"{data.name}.log")
        # Short, or the server would put its sockets elsewhere.
        self.temporary = Path(tempfile.mkdtemp(prefix="lf-", dir="/tmp"))
        command = [*program, "serve", model, "--port", "0", "--data-dir", data, *flags]
        own = {"TMPDIR": str(self.temporary), "CUDA_VISIBLE_DEVICES": ""}
        own["XDG_STATE_HOME"] = str(data.parent / "state")  # It remembers data folders there.
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                list(map(str, command)),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=data.parent,
                env=os.environ | own | env,
                start_new_session=True,
            )

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    def wait_for_log(self, pattern):
        def said():
            ended = self.process.poll() is not None
            match = re.search(pattern, self.log)
            assert match or not ended, self.log
            return match

        return wait_for(said)

    def logged_requests(self):
        """The fields of each request's line, which are all text unless the log is JSON."""
        lines = self.log.splitlines()
        found = [json.loads(line) for line in lines if '"message": "request"' in line]
        for line in lines:
            if line.startswith("lorafleet: request "):
                pairs = re.findall(r' (\w+)=("(?:[^"\\]|\\.)*"|\S+)', line)
                found.append({k: json.loads(v) if v[0] == '"' else v for k, v in pairs})
        return found

    def connect(self, port=None, key="unused"):
        self.key = key
        self.port = port or int(self.wait_for_log(r"Ready at http://127\.0\.0\.1:(\d+)")[1])
        url = f"http://127.0.0.1:{self.port}"
        self.http = httpx.Client(base_url=url, timeout=PATIENCE, trust_env=False)
        self.http.headers["authorization"] = f"Bearer {key}"
        self.openai = openai.OpenAI(
            base_url=f"{url}/v1",
            api_key=key,
            max_retries=0,
            timeout=PATIENCE,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )

    def put(self, name, source, **query):
        return self.http.put(f"/v1/adapters/{name}", json={"source": str(source)}, params=query)

    def complete(self, model, prompt=(1, 50, 60), **fields):
        body = {"model": model, "prompt": prompt, "max_tokens": 6, "temperature": 0}
        body |= {"ignore_eos": True, "return_token_ids": True}
        return self.http.post("/v1/completions", json=body | fields)

    def tokens(self, model, prompt=(1, 50, 60), **fields):
        reply = self.complete(model, prompt, **fields)
        assert reply.status_code == 200, reply.text
        return reply.json()["choices"][0]["token_ids"]

    def send(self, model, **fields):
        """Start an endless completion. Closing the socket that is returned hangs up."""
        body = json.dumps({"model": model, "prompt": [1, 50, 60]} | ENDLESS | fields).encode()
        return self.begin("POST /v1/completions", len(body), body)

    def upload(self, name, length):
        """Start an upload that never gets further than its first bytes."""
        return self.begin(f"PUT /v1/adapters/{name}", length, b"PK\x03\x04".ljust(1024))

    def begin(self, route, length, body):
        head = f"{route} HTTP/1.1\r\nhost: localhost\r\nauthorization: Bearer {self.key}\r\n"
        connection = socket.create_connection(("127.0.0.1", self.port), PATIENCE)
        connection.sendall(f"{head}content-length: {length}\r\n\r\n".encode() + body)
        return connection

    @contextmanager
    def using(self, key):
        """The same server, as another key sees it."""
        other = copy.copy(self)
        other.connect(self.port, key)
        with other.http, other.openai:
            yield other

    def files_with(self, *secrets):
        """Among Ray's and Serve's logs, and whatever else it keeps for the time being."""
        files = [path for path in self.temporary.rglob("*") if path.is_file()]
        assert any(path.name == "raylet.out" for path in files)
        return [path for path in files if any(s.encode() in path.read_bytes() for s in secrets)]

    def replicas(self):
        return self.http.get("/v1/cluster").json()["replicas"]

    def wait_for_load(self, running, waiting=0):
        def reached():
            replicas = self.replicas()
            load = [sum(each[key] for each in replicas) for key in ("running", "waiting")]
            return replicas and load == [running, waiting]

        wait_for(reached)

    def metric_samples(self):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return [sample for family in families for sample in family.samples]

    def metric(self, name, **labels):
        samples = (each for each in self.metric_samples() if each.name == f"lorafleet_{name}")
        return sum(each.value for each in samples if labels.items() <= each.labels.items())

    def processes(self):
        found = []
        for process in psutil.process_iter(["name"]):
            with suppress(psutil.Error, OSError):
                ours = os.getsid(process.pid) == self.process.pid
                if ours and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found

    def assert_clean_exit(self):
        assert self.process.wait(PATIENCE) == 0, self.log
        assert self.processes() == []
        assert list(self.temporary.glob("lorafleet*")) == []
        assert "Traceback" not in self.log and "SIGTERM received" not in self.log, self.log

    def close(self):
        if hasattr(self, "http"):
            self.http.close()
            self.openai.close()
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(60)
        for process in self.processes():
            with suppress(psutil.Error):
                process.kill()
        shutil.rmtree(self.temporary, ignore_errors=True)


@contextmanager
def starting(model, data, *flags, program=PROGRAM, env=None):
    server = Server(model, data, flags, program, env or {})
    try:
        yield server
    finally:
        server.close()


@contextmanager
def serving(model, data, *flags, key="unused", **options):
    with starting(model, data, *EXACT, *SMALL, *flags, **options) as server:
        server.connect(key=key)
        yield server
