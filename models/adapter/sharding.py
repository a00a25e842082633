"""Shards an adapter among a replica's ranks.

An adapter is cut in the same way as the base, so LoRA needs no collective of its own.
"""

from collections.abc import Sequence
from dataclasses import replace

from ...kernels.weights import (
    EVERY,
    AdapterWeights,
    AnyUpdate,
    Index,
    StackedUpdate,
    Table,
    TableChange,
    stack_updates,
)
from ..checkpoint.base import BaseCheckpoint
from ..checkpoint.load import site_cut
from ..parallel import Shard
from ..sites import Site


def shard_adapter(weights: AdapterWeights, base: BaseCheckpoint, shard: Shard) -> AdapterWeights:
    """The part of `weights` that goes with the shard's part of the base."""
    if shard.sizes.ranks == 1:
        return weights
    # This is empty if the adapter's shrunken vocabulary ends before this rank's part begins.
    ids = range(shard.ids.start, min(shard.ids.stop, weights.vocab_size))
    updates, expert_updates = {}, {}
    for site in base.site_map.sites.values():
        if not shard.holds(site) or (site.spec.kind in ("embedding", "head") and not ids):
            continue
        update = weights.updates.get(site.number)
        if update:
            outputs, inputs = site_cut(base, shard, site)
            if site.spec.kind == "embedding":  # As a linear layer, its inputs are the vocabulary.
                outputs, inputs = inputs, outputs
            updates[site.number] = _cut(update, outputs, inputs, shard.adds_bias(site))
        stacks = weights.expert_updates.get(site.number)
        if stacks:
            expert_updates[site.number] = _cut_stacks(stacks, site, base, shard)
    # Virtual tokens have rows beyond the vocabulary.
    embedding = _cut_table(weights.embedding, shard.ids) if shard.is_first else TableChange()
    head = _cut_table(weights.head, ids) if shard.is_last else TableChange()
    layer_embedding = _cut_table(weights.layer_embedding, ids) if shard.is_first else TableChange()
    return AdapterWeights(updates, len(ids), embedding, head, expert_updates, layer_embedding)


def _cut_stacks(
    stacks: Sequence[StackedUpdate], site: Site, base: BaseCheckpoint, shard: Shard
) -> tuple[StackedUpdate, ...]:
    cuts = [site_cut(base, shard, site, expert) for expert in range(len(site.modules))]
    adds_bias = shard.adds_bias(site)
    if all(isinstance(index, slice) for cut in cuts for index in cut):
        return tuple(_cut(stack, *cuts[0], adds_bias) for stack in stacks)
    # Under act-order, the channels that a rank holds differ from expert to expert.
    updates = (pair for stack in stacks for pair in stack.unstack())
    return stack_updates({e: _cut(update, *cuts[e], adds_bias) for e, update in updates})


def _cut(update: AnyUpdate, outputs: Index, inputs: Index, keep_bias: bool) -> AnyUpdate:
    a, b, gain, bias = update.a, update.b, update.gain, update.bias
    return replace(
        update,
        a=None if a is None else a[..., inputs],
        b=None if b is None else b[..., outputs, EVERY],
        gain=None if gain is None else gain[..., outputs],
        bias=bias[..., outputs] if keep_bias and bias is not None else None,
        whole=None if update.whole is None else update.whole[..., outputs, EVERY][..., inputs],
    )


def _cut_table(change: TableChange, ids: range) -> TableChange:
    whole = None
    if change.whole and len(values := change.whole.values[ids.start : ids.stop]):
        whole = Table(change.whole.digest, values)
    held = (change.row_ids >= ids.start) & (change.row_ids < ids.stop)
    return TableChange(
        whole, change.row_ids[held] - ids.start, change.rows[held], change.row_bias[held]
    )
