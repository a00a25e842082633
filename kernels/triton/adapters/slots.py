"""Adapters on the device, and the fixed table through which kernels find them.

- Adapters and their whole tables lie in one `Arena`, and may move whenever a slot is filled. So
  kernels must find them through `table`, and nobody may keep an `InstalledAdapter` past its step.
- Moves and changes to `table` are in order with the kernels, so a step that is still queued or
  running is not disturbed.
- Copies from the host run beside the kernels, and in order with each other. A step waits for a
  copy only if it uses that slot, or if adapters had to move.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ...batch import BASE_SLOT, Batch
from ...weights import TableChange
from .. import abi
from ..device import Copy, Device
from ..device_batch import Changes
from ..linear.packing import Matrix
from .arena import Arena
from .packing import PackedAdapter, PackedTable

_Block = int | str
"""The key of a block of the arena: a slot's number, or the digest of a whole table."""

_EMBEDDINGS = 2  # The length of `AdapterWeights.embeddings`.


@dataclass(frozen=True)
class InstalledAdapter:
    """An adapter in a slot: its host copy, and the parts of its head on the device."""

    packed: PackedAdapter
    head: Matrix | None
    head_rows: TableChange


class DeviceSlots:
    """Copies adapters to the device, and keeps `table`, the table of slots in abi.py, current."""

    def __init__(self, device: Device, slots: int, sites: int) -> None:
        self._device = device
        fields = abi.FIELDS.value
        self._no_adapter = torch.zeros(sites, fields, dtype=torch.int64, device=device.place)
        self._rows = np.zeros((_EMBEDDINGS, slots + 1, fields), np.int64)
        self._rows[..., abi.ADAPTER.value] = self._no_adapter.data_ptr()
        self.by_embedding = device.upload(self._rows)
        """The table of slots for each embedding. They differ only in the embedding's fields."""
        self.table = self.by_embedding[0]
        self.residents: dict[int, InstalledAdapter] = {}
        self._arena = Arena[_Block](device.place, self._await_all)
        self._tables: dict[str, Matrix] = {}
        """The whole embeddings and heads on the device, by digest. Adapters share them."""
        self._copies: dict[int, Copy] = {}
        self._last_copy = Copy()
        self.is_reserved = False

    def reserve(self, size: int) -> None:
        """Allocate the arena and all that copies need, before any slot is filled."""
        assert not self.residents
        self._arena.resize(size)
        self._device.copy_aside([])  # The first copy pins memory, which no step may wait for.
        self.is_reserved = True

    def empty(self, slot: int) -> None:
        """Drop the slot's adapter, if it has one."""
        held = self.residents.pop(slot, None)
        if held is None:
            return
        self._copies.pop(slot, None)
        self._arena.free(slot)
        for digest in held.packed.tables:
            if not any(digest in other.packed.tables for other in self.residents.values()):
                self._arena.free(digest)
                del self._tables[digest]
        for which in range(_EMBEDDINGS):
            self._set_row(which, slot, {abi.ADAPTER.value: self._no_adapter.data_ptr()})
        self._device.upload(self._rows, self.by_embedding)

    def fill(self, slot: int, packed: PackedAdapter) -> None:
        """Start copying an adapter into an empty slot."""
        arena = self._arena
        new = {digest: host for digest, host in packed.tables.items() if digest not in self._tables}
        moved = set(arena.allocate(slot, packed.nbytes))
        for digest, host in new.items():
            moved.update(arena.allocate(digest, host.codes.nbytes))

        self._tables |= new
        for digest in self._tables.keys() & (moved | new.keys()):
            self._tables[digest] = _placed(self._tables[digest], arena[digest])
        for other, held in list(self.residents.items() if moved else ()):
            if not moved.isdisjoint([other, *held.packed.tables]):
                self._locate(other, held.packed)
        self._locate(slot, packed)
        self._device.upload(self._rows, self.by_embedding)

        directory = packed.directory.whole()
        pairs = [
            (arena[slot][: len(directory)], directory),
            (self._values(slot, packed), packed.values),
            *((_bytes(self._tables[digest]), _bytes(host)) for digest, host in new.items()),
        ]
        self._copies[slot] = self._last_copy = self._device.copy_aside(pairs)

    def _values(self, slot: int, packed: PackedAdapter) -> Tensor:
        return self._arena[slot][packed.directory.nbytes : packed.nbytes]

    def _locate(self, slot: int, packed: PackedAdapter) -> None:
        """Note where an adapter's parts lie now, in `residents` and in the slot's row."""
        values = self._values(slot, packed)
        head_rows = TableChange(None, *(span.of(values) for span in packed.head_rows))
        self.residents[slot] = InstalledAdapter(packed, self._on_device(packed.head), head_rows)
        start = self._arena[slot].data_ptr()
        values_start = start + packed.directory.nbytes
        for which, (ids, rows) in enumerate(packed.embedding_rows):
            embedding = self._on_device(packed.embeddings[which])
            row = {
                abi.ADAPTER.value: start,
                abi.TABLE.value: embedding.codes.data_ptr() if embedding else 0,
                abi.TABLE_HEIGHT.value: embedding.outputs if embedding else 0,
                abi.ROW_IDS.value: values_start + ids.start,
                abi.ROW_VALUES.value: values_start + rows.start,
                abi.ROW_COUNT.value: ids.shape[0],
            }
            self._set_row(which, slot, row)

    def _on_device(self, table: PackedTable | None) -> Matrix | None:
        return self._tables[table.digest] if table else None

    def _set_row(self, which: int, slot: int, fields: dict[int, int]) -> None:
        """Write the slot's row in the host's copy of one table. Other fields are zero."""
        row = [fields.get(index, 0) for index in range(abi.FIELDS.value)]
        self._rows[which, slot - BASE_SLOT] = row

    def is_filling(self, slot: int) -> bool:
        return slot in self._copies and not self._copies[slot].done()

    def use(self, batch: Batch) -> Changes:
        """Make later kernels wait until the batch's adapters are copied to the device.

        Returns what those adapters change.
        """
        used = {segment.slot for segment in batch.segments} & self.residents.keys()
        for slot in used & self._copies.keys():
            self._copies.pop(slot).precede()
        sites = lora_rank = whole_sites = 0
        for slot in used:
            packed = self.residents[slot].packed
            sites, lora_rank = sites | packed.sites, max(lora_rank, packed.lora_rank)
            whole_sites |= packed.whole_sites
        return Changes(sites, lora_rank, whole_sites)

    def _await_all(self) -> None:
        """Make later kernels wait for every copy, even one into a slot that is empty again."""
        self._last_copy.precede()

    def close(self) -> None:
        self._await_all()
        self.residents.clear()
        self._tables.clear()
        self._arena = Arena(self._device.place, self._await_all)


def _bytes(table: Matrix) -> Tensor:
    return table.codes.view(-1).view(torch.uint8)


def _placed(table: Matrix, block: Tensor) -> Matrix:
    """The same table, with its values in `block`."""
    codes = table.codes
    return replace(table, codes=block[: codes.nbytes].view(codes.dtype).view(codes.shape))
