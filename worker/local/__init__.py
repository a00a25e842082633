"""The engine in the caller's own process, for batch jobs and notebooks. Start at llm.py.

`LLM` and `Answer` are public, and docs/python.md describes them.
"""

from .jobs import Answer
from .llm import LLM

__all__ = ["LLM", "Answer"]
