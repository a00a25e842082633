"""Samples the next tokens from a step's logits, with each row's sampling options.

A *draw* is the sampling of one token for one row. The options apply in vLLM's order: logit bias,
penalties, the ban on ending before `min_tokens`, the constraints' mask, and then temperature,
min-p, top-k and top-p, which the back end applies as it draws. A new option is read in `set_row`
and applied in `_adjust`. Invariants:

- Nothing here waits for the device.
- A draw depends only on its own logits, options, seed, choice and position. So an answer is the
  same in any batch, after a preemption, and on another replica.
"""

import hashlib
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...kernels.interface import AnyBackend
from ...kernels.sampling import PICK, Picks
from ..engine.request import LogprobsMode, Request
from ..structured.token_mask import Bits
from . import logprobs
from .penalties import Penalties

_GREEDY_BELOW = 1e-5
_HOTTEST = 1e30  # A temperature that float32 rounds to infinity would turn -inf into NaN.
_BEYOND_ANY_VOCABULARY = 2**31
_RANDOM_BYTES = 6
_DIGIT_VALUES = 256.0 ** -np.arange(1, _RANDOM_BYTES + 1)  # Reads bytes as a fraction in base 256.


class Draws(NamedTuple):
    """The tokens that a step has sampled, and their scores, still on the device."""

    drawn: Tensor
    """Each sampled token, and its row's largest logit before any adjustment, float32 [draws, 2].

    An overflow makes that logit not finite.
    """
    reported: dict[int, int]
    """The number of top log-probabilities to report, by index in `drawn`.

    Only tokens whose requests ask for log-probabilities have an entry.
    """
    scores: Tensor | None
    """The table from `logprobs.tabulate`, with a row for each entry of `reported`."""


class _Bias(NamedTuple):
    """Values that are added to some tokens' logits."""

    tokens: NDArray[np.int64]
    values: NDArray[np.float32]


def random_stream(seed: int, choice: int) -> hashlib.blake2b:
    """Make one answer's random number generator: a hash state seeded with `seed` and `choice`.

    `uniforms` adds a token's position to the hash, to get the random number for that token.
    """
    return hashlib.blake2b(f"{seed} {choice} ".encode(), digest_size=_RANDOM_BYTES)


def uniforms(streams: Iterable[hashlib.blake2b], positions: Iterable[int]) -> NDArray[np.float64]:
    """Each stream's random number in [0, 1) for the token at its position."""
    digests = []
    for stream, position in zip(streams, positions, strict=True):
        hasher = stream.copy()
        hasher.update(b"%d" % position)
        digests.append(hasher.digest())
    digits = np.frombuffer(b"".join(digests), np.uint8).reshape(-1, _RANDOM_BYTES)
    return digits @ _DIGIT_VALUES


