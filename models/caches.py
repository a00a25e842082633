"""Allocates the memory that the layers of one rank ask for with their `Block.state`."""

from torch import Tensor

from ..kernels.interface import AnyBackend, Cache, PagedCache, StateCache
from .kv_groups import KvGroups
from .layers.state import PagedKv, Recurrent, SharedKv
from .parallel import Shard


def allocate_caches(
    ops: AnyBackend, groups: KvGroups, shard: Shard, block_tables: Tensor, pages: int, states: int
) -> dict[int, Cache]:
    """Allocate KV pages and recurrent states, and return the cache of each layer that has one."""
    columns = groups.columns(shard)
    tensors = {column: ops.new_cache(column.shape, pages) for column in set(columns.values())}
    caches: dict[int, Cache] = {}
    for layer, state in shard.states().items():
        match state:
            case PagedKv():
                table = block_tables[groups.of_layer[layer]]
                caches[layer] = PagedCache(tensors[columns[layer]], table.view(-1))
            case SharedKv(source):
                caches[layer] = caches[source]
            case Recurrent(size):
                caches[layer] = StateCache(ops.new_states(size, states), block_tables[-1].view(-1))
    return caches
