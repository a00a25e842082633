"""Refuses a text that is far too long before it is tokenized whole, at 300 bytes for each token."""

import asyncio

from ...models.errors import RequestError
from ...models.text.tokenizer import Tokenizer
from ..shares import Turns
from .job import Chat, Job, field_of

MAX_TOKENS = 2**20
"""Of a text that need not fit the context, unless twice the context is more."""
MAX_CHARACTERS = 2**22
_CHARACTERS_PER_TOKEN = 8  # For a context that holds more than that.
_SHORT_CHARACTERS = 2**18
_SLICE_CHARACTERS = 2**16


class LongTexts:
    def __init__(self, max_model_len: int) -> None:
        self._context = max_model_len
        self._characters = max(MAX_CHARACTERS, _CHARACTERS_PER_TOKEN * max_model_len)
        # Counting takes about as long as tokenizing, so turns here spread that out too.
        self._turns = Turns(1)

    async def require_bounded(self, job: Job, tokenizer: Tokenizer, must_fit: bool) -> None:
        """A chat must be rendered. A text that is only a little too long is the engine's to refuse.

        A count in slices is off by a few tokens at each cut, so the context gets a wide margin.
        """
        param = field_of(job.prompts[0])
        prompts = (each.text if isinstance(each, Chat) else each for each in job.prompts)
        texts = [each for each in prompts if isinstance(each, str)]
        if job.progress or sum(map(len, texts)) <= _SHORT_CHARACTERS:
            return
        most = max(2 * self._context, 0 if must_fit else MAX_TOKENS)
        if max(map(len, texts)) > self._characters:
            raise self._refusal(f"{self._characters} characters", param)
        async with self._turns.turn(job.tenant):
            for text in texts:
                if await _has_more_tokens(text, most, tokenizer):
                    raise self._refusal(f"{most} tokens", param)

    def _refusal(self, limit: str, param: str) -> RequestError:
        return RequestError(
            f"This model's maximum context length is {self._context} tokens, and a prompt of more "
            f"than {limit} is not even tokenized.",
            param,
        )


async def _has_more_tokens(text: str, most: int, tokenizer: Tokenizer) -> bool:
    for start in range(0, len(text), _SLICE_CHARACTERS):
        piece = text[start : start + _SLICE_CHARACTERS]
        if (most := most - len(await asyncio.to_thread(tokenizer.encode, piece, False))) < 0:
            return True
    return False
