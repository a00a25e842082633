"""Runs a replica's follower ranks as Ray actors in its placement group. They die with it."""

from concurrent.futures import Future
from typing import Any

import ray
from ray.util.placement_group import get_current_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from ...worker.runner.follower import follow
from ...worker.runner.protocol import RankConfig


class RankActor:
    """The actor in whose process one rank runs."""

    def follow(self, config: RankConfig) -> None:
        follow(config)


class RayRanks:
    """Starts ranks for the calling replica's engine, and keeps their actors alive."""

    def __init__(self) -> None:
        self._actors: list[Any] = []  # An actor lives as long as its handle.

    def start(self, config: RankConfig) -> Future[Any]:
        """Start a follower rank in its placement group bundle.

        The returned future completes when the rank ends.
        """
        group, bundle = get_current_placement_group(), config.rank
        assert group is not None
        actor_class: Any = ray.remote(RankActor)
        actor = actor_class.options(
            num_cpus=group.bundle_specs[bundle]["CPU"],
            num_gpus=group.bundle_specs[bundle].get("GPU", 0),
            scheduling_strategy=PlacementGroupSchedulingStrategy(group, bundle),
        ).remote()
        self._actors.append(actor)
        life: Future[Any] = actor.follow.remote(config).future()
        return life
