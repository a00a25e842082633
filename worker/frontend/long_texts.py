"""Refuses a text that is far too long before it is tokenized whole.

The tokenizer takes about 300 bytes of memory for each token, so a body of some megabytes could take
gigabytes only to be refused. A long text is therefore counted in slices first. One that fits in a
slice is not, since to count it would cost as much as to tokenize it.
"""

import asyncio
from collections.abc import Sequence

from ...models.errors import RequestError
from ...models.limits import LIMITS
from ...models.text.tokenizer import Tokenizer
from ..shares import Turns
from .job import Job, Prompt

# A job with no more text than this is tokenized without counting its tokens first.
_SHORT_CHARACTERS = 2**18
_SLICE_CHARACTERS = 2**16


class LongTexts:
    """Refuses prompts that are far too long, before they are tokenized whole."""

    def __init__(self, max_model_len: int) -> None:
        self._max_model_len = max_model_len
        self._max_characters = max(
            LIMITS.request.text_characters, LIMITS.request.text_characters_per_token * max_model_len
        )
        # Counting takes about as long as tokenizing, so making jobs take turns here also spreads
        # out the tokenizing that follows.
        self._turns = Turns(1)

    async def require_bounded(
        self, job: Job, prompts: Sequence[Prompt], tokenizer: Tokenizer, must_fit: bool
    ) -> None:
        """Raise RequestError if a text among the job's rendered `prompts` is far too long.

        A count in slices is off by a few tokens at each cut, so the context length gets a wide
        margin, and the exact check follows tokenizing. `must_fit` is False if the text need not fit
        in the context: it will be truncated, or the caller wants only its tokens.
        """
        texts = [prompt for prompt in prompts if isinstance(prompt, str)]
        if job.progress or sum(map(len, texts)) <= _SHORT_CHARACTERS:
            return
        if max(map(len, texts)) > self._max_characters:
            raise self._refusal(f"{self._max_characters} characters", job)
        most = max(2 * self._max_model_len, 0 if must_fit else LIMITS.request.text_tokens)
        async with self._turns.turn(job.tenant):
            for text in dict.fromkeys(texts):  # One query may go with many documents.
                if len(text) > _SLICE_CHARACTERS and await _has_more_tokens(text, most, tokenizer):
                    raise self._refusal(f"{most} tokens", job)

    def _refusal(self, limit: str, job: Job) -> RequestError:
        return RequestError(
            f"This model's maximum context length is {self._max_model_len} tokens, and a prompt of "
            f"more than {limit} is not even tokenized.",
            job.prompt_field,
        )


async def _has_more_tokens(text: str, most: int, tokenizer: Tokenizer) -> bool:
    count = 0
    for start in range(0, len(text), _SLICE_CHARACTERS):
        piece = text[start : start + _SLICE_CHARACTERS]
        count += len(await asyncio.to_thread(tokenizer.encode, piece, False))
        if count > most:
            return True
    return False
