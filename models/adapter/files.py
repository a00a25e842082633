"""The tensors in an adapter's weights file."""

from math import prod
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..errors import AdapterError
from ..textfiles import refuse_lfs_pointer
from .folder import weights_file

_FLOATS = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


def read_tensors(folder: Path) -> dict[str, Tensor]:
    path = weights_file(folder)
    refuse_lfs_pointer(path, AdapterError)
    if path.suffix == ".safetensors":
        try:
            return _map_tensors(path)
        except (SafetensorError, ValueError, KeyError, RuntimeError) as cause:
            raise AdapterError(f"{path.name} is truncated or corrupt: {cause}.") from cause
    try:
        tensors = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as cause:  # A broken pickle raises anything.
        raise AdapterError(
            f"{path.name} is truncated or corrupt, or holds pickled objects other than tensors, "
            "which are never run."
        ) from cause
    if not isinstance(tensors, dict):
        raise AdapterError(f"{path.name} does not hold a dictionary of tensors.")
    for key, value in tensors.items():
        plain = isinstance(value, Tensor) and value.layout == torch.strided and value.is_cpu
        # A stride of zero would let a few bytes stand for a tensor of any size.
        if not (
            isinstance(key, str) and plain and value.nbytes <= value.untyped_storage().nbytes()
        ):
            raise AdapterError(f"{key} in {path.name} is not an ordinary tensor.")
    return {key: value.detach() for key, value in tensors.items()}


def _map_tensors(path: Path) -> dict[str, Tensor]:
    """What safetensors' `load_file` gives, without its leak of 64 bytes for each tensor (in 0.8).

    A replica loads adapters for as long as it lives. The `pread` backend does not leak, but copies.
    """
    # Opening checks that the tensors follow each other without gaps, up to the file's end.
    with safe_open(path, "pt") as file:
        end = path.stat().st_size
        mapped = torch.UntypedStorage.from_file(str(path), shared=False, nbytes=end)
        tensors = {}
        for key in reversed(file.offset_keys()):
            entry = file.get_slice(key)
            dtype, shape = _FLOATS.get(entry.get_dtype()), entry.get_shape()
            if dtype is None or 0 in shape:
                tensors[key] = file.get_tensor(key)
            else:
                part = mapped[end - prod(shape) * dtype.itemsize : end]
                tensors[key] = torch.empty(0, dtype=dtype).set_(part).view(shape)
            end -= tensors[key].nbytes
    return dict(reversed(tensors.items()))
