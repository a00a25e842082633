"""A fresh server for SmolLM2-135M in int4, and its replica's memory."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import httpx
import psutil

from . import prepare, servers, zipf


class Watched:
    """A running server of one replica, whose processes are measured."""

    def __init__(self, url: str, http: httpx.Client, model: Path, root: Path) -> None:
        self.url, self.http, self._model, self._root = url, http, model, root
        self._replica = psutil.Process(self.status()["pids"][0])

    def status(self) -> dict:
        (replica,) = self.http.get("/v1/cluster").json()["replicas"]
        return replica

    def megabytes(self) -> float:
        """Resident in the replica, with its child processes."""
        family = self._replica, *self._replica.children(recursive=True)
        return sum(process.memory_info().rss for process in family) / 1e6

    def register(self, name: str, seed: int, **options: int) -> None:
        """`options` are those of `zipf.write_adapter`."""
        with tempfile.TemporaryDirectory(dir=self._root) as holder:
            zipf.write_adapter(self._model, folder := Path(holder, "adapter"), seed, **options)
            self.http.put(f"/v1/adapters/{name}", json={"source": str(folder)}).raise_for_status()

    def ask(self, name: str) -> None:
        body = {"model": name, "prompt": list(range(100, 120)), "max_tokens": 2, "temperature": 0}
        self.http.post("/v1/completions", json=body).raise_for_status()


@contextmanager
def watched(workdir: Path) -> Iterator[Watched]:
    prepare.write_once(model := workdir / "model-135m", partial(prepare.download, zipf.MODEL))
    with tempfile.TemporaryDirectory(dir=workdir) as root:
        command = [servers.LORAFLEET, "serve", str(model), "--served-model-name", servers.BASE]
        command += ["--quantization", "int4", "--data-dir", f"{root}/data", "--adapter-root", root]
        command += ["--kv-cache-gib", "1", "--adapter-cache-gib", "4"]
        with (
            servers.running(servers.Server(command, "/ready"), workdir / "watched.log") as url,
            httpx.Client(base_url=url, timeout=600, trust_env=False) as http,
        ):
            yield Watched(url, http, model, Path(root))
