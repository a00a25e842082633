from collections import Counter

import pytest
import torch
import transformers as hf
from released import CONFIGS

from lorafleet.kernels.select import Sizes, choose_backend
from lorafleet.models.caches import allocate_caches
from lorafleet.models.families.table import read_spec
from lorafleet.models.kv_groups import KvGroups
from lorafleet.models.layers.state import PagedKv
from lorafleet.models.parallel import Parallelism
from lorafleet.worker.scheduler.kv_cache import most_pages


def spec_of(config):
    return read_spec(config.to_dict())


def page_bytes(attention):
    return 64 * attention.kv_heads * attention.head_size


def gemma3(layers):
    return spec_of(hf.Gemma3TextConfig(num_hidden_layers=layers, sliding_window=1024))


def test_layers_that_are_all_alike_make_one_group():
    assert KvGroups.of(spec_of(hf.LlamaConfig())).windows == (None,)
    assert KvGroups.of(spec_of(hf.MistralConfig())).windows == (4096,)


@pytest.mark.parametrize("layers", [26, 34, 48, 62], ids="{} layers".format)
def test_gemma_3_makes_few_groups_and_wastes_little(layers):
    spec = gemma3(layers)
    groups = KvGroups.of(spec)
    columns = groups.layout(Parallelism().shard(spec, 0), page_bytes).columns
    assert Counter(groups.windows)[None] == 1 and len(groups.windows) <= 7
    assert columns * len(groups.windows) <= 1.1 * layers


@pytest.mark.parametrize("sizes", [(1, 1), (2, 1), (1, 3), (2, 5)], ids=str)
def test_layers_share_a_column_only_if_they_are_in_different_groups(sizes):
    spec = gemma3(26)
    groups = KvGroups.of(spec)
    for shard in Parallelism(*sizes).shards(spec):
        columns = groups.layout(shard, page_bytes).places
        assert len({(groups.of_layer[layer], columns[layer]) for layer in shard.layers}) == len(
            shard.layers
        )
        for layer, state in shard.states().items():
            assert groups.windows[groups.of_layer[layer]] == state.window


GEMMAS = [name for name in CONFIGS if name.startswith("Gemma 4")]


@pytest.mark.parametrize("name", GEMMAS)
@pytest.mark.parametrize("tensor", [1, 2])
@pytest.mark.parametrize("length", [16, 131072])
def test_gemma_4_pays_for_no_shared_layer_and_little_for_its_two_page_sizes(name, tensor, length):
    spec = read_spec(CONFIGS[name])
    groups, shard = KvGroups.of(spec, tensor), Parallelism(tensor).shard(spec, 0)
    held = most_pages(groups.windows, 1, length) * groups.layout(shard, page_bytes).page_bytes
    own = [state for state in shard.states().values() if isinstance(state, PagedKv)]
    needed = sum(most_pages([kv.window], 1, length) * page_bytes(kv.attention) for kv in own)
    assert len(own) == len(spec.layers) - (18 if "E4B" in name else 0)
    assert needed <= held <= 1.32 * needed


@pytest.mark.parametrize("kernels", ["reference", "cpu"])
@pytest.mark.parametrize("sizes", [(1, 1), (3, 2)], ids=str)
def test_no_two_layers_or_pages_of_different_sizes_overlap(kernels, sizes):
    text = CONFIGS["Gemma 4 31B"]["text_config"] | {"head_dim": 24, "global_head_dim": 64}
    spec = read_spec(text | {"num_key_value_heads": 4, "num_global_key_value_heads": 1})
    ops = choose_backend(kernels, "auto", "auto", Sizes(1, 1, 1, 1, 1), may_use_gpu=False)
    groups = KvGroups.of(spec, sizes[0])
    for shard in Parallelism(*sizes).shards(spec):
        layout, pages = groups.layout(shard, ops.page_bytes), len(groups.windows)
        tables = torch.zeros(groups.tables, 1, dtype=torch.int32)
        caches = allocate_caches(ops, groups, shard, tables, pages, 0)
        views = {}
        for layer, state in shard.states().items():  # Each group has the page of its own number.
            group, size = groups.of_layer[layer], ops.page_bytes(state.attention)
            memory = caches[layer].pages.view(-1).view(torch.uint8)
            views[layer] = memory.view(-1, size)[group * layout.strides[group]].fill_(layer)
        assert all((view == layer).all() for layer, view in views.items())
    ops.close()
