"""A base model's safetensors files, read one tensor at a time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError
from torch import Tensor

from .errors import ModelError
from .tensorfile import Entry, list_entries
from .textfiles import read_json, refuse_lfs_pointer

_INDEX, _SINGLE = "model.safetensors.index.json", "model.safetensors"


class Checkpoint:
    """No file stays open, so memory holds only the tensors in use, and any thread may read."""

    def __init__(self, folder: Path, canonical: Callable[[str], str]) -> None:
        self.entries: dict[str, Entry] = {}
        for path in _weight_files(folder):
            with _blaming(path):
                refuse_lfs_pointer(path, ModelError)
                self.entries |= {canonical(entry.key): entry for entry in list_entries(path)}

    def read(self, name: str) -> Tensor:
        entry = self.entries[name]
        with _blaming(entry.file):
            return entry.read()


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
    if len(named := list(folder.glob("gptq_model*.safetensors"))) == 1:  # AutoGPTQ's default.
        return named
    raise ModelError(f"{folder} has neither {_SINGLE} nor {_INDEX}. Only safetensors are read.")


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except (SafetensorError, OSError, RuntimeError) as cause:
        raise ModelError(f"The model's file {path} is truncated or corrupt: {cause}") from cause
