"""The back end in plain torch. It is slow, and it defines the right answer."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu, softplus

from .batch import PAGE_SIZE, Batch
from .grouped_head import host_head
from .interface import (
    L2_EPSILON,
    PLAIN_LOOKUP,
    Activation,
    Attention,
    Backend,
    ClampedSwiglu,
    Convolution,
    DeltaRule,
    ExpertActivation,
    Experts,
    Head,
    Lookup,
    Norm,
    PagedCache,
    Part,
    StateCache,
)
from .weights import (
    AdapterWeights,
    QuantizedWeight,
    StackedUpdate,
    TableChange,
    Update,
    Weight,
    finest_whole,
    floats,
    in_float16_range,
    storage_dtype,
)

U = TypeVar("U", Update, StackedUpdate)

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": silu,
    "gelu_tanh": partial(gelu, approximate="tanh"),
    "sigmoid": torch.sigmoid,
}


@dataclass(frozen=True)
class _Adapter:
    """An adapter as the reference back end holds it, with its tensors in their storage types.

    A whole embedding or head is kept outside `weights`, so that adapters can share an equal one.
    """

    weights: AdapterWeights
    embeddings: tuple[Weight | None, ...]
    head: Weight | None


def _finish(y: Tensor, shrunk: Tensor | None, update: Update) -> Tensor:
    """Apply an adapter's update to the base layer's output `y`. `shrunk` is x @ a.T."""
    if shrunk is not None and update.b is not None:
        y = y + update.scale * shrunk @ update.b.float().T
    if update.gain is not None:
        y = y * update.gain
    return y if update.bias is None else y + update.bias


def _adapt(x: Tensor, y: Tensor, update: Update) -> Tensor:
    """Apply an adapter's update to `y`, which is the base layer's output for x."""
    if update.whole is not None:
        y = x @ update.whole.float().T
    return _finish(y, None if update.a is None else x @ update.a.float().T, update)


def _gated(x: Tensor, activation: ExpertActivation) -> Tensor:
    gate, up = x.chunk(2, 1)
    if isinstance(activation, ClampedSwiglu):
        gate, up = gate.clamp(max=activation.limit), up.clamp(-activation.limit, activation.limit)
        return gate * (activation.alpha * gate).sigmoid() * (up + 1)
    return _ACTIVATIONS[activation](gate) * up


def _states(cache: StateCache, batch: Batch) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Yield each chunk's slice of tokens, a copy of its state so far, and its state to write."""
    for start, count, past, table_start in batch.chunks.tolist():
        source, target = cache.block_table[table_start : table_start + 2].tolist()
        state = cache.values[source].clone() if past else torch.zeros(cache.values.shape[1])
        yield slice(start, start + count), state, cache.values[target]


