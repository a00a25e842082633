from collections import Counter

import pytest
import transformers as hf

from lorafleet.models.families.table import read_spec
from lorafleet.models.kv_groups import KvGroups
from lorafleet.models.parallel import Parallelism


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
