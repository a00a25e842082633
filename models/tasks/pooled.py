"""What a request that generates nothing wants of its prompt's final hidden states."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from ...kernels.batch import Floats

Reduction = Literal["each", "mean", "weighted_mean", "mean_sqrt_length", "max"]
"""How the states of several tokens become a result. All but `each` make one row of them.

- `each` keeps a row for every token.
- `weighted_mean` weights a token by its position in the prompt, counted from 1.
- `mean_sqrt_length` divides the sum by the square root of the number of tokens.
- `max` takes the largest value of each column.
"""


@dataclass(frozen=True)
class PooledRange:
    """The positions from `start` up to `end` whose final, normalized states are reduced.

    Last-token and first-token pooling are ranges of one position.
    """

    start: int
    end: int
    reduction: Reduction = "each"

    def weights(self, start: int, end: int) -> Floats:
        """The factors on the states of some of the positions, if the reduction is a sum."""
        count = self.end - self.start
        if self.reduction == "weighted_mean":
            total = count * (self.start + 1 + self.end) / 2
            return (np.arange(start + 1, end + 1) / total).astype(np.float32)
        divisor = count**0.5 if self.reduction == "mean_sqrt_length" else count
        return np.full(end - start, 1 / divisor, np.float32)
