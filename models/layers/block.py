"""What a block is: the mixer or the feed-forward of one decoder layer.

A `Block` is plain, hashable data, which a family makes from a config. It declares its sites and its
state, and from those alone other modules check the checkpoint, cut it among ranks, plan memory and
read adapters. `Block.load` then gives a `LoadedBlock`, which runs.

- `sites()` lists the weights in the order in which a step reads them. Back ends prefetch by it.
- A role is unique within a layer, and `DecoderSpec.names` says which module of the files holds it.
- `run` calls only back-end ops, on buffers that were taken at load, so that a step can be recorded
  once. Code that depends on the batch goes through `ops.call`.
- The decoder adds up the tensor ranks' outputs. So a block splits the outputs of its first
  projections and the inputs of its last, and calls no collective.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from torch import Tensor

from ...kernels.batch import Batch
from ...kernels.interface import AnyBackend, Cache, Norm, Part, Stack
from .rope import Rope
from .splits import Sections, Split, TensorRank
from .state import State

AllReduce = Callable[[Tensor, Batch], None]
"""A function that adds up a buffer over the tensor ranks, in place."""

Kind = Literal["embedding", "head", "linear", "norm", "convolution", "parameter"]
"""The kind of a weight. A `parameter` is a bare tensor, whose name in files has no `.weight`."""

Linear = tuple[Part[Any], ...]
"""Packed weights that `ops.project` applies to one input, with their outputs side by side."""


@dataclass(frozen=True)
class SiteSpec:
    """One weight of a block, as the block declares it."""

    role: str
    kind: Kind
    shape: tuple[int, ...]
    """The whole weight's shape, outputs first. Where there are experts, it is one expert's."""
    has_bias: bool = False
    split_outputs: Split | Sections | None = None
    """How tensor ranks divide the first axis. With None, every rank holds all of it."""
    split_inputs: Split | None = None
    """How tensor ranks divide the second axis. Their products are then partial sums."""
    quantizable: bool = True
    """Whether quantizing at load may round this linear weight."""
    adaptable: bool = True
    """Whether adapters may change this weight. If not, an adapter that does is refused."""
    takes_offset: bool = True
    """Whether the decoder's `norm_offset` is added to this norm's saved weight."""
    in_router: bool = False
    """Whether this weight is a part of a router, and so is small."""
    fed_by: str | None = None
    """The role whose outputs are factors of this weight's inputs, one of each, and of no others."""
    factor: float = 1.0
    """The constant by which the saved values of a `parameter` are multiplied."""
    is_logarithm: bool = False
    """Whether files hold the logarithms of a `parameter`'s values."""
    experts: int | None = None
    """How many weights of this shape are stacked in the site, one for each expert."""
    interleave: int = 1
    """How many times the roles alternate along the outputs of a module that holds several.

    With 1, each role's outputs are contiguous.
    """

    def values_of(self, saved: Tensor) -> Tensor:
        """The float32 values that ops take for a `parameter`, from those that a file holds."""
        return (saved.float().exp() if self.is_logarithm else saved.float()) * self.factor


class Loader(Protocol):
    """The source of a block's weights and buffers in `Block.load`. Weights are cut for the rank."""

    @property
    def rank(self) -> TensorRank: ...

    def linear(self, *roles: str) -> Linear:
        """Load the linear weights of these roles, as one fused projection."""

    def stacked(self, role: str) -> Part[Stack[Any]]:
        """Load this role's weight for every expert, for `ops.mix_experts`."""

    def norm(self, role: str) -> Norm: ...

    def weightless_norm(self, size: int) -> Norm:
        """Make an RMSNorm of `size` values that has no weight."""

    def parameter(self, role: str) -> Tensor:
        """Load this role's weight as a plain float32 tensor on the device."""

    def replaceable(self, role: str) -> Part[Tensor]:
        """Load this role's vector as `parameter` does, for an op that lets adapters replace it."""

    def buffer(self, name: str, width: int) -> Tensor:
        """Return a buffer for activations, [most tokens in a step, width].

        Blocks that ask for the same name and width share one buffer.
        """

    def angles(self, rope: Rope) -> Tensor:
        """The buffer that holds each token's cosines and sines under `rope` during a step."""


class LoadedBlock(Protocol):
    """One rank's part of a block, with its weights in a back end."""

    def run(
        self, ops: AnyBackend, x: Tensor, batch: Batch, cache: Cache | None, out: Tensor
    ) -> None:
        """Run the block on x, and write this rank's partial sum of the result to `out`.

        x, out: [tokens, hidden]. `cache` is the memory that `Block.state` asked for: a
        `StateCache` for a `Recurrent`, a `PagedCache` for the other kinds, or None.
        """


@dataclass(frozen=True)
class Block(ABC):
    """A mixer or a feed-forward: a function from normalized hidden states to their update."""

    hidden_size: int

    @abstractmethod
    def sites(self) -> Iterable[SiteSpec]:
        """Every weight of the block."""

    def state(self, rank: TensorRank) -> State | None:
        """What a mixer keeps of each sequence between steps on `rank`, if anything."""
        return None

    @abstractmethod
    def workspace_width(self) -> int:
        """About how many activations the whole block holds for each token, for the memory plan."""

    @abstractmethod
    def load(self, loader: Loader) -> LoadedBlock: ...
