"""A base model on disk: its spec, its modules, and their weights on demand."""

import hashlib
import logging
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from .checkpoint import Checkpoint
from .errors import ModelError
from .families import read_spec
from .layout import Layout, Module
from .textfiles import read_json

logger = logging.getLogger(__name__)

_DENSE_TYPES = ("F64", "F32", "F16", "BF16")


class Base:
    """Opening one reads only its config and headers, and finds whatever would stop it loading."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.config = read_json(folder / "config.json", ModelError)
        if quantization := self.config.get("quantization_config"):
            raise ModelError(
                f"Checkpoints quantized with {quantization.get('quant_method')} are not read. "
                "Serve the dense model with --quantization int4 or int8."
            )
        self.spec = read_spec(self.config)
        self.layout = Layout(self.spec)
        self._checkpoint = Checkpoint(folder, self.layout.canonical)
        self.tied = self._tie_tables()
        """Whether the head is the embedding."""
        for module in self.layout.modules.values():
            self._expect(f"{module.name}.weight", module.shape)
            if module.has_bias:
                self._expect(f"{module.name}.bias", module.shape[:1])

    def _tie_tables(self) -> bool:
        if not self.spec.tied:
            return False
        entries = self._checkpoint.entries
        names = [f"{module.name}.weight" for module in (self.layout.embedding, self.layout.head)]
        saved = [name for name in names if name in entries]
        if len(saved) == 2 and changed_rows(*map(self._checkpoint.read, saved)).any():
            logger.warning(
                "The config ties %s to %s, but their saved values differ. "
                "Like transformers, lorafleet uses both as they are.",
                *reversed(names),
            )
            return False
        if saved:
            entries.update(dict.fromkeys(names, entries[saved[0]]))
        return True

    def _expect(self, name: str, shape: tuple[int, ...]) -> None:
        entry = self._checkpoint.entries.get(name)
        if entry is None:
            raise ModelError(f"The checkpoint lacks {name}, which its config.json calls for.")
        if entry.shape != shape:
            raise ModelError(
                f"{name} has the shape {list(entry.shape)}, but config.json implies {list(shape)}."
            )
        if entry.dtype not in _DENSE_TYPES:
            raise ModelError(f"{name} has the type {entry.dtype}, which is not read.")

    def weight(self, module: Module) -> Tensor:
        return self._checkpoint.read(f"{module.name}.weight")

    def is_wide(self, module: Module) -> bool:
        """Whether its weight is saved in more than 16 bits."""
        return self._checkpoint.entries[f"{module.name}.weight"].dtype in ("F64", "F32")

    def bias(self, module: Module) -> Tensor | None:
        return self._checkpoint.read(f"{module.name}.bias").float() if module.has_bias else None

    @cached_property
    def fingerprint(self) -> str:
        """Tells bases apart, by their shapes and by weights that quantizers leave alone.

        Registries store it, so a change here needs a migration.
        """
        spec = self.spec
        sizes = spec.vocab_size, spec.hidden_size, spec.mlp_size, spec.heads, len(spec.layers)
        norm = self.weight(self.layout.modules[spec.names["norm"]])
        rows = self.weight(self.layout.embedding)[:: max(1, spec.vocab_size // 16)]
        digest = hashlib.sha256(repr(sizes).encode())
        for sample in (norm, rows):
            digest.update(sample.half().contiguous().numpy().tobytes())
        return digest.hexdigest()[:16]


def changed_rows(table: Tensor, original: Tensor) -> Tensor:
    """Which of `table`'s rows differ in value from `original`'s, or lie past its end."""
    changed = torch.ones(len(table), dtype=torch.bool)
    if table.shape[1:] == original.shape[1:]:
        shared = min(len(table), len(original))
        for start in range(0, shared, 1024):  # Comparing across types copies both sides.
            rows = slice(start, min(start + 1024, shared))
            changed[rows] = (table[rows] != original[rows]).any(1)
    return changed
