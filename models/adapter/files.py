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


def read_shapes(folder: Path) -> dict[str, torch.Size]:
    """The shapes in the folder's weights file, by key. Raises AdapterError.

    The values are not read, unless the file is a pickle from before torch 1.6, which is no zip.
    """
    path = weights_file(folder)
    with path.open("rb") as file:
        device = "meta" if file.read(4) == b"PK\x03\x04" else "cpu"
    return {key: tensor.shape for key, tensor in read_weights_file(path, device).items()}


def read_weights_file(path: Path, device: str = "cpu") -> dict[str, Tensor]:
    """The tensors of a file in either format, by key. Raises AdapterError.

    A pickle is loaded onto `device`, and a safetensors file is mapped.
    """
    refuse_lfs_pointer(path, AdapterError)
    if path.suffix == ".safetensors":
        try:
            return read_all(path)
        except (SafetensorError, ValueError, KeyError, RuntimeError) as cause:
            raise AdapterError(f"{path.name} is truncated or corrupt: {cause}.") from cause
    try:
        tensors = torch.load(path, map_location=device, weights_only=True)
    except Exception as cause:  # A broken pickle raises anything.
        raise AdapterError(
            f"{path.name} is truncated or corrupt, or holds pickled objects other than tensors, "
            "which are never run."
        ) from cause
    if not isinstance(tensors, dict):
        raise AdapterError(f"{path.name} does not hold a dictionary of tensors.")
    for key, value in tensors.items():
        plain = isinstance(value, Tensor) and value.layout == torch.strided
        plain = plain and value.device.type == device
        # A stride of zero would let a few bytes stand for a tensor of any size.
        if not (
            isinstance(key, str) and plain and value.nbytes <= value.untyped_storage().nbytes()
        ):
            raise AdapterError(f"{key} in {path.name} is not an ordinary tensor.")
    return {key: value.detach() for key, value in tensors.items()}
