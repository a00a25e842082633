"""The interface that every back end implements. `reference.py` defines each op's right answer.

Ops write into buffers that the caller owns. A buffer may have more rows than the batch has tokens,
and only the first `len(batch)` count. So a step can be recorded once and replayed for any batch.

A site is the number that the model gives to one of its weights, and a slot holds one installed
adapter. Each op looks up what the token's slot does at the weight's site while it runs, so a
recording stays valid when adapters come and go.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeVar
from weakref import WeakValueDictionary

import torch
from numpy.typing import NDArray
from torch import Tensor

from .batch import Batch, Ints
from .sampling import Picks, filtered, sample
from .tape import Step as Step
from .weights import AdapterWeights, DType, Footprint, QuantizedWeight, Table, Weight

Activation = Literal["silu", "gelu_tanh", "sigmoid"]

ALL_IDS = range(2**31 - 1)
"""The range of all token ids, which `embed` covers unless the vocabulary is split among ranks."""

Head = Callable[[Batch, Sequence[int]], Tensor]
"""A function from the batch that ran last, and ascending indices of its tokens, to their logits.

The logits are contiguous float32 [tokens, the largest vocabulary or more]. The caller may change
them, and the next call may overwrite them.
"""

SCORED_TOKENS = 32
"""The most logits that are asked for at once to score a prompt. Sampling may ask for more."""

NO_SITE = -1
"""The site of a norm that has no weight in the model, so that no adapter changes it."""

M = TypeVar("M")  # A back end's packed matrix.
A = TypeVar("A")  # A back end's packed adapter.


@dataclass(frozen=True)
class Part(Generic[M]):
    """One of the weights that a fused projection applies to the same input."""

    weight: M
    site: int
    bias: Tensor | None = None


@dataclass(frozen=True)
class Lookup:
    """The rule by which `embed` finds a token's row in an embedding."""

    ids: range = ALL_IDS
    """The tokens whose rows this rank holds."""
    aliases: tuple[tuple[int, int], ...] = ()
    """Pairs of (a token, the token whose row it takes in place of its own)."""
    which: int = 0
    """The embedding's index in `AdapterWeights.embeddings`."""


PLAIN_LOOKUP = Lookup()

Stack = tuple[M, ...]
"""A packed weight of [experts, out, in]: one matrix for each expert."""


@dataclass(frozen=True)
class Routing:
    """The rule by which a token's router scores choose its experts and weight their outputs.

    The experts' weights, or *shares*, are the softmax of the scores. The `chosen` largest are kept.
    """

    chosen: int
    renormalize: bool
    """Whether the kept shares are scaled to add up to one."""


@dataclass(frozen=True)
class ClampedSwiglu:
    """gpt-oss's gated activation, g * sigmoid(alpha * g) * (u + 1).

    g is the gate, at most `limit`. u is the up projection, clamped to `limit` on both sides.
    """

    alpha: float
    limit: float


ExpertActivation = Activation | ClampedSwiglu


@dataclass(frozen=True)
class Experts(Generic[M]):
    """One layer's mixture of experts, each of which is a gated MLP.

    `gate`, `up` and `down` each have one site for all experts. A bias is [experts, out].
    """

    gate: Part[Stack[M]]
    up: Part[Stack[M]]
    down: Part[Stack[M]]
    activation: ExpertActivation
    routing: Routing
    scales: Part[Tensor] | None = None
    """A factor on each expert's share, float32 [experts]. An adapter's gain there replaces them."""

    def __len__(self) -> int:
        return len(self.gate.weight)

    def check_scores(self, scores: Tensor, shared: Tensor | None) -> None:
        """Raise ValueError unless the routing can choose among these experts by `scores`."""
        if not 0 < self.routing.chosen <= len(self) == scores.shape[1] - (shared is not None):
            raise ValueError("There must be one score for each expert, and enough to choose from.")

    def parts_of(self, expert: int) -> list[Part[M]]:
        """The gate, up and down projections of one expert."""
        return [
            Part(role.weight[expert], role.site, None if role.bias is None else role.bias[expert])
            for role in (self.gate, self.up, self.down)
        ]


@dataclass(frozen=True)
class Norm:
    """An RMSNorm. An adapter may replace its weight."""

    weight: Tensor
    site: int
    epsilon: float


