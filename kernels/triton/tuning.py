"""Tiles as data: each kernel's first guess for a kind of GPU, and the winners of a sweep.

A kernel's launcher describes its problem as a *case*, and asks `Tiles` for the *tile*: the sizes
and launch options to use. Both are named tuples of plain values. A case's first field is `rows`.

- A tile changes speed and the order of sums, and nothing else. It must give right results for every
  case that differs only in `rows`, since a winner also serves the sizes just below its own.
- A tile never changes how weights or batches are laid out.
- A case does not depend on a server's limits, or a sweep's winners would not be found again.

`benchmarks/gpu/tune` is the sweep, and `winners.py` keeps its results.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, NamedTuple, TypeVar

Architecture = Literal["ampere", "hopper", "blackwell", "amd", "interpreter"]
"""A kind of device. GPUs with about 100 KiB of shared memory (sm_86, 89 and 120) are `ampere`."""

Case = TypeVar("Case", bound=NamedTuple)
Tile = TypeVar("Tile", bound=NamedTuple)

Winners = dict[tuple[str, tuple[Any, ...]], dict[int, dict[str, Any]]]
"""Each tuned tile's fields, by (tunable's name, case without its rows) and then by rows."""


class Target(NamedTuple):
    """What a first guess may depend on, besides the case."""

    architecture: Architecture
    processors: int
    itemsize: int
    """The bytes of an activation."""

    def programs(self, tasks: int, occupancy: int) -> int:
        """The number of programs that take turns at up to `tasks` tasks.

        Each multiprocessor gets at most `occupancy`. The interpreter's 0 gives two in all.
        """
        return min(tasks, max(occupancy * self.processors, 2))


@dataclass(frozen=True, eq=False)
class Tunable(Generic[Case, Tile]):
    """A kernel, or several that are timed together, whose tile a sweep may choose."""

    name: str
    guess: Callable[[Target, Case], Tile]
    choices: Callable[[Case], Mapping[str, Sequence[Any]]]
    """The values that a sweep tries for each field of the tile, the most important field first."""


@dataclass
class Tiles:
    """The tiles for one device and one type of activations."""

    target: Target
    winners: Winners = field(default_factory=dict)

    def choose(self, tunable: Tunable[Case, Tile], case: Case) -> Tile:
        """The winner for the nearest rows from the case's to twice as many, or else the guess.

        A winner counts only if the tunable offers each of its values for this case.
        """
        guess, rows = tunable.guess(self.target, case), case[0]
        by_rows = self.winners.get((tunable.name, case[1:]), {})
        nearest = min((tuned for tuned in by_rows if rows <= tuned < 2 * rows), default=None)
        if nearest is None:
            return guess
        winner, choices = by_rows[nearest], tunable.choices(case)
        offered = all(
            name in choices and value in (*choices[name], getattr(guess, name))
            for name, value in winner.items()
        )
        return guess._replace(**winner) if offered else guess
