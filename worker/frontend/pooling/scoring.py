"""Scores documents for queries, with a reranker or with an embedder."""

from collections.abc import Sequence

import numpy as np

from ....models.errors import RequestError
from ....models.tasks.task import TaskName
from ...engine.request import AdapterRef
from ..delta import PooledResult
from ..job import Prompt, TextPair
from .result import normalized

SCORING_TASKS: tuple[TaskName, ...] = ("classify", "embed")


class Scoring:
    """The prompts that score some documents, and the way from their results to the scores.

    Either one query goes with every document, or each document has its own. A reranker reads each
    pair as one prompt. An embedder reads each text by itself, and a score is the cosine of two.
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
        rows = normalized(rows)
        cosines = (rows[: self.queries] * rows[self.queries :]).sum(axis=1)
        return [float(cosine) for cosine in cosines]
