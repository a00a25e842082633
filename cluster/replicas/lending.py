"""A base whose weights stay with the replicas, for a gateway that holds none.

A replica describes its checkpoint once: the tensors' names and shapes, and the fingerprints. That
is enough to inspect a plain LoRA. DoRA, biases and whole tables are compared with the base's
values, so the gateway borrows those tensors, one at a time, and keeps none.
"""

import asyncio
import json
import struct
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...models.checkpoint.base import BaseCheckpoint
from ...models.checkpoint.files import Checkpoint
from ...models.checkpoint.tensorfile import Entry, list_entries
from ..errors import Unavailable
from ..settings import Settings
from .calls import is_loss, remote

_PIECE_BYTES = 4 * 2**20  # A replica's answers wait while it sends one.
_PATIENCE_SECONDS = 30.0

ReadPiece = Callable[[str, int], bytes]
"""Gives the bytes of the tensor of that name, from that offset on, or the first of them."""


@dataclass(frozen=True)
class Outline:
    """All that opening a base learns from its weights."""

    commit: str | None
    entries: dict[str, Entry]
    tied: bool
    fingerprint: str
    rounded_fingerprints: list[str]
    layers_fingerprint: str | None

    @staticmethod
    def of(base: BaseCheckpoint, commit: str | None) -> "Outline":
        fingerprints = base.fingerprint, base.rounded_fingerprints(), base.layers_fingerprint()
        return Outline(commit, base.checkpoint.entries, base.tied, *fingerprints)


def read_piece(base: BaseCheckpoint, name: str, start: int) -> bytes:
    """The lender's side of `ReadPiece`."""
    values = base.checkpoint.read(name).reshape(-1).view(torch.uint8)
    return values[start : start + _PIECE_BYTES].numpy().tobytes()


class _BorrowedCheckpoint(Checkpoint):
    def __init__(self, entries: dict[str, Entry], read: ReadPiece) -> None:
        self.entries, self._read_piece = entries, read

    def read(self, name: str) -> Tensor:
        """The tensor, mapped from a file that is gone with it. A table may not fit in memory."""
        entry = self.entries[name]
        fields = {"dtype": entry.dtype, "shape": entry.shape, "data_offsets": (0, entry.nbytes)}
        header = json.dumps({"tensor": fields}).encode()
        header += b" " * (-len(header) % 8)
        with tempfile.NamedTemporaryFile(prefix="lorafleet-") as file:
            file.write(struct.pack("<Q", len(header)) + header)
            received = 0
            while received < entry.nbytes:
                received += file.write(self._read_piece(name, received))
            file.flush()
            return list_entries(Path(file.name))[0].read()


class BorrowedBase(BaseCheckpoint):
    """A base of which `folder` needs to hold only the configs."""

    def __init__(self, folder: Path, outline: Outline, read: ReadPiece) -> None:
        self._outline, self.fingerprint = outline, outline.fingerprint
        super().__init__(folder, _BorrowedCheckpoint(outline.entries, read))

    def _tie_tables(self) -> bool:
        return self._outline.tied

    def rounded_fingerprints(self) -> list[str]:
        return self._outline.rounded_fingerprints

    def layers_fingerprint(self) -> str | None:
        return self._outline.layers_fingerprint


class Lenders:
    """The replicas that run with the gateway's settings. Any other answers None."""

    def __init__(self, handle: Any, settings: Settings) -> None:
        """Make it on the event loop."""
        self._handle, self._settings = handle, settings.for_replicas
        self._loop = asyncio.get_running_loop()

    async def outline(self) -> Outline:
        outline: Outline = await self._ask("outline")
        return outline

    def read_piece(self, name: str, start: int) -> bytes:
        """The borrower's side of `ReadPiece`, for any thread but the event loop's."""
        asking = asyncio.wait_for(self._ask("read_piece", name, start), _PATIENCE_SECONDS)
        try:
            piece: bytes = asyncio.run_coroutine_threadsafe(asking, self._loop).result()
        except TimeoutError:
            raise Unavailable(
                "This adapter is checked against the base's weights, and no replica gives them; "
                "try again once /ready answers 200."
            ) from None
        return piece

    async def _ask(self, name: str, *arguments: object) -> Any:
        """The first answer, however many replicas are lost before it comes."""
        method = self._handle.options(method_name=name)
        while True:
            try:
                answer = await remote(method, self._settings, *arguments, replica="")
                if answer is not None:
                    return answer
            except Exception as error:
                if not is_loss(error):
                    raise
            await asyncio.sleep(0.2)
