"""What a test does with a running server, wherever that runs.

`in_process` runs one on a thread, without Ray, and suits nearly every test. `clusters` runs the
real `lorafleet serve`, and `deployments` the real `serve deploy`.
"""

import copy
import json
import re
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

PROGRAM = (str(Path(sys.executable).with_name("lorafleet")),)
PATIENCE = 120
"""Seconds that a reply or a command may take. Only a failing test ever waits this long."""
WAIT_SECONDS = 30
"""The default limit of `wait_for`."""
LONG_CONTEXT = 2**18
ENDLESS = {"max_tokens": LONG_CONTEXT - 100, "ignore_eos": True, "temperature": 0}
"""On a base with LONG_CONTEXT, such a request runs until its caller hangs up."""
EXACT = ("--served-model-name", "base", "--dtype", "float32")
SMALL = ("--kv-cache-gib", "0.25", "--adapter-cache-gib", "0.25")
_LOOPBACK = {"trust_env": False, "verify": False}  # There is no TLS, and certificates load slowly.


def wait_for(condition, pause=0.02, seconds=WAIT_SECONDS):
    """Call `condition` until its result is true, and return that result.

    A failure shows what the functions that `condition` calls have last returned.
    """
    __tracebackhide__ = True
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        if found := condition():
            return found
        time.sleep(pause)
        pause = max(pause, min(1.5 * pause, 0.25))  # A long wait leaves the cores to the server.
    found, seen = _watch_returns(condition)
    if not found:
        raise AssertionError(f"Gave up after {seconds} s. The last attempt saw:\n{seen}")
    return found


def _watch_returns(condition):
    """Return `condition()`, and a line for what it and each function that it calls returned."""
    lines, here = [], sys._getframe()

    def note(frame, event, value):
        if event == "return" and here in (frame.f_back, frame.f_back.f_back):
            if isinstance(value, httpx.Response):
                value = value, value.text
            lines.append(f"  {frame.f_code.co_name}() -> {repr(value)[-2000:]}")

    sys.setprofile(note)
    try:
        found = condition()
    finally:
        sys.setprofile(None)
    return found, "\n".join(lines[-12:])


class Server:
    """The client's side of a server. A subclass runs the server, and gives its `log`."""

    patience = WAIT_SECONDS
    """Seconds for which this class's waits last."""

    def wait_for_log(self, pattern):
        """Return the first match of `pattern` in the log, once there is one."""

        def found():
            ended = self.has_ended()
            match = re.search(pattern, self.log)
            assert match or not ended, self.log
            return match

        return wait_for(found, seconds=self.patience)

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
        """Open the `http` and `openai` clients. Without `port`, wait until the log names it."""
        self.key = key
        self.port = port or int(self.wait_for_log(r"Ready at http://127\.0\.0\.1:(\d+)")[1])
        url = f"http://127.0.0.1:{self.port}"
        self.http = httpx.Client(base_url=url, timeout=PATIENCE, **_LOOPBACK)
        self.http.headers["authorization"] = f"Bearer {key}"
        self.openai = openai.OpenAI(
            base_url=f"{url}/v1",
            api_key=key,
            max_retries=0,
            timeout=PATIENCE,
            http_client=openai.DefaultHttpxClient(**_LOOPBACK),
        )

    def disconnect(self):
        if hasattr(self, "http"):
            self.http.close()
            self.openai.close()

    def put(self, name, source, **query):
        """Register the adapter at `source`, a path or URL that the server reads."""
        return self.http.put(f"/v1/adapters/{name}", json={"source": str(source)}, params=query)

    def complete(self, model, prompt=(1, 50, 60), **fields):
        """Ask for a completion, by default of six greedy tokens, and return the HTTP reply."""
        body = {"model": model, "prompt": prompt, "max_tokens": 6, "temperature": 0}
        body |= {"ignore_eos": True, "return_token_ids": True}
        return self.http.post("/v1/completions", json=body | fields)

    def tokens(self, model, prompt=(1, 50, 60), **fields):
        """The token ids of `complete`, which must succeed."""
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
        """Send a request that declares `length` bytes of body, and return its open socket."""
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

    def replicas(self):
        return self.http.get("/v1/cluster").json()["replicas"]

    def wait_for_load(self, running, waiting=0):
        """Wait until the replicas together have exactly so many choices running and waiting."""

        def reached():
            replicas = self.replicas()
            load = [sum(replica[key] for replica in replicas) for key in ("running", "waiting")]
            return replicas and load == [running, waiting]

        wait_for(reached, seconds=self.patience)

    def holders(self, name, **fields):
        """The ids of the replicas that list the adapter `name` with those fields."""
        wanted = ({"name": name} | fields).items()
        return [
            replica["id"]
            for replica in self.replicas()
            if any(wanted <= adapter.items() for adapter in replica["adapters"])
        ]

    def metric_samples(self):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return [sample for family in families for sample in family.samples]

    def metric(self, name, **labels):
        """The sum of the samples of `lorafleet_NAME` that have those labels."""
        return sum(
            sample.value
            for sample in self.metric_samples()
            if sample.name == f"lorafleet_{name}" and labels.items() <= sample.labels.items()
        )


@contextmanager
def repeating(requests):
    """Call each function again and again on a thread of its own. Their errors are raised."""
    done = threading.Event()

    def repeat(request):
        while not done.is_set():
            request()

    with ThreadPoolExecutor(len(requests)) as pool:
        callers = [pool.submit(repeat, request) for request in requests]
        try:
            yield
        finally:
            done.set()
    for caller in callers:
        caller.result()
