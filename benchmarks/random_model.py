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
from lorafleet.models.sites import SiteKey, SiteMap

from .shapes import GEMMA_4_E2B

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
QWEN3_5_9B = {
    "model_type": "qwen3_5_text",
    "vocab_size": 248320,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 32,
    "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 8,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
QWEN3_5_35B_A3B = QWEN3_5_9B | {
    "model_type": "qwen3_5_moe_text",
    "hidden_size": 2048,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "num_hidden_layers": 40,
    "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 10,
    "num_key_value_heads": 2,
}
GEMMA_4_26B_A4B = {
    "model_type": "gemma4_text",
    "vocab_size": 262144,
    "hidden_size": 2816,
    "intermediate_size": 2112,
    "enable_moe_block": True,
    "moe_intermediate_size": 704,
    "num_experts": 128,
    "top_k_experts": 8,
    "num_hidden_layers": 30,
    "layer_types": (["sliding_attention"] * 5 + ["full_attention"]) * 5,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "num_global_key_value_heads": 2,
    "attention_k_eq_v": True,
    "head_dim": 256,
    "sliding_window": 1024,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 30.0,
}
GPT_OSS_20B = {
    "model_type": "gpt_oss",
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "num_hidden_layers": 24,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
}
MODELS = {
    "mistral-7b": MISTRAL_7B,
    "qwen3-30b-a3b": QWEN3_30B_A3B,
    "gemma-2-9b": GEMMA_2_9B,
    "qwen3.5-9b": QWEN3_5_9B,
    "qwen3.5-35b-a3b": QWEN3_5_35B_A3B,
    "gemma-4-e2b": GEMMA_4_E2B,
    "gemma-4-26b-a4b": GEMMA_4_26B_A4B,
    "gpt-oss-20b": GPT_OSS_20B,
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


def _shortened(layers, count):
    """Keep the first layer of each kind, and then the earliest others until there are `count`.

    Returns them by their indices. A layer that shares a cache gets the first one of that kind.
    """
    kinds = [(list(layer.sites()), getattr(layer.mixer, "window", None)) for layer in layers]
    firsts = [kinds.index(kind) for kind in kinds]
    others = [index for index in range(len(layers)) if index not in firsts]
    indices = sorted({*firsts, *others[: max(count - len(set(firsts)), 0)]})
    kept = {index: layers[index] for index in indices}
    for index, layer in kept.items():
        if (source := getattr(layer.mixer, "kv_layer", None)) is not None:
            mixer = replace(layer.mixer, kv_layer=indices.index(firsts[source]))
            kept[index] = replace(layer, mixer=mixer)
    return kept


class RandomBase(BaseCheckpoint):
    """A base with no files and no tower.

    With `layers` it has only that many, or one of each kind if that is more.
    A `hollow` base's matrices have no values, which is enough to compile kernels for them.
    """

    def __init__(self, config, form="dense", hollow=False, layers=None):
        spec = read_spec(config)
        kept = _shortened(spec.layers, layers or len(spec.layers))
        self._originals = list(kept)
        self.spec, self.tied = replace(spec, layers=tuple(kept.values()), tower=None), False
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
            site, gain = module.sites[0], 1.0
            if site.spec.role == "q_norm":  # Large scores would amplify rounding errors.
                mixer = self.spec.layers[site.layer].mixer
                gain = mixer.head_size**-0.5 / mixer.scale
            return torch.full(module.shape, gain) - self.spec.offset_of(site.spec)
        if module.kind == "convolution":
            channels, _, width = module.shape
            with _MAKING:
                return dense(channels, width)[:, None]
        if module.kind == "parameter":  # A state that is soon forgotten would hide faults.
            ends = (-5, 0) if module.sites[0].spec.role == "delta_log_rates" else (0.75, 1.25)
            return torch.linspace(*ends, module.shape[0])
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

    def __init__(self, checkpoint, layers=None):
        super().__init__(checkpoint.config, layers=layers)
        self._checkpoint, self._format, self.tied = checkpoint, checkpoint._format, checkpoint.tied

    def stored(self, module, outputs=EVERY, inputs=EVERY):
        real = self._checkpoint.stored(self._original(module)) if self.is_quantized else None
        if isinstance(real, QuantizedWeight):
            return _like_dense(real)[outputs, inputs]
        return super().stored(module, outputs, inputs)

    def _original(self, module):
        """The checkpoint's module that one of this base stands for, in whichever layer."""
        site, site_map = module.sites[0], self._checkpoint.site_map
        layer = None if site.layer is None else self._originals[site.layer]
        names = site_map.sites[SiteKey(site.spec.role, layer)].modules
        return site_map.modules[names[module.expert or 0]]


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
