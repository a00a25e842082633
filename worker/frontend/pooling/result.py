"""One input of a pooling job: turns the output of its adapter's head into the caller's result.

The activation and `dimensions` are applied only here, so the server and `LLM` give equal numbers.
"""

import numpy as np

from ....kernels.batch import Floats
from ....models.tasks.task import Task
from ...engine.request import Output, Request
from ..delta import Delta, PooledResult, Usage
from ..job import Pooling

_LEAST_NORM = 1e-12  # As in torch's `normalize`, which leaves a vector of zeros as it is.


class PooledChoice:
    """Makes the one delta of a pooled request."""

    def __init__(self, index: int, request: Request, task: Task, pooling: Pooling) -> None:
        self.request = request
        self._index, self._task, self._pooling = index, task, pooling

    def take(self, output: Output) -> list[Delta]:
        assert output.pooled is not None
        convert = _embedding if self._task.name == "embed" else _probabilities
        values = convert(output.pooled, self._task, self._pooling)
        usage = Usage(self.request.prompt, output.cached_tokens)
        result = PooledResult(values, self._task.labels, self._task.similarity)
        return [Delta(self._index, "", finish="stop", usage=usage, pooled=result)]


def _probabilities(logits: Floats, task: Task, pooling: Pooling) -> Floats:
    if not pooling.use_activation or task.activation == "none":
        return logits
    powers: Floats
    if task.activation == "sigmoid":
        powers = np.exp(-np.logaddexp(0, -logits))  # No logit overflows this form.
    else:
        powers = np.exp(logits - logits.max(axis=1, keepdims=True))
        powers /= powers.sum(axis=1, keepdims=True)
    return powers


def _embedding(rows: Floats, task: Task, pooling: Pooling) -> Floats:
    """Cut and scale an embedding.

    The caller's `dimensions` are cut first, so that the result has length 1, as OpenAI's has. A
    saved `truncate_dim` is cut last, as sentence-transformers does.
    """
    rows = rows[:, : pooling.dimensions]
    if task.normalizes and pooling.use_activation:
        rows = normalized(rows)
    return rows if pooling.dimensions else rows[:, : task.truncate_dim]


def normalized(rows: Floats) -> Floats:
    """The rows scaled to length 1."""
    norms = np.linalg.norm(rows.astype(np.float64), axis=1, keepdims=True)
    scaled: Floats = (rows / np.maximum(norms, _LEAST_NORM)).astype(np.float32)
    return scaled
