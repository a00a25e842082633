"""A base and adapters of any shape, with random weights and no files."""

import threading
from dataclasses import replace
from functools import cache, partial

import torch

from lorafleet.kernels.weights import (
    E2M1,
    EVERY,
    AdapterWeights,
    QuantizedWeight,
    StackedUpdate,
    Table,
    TableChange,
    Update,
)
from lorafleet.models.checkpoint.base import BaseCheckpoint
from lorafleet.models.families.table import read_spec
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
QWEN3_30B_A3B = {
    "model_type": "qwen3_moe",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
}
GEMMA_2_9B = {
    "model_type": "gemma2",
    "vocab_size": 256000,
    "hidden_size": 3584,
    "intermediate_size": 14336,
    "num_hidden_layers": 42,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 256,
    "sliding_window": 4096,
}
MODELS = {"mistral-7b": MISTRAL_7B, "qwen3-30b-a3b": QWEN3_30B_A3B, "gemma-2-9b": GEMMA_2_9B}
FORMATS = {
    "dense": None,
    "int4": {"code": "int4", "group": 32},
    "int8": {"code": "int8", "group": 32},
    "gptq-4": {"code": "int4", "group": 128, "zeros": True},
    "gptq-8-act-order": {"code": "int8", "group": 64, "zeros": True, "shuffled": True},
    "w8a8": {"code": "int8", "group": 2**20, "scale_type": torch.bfloat16},
    "fp8": {"code": "fp8", "group": 2**20, "scale_type": torch.bfloat16},
    "nf4": {"code": "table4", "group": 64, "scale_type": torch.float32},
    "fp8-blocks": {"code": "fp8", "group": 128, "scale_type": torch.bfloat16},
    "mxfp4": {"code": "fp4", "group": 32, "scale_type": torch.bfloat16},
    "nvfp4": {"code": "fp4", "group": 16},
}

# Weights of one shape are windows on one random matrix. So they take little time to make, and
# still differ enough for a check to notice a kernel that reads the wrong one.
_SPARE_ROWS = 64
# A loader has several threads, which would each draw their own matrix for a shape.
_MAKING = threading.Lock()


def packed(
    outputs, inputs, code, group, zeros=False, shuffled=False, scale_type=torch.float16, place="cpu"
):
    """A QuantizedWeight of random codes, which are on `place`. `shuffled` gives it an act-order."""
    levels = 16 if code.endswith("4") else 256
    codes = torch.randint(levels, (outputs, inputs), dtype=torch.uint8, device=place)
    if code == "fp8":
        codes.masked_fill_(codes & 127 == 127, 1)  # Those are NaN.
    groups = (torch.randperm(inputs) if shuffled else torch.arange(inputs)) // group
    shape = outputs, int(groups.max()) + 1
    scales = ((torch.rand(shape) + 0.5) * 2 / levels / inputs**0.5).to(scale_type)
    if code == "fp4":  # Its scales are from 1/8 to 8, in the bits that a byte keeps.
        scales = (torch.exp2(6 * torch.rand(shape) - 3).to(scale_type).view(torch.int16)) & 0x7F80
        factor = 0.13 / inputs**0.5
        return QuantizedWeight(code, codes, scales.view(scale_type), groups, None, E2M1, factor)
    points = torch.randint(levels, shape, dtype=torch.uint8) if zeros else None
    table = 8 * torch.randn(16) if code == "table4" else None
    return QuantizedWeight(code, codes, scales, groups, points, table)


@cache
def dense(outputs, inputs, place="cpu"):
    values = torch.empty(outputs, inputs, dtype=torch.bfloat16, device=place)
    return values.uniform_(-(inputs**-0.5), inputs**-0.5)


