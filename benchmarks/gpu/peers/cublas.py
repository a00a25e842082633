"""A step of a Llama-like base in plain torch: cuBLAS, SDPA, and compiled row-wise ops between them.

Its keys and values are contiguous, which is faster than any paged cache.
"""

from functools import cache, partial

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention, silu

from lorafleet.kernels.batch import PAGE_SIZE
from lorafleet.models.sites import SiteKey

_ATTENTIONS = {"flash": SDPBackend.FLASH_ATTENTION, "cuDNN": SDPBackend.CUDNN_ATTENTION}


def _add_and_normalize(residual, delta, weight, epsilon):
    total = residual.float() + delta
    normalized = total * (total.square().mean(-1, keepdim=True) + epsilon).rsqrt() * weight
    return total.to(residual.dtype), normalized.to(residual.dtype)


def _rotate(heads, cos, sin):
    first, second = heads.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(heads.dtype)


def _activate(x):
    gate, up = x.chunk(2, -1)
    return silu(gate) * up


@cache
def _row_wise(compiled):
    """The row-wise ops. Compiled, each is one kernel."""
    ops = _add_and_normalize, _rotate, _activate
    return [torch.compile(op, dynamic=False) for op in ops] if compiled else ops


class Baseline:
    """The weights of a `Model` whose back end is a `WatchedTriton`, as torch holds them."""

    def __init__(self, model):
        self._model, base, backend = model, model.base, model.backend

        def weight(*roles, layer=None):
            sites = (base.site_map.sites[SiteKey(role, layer)] for role in roles)
            values = (base.stored(base.site_map.modules[site.modules[0]]) for site in sites)
            return torch.cat([each.to(backend.device, backend.cache_dtype) for each in values])

        groups = ["mixer_norm"], ["q", "k", "v"], ["o"]
        groups += ["feed_forward_norm"], ["gate", "up"], ["down"]
        self._layers = [
            [weight(*roles, layer=layer) for roles in groups]
            for layer in range(len(base.spec.layers))
        ]
        self._embedding, self._norm, self._head = map(weight, ("embedding", "norm", "head"))

    def configurations(self, load):
        """The buffer for a load's logits, and the ways to fill it, as functions.

        The load has no adapters, and either only decodes or is one prompt.
        """
        model, place = self._model, self._model.backend.device
        batch, frequencies = model.batch(load), model.base.spec.layers[0].mixer.rope.frequencies[0]
        angles = torch.from_numpy(batch.positions)[:, None, None] * torch.tensor(frequencies)
        inputs = torch.from_numpy(batch.token_ids), angles.cos(), angles.sin()
        inputs = [values.to(place) for values in inputs]
        caches = [self._contiguous(cache.pages, load) for cache in model.backend.caches.values()]
        logits = self._head.new_empty(load.sequences, len(self._head))

        def run(attention, compiled):
            with sdpa_kernel(attention):
                self._step(_row_wise(compiled), *inputs, caches, logits)

        works = {"flash attention, nothing compiled": partial(run, _ATTENTIONS["flash"], False)}
        if place.type == "cuda":
            works |= {f"{name} attention": partial(run, k, True) for name, k in _ATTENTIONS.items()}
        return logits, works

    def _contiguous(self, cache, load):
        """The load's keys and values, [2, sequences, KV heads, tokens, size], if it decodes."""
        if not load.decoding:
            return None
        pages = self._model.block_tables[0, : load.pages].long().view(load.sequences, -1)
        assert pages.shape[1] * PAGE_SIZE > load.context
        held = cache[pages].permute(2, 0, 3, 1, 4, 5).flatten(3, 4)
        return held[..., : load.context + 1, :].contiguous()

    def _step(self, row_wise, token_ids, cos, sin, caches, logits):
        spec = self._model.base.spec
        normalize, rotate, activate = row_wise
        shape, delta = spec.layers[0].mixer, self._embedding[token_ids]
        residual, turned = torch.zeros_like(delta), shape.heads + shape.kv_heads
        for weights, held in zip(self._layers, caches, strict=True):
            norm, qkv, o, mlp_norm, gate_up, down = weights
            residual, x = normalize(residual, delta, norm, spec.epsilon)
            heads = (x @ qkv.T).unflatten(1, (-1, shape.head_size))
            q, k = rotate(heads[:, :turned], cos, sin).split([shape.heads, shape.kv_heads], 1)
            delta = _attend(q, k, heads[:, turned:], held).flatten(1) @ o.T
            residual, x = normalize(residual, delta, mlp_norm, spec.epsilon)
            delta = activate(x @ gate_up.T) @ down.T
        _, x = normalize(residual, delta, self._norm, spec.epsilon)
        torch.mm(x[-len(logits) :], self._head.T, out=logits).argmax(-1)


def _attend(q, k, v, cache):
    """Attention of one prompt, or of one new token for each sequence in `cache`."""
    if cache is None:
        q, k, v = (values.transpose(0, 1)[None] for values in (q, k, v))
        attended = scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return attended[0].transpose(0, 1)
    cache[0, :, :, -1], cache[1, :, :, -1] = k, v
    # The query heads that share a KV head take the place of tokens, so its keys are read once.
    return scaled_dot_product_attention(q.unflatten(1, (k.shape[1], -1)), *cache)
