"""Turns the deltas of pooling jobs into replies. Each prompt has one delta, and none is streamed.

A reply holds its arrays as they came. They become text a slice at a time, while it is encoded.
"""

import time
import uuid
from collections.abc import Sequence
from functools import cached_property
from typing import ClassVar, TypeVar

from ....worker.frontend.delta import Delta, PooledResult
from ...metrics.request_log import RequestRecord
from ..errors import Error, Failure, error_body
from ..openai.replies import usage
from ..shapes import to_json_in_slices
from ..translator import Translator
from . import shapes
from .requests import (
    AnyTaskRequest,
    ClassifyRequest,
    EmbeddingRequest,
    RerankRequest,
    ScoreRequest,
)

R = TypeVar("R", bound=ClassifyRequest | EmbeddingRequest | ScoreRequest | RerankRequest)

# Estimates of the bytes that a reply holds. Its text exists twice: in slices, and whole.
_INPUT_BYTES = 2048
_PROMPT_TOKEN_BYTES = 40
"""For each token of a prompt, which the gateway keeps in case the request moves."""
_NUMBER_BYTES = 4
_NUMBER_BYTES_BY_FORMAT = {"float": _NUMBER_BYTES + 2 * 22, "base64": _NUMBER_BYTES + 3 * 6}
"""For each number that the reply shows. Base64 exists a third time, in the reply's dictionary."""


class _PoolingTranslator(Translator[R]):
    """What these replies have in common: ids, usage, errors, and how their size is estimated."""

    reply_note = "The reply."
    id_prefix: ClassVar[str]

    def __init__(self, body: R, record: RequestRecord) -> None:
        super().__init__(body, record)
        self.id = f"{self.id_prefix}-{body.request_id or uuid.uuid4().hex}"

    def encode(self, deltas: Sequence[Delta]) -> bytes:
        return to_json_in_slices(self.whole(deltas))

    def held_bytes(self, deltas: Sequence[Delta]) -> int:
        tokens = sum(len(delta.usage.prompt_ids) for delta in deltas if delta.usage)
        numbers = sum(delta.pooled.values.size for delta in deltas if delta.pooled)
        prompt_bytes = _INPUT_BYTES * len(deltas) + _PROMPT_TOKEN_BYTES * tokens
        return prompt_bytes + self._number_bytes() * numbers

    @staticmethod
    def error_body(failure: Failure) -> Error:
        return error_body(failure)

    def _number_bytes(self) -> int:
        """Estimated bytes for each number of a result."""
        return _NUMBER_BYTES

    def _listing(self) -> shapes.Listing:
        return {
            "id": self.id,
            "object": "list",
            "created": int(time.time()),
            "model": self.body.model,
            "usage": usage(self.record),
        }


class ClassifyTranslator(_PoolingTranslator[ClassifyRequest]):
    """Writes the reply of `/classify`."""

    body_type = ClassifyRequest
    reply_shape = shapes.Classifications
    id_prefix = "classify"

    def whole(self, deltas: Sequence[Delta]) -> shapes.Classifications:
        data: list[shapes.Classification] = [
            {
                "index": index,
                "label": result.likeliest_labels[0],
                "probs": result.values[0],
                "num_classes": len(result.labels),
            }
            for index, result in enumerate(_results(deltas))
        ]
        return {**self._listing(), "data": data}

    def _number_bytes(self) -> int:
        return _NUMBER_BYTES_BY_FORMAT["float"]


class EmbeddingTranslator(_PoolingTranslator[EmbeddingRequest]):
    """Writes the reply of `/v1/embeddings`."""

    body_type = EmbeddingRequest
    reply_shape = shapes.Embeddings
    id_prefix = "embd"

    def whole(self, deltas: Sequence[Delta]) -> shapes.Embeddings:
        encoded = self.body.encoded
        data: list[shapes.Embedding] = [
            {"index": index, "object": "embedding", "embedding": encoded(result.values[0])}
            for index, result in enumerate(_results(deltas))
        ]
        return {**self._listing(), "data": data}

    def _number_bytes(self) -> int:
        return _NUMBER_BYTES_BY_FORMAT[self.body.encoding_format]


class AnyTaskTranslator(_PoolingTranslator[AnyTaskRequest]):
    """Writes the reply of `/pooling`."""

    body_type = AnyTaskRequest
    reply_shape = shapes.Results
    id_prefix = "pooling"

    def whole(self, deltas: Sequence[Delta]) -> shapes.Results:
        data: list[shapes.Result] = []
        for index, result in enumerate(_results(deltas)):
            values = result.values if self.record.task == "token_classify" else result.values[0]
            data.append({"index": index, "object": "pooling", "data": self.body.encoded(values)})
        return {**self._listing(), "data": data}

    def _number_bytes(self) -> int:
        return _NUMBER_BYTES_BY_FORMAT[self.body.encoding_format]


class ScoreTranslator(_PoolingTranslator[ScoreRequest]):
    """Writes the reply of `/score`."""

    body_type = ScoreRequest
    reply_shape = shapes.Scores
    id_prefix = "score"

    def whole(self, deltas: Sequence[Delta]) -> shapes.Scores:
        scores = self.body.scoring(self.record.adapter).scores(_results(deltas))
        data: list[shapes.Score] = [
            {"index": index, "object": "score", "score": score}
            for index, score in enumerate(scores)
        ]
        return {**self._listing(), "data": data}


class RerankTranslator(_PoolingTranslator[RerankRequest]):
    """Writes the reply of `/v1/rerank`."""

    body_type = RerankRequest
    reply_shape = shapes.Ranking
    id_prefix = "rerank"

    def held_bytes(self, deltas: Sequence[Delta]) -> int:
        return super().held_bytes(deltas) + self._document_bytes * len(deltas)

    @cached_property
    def _document_bytes(self) -> int:
        """The mean bytes of a document that the reply repeats, in slices and whole."""
        documents = self.body.documents
        return 2 * sum(map(len, documents)) // len(documents) if self.body.return_documents else 0

    def whole(self, deltas: Sequence[Delta]) -> shapes.Ranking:
        body, tokens = self.body, self.record.prompt_tokens
        scores = body.scoring(self.record.adapter).scores(_results(deltas))
        # The sort is stable, so documents of equal score keep their order.
        best_first = sorted(range(len(scores)), key=scores.__getitem__, reverse=True)
        results = []
        for index in best_first[: body.top_n or None]:
            ranked: shapes.RankedDocument = {"index": index, "relevance_score": scores[index]}
            if body.return_documents:
                ranked["document"] = {"text": body.documents[index]}
            results.append(ranked)
        return {
            "id": self.id,
            "model": body.model,
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
            "results": results,
        }


def _results(deltas: Sequence[Delta]) -> list[PooledResult]:
    """The results in the order of their prompts, which may have finished in any other."""
    by_prompt = {delta.choice: delta.pooled for delta in deltas if delta.pooled}
    return [by_prompt[index] for index in range(len(by_prompt))]
