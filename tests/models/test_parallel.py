"""The ranks' shards cover the model."""

import pytest
import tiny
import torch

from lorafleet.models.families.table import read_spec
from lorafleet.models.parallel import Parallelism
from lorafleet.models.sites import SiteMap

HEADS = {"hidden_size": 72, "num_attention_heads": 6, "num_key_value_heads": 3}


@pytest.mark.parametrize("tensor", range(1, 7))
def test_each_weight_is_held_once_except_keys_and_values_that_ranks_share(tensor):
    spec = read_spec(tiny.SIZES | HEADS | {"model_type": "llama"})
    for site in SiteMap(spec).sites.values():
        if site.spec.kind == "norm":
            continue
        holders = torch.zeros(site.spec.shape)
        for shard in Parallelism(tensor, 2).shards(spec):
            if shard.holds(site):
                assert holders[shard.cut(site)].numel()
                holders[shard.cut(site)] += 1
        if site.spec.role in ("k", "v") and tensor > 3:
            assert (holders.min(), holders.max()) == (2 if tensor == 6 else 1, 2)
        else:
            assert (holders.min(), holders.max()) == (1, 1)
