"""The calls that a gateway sends to a replica for `/tokenize`, `/detokenize` and `/tokenizer_info`.

They go to a replica, since only replicas open an adapter's tokenizer. Each such `Question` has an
adapter and a tenant, by which it is routed as a job is. Its `answer` method returns the JSON of the
HTTP reply.
"""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..engine.request import AdapterRef
from .async_engine import AsyncEngine
from .job import Job


@dataclass(frozen=True)
class Tokenize:
    """Asks for the tokens of a job's prompt, exactly as the model would get them."""

    job: Job
    with_pieces: bool
    """Whether each token's spelling in the vocabulary is wanted too."""

    @property
    def adapter(self) -> AdapterRef | None:
        return self.job.adapter

    @property
    def tenant(self) -> str:
        return self.job.tenant

    async def answer(self, engine: AsyncEngine) -> dict[str, Any]:
        tokenizer = await engine.tokenizer(self.adapter, self.tenant)
        ids = await engine.tokenize(self.job)
        pieces = await asyncio.to_thread(tokenizer.pieces, ids) if self.with_pieces else None
        limit = engine.memory.max_model_len - tokenizer.task.virtual_tokens
        return {"count": len(ids), "max_model_len": limit, "tokens": ids, "token_strs": pieces}


@dataclass(frozen=True)
class Detokenize:
    """Asks for the text of token ids, with special tokens spelled out."""

    adapter: AdapterRef | None
    ids: Sequence[int]
    tenant: str

    async def answer(self, engine: AsyncEngine) -> dict[str, Any]:
        return {"prompt": await engine.detokenize(self.adapter, self.ids, self.tenant)}


@dataclass(frozen=True)
class Describe:
    """Asks for a tokenizer's settings, special tokens and chat template."""

    adapter: AdapterRef | None
    tenant: str

    async def answer(self, engine: AsyncEngine) -> dict[str, Any]:
        return (await engine.tokenizer(self.adapter, self.tenant)).info()


Question = Tokenize | Detokenize | Describe
