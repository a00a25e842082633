"""How each server is started, addressed and stopped."""

from __future__ import annotations

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx

from .load import Fields

HOST = "127.0.0.1"
BASE = "base"
ADAPTERS = [f"a{i:02}" for i in range(16)]
LORAFLEET = str(Path(sys.executable).with_name("lorafleet"))
SLOTS = 16
CONTEXT = 512
START_SECONDS = 600
STOP_SECONDS = 30
ENVIRONMENT = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": HOST,
    "VLLM_CPU_KVCACHE_SPACE": "2",
    "VLLM_CPU_NUM_OF_RESERVED_CPU": "0",  # Otherwise one core does no inference.
}


@dataclass(frozen=True)
class Server:
    """How one server is started, and how a request names its model."""

    command: list[str]  # Without --port.
    ready_path: str = "/health"
    fields: Callable[[str], Fields] = lambda model: {"model": model}


def _words(*parts: object) -> list[str]:
    """Split literal options at spaces; keep paths whole."""
    words = []
    for part in parts:
        if isinstance(part, str):
            words += part.split()
        else:
            words.append(str(part))
    return words


def _named_adapters(workdir: Path) -> list[str]:
    return [f"{name}={workdir / 'adapters' / name}" for name in ADAPTERS]


def llama_cpp(
    program: str, workdir: Path, kind: str, threads: int, context: int = CONTEXT, slots: int = SLOTS
) -> Server:
    def fields(model: str) -> Fields:
        scales = [{"id": i, "scale": float(name == model)} for i, name in enumerate(ADAPTERS)]
        return {"model": BASE, "lora": scales}

    options = _words(
        f"--host {HOST} --offline --no-ui --cache-ram 0 --threads {threads}",
        f"--parallel {slots} --ctx-size {slots * context} --lora-init-without-apply",
        "--model",
        workdir / "gguf" / f"base-{kind}.gguf",
    )
    adapters = ",".join(str(workdir / "gguf" / f"{name}.gguf") for name in ADAPTERS)
    return Server([program, *options, "--lora", adapters], fields=fields)


def vllm(python: str, workdir: Path, dtype: str) -> Server:
    options = _words(
        "-m vllm.entrypoints.openai.api_server --model",
        workdir / "model",
        f"--host {HOST} --served-model-name {BASE} --dtype {dtype} --max-model-len {CONTEXT}",
        f"--max-num-seqs {SLOTS} --enable-lora --max-loras {len(ADAPTERS)} --max-lora-rank 16",
    )
    return Server([python, *options, "--lora-modules", *_named_adapters(workdir)])


def lorafleet(
    program: str,
    workdir: Path,
    kind: str,
    data: Path,
    context: int = CONTEXT,
    adapters: Sequence[Path] = (),
) -> Server:
    """`adapters` are served under their folders' names, in place of the usual ones."""
    options = _words(
        "serve",
        workdir / "model",
        f"--served-model-name {BASE} --quantization {kind} --max-loras {len(ADAPTERS)}",
        f"--max-model-len {context} --data-dir",
        data,
    )
    pairs = [f"{folder.name}={folder}" for folder in adapters] or _named_adapters(workdir)
    flags = [word for pair in pairs for word in ("--adapter", pair)]
    return Server([program, *options, *flags], ready_path="/ready")


def _wait_until_ready(process: subprocess.Popen[bytes], url: str, log: Path) -> None:
    deadline = time.monotonic() + START_SECONDS
    with httpx.Client(timeout=5, trust_env=False) as http:
        while process.poll() is None and time.monotonic() < deadline:
            with suppress(httpx.TransportError):
                if http.get(url).status_code == 200:
                    return
            time.sleep(0.1)
    raise RuntimeError(f"the server did not become ready; see {log}")


@contextmanager
def running(server: Server, log: Path) -> Iterator[str]:
    """Start the server on a free loopback port and yield its root URL."""
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        port = probe.getsockname()[1]
    with log.open("wb") as output:
        process = subprocess.Popen(
            [*server.command, "--port", str(port)],
            env=os.environ | ENVIRONMENT,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            process_group=0,
        )
    try:
        url = f"http://{HOST}:{port}"
        _wait_until_ready(process, url + server.ready_path, log)
        yield url
    finally:
        process.send_signal(signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            process.wait(STOP_SECONDS)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # Any workers it left behind.
        process.wait()
