"""Which files of a folder are the adapter, and the tensors in them."""

from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from ..errors import AdapterError
from ..textfiles import refuse_lfs_pointer
from ..tokenizer import TEXT_FILES

CONFIG_FILE = "adapter_config.json"
WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
# Trained weights that some trainers keep beside the adapter. Leaving them out would change answers.
_FOREIGN_WEIGHTS = ("vit.safetensors", "non_lora_trainables.bin")


def adapter_files(source: Path) -> list[Path]:
    """The files that are read, all in one folder. Optimizer states and the like are left alone."""
    folder = _adapter_folder(source)
    for name in _FOREIGN_WEIGHTS:
        if (folder / name).exists():
            raise AdapterError(
                f"{name} holds trained weights outside the adapter, which are not served."
            )
    others = [folder / name for name in TEXT_FILES if (folder / name).is_file()]
    return [folder / CONFIG_FILE, _weights_file(folder), *others]


def _adapter_folder(source: Path) -> Path:
    if not source.is_dir():
        raise AdapterError(
            f"{source} is not a folder." if source.exists() else f"{source} does not exist."
        )
    if (source / CONFIG_FILE).is_file():
        return source
    found = (path for depth in ("*", "*/*") for path in source.glob(f"{depth}/{CONFIG_FILE}"))
    nested = sorted(path.parent for path in found if path.is_file())
    if not nested:
        raise AdapterError(f"The folder has no {CONFIG_FILE}.")
    if len(nested) > 1:
        names = [str(folder.relative_to(source)) for folder in nested]
        listed = ", ".join(names[:20]) + (f" and {len(names) - 20} more" if len(names) > 20 else "")
        raise AdapterError(f"The folder holds several adapters; name one of them: {listed}.")
    return nested[0]


def _weights_file(folder: Path) -> Path:
    for name in WEIGHT_FILES:
        if (folder / name).is_file():
            return folder / name
    raise AdapterError(f"The folder has no weights file: {' or '.join(WEIGHT_FILES)}.")


def read_tensors(folder: Path) -> dict[str, Tensor]:
    path = _weights_file(folder)
    refuse_lfs_pointer(path, AdapterError)
    if path.suffix == ".safetensors":
        try:
            return load_file(path)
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
