"""A decoder described as data. `families/` makes one from a model's config."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from .layers.block import Block, SiteSpec
from .layers.splits import Vocabulary

MediaKind = Literal["image", "audio"]


class Sublayer(NamedTuple):
    """One residual step of a layer: hidden += output_norm(block(input_norm(hidden)))."""

    input_norm: str
    """The role of the norm before the block."""
    block: Block
    output_norm: str | None
    """The role of the norm after the block, if there is one."""


@dataclass(frozen=True)
class LayerSpec:
    """One decoder layer: a block that mixes tokens, and then one that works on each by itself."""

    mixer: Block
    feed_forward: Block
    output_norms: bool = False
    """Whether each block's output is normalized too, as in Gemma 2."""

    def sublayers(self) -> Iterator[Sublayer]:
        for name, block in (("mixer", self.mixer), ("feed_forward", self.feed_forward)):
            output_norm = f"{name}_output_norm" if self.output_norms else None
            yield Sublayer(f"{name}_norm", block, output_norm)

    def sites(self) -> Iterator[SiteSpec]:
        """The sites of the blocks and of the norms around them."""
        for input_norm, block, output_norm in self.sublayers():
            yield SiteSpec(input_norm, "norm", (block.hidden_size,))
            yield from block.sites()
            if output_norm:
                yield SiteSpec(output_norm, "norm", (block.hidden_size,))


@dataclass(frozen=True)
class TowerSpec:
    """The encoder that turns images or audio into embeddings for the decoder."""

    kind: MediaKind
    placeholder: int
    """The token whose embeddings the tower's output replaces."""
    config: Any
    """The whole model's config, from which transformers builds the tower."""


@dataclass(frozen=True)
class DecoderSpec:
    """A whole model: an embedding, layers, a final norm and a head, and their names in files."""

    vocab_size: int
    hidden_size: int
    layers: tuple[LayerSpec, ...]
    max_length: int
    epsilon: float
    """The term that every RMS norm adds to the mean square."""
    tied: bool
    """Whether the config ties the head to the embedding."""
    fingerprint_sizes: tuple[int, ...]
    """The config's sizes that go into the base's stored fingerprint.

    They must never change for a given base, or its existing fleets would fail to start.
    """

    names: Mapping[str, str]
    """The name of the module that holds each role.

    Roles that share a module follow one another along its outputs.
    """
    fused_names: Mapping[str, str] = field(default_factory=dict)
    """The 3-D parameter in which transformers 5 holds all experts' weights, by role."""
    renames: tuple[tuple[str, str], ...] = ()
    """Pairs of (a prefix that some files give module names, the prefix that `names` uses)."""
    unserved: tuple[str, ...] = ()
    """The name prefixes of modules that are not run, such as Gemma 3's vision tower."""

    embedding_scale: float = 1.0
    norm_offset: float = 0.0
    """The constant that is added to every saved norm weight, such as Gemma's 1."""
    logit_soft_cap: float | None = None
    long_rope_after: int | None = None
    """The length past which a sequence uses LongRoPE's second set of frequencies."""
    tower: TowerSpec | None = None
    rotary_axes: tuple[int, ...] = ()
    """The axis that each frequency follows under M-RoPE: time, height or width."""

    def sites(self) -> Iterator[tuple[int | None, SiteSpec]]:
        """Every site with its layer, if it is in one, in the order in which a step reads them."""
        table, tokens = (self.vocab_size, self.hidden_size), Vocabulary(self.vocab_size)
        yield None, SiteSpec("embedding", "embedding", table, split_outputs=tokens)
        for index, layer in enumerate(self.layers):
            for site in layer.sites():
                yield index, site
        yield None, SiteSpec("norm", "norm", (self.hidden_size,))
        yield None, SiteSpec("head", "head", table, split_outputs=tokens)