@dataclass(frozen=True)
class Attention:
    """The shape and options of one layer's attention, on one rank."""

    heads: int
    kv_heads: int
    head_size: int
    scale: float
    """The factor by which the scores q @ K.T are multiplied before the softmax."""
    window: int | None = None
    """The most tokens that a query sees, itself included, in a sliding-window layer."""
    soft_cap: float | None = None
    """The soft cap c on attention scores: each score becomes c * tanh(score / c)."""
    looks_ahead: bool = False
    """Whether a query also sees the later tokens that `Batch.lookahead` gives it."""

    @property
    def query_width(self) -> int:
        return self.heads * self.head_size


@dataclass(frozen=True)
class PagedCache:
    """One layer's paged KV cache.

    Both tensors are on the device, and a recorded step keeps references to them.
    """

    pages: Tensor
    """The keys and values, as `Backend.new_cache` lays them out."""
    block_table: Tensor
    """The page numbers of all sequences, int32 [entries]. `Batch.chunks` has each one's offset.

    An entry that is behind the layer's window may name any page, and has no effect.
    """


@dataclass(frozen=True)
class StateCache:
    """One layer's recurrent states. Both tensors are on the device.

    A chunk's offset in `block_table` names two entries: the state that holds its sequence's earlier
    tokens, and the state to leave after its last token. They may be the same. A chunk without
    earlier tokens starts from zeros, whatever its first entry names. No state that one chunk writes
    is read or written by another chunk of the step.
    """

    values: Tensor
    """The states, float32 [states, n], with any row stride. Each op orders a row in its own way."""
    block_table: Tensor
    """The numbers of all sequences' states, int32 [entries]."""

    def columns(self, start: int, stop: int) -> "StateCache":
        """A part of each state, for one of a block's ops."""
        return StateCache(self.values[:, start:stop], self.block_table)


Cache = PagedCache | StateCache
"""The memory in which one layer keeps what it needs of earlier tokens."""


@dataclass(frozen=True)
class Convolution:
    """A causal depthwise convolution and its activation. An adapter may replace its weight."""

    weight: Tensor
    """The taps, contiguous float32 [width, channels]. The last one is for the token itself."""
    site: int
    activation: Activation


@dataclass(frozen=True)
class DeltaRule:
    """The shape and the decay of one layer's gated delta rule, on one rank.

    Each key head serves `value_heads // key_heads` consecutive value heads. An adapter's gain at
    the site of `rates` or `step_bias` replaces that vector.
    """

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    rates: Part[Tensor]
    """How fast each value head forgets, float32 [value_heads]. Files hold its logarithm."""
    step_bias: Part[Tensor]
    """The bias of each value head's time step, float32 [value_heads]."""


L2_EPSILON = 1e-6
"""The term that the delta rule adds to the squared length of a query or a key."""


class Download:
    """A handle on a copy to the host. This base class stands for a copy that has already ended."""

    def __init__(self, host: Tensor) -> None:
        self._host = host

    def wait(self) -> NDArray[Any]:
        """Wait for the copy, but for no work that was queued after it, and return the values."""
        return self._host.numpy()


