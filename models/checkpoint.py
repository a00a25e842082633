"""A base model's safetensors files, read one tensor at a time."""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from .errors import ModelError
from .textfiles import read_json, refuse_lfs_pointer

_INDEX, _SINGLE = "model.safetensors.index.json", "model.safetensors"


@dataclass(frozen=True)
class Entry:
    file: Path
    key: str
    shape: tuple[int, ...]
    dtype: str

    @property
    def nbytes(self) -> int:
        bits = re.search(r"\d+", self.dtype)
        return math.prod(self.shape) * int(bits[0] if bits else 8) // 8


class Checkpoint:
    """No file stays open, so memory holds only the tensors in use, and any thread may read."""

    def __init__(self, folder: Path, canonical: Callable[[str], str]) -> None:
        self.entries: dict[str, Entry] = {}
        for path in _weight_files(folder):
            with _opened(path) as file:
                for key in file.keys():  # noqa: SIM118 (not a dict)
                    view = file.get_slice(key)
                    entry = Entry(path, key, tuple(view.get_shape()), view.get_dtype())
                    self.entries[canonical(key)] = entry

    def read(self, name: str) -> Tensor:
        entry = self.entries[name]
        with _opened(entry.file) as file:
            tensor: Tensor = file.get_tensor(entry.key)
        return tensor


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
def _opened(path: Path) -> Iterator[Any]:
    try:
        refuse_lfs_pointer(path, ModelError)
        with safe_open(path, "pt") as file:
            yield file
    except (SafetensorError, OSError) as cause:
        raise ModelError(f"The model's file {path} is truncated or corrupt: {cause}") from cause