class Sampler:
    """Samples the next tokens, and keeps each running sequence's sampling options by row."""

    def __init__(self, ops: AnyBackend, rows: int, mode: LogprobsMode) -> None:
        self._ops = ops
        self._reports_processed = mode.startswith("processed")
        self._normalize = mode.endswith("logprobs")
        self._picks: Picks = np.zeros(rows, PICK)
        # Options that most rows lack are kept only for the rows that have them.
        self._streams: dict[int, hashlib.blake2b] = {}
        self._logprobs: dict[int, int] = {}
        self._biases: dict[int, _Bias] = {}
        self._end_bans: dict[int, _Bias] = {}
        self._may_end_from = np.zeros(rows, np.int64)
        """The first position at which each row's answer has `min_tokens`."""
        self._penalties = Penalties(ops, rows)

    def set_row(self, row: int, request: Request) -> None:
        """Store a request's sampling options in a row, in place of the row's earlier options."""
        options = request.options
        for by_row in (self._streams, self._logprobs, self._biases, self._end_bans):
            by_row.pop(row, None)
        if options.temperature < _GREEDY_BELOW:
            self._picks[row] = (0, 0, 0, 1, 0)
        else:
            temperature = min(options.temperature, _HOTTEST)
            top_k = min(max(options.top_k, 0), _BEYOND_ANY_VOCABULARY)
            self._picks[row] = (temperature, options.min_p, top_k, options.top_p, 0)
            self._streams[row] = random_stream(options.seed, request.choice)
        if options.logprobs is not None:
            self._logprobs[row] = options.logprobs
        if options.logit_bias:
            self._biases[row] = _bias(options.logit_bias)
        if options.min_tokens:
            self._end_bans[row] = _bias(dict.fromkeys(request.end_ids, -np.inf))
            answer_start = request.virtual_tokens + len(request.prompt)
            self._may_end_from[row] = answer_start + options.min_tokens
        self._penalties.set_row(row, request)

    def draw(
        self, logits: Tensor, rows: list[int], positions: list[int], masks: Mapping[int, Bits]
    ) -> Draws:
        """Sample one token from each row of `logits`, which may be changed in place.

        `logits[i]` belongs to the batch's row `rows[i]`, and gives the token at `positions[i]` of
        that row's sequence.
        """
        ops = self._ops
        drawn = ops.likeliest(logits)
        reported, streams = _by_draw(rows, self._logprobs), _by_draw(rows, self._streams)
        if reported:
            index = ops.upload(np.array(list(reported)))
            scored = logits[index]  # A copy, since the logits are about to change.
        adjusted = self._adjust(logits, rows, positions, masks)
        if adjusted or streams:  # Otherwise every row takes its likeliest token.
            picks = self._step_picks(rows, positions, streams, logits.shape[1])
            tokens = ops.sample(logits, picks)
            drawn[:, 0] = tokens
            self._penalties.count(rows, tokens)
            if reported and self._reports_processed:
                scored = ops.filtered(logits[index], picks[list(reported)], tokens[index])
        if not reported:
            return Draws(drawn, {}, None)
        chosen = drawn[index, 0].long()
        table = logprobs.tabulate(scored, chosen, max(reported.values()), self._normalize)
        return Draws(drawn, reported, table)

    def _step_picks(
        self, rows: list[int], positions: list[int], streams: dict[int, hashlib.blake2b], width: int
    ) -> Picks:
        """The rows' picks, with this step's random numbers, for logits of that width."""
        picks = self._picks[rows]
        if streams:
            picks["top_k"][picks["top_k"] >= width] = 0
            numbers = uniforms(streams.values(), [positions[draw] for draw in streams])
            picks["uniform"][list(streams)] = numbers
        return picks

    def _adjust(
        self, logits: Tensor, rows: list[int], positions: list[int], masks: Mapping[int, Bits]
    ) -> bool:
        """Apply biases, penalties, bans and masks in place. Returns whether any row had one."""
        biases = _by_draw(rows, self._biases)
        self._add(logits, biases)
        penalized = self._penalties.apply(logits, rows)
        bans = _by_draw(rows, self._end_bans)
        bans = {
            draw: ban
            for draw, ban in bans.items()
            if positions[draw] < self._may_end_from[rows[draw]]
        }
        self._add(logits, bans)
        if masks:
            self._mask(logits, _by_draw(rows, masks))
        return bool(biases or penalized or bans or masks)

    def _add(self, logits: Tensor, biases: Mapping[int, _Bias]) -> None:
        if not biases:
            return
        width = logits.shape[1]
        tokens = np.concatenate([bias.tokens for bias in biases.values()])
        values = np.concatenate([bias.values for bias in biases.values()])
        draws = np.repeat(list(biases), [len(bias.tokens) for bias in biases.values()])
        known = tokens < width
        places = (draws * width + tokens)[known]
        logits.view(-1).index_add_(0, self._ops.upload(places), self._ops.upload(values[known]))

    def _mask(self, logits: Tensor, masks: Mapping[int, Bits]) -> None:
        """Rule out the tokens that masks forbid. A mask may be narrower than the batch's logits."""
        upload, width = self._ops.upload, logits.shape[1]
        packed = np.zeros((len(masks), -(-width // 8)), np.uint8)
        for target, bits in zip(packed, masks.values(), strict=True):
            target[: len(bits)] = bits[: len(target)]
        unpacked = upload(packed)[:, :, None] & upload(1 << np.arange(8, dtype=np.uint8))
        draws = upload(np.array(list(masks)))
        possible = logits[draws].clamp_(min=-1e30)  # So that some token can always be drawn.
        logits[draws] = possible.masked_fill_(unpacked.flatten(1)[:, :width] == 0, -torch.inf)


def _bias(values: Mapping[int, float]) -> _Bias:
    """Convert a map from token id to logit bias into arrays.

    Ids that no token can have are left out, since a stop token may be any number.
    """
    tokens = [token for token in values if 0 <= token < _BEYOND_ANY_VOCABULARY]
    amounts = [values[token] for token in tokens]
    return _Bias(np.array(tokens, np.int64), np.array(amounts, np.float32))


def _by_draw(rows: list[int], by_row: Mapping[int, Any]) -> dict[int, Any]:
    """Re-key `by_row` by each row's index in `rows`, and leave out rows that are not in `rows`."""
    if not by_row:
        return {}
    return {draw: by_row[row] for draw, row in enumerate(rows) if row in by_row}