class ReferenceBackend(Backend[Weight, _Adapter]):
    """The plain torch back end, which runs each op eagerly in float32.

    It dequantizes a quantized weight again on every use.
    """

    name = "reference"

    def pack(self, weight: Weight) -> Weight:
        return weight if isinstance(weight, QuantizedWeight) else self._store(weight)

    def _store(self, weight: Tensor) -> Tensor:
        return weight.to(storage_dtype(weight, self.dtype), copy=True)

    def pack_adapter(self, weights: AdapterWeights) -> _Adapter:
        def narrow(update: U) -> U:
            if update.whole is not None:
                return replace(update, whole=self._store(finest_whole(update.whole, self.dtype)))
            if update.a is None or update.b is None:
                return update
            return replace(update, a=self._store(update.a), b=self._store(update.b))

        def whole(change: TableChange) -> Weight | None:
            return self._shared(change.whole, self._store) if change.whole else None

        if self.dtype == "float16":
            weights = in_float16_range(weights)
        kept = AdapterWeights(
            {site: narrow(update) for site, update in weights.updates.items()},
            weights.vocab_size,
            replace(weights.embedding, whole=None),
            replace(weights.head, whole=None),
            {site: list(map(narrow, stacks)) for site, stacks in weights.expert_updates.items()},
            replace(weights.layer_embedding, whole=None),
        )
        return _Adapter(kept, tuple(map(whole, weights.embeddings)), whole(weights.head))

    def page_bytes(self, attention: Attention) -> int:
        return 2 * PAGE_SIZE * attention.kv_heads * attention.head_size * self.cache_dtype.itemsize

    def new_cache(self, attention: Attention, pages: int) -> Tensor:
        shape = (pages * PAGE_SIZE, 2, attention.kv_heads, attention.head_size)
        return torch.empty(shape, dtype=self.cache_dtype)

    def _runs(
        self, batch: Batch, site: int, expert: int | None = None
    ) -> Iterator[tuple[slice, _Adapter | None, Update]]:
        """Yield each segment's slice of tokens, its adapter, and the adapter's update at `site`."""
        for slot, start, end in batch.segments:
            adapter = self._adapter(slot)
            update = adapter.weights.update_at(site, expert) if adapter else Update()
            yield slice(start, end), adapter, update

    def _replaced(self, part: Part[Tensor], slot: int) -> Tensor:
        """A small weight as the slot's adapter has it: its gain at the site, or else the base's."""
        adapter = self._adapter(slot)
        gain = adapter.weights.update_at(part.site).gain if adapter else None
        return part.weight if gain is None else gain

    def embed(
        self,
        table: Part[Weight],
        scale: float,
        batch: Batch,
        out: Tensor,
        lookup: Lookup = PLAIN_LOOKUP,
    ) -> None:
        ids, aliases = lookup.ids, dict(lookup.aliases)
        token_ids = torch.tensor([aliases.get(i, i) for i in batch.resolved_ids.tolist()]).long()
        for tokens, adapter, update in self._runs(batch, table.site):
            rows = token_ids[tokens] - ids.start
            held = (rows >= 0) & (rows < len(ids))
            rows = torch.where(held, rows, 0)
            whole = adapter.embeddings[lookup.which] if adapter else None
            weight = table.weight if whole is None else whole
            # An id past the table's end gets one of the adapter's own rows below.
            y = floats(weight, rows.clamp(max=weight.shape[0] - 1))
            y = _finish(y, None if update.a is None else update.a.T[rows].float(), update)
            change = adapter.weights.embeddings[lookup.which] if adapter else TableChange()
            if len(change.row_ids):
                token, replaced = (rows[:, None] == change.row_ids).nonzero().T
                y[token] = change.rows[replaced]
            out[tokens] = torch.where(held[:, None], scale * y, 0)

    def add(self, x: Tensor, y: Tensor, scale: float, batch: Batch) -> None:
        x[: len(batch)].add_(y[: len(batch)]).mul_(scale)

    def overlay(
        self, x: Tensor, rows: Tensor, marks: Tensor, batch: Batch, add: bool = False
    ) -> None:
        tokens = marks[: len(batch), 0].nonzero()[:, 0]
        x[tokens] = x[tokens] + rows[tokens] if add else rows[tokens]

    def normalize(
        self, x: Tensor, norm: Norm, batch: Batch, out: Tensor, add: Tensor | None = None
    ) -> None:
        for tokens, _, update in self._runs(batch, norm.site):
            if add is not None:
                x[tokens] += add[tokens]
            runs = x[tokens].unflatten(1, (-1, len(norm.weight)))
            runs = runs * (runs.square().mean(-1, keepdim=True) + norm.epsilon).rsqrt()
            out[tokens] = (runs * (norm.weight if update.gain is None else update.gain)).flatten(1)

    def project(self, x: Tensor, parts: Sequence[Part[Weight]], batch: Batch, out: Tensor) -> None:
        out[: len(batch)] = self._linear(x, parts, batch)

    def _linear(
        self, x: Tensor, parts: Sequence[Part[Weight]], batch: Batch, expert: int | None = None
    ) -> Tensor:
        outputs = []
        for part in parts:
            y = x[: len(batch)] @ floats(part.weight).T
            for tokens, _, update in self._runs(batch, part.site, expert):
                y[tokens] = _adapt(x[tokens], y[tokens], update)
            outputs.append(y if part.bias is None else y + part.bias)
        return torch.cat(outputs, 1)

    def angles(self, frequencies: Tensor, gain: float, batch: Batch, out: Tensor) -> None:
        positions, sets = torch.from_numpy(batch.positions), torch.from_numpy(batch.rotary_sets)
        angles = positions[:, None].float() * frequencies[sets]
        out[: len(batch)] = gain * torch.cat([angles.cos(), angles.sin()], 1)

    def rotate(self, x: Tensor, angles: Tensor, head_size: int, batch: Batch) -> None:
        turned = x[: len(batch)].unflatten(1, (-1, head_size))[..., : angles.shape[1]]
        cos, sin = angles[: len(batch), None].chunk(2, -1)
        first, second = turned.chunk(2, -1)
        turned.copy_(torch.cat([first * cos - second * sin, second * cos + first * sin], -1))

    def attend(
        self,
        qkv: Tensor,
        attention: Attention,
        cache: PagedCache,
        batch: Batch,
        out: Tensor,
        sinks: Part[Tensor] | None = None,
    ) -> None:
        heads = qkv.unflatten(1, (-1, attention.head_size))
        queries, new = heads[:, : attention.heads], heads[:, attention.heads :]
        ahead = torch.zeros(len(batch), 1, dtype=torch.int32)
        if attention.looks_ahead and len(batch.lookahead):
            ahead = torch.from_numpy(batch.lookahead)[:, None]
        chunks = []
        for start, count, past, table_start in batch.chunks.tolist():
            oldest = max(0, past + 1 - attention.window) if attention.window else 0
            positions = torch.arange(oldest, past + count)
            pages = cache.block_table[table_start + positions // PAGE_SIZE].long()
            places = pages * PAGE_SIZE + positions % PAGE_SIZE
            if new.shape[1]:
                written = new[start : start + count].unflatten(1, (2, -1))
                cache.pages[places[-count:]] = written.to(cache.pages.dtype)
            distances = positions[-count:, None] - positions
            chunks.append((slice(start, start + count), places, distances))
        for tokens, places, distances in chunks:
            keys, values = cache.pages[places].float().unbind(1)
            grouped = queries[tokens].unflatten(1, (attention.kv_heads, -1))
            scores = torch.einsum("thgd,shd->hgts", grouped, keys) * attention.scale
            if attention.soft_cap:
                scores = attention.soft_cap * (scores / attention.soft_cap).tanh()
            hidden = (distances < -ahead[tokens]) | (distances >= (attention.window or len(places)))
            scores = scores.masked_fill(hidden, -torch.inf)
            if sinks is not None:
                own = self._replaced(sinks, batch.slots[tokens.start])
                sunk = own.view(attention.kv_heads, -1, 1, 1).expand(*scores.shape[:-1], 1)
                scores = torch.cat([scores, sunk], -1)
            weights = scores.softmax(-1)[..., : len(places)]
            out[tokens] = torch.einsum("hgts,shd->thgd", weights, values).flatten(1)

    def convolve(
        self, x: Tensor, convolution: Convolution, cache: StateCache, batch: Batch, out: Tensor
    ) -> None:
        width, channels = convolution.weight.shape
        for tokens, state, target in _states(cache, batch):
            taps = Part(convolution.weight, convolution.site)
            weight = self._replaced(taps, batch.slots[tokens.start])
            inputs = torch.cat([state.view(width - 1, channels), x[tokens]])
            sums = (inputs.unfold(0, width, 1) * weight.T).sum(-1)
            out[tokens] = _ACTIVATIONS[convolution.activation](sums)
            target.copy_(inputs[len(sums) :].flatten())

    def delta_rule(
        self, qkv: Tensor, ba: Tensor, rule: DeltaRule, cache: StateCache, batch: Batch, out: Tensor
    ) -> None:
        keys_end, group = 2 * rule.key_heads * rule.key_size, rule.value_heads // rule.key_heads
        qk = qkv[: len(batch), :keys_end].unflatten(1, (2, rule.key_heads, rule.key_size))
        qk = qk * (qk.square().sum(-1, keepdim=True) + L2_EPSILON).rsqrt()
        queries, keys = qk.repeat_interleave(group, 2)[..., None, :].unbind(1)
        values = qkv[: len(batch), keys_end:].unflatten(1, (rule.value_heads, 1, rule.value_size))
        b, a = ba[: len(batch)].chunk(2, 1)
        strengths = b.sigmoid()[..., None, None]
        for tokens, flat, target in _states(cache, batch):
            rates = self._replaced(rule.rates, batch.slots[tokens.start])
            step_bias = self._replaced(rule.step_bias, batch.slots[tokens.start])
            state = flat.view(rule.value_heads, rule.key_size, rule.value_size)
            for t in range(tokens.start, tokens.stop):
                state *= (-rates * softplus(a[t] + step_bias)).exp()[:, None, None]
                state += keys[t].mT * (strengths[t] * (values[t] - keys[t] @ state))
                out[t] = (queries[t] @ state).flatten() * rule.key_size**-0.5
            target.copy_(flat)

    def activate(self, x: Tensor, activation: Activation, batch: Batch, out: Tensor) -> None:
        out[: len(batch)] = _gated(x[: len(batch)], activation)

    def gate(self, x: Tensor, gates: Tensor, activation: Activation, batch: Batch) -> None:
        x[: len(batch)] *= _ACTIVATIONS[activation](gates[: len(batch)])

    def mix_experts(
        self,
        x: Tensor,
        scores: Tensor,
        experts: Experts[Weight],
        batch: Batch,
        out: Tensor,
        shared: Tensor | None = None,
    ) -> None:
        scores = scores[: len(batch)].float()
        shares, choices = scores[:, : len(experts)].softmax(-1).topk(experts.routing.chosen)
        if experts.routing.renormalize:
            shares /= shares.sum(-1, keepdim=True)
        if experts.scales:
            for run, _, update in self._runs(batch, experts.scales.site):
                scales = experts.scales.weight if update.gain is None else update.gain
                shares[run] *= scales[choices[run]]
        out[: len(batch)] = 0 if shared is None else scores[:, -1:].sigmoid() * shared[: len(batch)]
        for expert in choices.unique().tolist():
            tokens, columns = (choices == expert).nonzero(as_tuple=True)
            gate, up, down = experts.parts_of(expert)
            routed = batch.select(tokens.tolist())
            expanded = self._linear(x[tokens], [gate, up], routed, expert)
            y = self._linear(_gated(expanded, experts.activation), [down], routed, expert)
            out.index_add_(0, tokens, y * shares[tokens, columns, None])

    def record_head(self, x: Tensor, head: Part[Weight], soft_cap: float | None) -> Head:
        return host_head(partial(self._logits, head, soft_cap), x)

    def _logits(
        self, head: Part[Weight], soft_cap: float | None, x: Tensor, batch: Batch
    ) -> Tensor:
        runs = list(self._runs(batch, head.site))
        width = max([head.weight.shape[0], *(a.weights.vocab_size for _, a, _ in runs if a)])
        out = torch.full((len(batch), width), -torch.inf)
        base = x @ floats(head.weight).T
        for tokens, adapter, update in runs:
            table = None if adapter is None else adapter.head
            y = base[tokens] if table is None else x[tokens] @ floats(table).T
            out[tokens, : y.shape[1]] = _adapt(x[tokens], y, update)
            if adapter:
                adapter.weights.head.overwrite(x[tokens], out[tokens])
                out[tokens, adapter.weights.vocab_size :] = -torch.inf
        if soft_cap:
            return torch.where(out == -torch.inf, out, soft_cap * (out / soft_cap).tanh())
        return out
