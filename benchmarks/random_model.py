"""A base and adapters of any shape, with random weights and no files."""

from functools import cache

import torch

from lorafleet.kernels.weights import AdapterWeights, QuantizedWeight, StackedUpdate, Update
from lorafleet.models.checkpoint.base import BaseCheckpoint
from lorafleet.models.families import read_spec
from lorafleet.models.sites import SiteMap

MISTRAL_7B = {
    "model_type": "mistral",
    "vocab_size": 32768,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "sliding_window": None,
}
FORMATS = {
    "dense": None,
    "int4": {"code": "int4", "group": 32},
    "int8": {"code": "int8", "group": 32},
    "gptq-4": {"code": "int4", "group": 128, "zeros": True},
    "gptq-8-act-order": {"code": "int8", "group": 64, "zeros": True, "shuffled": True},
    "w8a8": {"code": "int8", "group": 2**20, "scale_type": torch.bfloat16},
    "fp8": {"code": "fp8", "group": 2**20, "scale_type": torch.bfloat16},
    "nf4": {"code": "table4", "group": 64, "scale_type": torch.float32},
}


def packed(outputs, inputs, code, group, zeros=False, shuffled=False, scale_type=torch.float16):
    """A QuantizedWeight of random codes. `shuffled` gives it an act-order."""
    levels = 16 if code.endswith("4") else 256
    codes = torch.randint(levels, (outputs, inputs), dtype=torch.uint8)
    if code == "fp8":
        codes[codes & 127 == 127] = 1  # Those are NaN.
    groups = (torch.randperm(inputs) if shuffled else torch.arange(inputs)) // group
    shape = outputs, int(groups.max()) + 1
    scales = ((torch.rand(shape) + 0.5) * 2 / levels / inputs**0.5).to(scale_type)
    points = torch.randint(levels, shape, dtype=torch.uint8) if zeros else None
    table = 8 * torch.randn(16) if code == "table4" else None
    return QuantizedWeight(code, codes, scales, groups, points, table)


@cache
def dense(outputs, inputs):
    return torch.empty(outputs, inputs, dtype=torch.bfloat16).uniform_(-1, 1).mul_(inputs**-0.5)


class RandomBase(BaseCheckpoint):
    """A base with no files. Modules of one shape share their values until they are packed."""

    def __init__(self, config, form="dense"):
        self.spec, self.tied = read_spec(config), False
        self.site_map = SiteMap(self.spec)
        self._linear = (
            cache(lambda *shape: packed(*shape, **FORMATS[form])) if FORMATS[form] else dense
        )

    def stored(self, module):
        if module.kind == "norm":
            return torch.ones(module.shape)
        return (self._linear if module.kind == "linear" else dense)(*module.shape)

    def adapter(self, lora_rank, roles):
        """Random pairs on the sites of those roles, for every expert where a site has experts."""
        updates, stacks = {}, {}
        for site in self.site_map.sites.values():
            if site.spec.role not in roles:
                continue
            outputs, inputs = site.spec.shape
            a, b = dense(lora_rank, inputs), dense(outputs, lora_rank)
            count = site.spec.experts
            if count:
                a, b = a.expand(count, -1, -1), b.expand(count, -1, -1)
                stacks[site.number] = (StackedUpdate(tuple(range(count)), a, b),)
            else:
                updates[site.number] = Update(a, b)
        return AdapterWeights(updates, self.spec.vocab_size, expert_updates=stacks)
