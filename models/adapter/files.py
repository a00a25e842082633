"""Reads an adapter's weights file, whether safetensors or a pickle whose code is never run."""

from pathlib import Path

import torch
from safetensors import SafetensorError
from torch import Tensor

from ..checkpoint.tensorfile import read_all
from ..checkpoint.textfiles import refuse_lfs_pointer
from ..errors import AdapterError
from .folder import weights_file


def read_tensors(folder: Path) -> dict[str, Tensor]:
    """The tensors of the folder's weights file, by key. Raises AdapterError."""
    return read_weights_file(weights_file(folder))


def read_weights_file(path: Path) -> dict[str, Tensor]:
    """The tensors of a file in either format, by key. Raises AdapterError."""
    refuse_lfs_pointer(path, AdapterError)
    if path.suffix == ".safetensors":
        try:
            return read_all(path)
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
