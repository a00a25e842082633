"""Scores documents for queries, with a reranker or with an embedder."""

from collections.abc import Sequence

import numpy as np

from ....kernels.batch import Floats
from ....models.errors import RequestError
from ....models.tasks.task import Similarity, TaskName
from ...engine.request import AdapterRef
from ..delta import PooledResult
from ..job import Prompt, TextPair
from .result import normalized

SCORING_TASKS: tuple[TaskName, ...] = ("classify", "embed")


class Scoring:
    """Makes the prompts that score some documents, and turns their results into the scores.

    Either one query goes with every document, or each document has its own. A reranker reads each
    pair as one prompt. An embedder reads each text by itself, and a score compares two of them.
    """

    def __init__(
        self, queries: Sequence[str], documents: Sequence[str], adapter: AdapterRef | None
    ) -> None:
        if len(queries) not in (1, len(documents)):
            raise RequestError(
                f"There are {len(queries)} queries for {len(documents)} documents. Send one "
                "query, or one for each document.",
                "queries",
            )
        self.prompts: tuple[Prompt, ...]
        self.queries: int | None = None
        """The value for `Pooling.queries`."""
        if adapter and adapter.task == "embed":
            self.prompts, self.queries = (*queries, *documents), len(queries)
        else:
            repeated = list(queries) * len(documents) if len(queries) == 1 else queries
            self.prompts = tuple(map(TextPair, repeated, documents))

    def scores(self, results: Sequence[PooledResult]) -> list[float]:
        """Each document's score. `results` are in the order of `prompts`."""
        rows = np.concatenate([result.values for result in results])
        if self.queries is None:
            return [float(score) for score in rows[:, 0]]
        return _compare(rows[: self.queries], rows[self.queries :], results[0].similarity)


def _compare(queries: Floats, documents: Floats, similarity: Similarity) -> list[float]:
    """Each document's similarity to its query, as in sentence-transformers. Higher is closer."""
    if similarity == "cosine":
        queries, documents = normalized(queries), normalized(documents)
    wide = documents.astype(np.float64)  # No sum of finite float32 products overflows this.
    if similarity in ("cosine", "dot"):
        scores = (queries * wide).sum(axis=1)
    else:
        scores = -np.linalg.norm(queries - wide, ord=1 if similarity == "manhattan" else 2, axis=1)
    return [float(score) for score in scores]
