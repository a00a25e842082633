"""Train three chat adapters and a classifier, serve them on one base, and question them all."""

from __future__ import annotations

import argparse
import json
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import httpx
import openai
from rich.console import Console
from rich.table import Table
from rich.text import Text

from .recipes import CHATS, CLASSIFIER, MODEL

HOST = "127.0.0.1"
BASE = "base"
QUESTIONS = ("What is the capital of France?", "Where do fish live?")  # Not in the training data.
START_SECONDS = 600
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
PROGRAM = Path(sys.executable).with_name("lorafleet")


@dataclass(frozen=True)
class Server:
    """The `lorafleet serve` process that the demo has started."""

    process: subprocess.Popen[bytes]
    url: str
    log: Path

    def fail(self, what: str) -> NoReturn:
        ending = self.log.read_text(errors="replace").splitlines()[-20:]
        sys.exit("\n".join([f"The server {what}. The end of {self.log}:", *ending]))

    def require_alive(self) -> None:
        if self.process.poll() is not None:
            self.fail(f"exited with status {self.process.returncode}")

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + START_SECONDS
        with httpx.Client(base_url=self.url, timeout=5, trust_env=False) as http:
            while time.monotonic() < deadline:
                self.require_alive()
                with suppress(httpx.TransportError):
                    if http.get("/ready").status_code == 200:
                        return
                time.sleep(0.5)
        self.fail(f"was not ready after {START_SECONDS} s")


def require_free(port: int) -> None:
    """Refuse a busy port: whatever listens there would answer /ready in our server's place."""
    with socket.socket() as probe:
        probe.settimeout(5)
        if probe.connect_ex((HOST, port)) == 0:
            sys.exit(f"Port {port} is in use. Choose another with --port.")


@contextmanager
def serving(adapters: Mapping[str, Path], port: int, cache: Path) -> Iterator[Server]:
    require_free(port)
    command = [str(PROGRAM), "serve", MODEL, "--served-model-name", BASE]
    command += ["--quantization", "int8", "--max-model-len", "2048"]
    command += ["--port", str(port), "--data-dir", str(cache / "data")]
    for name, folder in adapters.items():
        command += ["--adapter", f"{name}={folder}"]
    log = cache / "server.log"
    print(f"Starting the server; its log is {log}", flush=True)
    with log.open("wb") as output:
        # In its own process group, Ctrl-C reaches the server once, through us.
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, process_group=0
        )
    try:
        server = Server(process, f"http://{HOST}:{port}", log)
        server.wait_until_ready()
        yield server
    finally:
        for number in STOP_SIGNALS:  # A second Ctrl-C must not leave the server behind.
            signal.signal(number, signal.SIG_IGN)
        if process.poll() is None:
            process.terminate()
            with suppress(OSError):  # The terminal, or the pipe's reader, may be gone.
                print("Stopping the server", flush=True)
            process.wait()


def ask(client: openai.OpenAI, model: str, question: str) -> str:
    reply = client.chat.completions.create(
        model=model,
        messages=[{"role": "user", "content": question}],
        temperature=0,
        max_tokens=48,
    )
    choice = reply.choices[0]
    return (choice.message.content or "") + ("..." if choice.finish_reason == "length" else "")


def classify(client: openai.OpenAI, model: str, question: str) -> str:
    """Ask /classify, which is not one of OpenAI's routes, for the label and its probability."""
    url, body = str(client.base_url.join("/classify")), {"model": model, "input": question}
    (result,) = client.post(url, body=body, cast_to=httpx.Response).json()["data"]
    return f"{result['label']} ({max(result['probs']):.0%})"


def answers(url: str, models: Sequence[str]) -> Table:
    """Send every question to every model at once, so that the server batches them."""
    client = openai.OpenAI(
        base_url=f"{url}/v1",
        api_key="unused",
        http_client=openai.DefaultHttpxClient(trust_env=False),  # No proxy for loopback.
    )
    table = Table("model", *QUESTIONS, show_lines=True)
    with client, ThreadPoolExecutor(len(models) * len(QUESTIONS)) as pool:
        rows = []
        for model in models:
            request = classify if model == CLASSIFIER.name else ask
            rows.append([pool.submit(request, client, model, text) for text in QUESTIONS])
        for model, replies in zip(models, rows, strict=True):
            table.add_row(Text(model, "bold cyan"), *(Text(reply.result()) for reply in replies))
    return table


def curl(url: str, **body: object) -> str:
    return f"curl {url} -H 'Content-Type: application/json' -d '{json.dumps(body)}'"


def show_commands(url: str) -> None:
    question = "What do bees eat?"
    messages = [{"role": "user", "content": question}]
    chat = curl(f"{url}/v1/chat/completions", model=CHATS[0].name, messages=messages, temperature=0)
    topic = curl(f"{url}/classify", model=CLASSIFIER.name, input=question)
    print(f"\nAsk your own question:\n\n{chat}\n{topic}\n")


def run(port: int, cache: Path) -> NoReturn:
    if not PROGRAM.is_file():
        sys.exit(f"{PROGRAM} is missing. Install the project into this Python's environment.")
    require_free(port)  # Say so before the training, not after it.
    from .train import adapter_folder  # Takes seconds, which --help and the checks need not.

    adapters = {recipe.name: adapter_folder(recipe, cache) for recipe in (*CHATS, CLASSIFIER)}
    with serving(adapters, port, cache) as server:
        try:
            Console().print(answers(server.url, [BASE, *adapters]))
        except openai.OpenAIError as error:
            server.fail(f"did not answer ({error})")
        show_commands(server.url)
        print(f"Serving on {server.url}. Press Ctrl-C to stop.", flush=True)
        server.fail(f"exited with status {server.process.wait()}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.demo", description=__doc__)
    cache = Path(__file__).resolve().parents[1] / ".cache" / "demo"
    parser.add_argument("--port", type=int, default=8000, help="default: 8000")
    parser.add_argument(
        "--cache", type=Path, default=cache, metavar="DIR", help="default: .cache/demo"
    )
    args = parser.parse_args()
    if not 0 < args.port < 65536:
        parser.error("--port must be from 1 to 65535")
    for number in STOP_SIGNALS:
        signal.signal(number, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        run(args.port, args.cache.resolve())


if __name__ == "__main__":
    main()