class Backend(ABC, Generic[M, A]):
    """An implementation of the ops, which also packs weights, holds slots and records steps."""

    name: str
    device = torch.device("cpu")
    """The device on which buffers are, and on which norms, biases and frequencies must be."""
    queues = False
    """Whether the back end is asynchronous: ops and copies into slots return before they have run.

    If so, they run in the order of their calls, and only a download waits for the device.
    """

    def __init__(self, dtype: DType, slots: int) -> None:
        self.dtype = dtype
        # float16 keeps three more bits of each key than bfloat16. An overflow fails its request.
        self.cache_dtype: torch.dtype = getattr(torch, "float16" if dtype == "auto" else dtype)
        self._adapters: list[A | None] = [None] * slots
        self._tables: WeakValueDictionary[str, Any] = WeakValueDictionary()

    def torch_threads(self, cores: int) -> int:
        """How many threads torch should use while this back end runs."""
        return cores

    def free_bytes(self) -> int | None:
        """The device's free memory, or None where it has no memory of its own."""
        return None

    def buffer(self, rows: int, width: int, exact: bool = False) -> Tensor:
        """Allocate a zeroed activation buffer, in the back end's type, or float32 if `exact`."""
        return torch.zeros(rows, width)

    def upload(self, values: NDArray[Any]) -> Tensor:
        """Put values on the device, without waiting. On the CPU the result shares their memory."""
        return torch.from_numpy(values)

    def download(self, values: Tensor) -> NDArray[Any]:
        """Bring values to the host, once every op before this call has run."""
        return self.download_later(values).wait()

    def download_later(self, values: Tensor) -> Download:
        """Queue a copy of values to the host, behind the ops so far. Later ops may change them."""
        return Download(values.clone())

    def write_entries(self, table: Tensor, entries: Ints, values: Ints) -> None:
        """Set table[entries] = values, after the ops so far and before the next op or replay.

        table: int32 [n], on the device. No entry is named twice.
        """
        table.numpy()[entries] = values

    # Weights. Any thread may pack, even while a step runs.

    @abstractmethod
    def pack(self, weight: Weight) -> M:
        """Convert one of the base's weights, [out, in], to this back end's layout."""

    def packed_bytes(self, weight: QuantizedWeight) -> int | None:
        """The size of what `pack` makes of a weight, or None if it is about that in the files."""
        return None

    def pack_stack(self, weights: Iterable[Weight]) -> Stack[M]:
        """Pack one projection of all experts, [experts, out, in], from a tensor or an iterable.

        With a generator, only one expert's weight need be unpacked at a time. Each expert may have
        its own format and act-order.
        """
        return tuple(self.pack(weight) for weight in weights)

    @abstractmethod
    def pack_adapter(self, weights: AdapterWeights) -> A:
        """Convert an adapter to this back end's layout, in host memory, ready for `install`."""

    def _shared(self, table: Table, pack: Callable[[Tensor], M]) -> M:
        """Pack an embedding or head, or return the packed copy that an equal table already has.

        The copy lives as long as any adapter holds it.
        """
        packed: M | None = self._tables.get(table.digest)
        if packed is None:
            packed = self._tables.setdefault(table.digest, pack(table.values))
        return packed

    def reserve_slots(self, size: int) -> None:
        """Set aside `size` bytes of the device's own memory for slots, before any is filled.

        `install` then allocates nothing, and cannot fail, while `slot_growth` times the total of
        the installed adapters' `slot_footprint` is at most `size`. Beyond that, the memory grows.
        """

    def slot_footprint(self, weights: AdapterWeights, footprint: Footprint) -> Footprint:
        """What to count for an adapter: its `footprint`, or more if it needs unusual padding.

        `weights` is the whole adapter, so that the result holds for every rank's part.
        """
        return footprint

    def install(self, slot: int, adapter: A | None) -> None:
        """Put an adapter in a slot, or empty the slot for None. Call this only between steps."""
        self._adapters[slot] = adapter

    def is_filling(self, slot: int) -> bool:
        """Whether the slot's adapter is still being copied to the device.

        A step that used the slot now would first wait for that copy.
        """
        return False

    def _adapter(self, slot: int) -> A | None:
        return None if slot < 0 else self._adapters[slot]

    @abstractmethod
    def page_bytes(self, attention: Attention) -> int:
        """The size in bytes of one KV page of one layer."""

    @abstractmethod
    def new_cache(self, attention: Attention, pages: int) -> Tensor:
        """Allocate one layer's KV pages. Their contents are arbitrary."""

    def new_states(self, size: int, states: int) -> Tensor:
        """Allocate one layer's `StateCache.values`. Their contents are arbitrary."""
        return torch.empty(states, size, device=self.device)

    # Running.

    def record(self, step: Step, common_sites: Collection[int] = ()) -> Step:
        """Record the ops of `step`, and return a function that replays them faster on any batch.

        `step` must issue the same ops for every batch. Many adapters change only `common_sites`,
        so a back end may prepare a leaner replay for batches that have no others.
        """
        return step

    def record_tail(self, step: Step, common_sites: Collection[int] = ()) -> Step:
        """Record a step as `record` does, for batches of at most `tail_tokens` tokens."""
        return self.record(step, common_sites)

    def tail_tokens(self, step_tokens: int) -> int:
        """The most tokens in a replay of `record_tail`, if a step has up to `step_tokens`.

        They are enough for one call of a `Head`: a token of each sequence, or `SCORED_TOKENS`.
        """
        return step_tokens

    def call(self, step: Step, batch: Batch) -> None:
        """Run `step` as ordinary Python, which a recording calls again on every replay.

        Use this for code that depends on the data, and so cannot be recorded.
        """
        step(batch)

    def close(self) -> None:
        """Release the adapters, the threads and the device's memory. No op may follow."""
        self._adapters = [None] * len(self._adapters)

    # Ops. In the equations, t is a token and s is its adapter's slot. `Update` and `TableChange`
    # define what an adapter does.

    @abstractmethod
    def embed(
        self, table: Part[M], scale: float, batch: Batch, out: Tensor, lookup: Lookup = PLAIN_LOOKUP
    ) -> None:
        """Look up each token's embedding in E[s], the table as the token's adapter changes it.

        out[t] = scale * E[s][token_ids[t] - lookup.ids.start], or zero for a token not in those.
        out: [tokens, width]. A negative id stands for a token in `batch.drawn`.
        """

    def take_rows(self, x: Tensor, batch: Batch, out: Tensor) -> None:
        """Copy the rows of x that the batch's ids name: out[t] = x[token_ids[t]]."""

        def take(batch: Batch) -> None:
            torch.index_select(x, 0, torch.from_numpy(batch.token_ids), out=out[: len(batch)])

        self.call(take, batch)

    @abstractmethod
    def add(self, x: Tensor, y: Tensor, scale: float, batch: Batch) -> None:
        """Add y to x in place, and scale the sum: x = (x + y) * scale. x, y: [tokens, n]."""

    @abstractmethod
    def overlay(
        self, x: Tensor, rows: Tensor, marks: Tensor, batch: Batch, add: bool = False
    ) -> None:
        """Write the marked tokens' `rows` over x, or with `add` add them to it.

        Where marks[t] is not 0, x[t] = rows[t], or x[t] += rows[t]. No other row is read.
        x, rows: [tokens, n], of one type, which may be float32. marks: float32 [tokens, 1].
        """

    @abstractmethod
    def normalize(
        self, x: Tensor, norm: Norm, batch: Batch, out: Tensor, add: Tensor | None = None
    ) -> None:
        """Add the residual `add` to x in place, if it is given, and then apply RMSNorm.

        x += add; out = x / sqrt(mean(x ** 2) + epsilon) * weight[s].
        x, add, out: [tokens, n * len(weight)]. Each of a row's n groups, such as attention heads,
        is normalized by itself. `out` may be `x`.
        """

    @abstractmethod
    def project(self, x: Tensor, parts: Sequence[Part[M]], batch: Batch, out: Tensor) -> None:
        """Apply linear layers to x, each with the LoRA update of the token's adapter.

        For each part, out[t] = x[t] @ W.T + (x[t] @ A[s].T) @ B[s].T * scale[s] + bias.
        x: [tokens, in]. out: [tokens, the sum of the parts' outputs], with the parts side by side.

        In a recording, `out` is scratch if the next op is `activate` or `normalize` and takes it as
        an input: a back end may then do both at once, without writing `out`.
        """

    @abstractmethod
    def angles(self, frequencies: Tensor, gain: float, batch: Batch, out: Tensor) -> None:
        """Compute RoPE's cosines and sines for each token's position.

        out[t] = gain * [cos(a), sin(a)], where a = positions[t] * frequencies[rotary_sets[t]].
        frequencies: [sets, n]. out: [tokens, 2 * n].
        """

    @abstractmethod
    def rotate(self, x: Tensor, angles: Tensor, head_size: int, batch: Batch) -> None:
        """Apply RoPE in place: turn each head's pair (x[i], x[n + i]) by angle i.

        x: [tokens, heads * head_size]. angles: [tokens, 2 * n], with 2 * n <= head_size.
        """

    @abstractmethod
    def attend(
        self,
        qkv: Tensor,
        attention: Attention,
        cache: PagedCache,
        batch: Batch,
        out: Tensor,
        sinks: Part[Tensor] | None = None,
    ) -> None:
        """Run causal, paged attention, after writing every chunk's keys and values to its pages.

        out = softmax(q @ K.T) @ V, with the scale, window and soft cap of `attention`.
        qkv: [tokens, (heads + 2 * kv_heads) * head_size]. out: [tokens, heads * head_size].

        If `qkv` has only the queries, nothing is written: an earlier layer has filled the pages.
        sinks: float32 [heads]. A head's sink is one more score in its softmax, which has no value.
        An adapter's gain at their site replaces them.
        """

    @abstractmethod
    def convolve(
        self, x: Tensor, convolution: Convolution, cache: StateCache, batch: Batch, out: Tensor
    ) -> None:
        """Convolve each channel along its sequence, and keep the last inputs for the next chunk.

        out[t] = activation(the sum over j of weight[s][j] * x[t - (width - 1) + j]), where x is
        zero before the sequence starts. An adapter's weight is the `gain` of its update.
        x, out: [tokens, channels], two different buffers. A state is width - 1 rows of x.
        """

    @abstractmethod
    def delta_rule(
        self, qkv: Tensor, ba: Tensor, rule: DeltaRule, cache: StateCache, batch: Batch, out: Tensor
    ) -> None:
        """Run the gated delta rule, whose state S is [key_size, value_size] for each value head.

        q and k are first divided by sqrt(their squared length + L2_EPSILON). Then, token by token:

            S *= exp(-rate[s] * softplus(a + step_bias[s]))
            S += outer(k, sigmoid(b) * (v - k @ S))
            out = q @ S / sqrt(key_size)

        qkv: [tokens, 2 * key_heads * key_size + value_heads * value_size].
        ba: [tokens, 2 * value_heads], which is [b, a]. out: [tokens, value_heads * value_size].
        A state has value_heads * key_size * value_size values.
        """

    @abstractmethod
    def activate(self, x: Tensor, activation: Activation, batch: Batch, out: Tensor) -> None:
        """Apply an MLP's gated activation: out = activation(gate) * up, where x = [gate, up].

        x: [tokens, 2 * n]. out: [tokens, n].
        """

    @abstractmethod
    def gate(self, x: Tensor, gates: Tensor, activation: Activation, batch: Batch) -> None:
        """Multiply x in place by its gates: x *= activation(gates).

        x: [tokens, n]. gates: [tokens, n], or [tokens, 1] for one gate on a token's whole row.
        """

    @abstractmethod
    def mix_experts(
        self,
        x: Tensor,
        scores: Tensor,
        experts: Experts[M],
        batch: Batch,
        out: Tensor,
        shared: Tensor | None = None,
    ) -> None:
        """Run a mixture of experts: send each token through its chosen experts, and sum them.

        out[t] = the sum of share[t, e] * down[e](activation(gate[e](x[t])) * up[e](x[t])).
        The sum is over the experts e that `experts.routing` chooses from scores[t]. Each of the
        three projections acts as in `project`, with what the adapter of s does to that expert.
        x, out: [tokens, hidden], two different buffers. scores: [tokens, experts].

        `shared`, [tokens, hidden], is the output of a shared expert. With it, `scores` has one more
        column, and out[t] += sigmoid(scores[t, -1]) * shared[t].
        """

    @abstractmethod
    def record_head(self, x: Tensor, head: Part[M], soft_cap: float | None) -> Head:
        """Return the function that computes logits from some rows of the buffer x.

        y[t] = x[t] @ H[s].T, with the LM head as the token's adapter changes it. With a soft cap c,
        y then becomes c * tanh(y / c). Past the vocabulary of s, y is minus infinity.
        x: [tokens, hidden].
        """

    # Choosing tokens. These ops are never part of a recorded step.

    def likeliest(self, logits: Tensor) -> Tensor:
        """Return the index and the value of each row's largest logit, as float32 [rows, 2].

        The first of equal logits wins, and a NaN counts as the largest. float32 holds every token
        id exactly. The caller may change the result, and the next step's head may overwrite it.
        """
        peaks, tokens = logits.max(-1)
        return torch.stack([tokens.float(), peaks], 1)

    def sample(self, logits: Tensor, picks: Picks) -> Tensor:
        """Draw a token from each row. A row whose largest logit is not finite gives any token."""
        return sample(logits, picks, self.upload)

    def filtered(self, logits: Tensor, picks: Picks, tokens: Tensor) -> Tensor:
        """Apply the temperature and the filters to `logits` in place, as when `tokens` were drawn.

        A token that a filter drops gets minus infinity. Greedy rows are left unchanged.
        """
        return filtered(logits, picks, tokens, self.upload)


AnyBackend = Backend[Any, Any]
