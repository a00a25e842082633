"""The parts of a weight that PiSSA and OLoRA start from, found without decomposing all of it.

Each function returns float32 factors a [rank, in] and b [out, rank], in the order and with the
balance that PEFT gives them at a scale of 1. The factors for a lower rank are a prefix of these.

The arithmetic is in float64, so the results are nearer to the true ones than PEFT's own, which
are float32. The weight stays in its own type, and only a run of its rows is widened at a time.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..methods.pissa import Pair

_RUN_VALUES = 2**18  # How many of the weight's values are widened at a time. They stay in cache.
_LEAST_BLOCK = 8  # Narrower products are limited by the speed of memory.
_TOLERANCE = 1e-8  # The residual that counts as converged. float32 resolves 1e-7.
_ROUNDING = 1e-12  # A value this small beside the largest may be float64's rounding alone.


def leading_columns(weight: Tensor, rank: int) -> Pair:
    """OLoRA's pair: the first `rank` columns of Q and rows of R, where weight = Q @ R.

    Those columns of Q depend only on the weight's first `rank` columns.
    """
    q = torch.linalg.qr(weight[:, :rank].double()).Q
    r = torch.zeros(rank, weight.shape[1], dtype=torch.float64)
    for rows, values in _runs(weight):
        r.addmm_(q[rows].T, values)
    return Pair(r.float(), q.float())


def principal_components(weight: Tensor, rank: int) -> Pair:
    """PiSSA's pair: the first `rank` singular vectors, each times the root of its value."""
    if weight.shape[0] < weight.shape[1]:
        a, b = principal_components(weight.T.contiguous(), rank)
        return Pair(b.T, a.T)
    right = _by_lanczos(weight, rank)
    if right is None:
        right = _by_gram_matrix(weight, rank)
    left = torch.cat([values @ right for _, values in _runs(weight)])
    roots = left.norm(dim=0).sqrt()
    return Pair((right * roots).T.float(), (left / roots.where(roots > 0, 1)).float())


def _by_gram_matrix(weight: Tensor, rank: int) -> Tensor:
    """The first right singular vectors, as columns, from all eigenvectors of weight.T @ weight."""
    gram = torch.zeros(weight.shape[1], weight.shape[1], dtype=torch.float64)
    for _, values in _runs(weight):
        gram.addmm_(values.T, values)
    vectors: Tensor = torch.linalg.eigh(gram).eigenvectors
    return vectors[:, -rank:].flip(1)


def _by_lanczos(weight: Tensor, rank: int) -> Tensor | None:
    """The first right singular vectors, as columns, by block Lanczos on weight.T @ weight.

    The basis grows until their residuals vanish. A block is at least `rank` wide, so that repeated
    singular values are all found. The result is None where the Gram matrix is the better way: if
    the basis would fill half the space, or if the weight's rank runs out.
    """
    size, width = weight.shape[1], max(rank, _LEAST_BLOCK)
    if size < 16 * width:
        return None
    generator = torch.Generator().manual_seed(0)
    block = torch.linalg.qr(torch.randn(size, width, dtype=torch.float64, generator=generator)).Q
    basis = torch.empty(size // 2, size, dtype=torch.float64)  # A vector in each row.
    projected = torch.zeros(size // 2, size // 2, dtype=torch.float64)  # Only its lower half.
    next_check = 4 * width
    for end in range(width, size // 2 + 1, width):
        known = basis[:end]
        known[-width:] = block.T
        image = torch.zeros_like(block)
        for _, values in _runs(weight):
            image.addmm_(values.T, values @ block)
        along = known @ image
        projected[end - width : end, :end] = along.T
        image -= known.T @ along
        block, beyond = torch.linalg.qr(image)
        if beyond.diagonal().abs().min() <= _ROUNDING * projected.diagonal().max():
            return None
        # A second pass removes the rounding errors of the first.
        block = torch.linalg.qr(block - known.T @ (known @ block)).Q
        if end >= next_check:
            next_check = end + end // 8
            squares, vectors = torch.linalg.eigh(projected[:end, :end])
            squares, vectors = squares[-rank:].flip(0), vectors[:, -rank:].flip(1)
            residuals = (beyond @ vectors[-width:]).norm(dim=0)
            if residuals.max() <= _TOLERANCE * (squares[0] * squares[-1]).sqrt():
                return torch.mm(known.T, vectors)
    return None


def _runs(weight: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Yield each run of the weight's rows, with its values in float64."""
    step = max(64, _RUN_VALUES // weight.shape[1])
    for start in range(0, len(weight), step):
        rows = slice(start, start + step)
        yield rows, weight[rows].double()
