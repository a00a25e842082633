"""The routes of classifiers, reward models and embedders, under all of vLLM's paths for them."""

from functools import partial

from ..gateway import Gateway
from ..inference import add_inference_route
from ..routes import Router
from .replies import (
    AnyTaskTranslator,
    ClassifyTranslator,
    EmbeddingTranslator,
    RerankTranslator,
    ScoreTranslator,
)


def routes(gateway: Gateway) -> Router:
    router = Router("Classifiers and embedders")
    add = partial(add_inference_route, router, gateway)
    query, documents = "Where do fish live?", ["Fish live in water.", "Birds live in trees."]

    example: dict[str, object] = {"model": "router", "input": documents}
    add("/classify", "Classify texts or chats", ClassifyTranslator, example)
    example = {"model": "tagger", "input": query, "task": "token_classify"}
    add("/pooling", "Classify tokens, or give any task's bare results", AnyTaskTranslator, example)
    example = {"model": "retriever", "input": documents}
    add("/v1/embeddings", "Embed texts or chats", EmbeddingTranslator, example)

    example = {"model": "retriever", "queries": query, "documents": documents}
    for path in ("/score", "/v1/score"):
        add(path, "Score documents against queries", ScoreTranslator, example)
    example = {"model": "retriever", "query": query, "documents": documents, "top_n": 1}
    for path in ("/v1/rerank", "/v2/rerank", "/rerank"):
        add(path, "Order documents by their fit to a query", RerankTranslator, example)
    return router
