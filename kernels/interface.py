"""What a back end provides. `reference.py` defines the right answer for each op.

Ops write into buffers that the caller owns. A buffer may have more rows than the batch has tokens,
and only the first `len(batch)` count. So a step can be recorded once and replayed for any batch.

A site is the number that the model gives to one of its weights, and a slot holds one installed
adapter. Each op looks up what the token's slot does at the weight's site while it runs, so a
recording stays valid when adapters come and go.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeVar
from weakref import WeakValueDictionary

import torch
from numpy.typing import NDArray
from torch import Tensor

from .batch import Batch
from .sampling import Picks, sample
from .tape import Step as Step
from .weights import AdapterWeights, DType, Table, Weight

Activation = Literal["silu", "gelu_tanh"]

ALL_IDS = range(2**31 - 1)
"""Every token id: what `embed` covers unless ranks share the vocabulary."""

M = TypeVar("M")  # A back end's packed matrix.
A = TypeVar("A")  # A back end's packed adapter.


@dataclass(frozen=True)
class Part(Generic[M]):
    """One of the weights that a fused projection applies to the same input."""

    weight: M
    site: int
    bias: Tensor | None = None


Stack = tuple[M, ...]
"""A packed weight of [experts, out, in]: one matrix for each expert."""


@dataclass(frozen=True)
class Routing:
    """How a token's scores choose its experts, and their shares of its output.

    The shares are the softmax of the scores, and the `chosen` largest are kept.
    """

    chosen: int
    renormalize: bool
    """Whether the kept shares are scaled to add up to one."""


@dataclass(frozen=True)
class Experts(Generic[M]):
    """A layer's mixture of gated MLPs. Each role has one site, and a bias is [experts, out]."""

    gate: Part[Stack[M]]
    up: Part[Stack[M]]
    down: Part[Stack[M]]
    activation: Activation
    routing: Routing

    def __len__(self) -> int:
        return len(self.gate.weight)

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
    """The factor of q @ K.T."""
    window: int | None = None
    """The most tokens that a query sees, itself included, in a sliding-window layer."""
    soft_cap: float | None = None
    """The c with which scores become c * tanh(score / c)."""


@dataclass(frozen=True)
class PagedCache:
    """One layer's KV cache. Both tensors are on the device, and a recording holds on to them."""

    pages: Tensor
    """The keys and values, as `Backend.new_cache` lays them out."""
    block_table: Tensor
    """The page numbers of all sequences, int32 [entries]. `Batch.chunks` has each one's offset.

    An entry that is behind the layer's window may name any page, and has no effect.
    """


