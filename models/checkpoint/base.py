"""A base model on disk: its spec, its modules, and their weights on demand."""

import logging
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor

from ...kernels.weights import EVERY, Index, Weight, floats
from ..errors import ModelError
from ..families.table import read_spec
from ..media.modality import Modality
from ..quantized.bnb import BitsAndBytes
from ..quantized.formats import recognise
from ..quantized.stored import Stored
from ..sites import Module, SiteMap, tower_modules, within
from ..spec import TowerSpec
from .files import Checkpoint
from .fingerprint import base_fingerprint, layers_fingerprint, rounded_fingerprints
from .fused import Place, unfuse
from .textfiles import read_json

logger = logging.getLogger(__name__)

_ROWS = 256  # How many rows of a large weight exist in float32 at a time.
_DENSE_TYPES = ("F64", "F32", "F16", "BF16")


class Architecture:
    """A base model's structure, read from its config files alone.

    An unsupported base can thus be refused before its weights are downloaded.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.config = read_json(folder / "config.json", ModelError)
        self._format = recognise(folder, self.config)
        self.spec = read_spec(self.config)
        self.site_map = SiteMap(self.spec)
        self.modality: Modality | None = None
        """How the base reads images or audio, or None if it reads only text."""
        self.tower: dict[str, Module] = {}
        """The modules of the tower and the projector, by name."""
        if self.spec.tower:
            with self._tower_or_text():
                self.modality = _open_modality(self.spec.tower, folder)
                self.tower = _tower_modules(self.modality)

    @contextmanager
    def _tower_or_text(self) -> Iterator[None]:
        """Drop an optional tower if the block raises ModelError, so that text is still served."""
        try:
            yield
        except ModelError as error:
            if not (self.spec.tower and self.spec.tower.optional):
                raise
            logger.warning("Only text is served, and no images. %s", error)
            self.spec, self.modality, self.tower = replace(self.spec, tower=None), None, {}

    @property
    def is_quantized(self) -> bool:
        return self._format is not None


class BaseCheckpoint(Architecture):
    """A base model with its weight files.

    Opening it reads the files' headers, and checks the shape of every dense weight.
    """

    def __init__(self, folder: Path, checkpoint: Checkpoint | None = None) -> None:
        """Open the weights in `folder`, unless `checkpoint` gives them."""
        super().__init__(folder)
        self.checkpoint = checkpoint or Checkpoint(folder, self.site_map.canonical)
        self._orders: dict[str, Tensor | None] = {}
        self._places = unfuse(self.checkpoint.entries, self.site_map)
        self._means: dict[str, Tensor] = {}
        self.tied = self._tie_tables()
        """Whether the head shares the embedding's weight."""
        self._expect_modules(self.site_map.modules.values())
        with self._tower_or_text():
            self._expect_modules(self.tower.values())

    def _expect_modules(self, modules: Iterable[Module]) -> None:
        for module in modules:
            holder = self._place(module).holder
            if not self._quantized(holder):
                self._expect(holder.weight_name, holder.shape)
            if holder.has_bias:
                self._expect(f"{holder.name}.bias", holder.shape[:1])

    def _quantized(self, module: Module) -> Stored | None:
        """The module's quantized tensors, or None if it is saved dense."""
        if self._format is None or len(module.shape) != 2:
            return None
        outputs, inputs = module.shape
        stored = Stored(self.checkpoint, module.name, outputs, inputs, EVERY, EVERY)
        return stored if self._format.holds(stored) else None

    def is_bitsandbytes(self, module: Module) -> bool:
        """Whether the module's weight is saved in a format of bitsandbytes."""
        return isinstance(self._format, BitsAndBytes) and self._quantized(module) is not None

    def _place(self, module: Module) -> Place:
        return self._places.get(module.name) or Place(module)

    def _is_saved(self, module: Module) -> bool:
        return module.weight_name in self.checkpoint.entries or bool(self._quantized(module))

    def _tie_tables(self) -> bool:
        """Decide whether head and embedding are tied. If so, list the tensors under both names."""
        embedding, head = self.site_map.embedding, self.site_map.head
        saved = [table for table in (embedding, head) if self._is_saved(table)]
        if not (self.spec.tied and saved):
            return False
        if len(saved) == 2 and changed_rows(self.stored(embedding), self.stored(head)).any():
            logger.warning(
                "The config ties %s to %s, but their saved values differ. "
                "Like transformers, lorafleet uses both as they are.",
                head.weight_name,
                embedding.weight_name,
            )
            return False
        entries, prefix = self.checkpoint.entries, f"{saved[0].name}."
        for name in [name for name in entries if name.startswith(prefix)]:
            for table in (embedding, head):
                entries[f"{table.name}.{name.removeprefix(prefix)}"] = entries[name]
        return True

    def _expect(self, name: str, shape: tuple[int, ...]) -> None:
        """Raise ModelError unless the checkpoint has a dense tensor of this name and shape."""
        entry = self.checkpoint.entries.get(name)
        if entry is None:
            raise ModelError(f"The checkpoint lacks {name}, which its config.json calls for.")
        if entry.shape != shape:
            raise ModelError(
                f"{name} has the shape {list(entry.shape)}, but config.json implies {list(shape)}."
            )
        if entry.dtype not in _DENSE_TYPES:
            raise ModelError(f"{name} has the type {entry.dtype}, which is not read.")

    def stored(self, module: Module, outputs: Index = EVERY, inputs: Index = EVERY) -> Weight:
        """The weight as the checkpoint has it, dense or quantized, or only a part of a matrix."""
        module, rows = self._place(module)
        if rows is not EVERY:
            outputs = within(rows, outputs, module.shape[0])
        stored = self._quantized(module)
        if self._format and stored:
            return self._format.read(replace(stored, rows=outputs, columns=inputs))
        values = self.checkpoint.read(module.weight_name)
        if module.shape:  # A tower may have single numbers.
            values = values[outputs]
        values = values if inputs is EVERY else values[:, inputs]
        if self.checkpoint.entries[module.weight_name].transposed:
            # Rounding is slow on columns, and torch transposes quickly only what has no gaps.
            return values.T.contiguous().T.contiguous()
        return values

    def weight(self, module: Module) -> Tensor:
        """The weight as plain floats, decoded if it is quantized."""
        stored = self.stored(module)
        if isinstance(stored, Tensor):
            return stored
        values = torch.empty(stored.shape)
        for start in range(0, len(values), _ROWS):
            values[start : start + _ROWS] = stored.decode(slice(start, start + _ROWS))
        return values

    def mean_row(self, module: Module) -> Tensor:
        """The mean of a table's rows, in float32."""
        if module.name not in self._means:
            table, rows = self.stored(module), module.shape[0]
            total = torch.zeros(module.shape[1], dtype=torch.float64)
            for start in range(0, rows, _ROWS):
                total += floats(table, slice(start, start + _ROWS)).sum(0)
            self._means[module.name] = (total / rows).float()
        return self._means[module.name]

    def input_order(self, module: Module) -> Tensor | None:
        """The module's inputs sorted by quantization group, or None unless it uses act-order."""
        if module.name not in self._orders:
            stored = self._quantized(module)
            self._orders[module.name] = stored.input_order() if stored else None
        return self._orders[module.name]

    def stored_bytes(self, module: Module) -> int:
        """The size of all of the module's tensors in the files."""
        holder = self._place(module).holder
        return self._sizes[holder.name] * math.prod(module.shape) // math.prod(holder.shape)

    @cached_property
    def _sizes(self) -> Counter[str]:
        sizes = Counter[str]()
        for name, entry in self.checkpoint.entries.items():
            # bitsandbytes keeps its scales under `weight.`, and a bare parameter has no suffix.
            module = name.rpartition(".weight.")[0] or name.rpartition(".")[0]
            is_bare = name in self.site_map.modules or name in self.tower
            sizes[name if is_bare else module] += entry.nbytes
        return sizes

    def bias(self, module: Module) -> Tensor | None:
        holder, rows = self._place(module)
        return (
            self.checkpoint.read(f"{holder.name}.bias")[rows].float() if holder.has_bias else None
        )

    @cached_property
    def fingerprint(self) -> str:
        """The stored fingerprint that tells this base from others. See `fingerprint.py`."""
        return base_fingerprint(self)

    def rounded_fingerprints(self) -> list[str]:
        """The stored fingerprints of the final norm and embedding rows. See `fingerprint.py`."""
        return rounded_fingerprints(self)

    def layers_fingerprint(self) -> str | None:
        """The stored fingerprint of the layers' weights, which changes if a fine-tune is merged in.

        A quantized base has none.
        """
        return layers_fingerprint(self)


def _open_modality(spec: TowerSpec, folder: Path) -> Modality:
    if not find_spec("av"):
        raise ModelError(
            "A base that takes images or audio needs PyAV; install av, or build the bundle with "
            "--media."
        )
    # Imported late, since a text-only model needs none of the media libraries.
    from ..media.table import MODALITIES

    return MODALITIES[spec.config.model_type].for_base(spec, folder)


def _tower_modules(modality: Modality) -> dict[str, Module]:
    try:
        with torch.device("meta"):
            network = modality.network()
    except Exception as cause:  # transformers' layers raise errors of their own.
        raise ModelError(f"config.json describes no valid tower: {cause}") from cause
    return {module.name: module for module in tower_modules(network)}


def changed_rows(table: Weight, original: Weight) -> Tensor:
    """Which of `table`'s rows differ in value from `original`'s, or lie past its end."""
    changed = torch.ones(table.shape[0], dtype=torch.bool)
    if table.shape[1:] == original.shape[1:]:
        shared = min(table.shape[0], original.shape[0])
        for start in range(0, shared, _ROWS):
            rows = slice(start, min(start + _ROWS, shared))
            changed[rows] = (floats(table, rows) != floats(original, rows)).any(1)
    return changed
