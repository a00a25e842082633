"""Every fingerprint of a base.

Three are *stored*, in stores, registries and the names of data folders. They are loose, so that a
base may be quantized or saved again. No release may compute other values for any base, or its
fleets would fail to start.

- `base_fingerprint` covers a few sizes and the embedding's signs. It survives quantization.
- `rounded_fingerprints` cover values that quantizers leave alone.
- `layers_fingerprint` covers signs in the layers, so it notices a fine-tune that was merged in.

The fourth, `fingerprint_files`, covers the files as they are and is never stored. The processes of
one server compare it, to know that they have the same base.
"""

import hashlib
import socket
from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..adapter.folder import TEXT_FILES, TOOL_TEMPLATE_FILES
from ..errors import ModelError

if TYPE_CHECKING:  # A base gives its stored fingerprints as methods, and so imports this module.
    from .base import BaseCheckpoint

Fingerprint = Mapping[str, str]
"""A digest of each file that decides the base's answers, by its name."""

_CONFIGS = ("config.json", "quantize_config.json", "hf_quant_config.json")


def base_fingerprint(base: "BaseCheckpoint") -> str:
    """A digest of the base's sizes and of signs in its embedding, which survives quantization."""
    spec = base.spec
    sizes = spec.vocab_size, spec.hidden_size, *spec.fingerprint_sizes, len(spec.layers)
    return _digest(repr(sizes).encode() + _signs(_embedding_rows(base, 256)))


def rounded_fingerprints(base: "BaseCheckpoint") -> list[str]:
    """Digests of the final norm and some embedding rows, rounded to each 16-bit type."""
    norm = base.weight(base.site_map.final_norm)
    values = torch.cat([norm.float(), _embedding_rows(base, 16).float().flatten()])
    return [
        _digest(values.to(dtype).float().numpy().tobytes())
        for dtype in (torch.float16, torch.bfloat16)
    ]


def layers_fingerprint(base: "BaseCheckpoint") -> str | None:
    """A digest of the weights' signs in a sample of the linear modules.

    Converting to a 16-bit type keeps the signs. Quantizing moves weights further than a merged
    fine-tune does, so a quantized base has no such digest.
    """
    if base.is_quantized:
        return None
    linear = [module for module in base.site_map.modules.values() if module.kind == "linear"]
    # The sample is by position. Within a layer, experts' modules come after all the others.
    linear.sort(key=lambda m: (m.sites[0].layer or 0, -1 if m.expert is None else m.expert))
    sample = *linear[:8], *linear[8:-8][:: len(linear) // 16 + 1], *linear[-8:]
    return _digest(b"".join(_signs(base.weight(module)[:8]) for module in sample))


def fingerprint_files(base: "BaseCheckpoint") -> Fingerprint:
    """The digests of the base's files. From now on, `base` refuses to read a file that changes."""
    digests = dict(base.checkpoint.digests)
    for name in (*_CONFIGS, *TEXT_FILES, *TOOL_TEMPLATE_FILES):
        path = base.folder / name
        try:
            if path.is_file():
                digests[name] = hashlib.sha256(path.read_bytes()).hexdigest()
        except OSError as cause:
            raise ModelError(
                f"The model's file {path} cannot be read: {cause.strerror}."
            ) from cause
    return digests


def require_fingerprint(base: "BaseCheckpoint", wanted: Fingerprint) -> None:
    """Raise ModelError unless `base` is the one that the server started with."""
    found = fingerprint_files(base)
    changed = sorted({name for name, _ in found.items() ^ wanted.items()})
    if changed:
        more = f" and {len(changed) - 1} more" if len(changed) > 1 else ""
        raise ModelError(
            f"{base.folder} on {socket.gethostname()} holds another base model than the server "
            f"started with: its fingerprint differs in {changed[0]}{more}. Put the first files "
            "back, or give every node the new ones and start the server again."
        )


def _embedding_rows(base: "BaseCheckpoint", count: int) -> Tensor:
    """About `count` evenly spaced rows of the base's embedding."""
    return base.weight(base.site_map.embedding)[:: max(1, base.spec.vocab_size // count)]


def _signs(values: Tensor) -> bytes:
    return values.signbit().numpy().tobytes()


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
