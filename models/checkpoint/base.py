"""A base model on disk: its spec, its modules, and their weights on demand."""

import hashlib
import logging
from collections import Counter
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from ...kernels.weights import Weight, floats
from ..errors import ModelError
from ..families import read_spec
from ..media.modality import Modality
from ..quantized.formats import recognise
from ..quantized.stored import Stored
from ..sites import Module, SiteMap, network_modules
from ..spec import TowerSpec
from .files import Checkpoint
from .tensorfile import Entry
from .textfiles import read_json

logger = logging.getLogger(__name__)

_ROWS = 256  # Of a large weight, only so many exist in float32 at a time.
_DENSE_TYPES = ("F64", "F32", "F16", "BF16")


class Architecture:
    """All of a base that its configs tell, so that it can be refused without its weights."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.config = read_json(folder / "config.json", ModelError)
        self._format = recognise(folder, self.config)
        self.spec = read_spec(self.config)
        self.layout = SiteMap(self.spec)
        self.medium = _open_medium(self.spec.tower, folder) if self.spec.tower else None
        with torch.device("meta"):
            modules = network_modules(self.medium.network()) if self.medium else ()
        self.tower = {module.name: module for module in modules}
        """The modules of the tower and the projector."""

    @property
    def is_quantized(self) -> bool:
        return self._format is not None


class BaseCheckpoint(Architecture):
    """A base with its weights. Opening one reads their headers, and checks every dense shape."""

    def __init__(self, folder: Path, checkpoint: Checkpoint | None = None) -> None:
        """By default, the checkpoint is the one in `folder`."""
        super().__init__(folder)
        self.checkpoint = checkpoint or Checkpoint(folder, self.layout.canonical)
        self._orders: dict[str, Tensor | None] = {}
        self.tied = self._tie_tables()
        """Whether the head is the embedding."""
        for module in (*self.layout.modules.values(), *self.tower.values()):
            if not self._quantized(module):
                self._expect(f"{module.name}.weight", module.shape)
            if module.has_bias:
                self._expect(f"{module.name}.bias", module.shape[:1])

    def _quantized(self, module: Module) -> Stored | None:
        if self._format is None or len(module.shape) != 2:
            return None
        stored = Stored(self.checkpoint, module.name, *module.shape)
        return stored if self._format.holds(stored) else None

    def _tie_tables(self) -> bool:
        """Also names the saved table's tensors under the other table's name."""
        entries, tables = self.checkpoint.entries, (self.layout.embedding, self.layout.head)
        saved = [
            each for each in tables if f"{each.name}.weight" in entries or self._quantized(each)
        ]
        if not (self.spec.tied and saved):
            return False
        if len(saved) == 2 and changed_rows(*map(self.stored, saved)).any():
            logger.warning(
                "The config ties %s to %s, but their saved values differ. "
                "Like transformers, lorafleet uses both as they are.",
                *(f"{each.name}.weight" for each in reversed(tables)),
            )
            return False
        for name, entry in self._tensors(saved[0]).items():
            entries.update({each.name + name.removeprefix(saved[0].name): entry for each in tables})
        return True

    def _tensors(self, module: Module) -> dict[str, Entry]:
        entries = self.checkpoint.entries.items()
        return {name: entry for name, entry in entries if name.startswith(f"{module.name}.")}

    def _expect(self, name: str, shape: tuple[int, ...]) -> None:
        entry = self.checkpoint.entries.get(name)
        if entry is None:
            raise ModelError(f"The checkpoint lacks {name}, which its config.json calls for.")
        if entry.shape != shape:
            raise ModelError(
                f"{name} has the shape {list(entry.shape)}, but config.json implies {list(shape)}."
            )
        if entry.dtype not in _DENSE_TYPES:
            raise ModelError(f"{name} has the type {entry.dtype}, which is not read.")

    def stored(self, module: Module) -> Weight:
        """The weight as the checkpoint has it, dense or quantized."""
        if self._format and (stored := self._quantized(module)):
            return self._format.read(stored)
        return self.checkpoint.read(f"{module.name}.weight")

    def weight(self, module: Module) -> Tensor:
        """The weight's values."""
        stored = self.stored(module)
        if isinstance(stored, Tensor):
            return stored
        values = torch.empty(stored.shape)
        for start in range(0, len(values), _ROWS):
            values[start : start + _ROWS] = stored.decode(slice(start, start + _ROWS))
        return values

    def input_order(self, module: Module) -> Tensor | None:
        """Under act-order, the module's inputs sorted by their quantization group."""
        if module.name not in self._orders:
            stored = self._quantized(module)
            self._orders[module.name] = stored.input_order() if stored else None
        return self._orders[module.name]

    def stored_bytes(self, module: Module) -> int:
        return self._sizes[module.name]

    @cached_property
    def _sizes(self) -> Counter[str]:
        sizes = Counter[str]()
        for name, entry in self.checkpoint.entries.items():
            module = name.rpartition(".weight.")[0] or name.rpartition(".")[0]
            sizes[module] += entry.nbytes
        return sizes

    def bias(self, module: Module) -> Tensor | None:
        return self.checkpoint.read(f"{module.name}.bias").float() if module.has_bias else None

    @cached_property
    def fingerprint(self) -> str:
        """Tells bases apart by their shapes and by signs in the embedding, which rounding keeps.

        Stores and registries hold it and the next, so a change here needs a migration.
        """
        spec = self.spec
        sizes = spec.vocab_size, spec.hidden_size, spec.mlp_size, spec.heads, len(spec.layers)
        signs = self._embedding_rows(256).signbit().numpy().tobytes()
        return hashlib.sha256(repr(sizes).encode() + signs).hexdigest()[:16]

    def rounded_fingerprints(self) -> list[str]:
        """Of values that quantizers leave alone, in each 16-bit type that they may save them in."""
        norm = self.weight(self.layout.modules[self.spec.names["norm"]])
        values = torch.cat([norm.float(), self._embedding_rows(16).float().flatten()])
        rounded = (values.to(dtype).float().numpy() for dtype in (torch.float16, torch.bfloat16))
        return [hashlib.sha256(each.tobytes()).hexdigest()[:16] for each in rounded]

    def layers_fingerprint(self) -> str | None:
        """Tells a dense base from one with a fine-tune merged in, which `fingerprint` cannot.

        Quantizing moves weights further than such a merge does, so a quantized base has none.
        """
        if self.is_quantized:
            return None
        digest = hashlib.sha256()
        linear = [each for each in self.layout.modules.values() if each.kind == "linear"]
        for module in (*linear[:8], *linear[8:-8][:: len(linear) // 16 + 1], *linear[-8:]):
            # A model saved again in another 16-bit type keeps its signs.
            digest.update(self.weight(module)[:8].signbit().numpy().tobytes())
        return digest.hexdigest()[:16]

    def _embedding_rows(self, count: int) -> Tensor:
        return self.weight(self.layout.embedding)[:: max(1, self.spec.vocab_size // count)]


def _open_medium(spec: TowerSpec, folder: Path) -> Modality:
    from ..media.audio import Audio  # A text model needs none of their libraries.
    from ..media.vision import Vision

    return (Vision if spec.kind == "image" else Audio).for_base(spec, folder)


def changed_rows(table: Weight, original: Weight) -> Tensor:
    """Which of `table`'s rows differ in value from `original`'s, or lie past its end."""
    changed = torch.ones(table.shape[0], dtype=torch.bool)
    if table.shape[1:] == original.shape[1:]:
        shared = min(table.shape[0], original.shape[0])
        for start in range(0, shared, _ROWS):
            rows = slice(start, min(start + _ROWS, shared))
            changed[rows] = (floats(table, rows) != floats(original, rows)).any(1)
    return changed
