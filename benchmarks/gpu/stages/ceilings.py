"""Measures the device's two ceilings, and counts the least that a step needs of each."""

import math
from functools import partial

import torch

from lorafleet.kernels.weights import QuantizedWeight
from lorafleet.models.layers.delta_net import GatedDeltaNet

from ..devices import median_seconds, open_device
from ..isolation import Starting
from ..rehearsal import REHEARSING
from ..workload import ADAPTED, OWN_HEADS

CASES = ["ceilings"]


def session(options, cases, history):
    device = open_device()
    yield Starting(cases[0])
    size = 64 if REHEARSING else 8192
    left, right, out = torch.randn(3, size, size, device=device.place).to(device.fast_dtype)
    source, target = torch.randn(2, 4 * size * size, device=device.place)
    (copy,) = median_seconds(device, [partial(target.copy_, source)])
    (product,) = median_seconds(device, [partial(torch.mm, left, right.T, out=out)])
    rates = {"bytes": 2 * source.nbytes / copy, "operations": 2 * size**3 / product}
    yield {"case": cases[0], "device": device.name} | rates


def least_work(base, load, lora_rank):
    """The bytes that a step must read, and the operations that it must do on tensor cores.

    Activations are left out. Of a mixture's experts, those count that even routing would touch.
    """
    size = operations = 0
    for site in base.site_map.sites.values():
        if site.spec.kind != "linear":
            continue
        (outputs, inputs), count = site.spec.shape, site.spec.experts or 1
        chosen = base.spec.layers[site.layer].feed_forward.routing.chosen if count > 1 else 1
        stored = base.stored(base.site_map.modules[site.modules[0]])
        size += _bytes(stored) * outputs / stored.shape[0] * _touched(count, chosen, load.tokens)
        operations += 2 * outputs * inputs * chosen * load.tokens
        if load.adapters and site.spec.role in ADAPTED[load.adapted]:
            pair = lora_rank * (outputs + inputs)
            size += 2 * pair * load.adapters * _touched(count, chosen, load.tokens / load.adapters)
            operations += 2 * pair * chosen * load.tokens
    pairs = load.decoding * (load.context + 1) + sum(n * (n + 1) // 2 for n in load.prompts)
    for shape in (layer.mixer for layer in base.spec.layers):
        if isinstance(shape, GatedDeltaNet):  # A token recalls from the state, writes and reads it.
            state = shape.value_heads * shape.key_size * shape.value_size
            size += 4 * state * (load.decoding + load.sequences)
            operations += 6 * state * load.tokens
            continue
        size += 4 * shape.kv_heads * shape.head_size * (load.decoding * load.context + load.tokens)
        operations += 4 * shape.heads * shape.head_size * pairs
    head = math.prod(base.site_map.head.shape)
    size += 2 * head * (min(OWN_HEADS, load.adapters) if load.adapted == "heads" else 1)
    return {"bytes": size, "operations": operations + 2 * head * load.sequences}


def _touched(count, chosen, tokens):
    return count * (1 - (1 - chosen / count) ** tokens)


def _bytes(weight):
    if not isinstance(weight, QuantizedWeight):
        return 2 * weight.numel()
    zeros = 0 if weight.zeros is None else weight.zeros.numel()
    scales = weight.scales.numel() if weight.code == "fp4" else weight.scales.nbytes
    return (weight.codes.numel() + zeros) * weight.bits / 8 + scales
