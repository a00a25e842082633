"""Chooses the context length, and divides the KV cache between pages and recurrent states.

The cache always holds one request of the full context. Pages and states get such shares that both
run out together if sequences have a typical length. The states then limit the running sequences.
"""

import math
from bisect import bisect_right
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ...models.errors import ModelError
from ...models.kv_groups import KvGroups
from ...models.spec import DecoderSpec
from ..scheduler.kv_cache import most_pages
from ..scheduler.states import LEAST_STATES
from ..settings import EngineSettings
from ..sizes import size

_TYPICAL_LENGTH = 2048  # The tokens of a sequence, for dividing the cache between pages and states.
_MOST_STATES_A_ROW = 4  # One state runs, and the others are snapshots.
_AMPLE_STATES = 64  # So many states are of use for snapshots, however few sequences run.


class Holder(NamedTuple):
    """What holds the memory that is being planned, as a refusal speaks of it."""

    name: Literal["replica", "GPU"]
    remedy: str
    """How to leave more room beside the weights."""


@dataclass(frozen=True)
class CacheSizes:
    """Computes how many bytes of the KV cache sequences need, in pages and in recurrent states."""

    page_bytes: int
    state_bytes: int
    groups: KvGroups
    settings: EngineSettings

    def pages_bytes(self, length: int) -> int:
        """The most bytes of pages that one sequence of `length` tokens holds at a time."""
        return self.page_bytes * most_pages(self.groups.windows, self.settings.step.tokens, length)

    def least_bytes(self, length: int) -> int:
        """The smallest cache in which one sequence of `length` tokens can run."""
        return self.pages_bytes(length) + LEAST_STATES * self.state_bytes

    @property
    def useful_states(self) -> int:
        return max(_MOST_STATES_A_ROW * self.settings.step.sequences, _AMPLE_STATES)

    def states_in(self, budget: int, spec: DecoderSpec) -> int:
        """How many states a cache of `budget` bytes should have."""
        if not self.state_bytes:
            return 0
        length = min(_TYPICAL_LENGTH, self.settings.max_model_len or spec.max_length)
        states = budget // (self.state_bytes + self.pages_bytes(length))
        return max(min(states, self.useful_states), LEAST_STATES)


class CachePlan(NamedTuple):
    """The context length, and the KV cache that serves it."""

    length: int
    pages: int
    states: int
    bytes: int


@dataclass(frozen=True)
class Room:
    """The memory that a replica or a GPU has beside the weights, and the adapters' part of it."""

    holder: Holder
    bytes: int
    fair_share: int
    """The bytes that adapters keep unless a setting takes them."""
    one_adapter: int
    """The bytes that one ordinary adapter needs, which no setting may take."""


def plan_cache(
    spec: DecoderSpec,
    settings: EngineSettings,
    room: Room,
    cache: CacheSizes,
    usual: int,
    requests_a_row: float = math.inf,
) -> CachePlan:
    """Choose the context length, and the numbers of pages and of recurrent states.

    Unless a setting or one request needs more, the cache takes `usual` bytes at most, and has pages
    for at most `requests_a_row` longest requests in each row.
    """
    _, most = _kv_limits(settings, room)
    budget = settings.kv_cache_bytes or usual
    states = cache.states_in(budget, spec)
    length = _context(spec, settings, room, cache, states)
    one_request = cache.pages_bytes(length)
    if states:  # A context that was asked for comes before concurrent sequences.
        states = min(states, (most - one_request) // cache.state_bytes)
    for_states = states * cache.state_bytes
    for_pages = max(budget - for_states, one_request)
    if not cache.page_bytes:  # The scheduler divides by the number of pages.
        return CachePlan(length, 1, states, for_states)
    if not settings.kv_cache_bytes:
        for_pages = int(min(for_pages, one_request * settings.step.sequences * requests_a_row))
    return CachePlan(length, for_pages // cache.page_bytes, states, for_pages + for_states)


def _context(
    spec: DecoderSpec, settings: EngineSettings, room: Room, cache: CacheSizes, states: int
) -> int:
    """The context length to serve. Raises ModelError unless the KV cache can hold that much."""
    fair, most = _kv_limits(settings, room)
    for_pages = fair - states * cache.state_bytes
    fits = bisect_right(range(1, spec.max_length + 1), for_pages, key=cache.pages_bytes)
    if not fits:
        remedy = "raise --kv-cache-gib" if settings.kv_cache_bytes else room.holder.remedy
        what = f" and {LEAST_STATES} recurrent states need" if states else " needs"
        raise ModelError(
            f"One page of the KV cache{what} {size(cache.least_bytes(1))}, and each "
            f"{room.holder.name} has {size(fair)} for the cache; {remedy}."
        )
    length = settings.max_model_len or fits
    if settings.agree_on_context and not settings.max_model_len:
        length = settings.agree_on_context(fits)
    one_request = cache.least_bytes(length)
    if one_request > most:
        whose = "" if settings.max_model_len else ", which the first replica chose as the context,"
        raise ModelError(
            f"One request of {length} tokens{whose} needs {size(one_request)} of KV cache, and "
            f"there is {size(fair)} beside the weights and adapters; set --max-model-len to "
            f"{fits} or less."
        )
    return length


def _kv_limits(settings: EngineSettings, room: Room) -> tuple[int, int]:
    """The KV cache's bytes if adapters keep their fair share, and the most bytes it may take.

    If `--kv-cache-gib` is set, both are that size.
    """
    most = room.bytes - min(room.fair_share, room.one_adapter)
    asked = settings.kv_cache_bytes
    if not asked:
        return room.bytes - room.fair_share, most
    if asked > most:
        raise ModelError(
            f"--kv-cache-gib leaves no room for adapters: each {room.holder.name} has "
            f"{size(room.bytes)} beside the weights; lower it, or leave it out."
        )
    return asked, asked
