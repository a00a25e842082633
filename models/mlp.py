"""The feed-forward half of a layer: one gated MLP, or a mixture of them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..kernels.batch import Batch
from ..kernels.interface import Activation, AnyBackend
from .loading import Linear
from .spec import ExpertsSpec


@dataclass(frozen=True)
class Mlp:
    gate_up: Linear
    down: Linear
    activation: Activation
    expanded: Tensor
    """A buffer that all layers share, as is the next."""
    activated: Tensor

    def run(self, ops: AnyBackend, x: Tensor, batch: Batch, out: Tensor) -> None:
        ops.project(x, self.gate_up, batch, self.expanded)
        ops.activate(self.expanded, self.activation, batch, self.activated)
        ops.project(self.activated, self.down, batch, out)


@dataclass(frozen=True)
class Mixture:
    """Each expert runs the ordinary kernels on the tokens that chose it."""

    spec: ExpertsSpec
    router: Linear
    experts: tuple[Mlp, ...]
    scores: Tensor

    def run(self, ops: AnyBackend, x: Tensor, batch: Batch, out: Tensor) -> None:
        ops.project(x, self.router, batch, self.scores)
        ops.call(lambda batch: self._dispatch(ops, x, batch, out), batch)

    def _dispatch(self, ops: AnyBackend, x: Tensor, batch: Batch, out: Tensor) -> None:
        shares, choices = self.scores[: len(batch)].softmax(-1).topk(self.spec.chosen)
        if self.spec.renormalize:
            shares /= shares.sum(-1, keepdim=True)
        out[: len(batch)] = 0
        for expert in choices.unique().tolist():
            tokens, ranks = (choices == expert).nonzero().T
            gathered = x[tokens]
            y = torch.empty_like(gathered)
            self.experts[expert].run(ops, gathered, batch.select(tokens.tolist()), y)
            out.index_add_(0, tokens, y * shares[tokens, ranks, None])
