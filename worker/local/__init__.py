"""The engine in the caller's own process, for batch jobs and notebooks. Start at llm.py.

`LLM` and the types of its results are public, and docs/python.md describes them.
"""

from .llm import LLM
from .results import Answer, Classification, Embedding, TokenClassification

__all__ = ["LLM", "Answer", "Classification", "Embedding", "TokenClassification"]
