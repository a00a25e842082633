"""Works out the starting pairs of PiSSA and OLoRA from the base, when an adapter is registered."""

import threading
from collections.abc import Iterable

from torch import Tensor

from ...checkpoint.base import BaseCheckpoint
from ...errors import AdapterError
from ...limits import LIMITS
from ..methods.pissa import Pair, Start
from .decompose import leading_columns, principal_components

_DECOMPOSITIONS = {"pissa": principal_components, "olora": leading_columns}


class StartingPairs:
    """The starting pairs of one base. The latest are kept, since other adapters need the same."""

    def __init__(self, base: BaseCheckpoint) -> None:
        self._base = base
        self._kept: dict[str, Pair] = {}
        """The pairs by their keys, the least recently used first."""
        self._bytes = 0
        self._lock = threading.Lock()

    def find(self, start: Start, earlier: Pair | None = None) -> Pair:
        """A starting pair, which may take seconds to work out.

        That time is saved if a kept pair, or the `earlier` one, has at least the rank.
        """
        with self._lock:
            known = (self._kept.get(start.key), earlier)
            pair = next((pair for pair in known if pair and len(pair.a) >= start.rank), None)
            if pair is None:
                pair = _DECOMPOSITIONS[start.init](self._base.weight(start.module), start.rank)
            self._keep(start.key, pair)
        return Pair(pair.a[: start.rank], pair.b[:, : start.rank])

    def _keep(self, key: str, pair: Pair) -> None:
        if key in self._kept:
            self._drop(key)
        self._kept[key] = pair
        self._bytes += pair.a.nbytes + pair.b.nbytes
        while self._bytes > LIMITS.adapter.starting_pair_bytes:
            self._drop(next(iter(self._kept)))

    def _drop(self, key: str) -> None:
        a, b = self._kept.pop(key)
        self._bytes -= a.nbytes + b.nbytes


def refuse_quantized(starts: Iterable[Start], base: BaseCheckpoint) -> None:
    """Refuse starting pairs of weights that the checkpoint holds only quantized.

    PEFT fails on most of those. Otherwise it quantizes what remains again, which no pair can mimic.
    """
    for start in starts:
        if base.is_quantized and not isinstance(base.stored(start.module), Tensor):
            raise AdapterError(
                f'Its init_lora_weights is "{start.init}", so it needs the exact weight of '
                f"{start.module.name}, and this checkpoint is quantized. Serve the unquantized "
                "checkpoint, with --quantization if memory is short. Or convert the adapter with "
                "PEFT's save_pretrained(path_initial_model_for_weight_conversion=...)."
            )
