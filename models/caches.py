"""Allocates the memory that the layers of one rank ask for with their `Block.state`."""

import torch
from torch import Tensor

from ..kernels.interface import AnyBackend, Attention, Cache, PagedCache, StateCache
from .kv_groups import KvGroups
from .layers.state import PagedKv, Recurrent, SharedKv
from .parallel import Shard


def state_bytes(shard: Shard) -> int:
    """The size of one sequence's recurrent state, over all layers of a rank."""
    return sum(4 * state.size for state in shard.states().values() if isinstance(state, Recurrent))


def allocate_caches(
    ops: AnyBackend, groups: KvGroups, shard: Shard, block_tables: Tensor, pages: int, states: int
) -> dict[int, Cache]:
    """Allocate KV pages and recurrent states, and return the cache of each layer that has one."""
    layout = groups.layout(shard, ops.page_bytes)
    columns: dict[int, tuple[Attention, Tensor]] = {}
    caches: dict[int, Cache] = {}
    for layer, state in shard.states().items():
        match state:
            case PagedKv(attention):
                group, (column, offset) = groups.of_layer[layer], layout.places[layer]
                if column not in columns:
                    memory = ops.new_cache(attention, pages * layout.strides[group])
                    columns[column] = attention, memory
                shape, memory = columns[column]
                if offset or _page_shape(shape) != _page_shape(attention):
                    memory = _viewed_like(ops.new_cache(attention, 1), memory, offset)
                caches[layer] = PagedCache(memory, block_tables[group].view(-1))
            case SharedKv(source):
                caches[layer] = caches[source]
            case Recurrent(size):
                caches[layer] = StateCache(ops.new_states(size, states), block_tables[-1].view(-1))
    return caches


def _page_shape(attention: Attention) -> tuple[int, int]:
    return attention.kv_heads, attention.head_size


def _viewed_like(page: Tensor, column: Tensor, offset: int) -> Tensor:
    """View a column, from `offset` bytes on, as a run of pages that are laid out like `page`."""
    return column.view(-1).view(torch.uint8)[offset:].view(page.dtype).view(-1, *page.shape[1:])
