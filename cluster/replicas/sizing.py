"""What a replica may take of its node: a GPU only if Ray gave it one, and a share of the memory."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import ray
from ray import serve

from ...kernels.select import uses_gpu
from ...worker.engine.memory_plan import available_memory
from ...worker.settings import EngineSettings
from ..base_model import engine_settings
from ..settings import Settings
from .agreement import Agreement


def sized_engine(settings: Settings, threads: int, agreement: Agreement) -> EngineSettings:
    """The settings of this replica's engine, whose context is the same as every other's."""
    context = ray.get_runtime_context()
    # Ray hides no GPU from an actor that has asked for none.
    given = bool(context.get_assigned_resources().get("GPU"))
    gpu = given and uses_gpu(settings.kernels, settings.cpu_isa)
    free = available_memory()
    first_free = agreement.number(f"memory/{context.get_node_id()}", free)
    return replace(
        engine_settings(settings, threads, gpu),
        memory_share=share_of_free(free, first_free, neighbours(settings.ranks)),
        agree_on_context=partial(agreement.number, "context"),
    )


def share_of_free(free: int, first_free: int, replicas: int) -> float:
    """A replica's part of the memory that is free now, on a node for that many replicas.

    They divide what the first of them found, since the others' parts are no longer free.
    """
    return min(max(free, first_free) / replicas / max(free, 1), 1.0)


def neighbours(ranks: int) -> int:
    """The number of replicas, this one included, that may come to run on this node."""
    context, config = ray.get_runtime_context(), serve.get_replica_context()._deployment_config
    scaling = config.autoscaling_config
    replicas = int(scaling.max_replicas if scaling else config.num_replicas or 1)
    reserved = context.get_assigned_resources()
    needs = {kind: reserved[kind] * ranks for kind in ("CPU", "GPU") if reserved.get(kind)}
    nodes = {each["NodeID"]: each["Resources"] for each in ray.nodes() if each["Alive"]}
    return max(spread(replicas, needs, nodes)[context.get_node_id()], 1)


def spread(
    replicas: int, needs: Mapping[str, float], nodes: Mapping[str, Mapping[str, float]]
) -> dict[str, int]:
    """The most replicas on each node, when Serve spreads them evenly over those that have room."""
    room = {
        node: min(
            (int(has.get(kind, 0) / each + 1e-9) for kind, each in needs.items()), default=replicas
        )
        for node, has in nodes.items()
    }
    level = 1
    while level < replicas and sum(min(each, level) for each in room.values()) < replicas:
        level += 1
    return {node: min(each, level) for node, each in room.items()}
