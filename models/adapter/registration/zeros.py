"""Finds the zeros that an interrupted copy leaves in a file whose space was reserved first.

Such a safetensors file has its full length and a sound header, and the format has no checksum. A
pickled file needs no check, because its directory is at its end.

Sound files hold zeros too: an untrained B, an expert that never fired, padded ranks and rows. So
zeros count as damage only in a form that training does not give them:

- They start in the middle of a row of dense values, and run into the next tensor or the file's end.
- They end the file, and cover a weight that is never zero, start at a disk block, or take the last
  rows of a trained B. None counts if a tensor of the same kind ends in zeros earlier in the file.
"""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from ...checkpoint.tensorfile import Entry, list_entries
from ...errors import AdapterError

_FLOATS = ("F64", "F32", "F16", "BF16")
_LEAST_RUN = 8  # A shorter run of zeros may be chance.
# A tensor counts as dense where this many values, and at least a whole row, have no zero.
_LEAST_DENSE = 64
_DISK_BLOCK = 4096
_SCAN = 2**20  # How many values are searched at a time.


def refuse_zeroed(path: Path, tensors: Mapping[str, Tensor], norm_offset: float) -> None:
    """Refuse the safetensors file at `path`, which holds `tensors`, if a copy left zeros in it."""
    entries = [e for e in list_entries(path) if e.dtype in _FLOATS and e.shape and e.nbytes]
    # IA3 saves a gain on outputs as a column. Its values are as dense as those of a row.
    columns = {e.key for e in entries if ".ia3_l" in e.key and e.shape[1:] == (1,)}
    entries = [replace(e, shape=e.shape[::-1]) if e.key in columns else e for e in entries]
    tensors = {key: tensor.T if key in columns else tensor for key, tensor in tensors.items()}
    damaged = _cut_in_a_row(entries, tensors) or _zeroed_tail(entries, tensors, norm_offset)
    if damaged:
        raise AdapterError(
            f"{path.name} is incomplete: from {damaged.key} on, it holds zeros where an "
            "interrupted copy would leave them. Copy or download it again. If the zeros are meant, "
            "save it as adapter_model.bin instead, with save_pretrained(safe_serialization=False)."
        )


def _cut_in_a_row(entries: list[Entry], tensors: Mapping[str, Tensor]) -> Entry | None:
    """Find a tensor in which zeros start in the middle of a dense row and run past its end.

    This also finds a hole before the file's end, such as a download in parallel parts leaves.
    """
    for entry, following in zip(entries, [*entries[1:], None], strict=True):
        values, row = tensors[entry.key].flatten(), entry.shape[-1]
        if values[-_LEAST_RUN:].any():
            continue
        if following and tensors[following.key].flatten()[:_LEAST_RUN].any():
            continue
        start = _zeros_start(values)
        before = values[max(0, start - max(row, _LEAST_DENSE)) : start]
        if start % row and before.all():
            return entry
    return None


def _zeroed_tail(
    entries: list[Entry], tensors: Mapping[str, Tensor], norm_offset: float
) -> Entry | None:
    """Find the tensor where the file's trailing zeros start, unless training could leave them."""
    earlier = list(entries)
    tail: list[Entry] = []
    while earlier and _ends_in_zeros(tensors[earlier[-1].key]):
        tail.insert(0, earlier.pop())
        if tensors[tail[0].key].any():
            break
    if not tail:
        return None
    zero_ending_kinds = {_kind(entry) for entry in earlier if _ends_in_zeros(tensors[entry.key])}
    first, values = tail[0], tensors[tail[0].key].flatten()
    zeros = len(values) - _zeros_start(values)
    at_block = (first.end - zeros * values.element_size()) % _DISK_BLOCK == 0
    # Zeros in a B's last rows may be padding, or the untrained part of a fused module. Only the
    # same module in other layers can rule that out.
    in_other_layers = any(_module(entry) == _module(first) for entry in earlier)
    within_b = _kind(first) == "lora_B" and in_other_layers and _LEAST_DENSE <= zeros < len(values)
    if earlier and (at_block or within_b) and _kind(first) not in zero_ending_kinds:
        return first
    for entry in tail:
        if _kind(entry) not in zero_ending_kinds and _is_never_zero(
            entry, tensors[entry.key], norm_offset
        ):
            return first
    return None


def _is_never_zero(entry: Entry, tensor: Tensor, norm_offset: float) -> bool:
    """Whether PEFT initializes this tensor to values other than zero."""
    # Under MiCA, lora_A starts from zero. Its B does not, and comes after it.
    if _kind(entry) in ("lora_A", "lora_a", "lora_embedding_B", "lora_magnitude_vector"):
        return True
    if entry.key.endswith(".lora_B"):  # AdaLoRA's, which starts from zero in its E instead.
        return True
    if _kind(entry) == "norm":
        return not norm_offset
    return _kind(entry) == "matrix" and not tensor.any()


def _kind(entry: Entry) -> str:
    """The tensor's part in LoRA, such as `lora_B`, or else `matrix`, `norm` or `bias`."""
    lora = [part for part in entry.key.split(".") if part.startswith("lora_")]
    if lora:
        return lora[-1]
    if len(entry.shape) > 1:
        return "matrix"
    return "norm" if entry.key.endswith("weight") else "bias"


def _module(entry: Entry) -> list[str]:
    """The tensor's key without the numbers of layers and experts."""
    return [part for part in entry.key.split(".") if not part.isdigit()]


def _ends_in_zeros(tensor: Tensor) -> bool:
    """Whether the tensor's last row is zero."""
    return not tensor.flatten()[-tensor.shape[-1] :].any()


def _zeros_start(values: Tensor) -> int:
    """The index from which all values are zero."""
    for end in range(len(values), 0, -_SCAN):
        start = max(0, end - _SCAN)
        found = values[start:end].nonzero()
        if len(found):
            return start + int(found[-1]) + 1
    return 0
