"""Writes, reads and verifies the file of an adapter's starting pairs.

The file is no part of the adapter's digest, since its last bits differ between machines. It holds a
checksum of its own.
"""

import hashlib
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from ...checkpoint.tensorfile import read_all
from ...errors import AdapterError
from .start import FindStart, Pair, Start

_CHECKSUM = "sha256"
_DAMAGED = "The file of its starting pairs is missing or damaged; register it again."


def starts_in(path: Path) -> FindStart:
    """Find starting pairs in the file at `path`, which is opened only if one is asked for."""
    tensors: dict[str, Tensor] = {}

    def find(start: Start) -> Pair:
        try:
            if not tensors:
                tensors.update(read_all(path))
            return Pair(tensors[f"{start.key}.a"], tensors[f"{start.key}.b"])
        except (OSError, SafetensorError, ValueError, KeyError, RuntimeError) as cause:
            raise AdapterError(_DAMAGED) from cause

    return find


def pack_starts(pairs: Mapping[str, Pair]) -> bytes:
    """The content of a file of these starting pairs, which are given by their keys."""
    tensors = {}
    for key, (a, b) in pairs.items():
        tensors[f"{key}.a"], tensors[f"{key}.b"] = a.contiguous(), b.contiguous()
    return save(tensors | {_CHECKSUM: _checksum(tensors)})


def unpack_starts(content: bytes) -> dict[str, Pair]:
    """The starting pairs in a file's content, by key. Raises AdapterError if it is damaged."""
    try:
        tensors = load(content)
    except (SafetensorError, ValueError, KeyError, RuntimeError) as cause:
        raise AdapterError(_DAMAGED) from cause
    _verify(tensors)
    keys = (name.removesuffix(".a") for name in tensors if name.endswith(".a"))
    return {key: Pair(tensors[f"{key}.a"], tensors[f"{key}.b"]) for key in keys}


def verify_starts(path: Path) -> None:
    """Raise AdapterError if there is a file of starting pairs at `path`, and it is damaged."""
    if path.exists():
        try:
            _verify(read_all(path))
        except (SafetensorError, ValueError, KeyError, RuntimeError) as cause:
            raise AdapterError(_DAMAGED) from cause


def _verify(tensors: Mapping[str, Tensor]) -> None:
    if _CHECKSUM not in tensors or tensors[_CHECKSUM].tolist() != _checksum(tensors).tolist():
        raise AdapterError(_DAMAGED)


def _checksum(tensors: Mapping[str, Tensor]) -> Tensor:
    """The SHA-256 of the tensors' names, types, shapes and values, as a tensor of bytes."""
    digest = hashlib.sha256()
    for name in sorted(tensors.keys() - {_CHECKSUM}):
        values = tensors[name]
        digest.update(f"{name} {values.dtype} {list(values.shape)}".encode())
        digest.update(values.flatten().view(torch.uint8).numpy().data)
    return torch.tensor(list(digest.digest()), dtype=torch.uint8)