class Backend(ABC, Generic[M, A]):
    """One way to run a model's ops. It packs weights, holds the slots, and records steps."""

    name: str
    device = torch.device("cpu")
    """The device on which buffers are, and on which norms, biases and frequencies must be."""
    queues = False
    """Whether ops and copies into slots return before they have run. Then only `download` waits."""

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
        """A zeroed buffer for activations, in the back end's type, or in float32 if `exact`."""
        return torch.zeros(rows, width)

    def upload(self, values: NDArray[Any]) -> Tensor:
        """Put values on the device, without waiting. On the CPU the result shares their memory."""
        return torch.from_numpy(values)

    def download(self, values: Tensor) -> NDArray[Any]:
        """Bring values to the host, once every op before this call has run."""
        return values.numpy()

    # Weights. Packing is safe on any thread, beside a running step.

    @abstractmethod
    def pack(self, weight: Weight) -> M:
        """Lay out one of the base's weights, [out, in]."""

    def pack_stack(self, weights: Iterable[Weight]) -> Stack[M]:
        """Lay out one role's weights, [experts, out, in], given as a tensor or expert by expert.

        A generator need hold only one expert at a time. Each may have its own format and act-order.
        """
        return tuple(self.pack(weight) for weight in weights)

    @abstractmethod
    def pack_adapter(self, weights: AdapterWeights) -> A:
        """Lay out an adapter in host memory, ready for `install`."""

    def _shared(self, table: Table, pack: Callable[[Tensor], M]) -> M:
        """Return the one packed copy of a table, which lives while any adapter holds it."""
        packed: M | None = self._tables.get(table.digest)
        if packed is None:
            packed = self._tables.setdefault(table.digest, pack(table.values))
        return packed

    def install(self, slot: int, adapter: A | None) -> None:
        """Fill or empty a slot, between steps."""
        self._adapters[slot] = adapter

    def is_filling(self, slot: int) -> bool:
        """Whether a step that used this slot now would first wait for its copy."""
        return False

    def _adapter(self, slot: int) -> A | None:
        return None if slot < 0 else self._adapters[slot]

    @abstractmethod
    def page_bytes(self, attention: Attention) -> int:
        """The size of one KV page of one layer."""

    @abstractmethod
    def new_cache(self, attention: Attention, pages: int) -> Tensor:
        """Allocate one layer's KV pages. Their contents are arbitrary."""

    # Running.

    def record(self, step: Step) -> Step:
        """Return a faster replay of `step`, which must issue the same ops for every batch."""
        return step

    def warm_up(self, step: Step, rows: int) -> None:
        """Compile ops that no recording holds, for up to `rows` tokens, so no request waits."""

    def call(self, step: Step, batch: Batch) -> None:
        """Run `step` afresh each time, even in a recording: the place for data-dependent code."""
        step(batch)

    def close(self) -> None:
        """Give back the adapters, the threads and the device's memory. No op may follow."""
        self._adapters = [None] * len(self._adapters)

    # Ops. In each, s is token t's slot, and an adapter acts as `Update` and `TableChange` say.

    @abstractmethod
    def embed(
        self, table: Part[M], scale: float, batch: Batch, out: Tensor, ids: range = ALL_IDS
    ) -> None:
        """out[t] = scale * E[s][token_ids[t] - ids.start], or zero for a token not in `ids`.

        out: [tokens, hidden].
        """

    @abstractmethod
    def normalize(
        self, x: Tensor, norm: Norm, batch: Batch, out: Tensor, add: Tensor | None = None
    ) -> None:
        """x += add; out = x / sqrt(mean(x ** 2) + epsilon) * weight[s].

        x, add, out: [tokens, n * len(weight)], each of the n runs by itself. `out` may be `x`.
        """

    @abstractmethod
    def project(self, x: Tensor, parts: Sequence[Part[M]], batch: Batch, out: Tensor) -> None:
        """out[t] = x[t] @ W.T + (x[t] @ A[s].T) @ B[s].T * scale[s] + bias, the parts side by side.

        x: [tokens, in]. out: [tokens, the parts' outputs together].
        """

    @abstractmethod
    def angles(self, frequencies: Tensor, gain: float, batch: Batch, out: Tensor) -> None:
        """out[t] = gain * [cos(a), sin(a)], where a = positions[t] * frequencies[rotary_sets[t]].

        frequencies: [sets, n]. out: [tokens, 2 * n].
        """

    @abstractmethod
    def rotate(self, x: Tensor, angles: Tensor, head_size: int, batch: Batch) -> None:
        """Apply RoPE in place: turn each head's pair (x[i], x[n + i]) by angle i.

        x: [tokens, heads * head_size]. angles: [tokens, 2 * n], with 2 * n <= head_size.
        """

    @abstractmethod
    def attend(
        self, qkv: Tensor, attention: Attention, cache: PagedCache, batch: Batch, out: Tensor
    ) -> None:
        """Write every chunk's keys and values to its pages; then out = softmax(q @ K.T) @ V.

        qkv: [tokens, (heads + 2 * kv_heads) * head_size]. out: [tokens, heads * head_size].
        """

    @abstractmethod
    def activate(self, x: Tensor, activation: Activation, batch: Batch, out: Tensor) -> None:
        """out = activation(gate) * up, where x = [gate, up].

        x: [tokens, 2 * n]. out: [tokens, n].
        """

    @abstractmethod
    def mix_experts(
        self, x: Tensor, scores: Tensor, experts: Experts[M], batch: Batch, out: Tensor
    ) -> None:
        """out[t] = the sum of share[t, e] * down[e](activation(gate[e](x[t])) * up[e](x[t])).

        The sum is over the experts e that `experts.routing` chooses from scores[t]. Each of the
        three projections acts as in `project`, with what the adapter of s does to that expert.

        x, out: [tokens, hidden], two different buffers. scores: [tokens, experts].
        """

    @abstractmethod
    def logits(self, x: Tensor, head: Part[M], batch: Batch) -> Tensor:
        """y[t] = x[t] @ H[s].T, and minus infinity past the vocabulary of s. Never recorded.

        x: [len(batch), hidden]. Returns float32 [len(batch), the largest vocabulary or more].
        """

    # Choosing tokens. These are never recorded either.

    def likeliest(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's first largest logit, as its index and its value. A NaN is the largest."""
        peaks, tokens = logits.max(-1)
        return tokens, peaks

    def sample(self, logits: Tensor, picks: Picks) -> Tensor:
        """Draw a token from each row. A row whose largest logit is not finite gives any token."""
        return sample(logits, picks, self.upload)


AnyBackend = Backend[Any, Any]