def _like_dense(weight):
    """A quantized weight with the mean and the spread of `dense`.

    Others make a model amplify rounding errors, so that right results would fail a check.
    """
    if weight.codes.is_meta:
        return weight
    if weight.levels is not None:
        weight = replace(weight, levels=weight.levels - weight.levels.mean())
    elif weight.code == "int4" and weight.zeros is None:
        weight = replace(weight, codes=weight.codes.masked_fill(weight.codes == 0, 8))
    factor = (3 * weight.shape[1]) ** -0.5 / weight.decode(slice(_SPARE_ROWS)).std()
    if weight.code == "fp4":
        return replace(weight, factor=weight.factor * float(factor))
    return replace(weight, scales=(weight.scales.float() * factor).to(weight.scales.dtype))


class RandomBase(BaseCheckpoint):
    """A base with no files.

    A `hollow` base's matrices have no values, which is enough to compile kernels for them.
    """

    def __init__(self, config, form="dense", hollow=False):
        self.spec, self.tied = read_spec(config), False
        self.site_map = SiteMap(self.spec)
        self._format = FORMATS[form]
        place = "meta" if hollow else "cpu"
        self._dense = self._linear = partial(dense, place=place)
        if FORMATS[form]:
            self._linear = cache(
                lambda *shape: _like_dense(packed(*shape, **FORMATS[form], place=place))
            )

    def stored(self, module, outputs=EVERY, inputs=EVERY):
        if module.kind == "norm":
            return torch.ones(module.shape) - self.spec.offset_of(module.sites[0].spec)
        site, (rows, columns) = module.sites[0], module.shape
        make = self._linear if module.kind == "linear" and site.spec.quantizable else self._dense
        first = (site.number + 3 * (module.expert or 0)) % _SPARE_ROWS
        with _MAKING:
            values = make(rows + _SPARE_ROWS, columns)
        return values[first : first + rows, EVERY][outputs, inputs]

    def bias(self, module):
        with _MAKING:
            return 0.1 * dense(module.shape[0], 1).flatten().float() if module.has_bias else None

    def adapter(self, lora_rank, roles, seed=0):
        return random_adapter(self, lora_rank, roles, seed)


class Lookalike(RandomBase):
    """A base with a checkpoint's shapes and formats, and with values like a `RandomBase`'s."""

    def __init__(self, checkpoint):
        super().__init__(checkpoint.config)
        self._checkpoint, self._format, self.tied = checkpoint, checkpoint._format, checkpoint.tied

    def stored(self, module, outputs=EVERY, inputs=EVERY):
        real = self._checkpoint.stored(module) if self.is_quantized else None
        if isinstance(real, QuantizedWeight):
            return _like_dense(real)[outputs, inputs]
        return super().stored(module, outputs, inputs)


def random_adapter(base, lora_rank, roles, seed=0):
    """Random pairs on the sites of those roles, for every expert where a site has experts."""
    updates, stacks = {}, {}
    for site in base.site_map.sites.values():
        if site.spec.role not in roles:
            continue
        (outputs, inputs), count = site.spec.shape, site.spec.experts
        first = (site.number + 9 * seed) % _SPARE_ROWS
        a, b = (
            _windows(rows, columns, first, count or 1)
            for rows, columns in ((lora_rank, inputs), (outputs, lora_rank))
        )
        if count:
            stacks[site.number] = (StackedUpdate(tuple(range(count)), a, b),)
        else:
            updates[site.number] = Update(a[0], b[0])
    return AdapterWeights(updates, base.spec.vocab_size, expert_updates=stacks)


def random_head(base, seed):
    """A whole head for an adapter."""
    vocab_size = base.spec.vocab_size
    values = dense(vocab_size + _SPARE_ROWS, base.spec.hidden_size)[seed : seed + vocab_size]
    return TableChange(Table(f"head {seed}", values))


def _windows(rows, columns, first, count):
    """Matrices [count, rows, columns], each of which starts one row later in one random matrix."""
    values = dense(rows + count + _SPARE_ROWS, columns)
    return values.unfold(0, rows, 1)[first : first + count].transpose(1, 2)
