"""The shapes of the replies of classifiers, reward models and embedders."""

from typing import Literal, NotRequired

from ..openai.shapes import Usage
from ..shapes import Matrix, Shape, Vector


class Listing(Shape):
    """The fields of every reply that lists a result for each input, in their order."""

    id: str
    object: Literal["list"]
    created: int
    model: str
    usage: Usage


class Classification(Shape):
    """A classifier's outputs for one input, and the name of the largest."""

    index: int
    label: str
    probs: Vector
    num_classes: int


class Classifications(Listing):
    """The reply of `/classify`."""

    data: list[Classification]


class Embedding(Shape):
    """One input's embedding, as numbers or in base64."""

    index: int
    object: Literal["embedding"]
    embedding: Vector | str


class Embeddings(Listing):
    """The reply of `/v1/embeddings`."""

    data: list[Embedding]


class Result(Shape):
    """One input's result, as numbers or in base64. A token classifier gives a row per token."""

    index: int
    object: Literal["pooling"]
    data: Vector | Matrix | str


class Results(Listing):
    """The reply of `/pooling`."""

    data: list[Result]


class Score(Shape):
    """How well one document fits its query."""

    index: int
    object: Literal["score"]
    score: float


class Scores(Listing):
    """The reply of `/score`."""

    data: list[Score]


class Document(Shape):
    """A query or a document, as an object."""

    text: str


class RankedDocument(Shape):
    """A document's score. `index` is its place in the request."""

    index: int
    document: NotRequired[Document]
    relevance_score: float


class RankingUsage(Shape):
    """The tokens of all prompts that were run."""

    prompt_tokens: int
    total_tokens: int


class Ranking(Shape):
    """The reply of `/v1/rerank`, with the best document first."""

    id: str
    model: str
    usage: RankingUsage
    results: list[RankedDocument]
