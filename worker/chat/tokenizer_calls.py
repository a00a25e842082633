"""What callers may ask of an adapter's tokenizer. A replica answers, since it has the files."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..engine.request import AdapterRef
from ..frontend.async_engine import AsyncEngine
from ..frontend.job import Job


@dataclass(frozen=True)
class Tokenize:
    job: Job
    with_pieces: bool

    @property
    def adapter(self) -> AdapterRef | None:
        return self.job.adapter

    @property
    def tenant(self) -> str:
        return self.job.tenant

    async def answer(self, generator: AsyncEngine) -> dict[str, Any]:
        tokenizer = await generator.tokenizer(self.adapter, self.tenant)
        ids = await generator.tokenize(self.job)
        pieces = await asyncio.to_thread(tokenizer.pieces, ids) if self.with_pieces else None
        limit = generator.memory.max_model_len
        return {"count": len(ids), "max_model_len": limit, "tokens": ids, "token_strs": pieces}


@dataclass(frozen=True)
class Detokenize:
    adapter: AdapterRef | None
    ids: Sequence[int]
    tenant: str

    async def answer(self, generator: AsyncEngine) -> dict[str, Any]:
        return {"prompt": await generator.detokenize(self.adapter, self.ids, self.tenant)}


@dataclass(frozen=True)
class Describe:
    adapter: AdapterRef | None
    tenant: str

    async def answer(self, generator: AsyncEngine) -> dict[str, Any]:
        return (await generator.tokenizer(self.adapter, self.tenant)).info()


Question = Tokenize | Detokenize | Describe
