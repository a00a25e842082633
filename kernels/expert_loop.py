"""`Backend.mix_experts` as a loop on the host, which the reference and Triton back ends use."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from .batch import Batch
from .interface import AnyBackend, Routing

RunExpert = Callable[[int, Tensor, Batch, Tensor], None]
"""A function of (expert, x, batch, out) that runs one expert's MLP on x and writes to out."""


def route(scores: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    """Choose each token's experts from the router's scores.

    Returns the chosen experts' weights in the token's output, and their numbers. Both are [tokens,
    chosen].
    """
    shares, experts = scores.float().softmax(-1).topk(routing.chosen)
    if routing.renormalize:
        shares /= shares.sum(-1, keepdim=True)
    return shares, experts


def loop_over_experts(
    ops: AnyBackend,
    x: Tensor,
    scores: Tensor,
    routing: Routing,
    run_expert: RunExpert,
    batch: Batch,
    out: Tensor,
) -> None:
    """Run each expert on the tokens that chose it, and write the weighted sum to `out`.

    The host waits for the device once, to read which experts were chosen.
    """
    shares, experts = route(scores[: len(batch)], routing)
    out[: len(batch)].zero_()
    choices = ops.download(experts)
    for expert in np.unique(choices).tolist():
        places = np.stack(np.nonzero(choices == expert))
        tokens, columns = ops.upload(places)
        gathered = x[tokens]
        y = torch.empty_like(gathered)
        run_expert(expert, gathered, batch.select(places[0].tolist()), y)
        out.index_add_(0, tokens, y.mul_(shares[tokens, columns, None]))
