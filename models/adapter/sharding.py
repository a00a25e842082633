"""One rank's part of an adapter. It is cut as the base is, so LoRA adds no collective."""

from dataclasses import replace

from ...kernels.weights import EVERY, AdapterWeights, Table, TableChange, Update
from ..checkpoint.base import BaseCheckpoint
from ..checkpoint.load import site_cut
from ..parallel import Shard
from ..sites import Place
from .lowrank import select_outputs


def shard_adapter(weights: AdapterWeights, base: BaseCheckpoint, shard: Shard) -> AdapterWeights:
    if shard.sizes.ranks == 1:
        return weights
    ids = range(shard.ids.start, min(shard.ids.stop, weights.vocab_size))
    updates = {
        site.number: _cut_update(weights.updates[site.number], place, base, shard)
        for place, site in base.layout.sites.items()
        # An adapter's shrunken vocabulary may end before this rank's part begins.
        if site.number in weights.updates and shard.holds(place)
        if ids or place.role not in ("embedding", "head")
    }
    embedding = _cut_table(weights.embedding, ids) if shard.is_first else TableChange()
    head = _cut_table(weights.head, ids) if shard.is_last else TableChange()
    return AdapterWeights(updates, len(ids), embedding, head)


def _cut_update(update: Update, place: Place, base: BaseCheckpoint, shard: Shard) -> Update:
    outputs, inputs = site_cut(base, shard, place)
    if place.role == "embedding":  # As a linear layer, its inputs are the vocabulary.
        outputs, inputs = EVERY, outputs
    update = select_outputs(update, outputs)
    a = None if update.a is None else update.a[:, inputs]
    return replace(update, a=a, bias=update.bias if shard.adds_bias(place) else None)


def _cut_table(change: TableChange, ids: range) -> TableChange:
    whole = None
    if change.whole and ids:
        whole = Table(change.whole.digest, change.whole.values[ids.start : ids.stop])
    own = (change.row_ids >= ids.start) & (change.row_ids < ids.stop)
    return TableChange(
        whole, change.row_ids[own] - ids.start, change.rows[own], change.row_bias[own]
    )
