"""A replica's further ranks, as Ray actors in its placement group. They die with the replica."""

from concurrent.futures import Future
from typing import Any

import ray
from ray.util.placement_group import get_current_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from ...worker.runner.follower import follow
from ...worker.runner.protocol import RankConfig


class Rank:
    def follow(self, invitation: RankConfig) -> None:
        follow(invitation)


class RayRanks:
    def __init__(self) -> None:
        self._actors: list[Any] = []  # An actor lives as long as its handle.

    def start(self, invitation: RankConfig) -> Future[Any]:
        group, bundle = get_current_placement_group(), invitation.rank
        assert group is not None
        actor_class: Any = ray.remote(Rank)
        actor = actor_class.options(
            num_cpus=group.bundle_specs[bundle]["CPU"],
            num_gpus=group.bundle_specs[bundle].get("GPU", 0),
            scheduling_strategy=PlacementGroupSchedulingStrategy(group, bundle),
        ).remote()
        self._actors.append(actor)
        life: Future[Any] = actor.follow.remote(invitation).future()
        return life
