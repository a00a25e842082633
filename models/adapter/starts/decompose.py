"""The parts of a weight that PiSSA and OLoRA start from, found without decomposing all of it.

Each function returns float32 factors a [rank, in] and b [out, rank], in the order and with the
balance that PEFT gives them at a scale of 1. The factors for a lower rank are a prefix of these.

The arithmetic is in float64, so the results are nearer to the true ones than PEFT's own, which
are float32. The weight stays in its own type, and only a run of its rows is widened at a time.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from .start import Pair

_RUN_VALUES = 2**18  # How many of the weight's values are widened at a time. They stay in cache.
_BLOCK = 8  # A narrower block is limited by the speed of memory. A wider one converges later.
_TOLERANCE = 1e-8  # The residual that counts as converged. float32 resolves 1e-7.
_REPEATED = 1e-6  # Eigenvalues this close, beside the largest, count as one that is repeated.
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
    left = torch.cat([right @ values.T for _, values in _runs(weight)], dim=1)
    roots = left.norm(dim=1, keepdim=True).sqrt()
    return Pair((right * roots).float(), (left / roots.where(roots > 0, 1)).T.float())


def _by_gram_matrix(weight: Tensor, rank: int) -> Tensor:
    """The first right singular vectors, as rows, from all eigenvectors of weight.T @ weight."""
    gram = torch.zeros(weight.shape[1], weight.shape[1], dtype=torch.float64)
    for _, values in _runs(weight):
        gram.addmm_(values.T, values)
    vectors: Tensor = torch.linalg.eigh(gram).eigenvectors
    return vectors[:, -rank:].flip(1).T


def _by_lanczos(weight: Tensor, rank: int) -> Tensor | None:
    """The first right singular vectors, as rows, by block Lanczos on weight.T @ weight.

    The basis grows until their residuals vanish. The result is None where only the Gram matrix will
    do: if the basis would fill half the space, if the weight's rank runs out, or if a singular
    value is repeated so often that a block cannot find all of its vectors.

    Vectors are rows throughout, which makes the products with the weight twice as quick.
    """
    size = weight.shape[1]
    if size < 16 * max(rank, _BLOCK):
        return None
    generator = torch.Generator().manual_seed(0)
    block = _orthonormal(torch.randn(_BLOCK, size, dtype=torch.float64, generator=generator))
    basis = torch.empty(size // 2, size, dtype=torch.float64)
    projected = torch.zeros(size // 2, size // 2, dtype=torch.float64)  # Only its lower half.
    next_check = 4 * max(rank, _BLOCK)
    for end in range(_BLOCK, size // 2 + 1, _BLOCK):
        known = basis[:end]
        known[-_BLOCK:] = block
        image = torch.zeros(_BLOCK, size, dtype=torch.float64)
        for _, values in _runs(weight):
            image.addmm_(block @ values.T, values)
        along = projected[end - _BLOCK : end, :end] = image @ known.T
        columns, beyond = torch.linalg.qr((image - along @ known).T)
        if beyond.diagonal().abs().min() <= _ROUNDING * projected.diagonal().max():
            return None
        # A second pass removes the rounding errors of the first.
        block = _orthonormal(columns.T - columns.T @ known.T @ known)
        if end >= next_check:
            next_check = end + end // 12
            squares, vectors = torch.linalg.eigh(projected[:end, :end])
            squares, vectors = squares[-rank:].flip(0), vectors[:, -rank:].flip(1)
            residuals = (beyond @ vectors[-_BLOCK:]).norm(dim=0)
            if residuals.max() <= _TOLERANCE * (squares[0] * squares[-1]).sqrt():
                return None if _fills_a_block(squares) else torch.mm(vectors.T, known)
    return None


def _orthonormal(rows: Tensor) -> Tensor:
    """Orthonormal rows that span the same space."""
    columns: Tensor = torch.linalg.qr(rows.T).Q
    return columns.T.contiguous()


def _fills_a_block(squares: Tensor) -> bool:
    """Whether one of these falling eigenvalues is repeated as often as a block has vectors."""
    spreads = squares[: 1 - _BLOCK] - squares[_BLOCK - 1 :]
    return bool((spreads <= _REPEATED * squares[0]).any())


def _runs(weight: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Yield each run of the weight's rows, with a float64 copy that lasts until the next."""
    step = max(64, _RUN_VALUES // weight.shape[1])
    widened = torch.empty(min(step, len(weight)), weight.shape[1], dtype=torch.float64)
    for start in range(0, len(weight), step):
        run = weight[start : start + step]
        yield slice(start, start + step), widened[: len(run)].copy_(run)
