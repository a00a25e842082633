"""A decoder described as data. `families/` makes one from a model's config."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

from .layers.block import Block, SiteSpec
from .layers.layer_inputs import LayerInputs
from .layers.splits import TensorRank, Vocabulary
from .layers.state import SharedKv

MediaKind = Literal["image", "audio"]


class Branch(NamedTuple):
    """A block between the roles of two norms: output_norm(block(input_norm(hidden))).

    Either norm may be absent.
    """

    input_norm: str | None
    block: Block
    output_norm: str | None = None


class Sublayer(NamedTuple):
    """One residual step of a layer: hidden += output_norm(the sum of the branches)."""

    branches: tuple[Branch, ...]
    output_norm: str | None
    """The role of the norm after the sum, if there is one."""


@dataclass(frozen=True)
class LayerSpec:
    """One decoder layer: a block that mixes tokens, and then one that works on each by itself."""

    mixer: Block
    feed_forward: Block
    output_norms: bool = False
    """Whether each sublayer's output is normalized too, as in Gemma 2."""
    side_feed_forward: Block | None = None
    """A block that runs beside the feed-forward, on the hidden states before any norm.

    The two outputs are each normalized, and then added.
    """
    input_gate: Block | None = None
    """A last block, which brings in the layer's own input. It has no norm before it."""
    scaled: bool = False
    """Whether the layer ends by multiplying the hidden states by the parameter `layer_scale`."""

    def sublayers(self) -> Iterator[Sublayer]:
        def sublayer(name: str, *branches: Branch) -> Sublayer:
            return Sublayer(branches, f"{name}_output_norm" if self.output_norms else None)

        yield sublayer("mixer", Branch("mixer_norm", self.mixer))
        if self.side_feed_forward:
            main = Branch("feed_forward_norm", self.feed_forward, "main_branch_norm")
            side = Branch(None, self.side_feed_forward, "side_branch_norm")
            yield sublayer("feed_forward", main, side)
        else:
            yield sublayer("feed_forward", Branch("feed_forward_norm", self.feed_forward))
        if self.input_gate:
            yield sublayer("input_gate", Branch(None, self.input_gate))

    def blocks(self) -> list[Block]:
        """The layer's blocks in order, the mixer first."""
        return [branch.block for sublayer in self.sublayers() for branch in sublayer.branches]

    def sites(self) -> Iterator[SiteSpec]:
        """The sites of the blocks and of the norms around them."""

        def norm(role: str | None) -> list[SiteSpec]:
            return [SiteSpec(role, "norm", (self.mixer.hidden_size,))] if role else []

        for branches, sum_norm in self.sublayers():
            for input_norm, block, output_norm in branches:
                yield from (*norm(input_norm), *block.sites(), *norm(output_norm))
            yield from norm(sum_norm)
        if self.scaled:
            yield SiteSpec("layer_scale", "parameter", (1,), adaptable=False)


@dataclass(frozen=True)
class TowerSpec:
    """The encoder that turns images or audio into embeddings for the decoder."""

    kind: MediaKind
    placeholder: int
    """The token whose embeddings the tower's output replaces."""
    config: Any
    """The whole model's config, from which transformers builds the tower."""
    optional: bool = False
    """Whether a base whose tower cannot be opened serves text alone, in place of being refused."""
    rotary_axes: tuple[int, ...] = ()
    """The axis that each frequency follows under M-RoPE: time, height or width."""
    deep_layers: int = 0
    """How many of the first layers each add a further output of the tower (DeepStack)."""
    bidirectional_tokens: int = 0
    """The most tokens of one image, if they see each other both ways in some layer. Otherwise 0."""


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
    fused_transposed: bool = False
    """Whether it holds those as [experts, inputs, outputs] in memory, which adapters follow."""
    part_names: Mapping[str, str] = field(default_factory=dict)
    """The name under which some trainers adapt one role of a fused module by itself, by role."""
    renames: tuple[tuple[str, str], ...] = ()
    """Pairs of (a prefix that some files give module names, the prefix that `names` uses).

    The first pair that fits a name applies.
    """
    inner_renames: tuple[tuple[str, str], ...] = ()
    """Pairs of (a part that some files have within module names, the part that `names` has)."""
    unserved: tuple[str, ...] = ()
    """The name prefixes of towers. An adapter may hold untrained pairs on one that is not run."""
    unused: tuple[str, ...] = ()
    """The name prefixes of modules on which no answer depends. Adapters' changes are dropped."""

    pad_token_id: int | None = None
    """The config's pad token, which a sequence classifier passes over at a prompt's end."""
    embedding_scale: float = 1.0
    token_aliases: tuple[tuple[int, int], ...] = ()
    """Pairs of (a token, the token whose embeddings it takes in place of its own)."""
    layer_inputs: LayerInputs | None = None
    """The source of the inputs that the layers' `input_gate`s bring in, if they have any."""
    norm_offset: float = 0.0
    """The constant that is added to every saved norm weight, such as Gemma's 1."""
    logit_soft_cap: float | None = None
    long_rope_after: int | None = None
    """The length past which a sequence uses LongRoPE's second set of frequencies."""
    tower: TowerSpec | None = None

    @cached_property
    def first_shared_cache(self) -> int | None:
        """The first layer whose KV cache a later layer reads, or None if there is none."""
        states = (layer.mixer.state(TensorRank()) for layer in self.layers)
        return min((state.layer for state in states if isinstance(state, SharedKv)), default=None)

    def offset_of(self, norm: SiteSpec) -> float:
        """The constant that is added to this norm's saved weight."""
        return self.norm_offset if norm.takes_offset else 0.0

    def sites(self) -> Iterator[tuple[int | None, SiteSpec]]:
        """Every site with its layer, if it is in one, in the order in which a step reads them."""
        table, tokens = (self.vocab_size, self.hidden_size), Vocabulary(self.vocab_size)
        yield None, SiteSpec("embedding", "embedding", table, split_outputs=tokens)
        if self.layer_inputs:
            for site in self.layer_inputs.sites():
                yield None, site
        for index, layer in enumerate(self.layers):
            for site in layer.sites():
                yield index, site
        yield None, SiteSpec("norm", "norm", (self.hidden_size,))
        yield None, SiteSpec("head", "head", table, split_outputs=tokens)
