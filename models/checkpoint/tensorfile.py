"""The tensors of a safetensors file, mapped without a copy.

safetensors checks the header, and torch maps the data. The library's own mapping leaks 64 bytes for
each tensor that it reads (in 0.8), and a replica reads adapters for as long as it lives.
"""

import math
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import cast

import torch
from safetensors import safe_open
from torch import Tensor, UntypedStorage

_TYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.uint8,  # Its exponents are read as integers.
    "I64": torch.int64,
    "I32": torch.int32,
    "I8": torch.int8,
    "U8": torch.uint8,
}
_SCAN_BYTES = 2**16


@dataclass(frozen=True)
class Entry:
    """One tensor's name, shape and position in a safetensors file."""

    file: Path
    key: str
    shape: tuple[int, ...]
    dtype: str
    """The type as safetensors spells it, such as `BF16`."""
    end: int
    """The offset in the file at which the tensor's bytes end."""
    transposed: bool = False
    """Whether the file has this matrix column by column."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * _bits(self.dtype) // 8

    def read(self) -> Tensor:
        return self._within(_map(self.file, self.end))

    def _within(self, mapped: UntypedStorage) -> Tensor:
        """The tensor as a view of its mapped file, or a copy if it is empty or of a rare type."""
        if self.dtype in _TYPES and self.nbytes:
            data = mapped[self.end - self.nbytes : self.end]
            values = torch.empty(0, dtype=_TYPES[self.dtype]).set_(data)
            return values.view(self.shape[::-1]).T if self.transposed else values.view(self.shape)
        with safe_open(self.file, "pt", backend="pread") as file:
            copied: Tensor = file.get_tensor(self.key)
        return copied


def list_entries(path: Path) -> list[Entry]:
    """The file's tensors, in the order in which they lie."""
    entries, end = [], path.stat().st_size
    # Opening checks that the tensors follow each other without gaps, up to the file's end.
    with safe_open(path, "pt") as file:
        for key in reversed(file.offset_keys()):
            view = file.get_slice(key)
            entries.append(Entry(path, key, tuple(view.get_shape()), view.get_dtype(), end))
            end -= entries[-1].nbytes
    return entries[::-1]


def read_all(path: Path) -> dict[str, Tensor]:
    """Every tensor by its key, as views of one mapping of the file."""
    entries, mapped = list_entries(path), _map(path, path.stat().st_size)
    return {entry.key: entry._within(mapped) for entry in entries}


def zeros_start(path: Path) -> int:
    """The offset from which the file holds only zeros, which is its size if there are none."""
    with path.open("rb") as file:
        for end in range(path.stat().st_size, 0, -_SCAN_BYTES):
            start = file.seek(max(0, end - _SCAN_BYTES))
            kept = file.read(end - start).rstrip(b"\0")
            if kept:
                return start + len(kept)
    return 0


@cache
def _bits(dtype: str) -> int:
    digits = re.search(r"\d+", dtype)
    return int(digits[0]) if digits else 8


def _map(path: Path, size: int) -> UntypedStorage:
    return cast(UntypedStorage, UntypedStorage.from_file(str(path), shared=False, nbytes=size))
