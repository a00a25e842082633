"""The feed-forward half of a layer: one gated MLP, or a mixture of them."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ...kernels.batch import Batch
from ...kernels.interface import Activation, AnyBackend
from ..checkpoint.load import Linear
from ..spec import ExpertsSpec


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
        shares, chosen = self.scores[: len(batch)].float().softmax(-1).topk(self.spec.chosen)
        if self.spec.renormalize:
            shares /= shares.sum(-1, keepdim=True)
        out[: len(batch)].zero_()
        choices = ops.download(chosen)
        for expert in np.unique(choices):
            places = np.stack(np.nonzero(choices == expert))
            tokens, picks = ops.upload(places)
            gathered = x[tokens]
            y = torch.empty_like(gathered)
            self.experts[expert].run(ops, gathered, batch.select(places[0].tolist()), y)
            out.index_add_(0, tokens, y.mul_(shares[tokens, picks, None]))
