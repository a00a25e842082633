"""PiSSA and OLoRA, which train a LoRA pair that was first cut out of the base's weight.

On loading, PEFT takes the starting pair (A0, B0) from each adapted weight W again, and subtracts
it. So the layer's weight is W + s * (B @ A - B0 @ A0), which is plain LoRA of twice the rank.

- The starting pairs depend only on the base. Registration works them out (`registration/starts.py`)
  and keeps them in a file of their own. A replica only reads that file.
- The file is no part of the adapter's digest, since its last bits differ between machines. It
  holds a checksum of its own.
- An embedding has no starting pair. Nor does a module whose weight was saved, as the head's is by
  default: that weight is what remained, and replaces the base's.
"""

import hashlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Literal, NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from ...checkpoint.base import BaseCheckpoint
from ...checkpoint.tensorfile import read_all
from ...errors import AdapterError
from ...sites import Module
from ..config import AdapterConfig
from ..keys import Saved
from ..lowrank import require_pair

Init = Literal["pissa", "olora"]

_CHECKSUM = "sha256"
_DAMAGED = "The file of its starting pairs is missing or damaged; register it again."


class Pair(NamedTuple):
    """The factors of the low-rank matrix b @ a."""

    a: Tensor
    b: Tensor


class Start(NamedTuple):
    """A starting pair that an adapter needs."""

    init: Init
    module: Module
    rank: int

    @property
    def key(self) -> str:
        """The pair's name in a file. It leaves out the rank: a lower rank's pair is a prefix."""
        return f"{self.init}/{self.module.name}"


FindStart = Callable[[Start], Pair]
"""A function that gives a starting pair, as PEFT would make it at a scale of 1."""


def subtracting_init(config: AdapterConfig) -> Init | None:
    """Which of the two initializations the config names, in the spellings that PEFT takes."""
    if str(config.peft_type).upper() != "LORA":  # AdaLoRA has the field, and takes these as true.
        return None
    if config.init_lora_weights == "pissa":
        return "pissa"
    return "olora" if str(config.init_lora_weights).lower() == "olora" else None


def subtract_starts(
    modules: Mapping[str, Saved], config: AdapterConfig, base: BaseCheckpoint, find: FindStart
) -> list[Start]:
    """Fold each module's starting pair into its trained pair, and return the starts that it took.

    `modules` is keyed by canonical name. Raises AdapterError.
    """
    init, starts = subtracting_init(config), []
    if init is None:
        return []
    for name, saved in modules.items():
        module = base.site_map.modules.get(name) or base.tower.get(name)
        if "a" not in saved.tensors or "weight" in saved.tensors:
            continue
        if module and module.kind == "embedding":
            continue
        if module is None or module.kind not in ("linear", "head"):
            raise AdapterError(
                f'Its init_lora_weights is "{init}", which PEFT applies only to linear layers, and '
                f"{saved.any_key} is on no linear layer that is served."
            )
        if module.kind == "head" and base.tied:
            _require_remainder(modules.get(base.site_map.embedding.name), init, config)
            continue
        target = config.target_name(saved.name)
        # A decomposition has no more components than the weight's shorter side, whatever r is.
        start = Start(init, module, min(config.lora_rank(target), *module.shape))
        _subtract(saved, start, config.scale(target), find)
        starts.append(start)
    return starts


def _require_remainder(embedding: Saved | None, init: Init, config: AdapterConfig) -> None:
    """Refuse a pair on a tied head, unless the rewritten table was saved as the embedding."""
    if not embedding or "weight" not in embedding.tensors or config.saves_copy_of(embedding.name):
        raise AdapterError(
            f'Its init_lora_weights is "{init}", which rewrote the table that the head shares with '
            "the embedding, and that table is missing. Save the adapter with "
            "save_pretrained(..., save_embedding_layers=True)."
        )


def _subtract(saved: Saved, start: Start, scale: float, find: FindStart) -> None:
    """Replace the module's pair with one of twice the rank, whose product is B @ A - B0 @ A0."""
    a, b = require_pair(saved)
    assert a is not None and b is not None
    outputs, inputs = start.module.shape
    saved.expect("a", len(a), inputs)
    saved.expect("b", outputs, b.shape[-1])
    if not len(a) == b.shape[1] == start.rank:
        raise AdapterError(
            f"Its config gives {saved.name} the rank {start.rank}, but {saved.keys['a']} has the "
            f"shape {list(a.shape)} and its partner {list(b.shape)}."
        )
    if start.init == "pissa" and scale <= 0:
        raise AdapterError(
            f'Its init_lora_weights is "pissa", which divides by the root of the scale, and its '
            f"lora_alpha gives {saved.name} the scale {scale:g}."
        )
    a, b, (a0, b0) = a.float(), b.float(), find(start)
    # B @ A and B0 @ A0 are large and nearly equal. B @ (A - A0) + (B - B0) @ A0 is their difference
    # in terms as small as the change itself, which therefore survives rounding to 16 bits. That
    # needs the signs that training started with, which a decomposition leaves open.
    signs = torch.where((a * a0).sum(1) < 0, -1.0, 1.0)
    factors = signs * scale**-0.5 if start.init == "pissa" else signs
    a0, b0 = a0 * factors[:, None], b0 * factors
    saved.tensors |= {"a": torch.cat([a - a0, a0]), "b": torch.cat([b, b - b0], dim=1)}
    saved.any_rank = True


def stand_in(start: Start) -> Pair:
    """A pair of zeros, with which an adapter can be checked before its starts are worked out."""
    outputs, inputs = start.module.shape
    return Pair(torch.zeros(start.rank, inputs), torch.zeros(outputs, start.rank))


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
