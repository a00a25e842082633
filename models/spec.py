"""A decoder described as data. `families.py` makes one from a model's config."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from ..kernels.interface import Activation
from .layers.rope import Rope

MediaKind = Literal["image", "audio"]


@dataclass(frozen=True)
class LayerSpec:
    rope: Rope
    window: int | None = None
    has_experts: bool = False


@dataclass(frozen=True)
class ExpertsSpec:
    count: int
    chosen: int
    size: int
    renormalize: bool


@dataclass(frozen=True)
class TowerSpec:
    kind: MediaKind
    placeholder: int
    """The token whose embeddings the tower's output replaces."""
    config: Any
    """The whole model's, from which transformers builds the tower."""


@dataclass(frozen=True)
class DecoderSpec:
    vocab_size: int
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_size: int
    layers: tuple[LayerSpec, ...]
    max_length: int
    epsilon: float
    activation: Activation
    attention_scale: float
    tied: bool

    names: Mapping[str, str]
    """The module that holds each role. Roles that share a module are stacked in it, in order."""
    biased: frozenset[str] = frozenset()
    """The roles that have a bias."""
    interleaved_qkv: bool = False
    """A fused q, k and v repeats [the group's query heads, key, value] for each KV head."""
    renames: tuple[tuple[str, str], ...] = ()
    """Other prefixes that files use, each with ours."""
    unserved: tuple[str, ...] = ()
    """Prefixes of the modules that text never passes through."""

    embedding_scale: float = 1.0
    norm_offset: float = 0.0
    """Added to every saved norm weight."""
    attention_soft_cap: float | None = None
    logit_soft_cap: float | None = None
    experts: ExpertsSpec | None = None
    tower: TowerSpec | None = None
    rotary_axes: tuple[int, ...] = ()
    """Under M-RoPE, the axis that each frequency follows: time, height or width."""

    def rotary_set(self, length: int) -> int:
        """Which rotary frequencies a sequence of this length uses, for all of its tokens."""
        long_after = self.layers[0].rope.long_after
        return int(long_after is not None and length > long_after)
