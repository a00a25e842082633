"""A base model's safetensors files, read one tensor at a time."""

import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

from safetensors import SafetensorError
from torch import Tensor

from ..errors import ModelError
from .tensorfile import Entry, list_entries, zeros_start
from .textfiles import read_json, refuse_lfs_pointer

_INDEX, _SINGLE = "model.safetensors.index.json", "model.safetensors"
_BLOCK_BYTES = 2**16
_SAMPLED_BLOCKS = 4096  # How many blocks the digests read in all. Each tensor gets at least one.


class Checkpoint:
    """The tensors of a base's files, by their canonical names.

    No file stays open, so memory holds only the tensors in use, and any thread may read.
    """

    def __init__(self, folder: Path, canonical: Callable[[str], str]) -> None:
        """Read the files' headers. `canonical` turns a key in a file into its name here."""
        self.entries: dict[str, Entry] = {}
        self._folder = folder
        self._stamps: dict[Path, tuple[int, ...]] = {}
        self._digests: dict[Path, str] = {}
        for path in _weight_files(folder):
            with _naming_corrupt_file(path):
                self._stamps[path] = _stamp(path)
                refuse_lfs_pointer(path, ModelError)
                entries = list_entries(path)
                _refuse_zeroed_tail(path, entries)
                self.entries |= {canonical(entry.key): entry for entry in entries}

    def read(self, name: str) -> Tensor:
        entry = self.entries[name]
        with _naming_corrupt_file(entry.file):
            self._require_unchanged(entry.file)  # Check first too, since a new file may be shorter.
            tensor = entry.read()
            self._require_unchanged(entry.file)
        return tensor

    @cached_property
    def digests(self) -> dict[str, str]:
        """Each weight file's digest, from its header and from blocks sampled across each tensor.

        Once the digests are known, `read` refuses a file that no longer has its digest.
        """
        for path, stamp in self._stamps.items():
            with _naming_corrupt_file(path):
                digest = self._digest(path)
                if _stamp(path) != stamp:
                    raise _changed(path)
            self._digests[path] = digest
        return {
            os.path.relpath(path, self._folder): digest for path, digest in self._digests.items()
        }

    def _digest(self, path: Path) -> str:
        digest, most = hashlib.sha256(), max(_SAMPLED_BLOCKS // max(len(self.entries), 1), 1)
        with path.open("rb", buffering=0) as file:
            for entry in list_entries(path):
                digest.update(repr((entry.key, entry.shape, entry.dtype, entry.end)).encode())
                stride = max(_BLOCK_BYTES, -(-entry.nbytes // most))
                for start in range(entry.end - entry.nbytes, entry.end, stride):
                    size = min(_BLOCK_BYTES, entry.end - start)
                    digest.update(os.pread(file.fileno(), size, start))
        return digest.hexdigest()

    def _require_unchanged(self, path: Path) -> None:
        """Raise ModelError if the file's digest has changed. A new timestamp alone is allowed."""
        if path not in self._digests:
            return
        stamp = _stamp(path)
        if stamp != self._stamps[path]:
            if self._digest(path) != self._digests[path]:
                raise _changed(path)
            self._stamps[path] = stamp


def _refuse_zeroed_tail(path: Path, entries: list[Entry]) -> None:
    """Refuse an incomplete file, whose trailing zeros cover over a quarter of a weight matrix.

    A sound file may end in zero biases, norms or padding.
    """
    start = zeros_start(path)
    for entry in entries:
        if len(entry.shape) > 1 and entry.key.endswith(("weight", "packed", "scale", "scales")):
            matrix_bytes = entry.nbytes
        elif len(entry.shape) > 2 and entry.key.endswith(
            ("_proj", "_blocks")
        ):  # One for an expert.
            matrix_bytes = entry.nbytes // max(entry.shape[0], 1)
        else:
            continue
        if start < entry.end - matrix_bytes // 4:
            raise ModelError(
                f"The model's file {path} is incomplete: from {entry.key} on it holds only zeros, "
                "as an interrupted copy leaves a file. Copy or download it again."
            )


def _stamp(path: Path) -> tuple[int, ...]:
    """File metadata that any write or replacement changes."""
    stat = path.stat()
    return stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def _changed(path: Path) -> ModelError:
    return ModelError(
        f"The base model's file {path} has changed since it was opened; put the first one back, "
        "or start the server again."
    )


def has_weights(folder: Path) -> bool:
    """Whether every file of the checkpoint is there."""
    try:
        return all(path.exists() for path in _weight_files(folder))
    except ModelError:
        return False


def _weight_files(folder: Path) -> list[Path]:
    if (folder / _SINGLE).exists():
        return [folder / _SINGLE]
    if (folder / _INDEX).exists():
        shards = read_json(folder / _INDEX, ModelError).get("weight_map") or {}
        return [folder / name for name in sorted(set(shards.values()))]
    named = list(folder.glob("gptq_model*.safetensors"))  # AutoGPTQ's default name.
    if len(named) == 1:
        return named
    raise ModelError(f"{folder} has neither {_SINGLE} nor {_INDEX}. Only safetensors are read.")


@contextmanager
def _naming_corrupt_file(path: Path) -> Iterator[None]:
    """Turn a failure to read the file into a ModelError that names it."""
    try:
        yield
    except (SafetensorError, OSError, RuntimeError) as cause:
        raise ModelError(f"The model's file {path} is truncated or corrupt: {cause}") from cause
