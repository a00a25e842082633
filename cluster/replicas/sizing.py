"""Decides a replica's share of its Ray node: cores, memory, and perhaps a GPU."""

import os
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import ray

from ...kernels.select import uses_gpu
from ...worker.engine.memory_plan import available_memory
from ...worker.settings import EngineSettings
from .. import ray_compat
from ..base_model import engine_settings
from ..settings import Settings
from .agreement import Agreement


def sized_engine(settings: Settings, threads: int, agreement: Agreement) -> EngineSettings:
    """The settings of the calling replica's engine. All replicas get one context length."""
    context = ray.get_runtime_context()
    # Ray hides no GPU from an actor that has asked for none.
    has_gpu = bool(context.get_assigned_resources().get("GPU"))
    gpu = has_gpu and uses_gpu(settings.kernels, settings.cpu_isa)
    free = available_memory()
    first_free = agreement.number(f"memory/{context.get_node_id()}", free)
    return replace(
        engine_settings(settings, threads, gpu),
        memory_share=share_of_free(free, first_free, replicas_on_this_node(settings.ranks)),
        agree_on_context=partial(agreement.number, "context"),
    )


def cores_per_rank(settings: Settings) -> float:
    """The cores for each rank of the calling replica.

    This is the replica's reservation, if that is a whole core or more, or if `cores` is set.
    Otherwise the ranks on the node divide its cores evenly.
    """
    context = ray.get_runtime_context()
    reserved = float(context.get_assigned_resources().get("CPU", 0))
    if reserved >= 1 or settings.cores:
        return reserved
    (node,) = (node for node in ray.nodes() if node["NodeID"] == context.get_node_id())
    cores = len(os.sched_getaffinity(0))  # Unlike Ray's count, this knows of `taskset`.
    usable = min(float(node["Resources"].get("CPU", 1)), cores)
    return usable / (replicas_on_this_node(settings.ranks) * settings.ranks)


def share_of_free(free: int, first_free: int, replicas: int) -> float:
    """The fraction of a node's `free` memory that one of its `replicas` may take.

    The replicas divide `first_free`, the free memory that the first of them found, since replicas
    that have started already hold their parts.
    """
    part = max(free, first_free) / replicas
    return min(part / max(free, 1), 1.0)


def replicas_on_this_node(ranks: int) -> int:
    """The number of replicas, the caller included, that may come to run on the caller's node."""
    context = ray.get_runtime_context()
    reserved = context.get_assigned_resources()
    needs = {kind: reserved[kind] * ranks for kind in ("CPU", "GPU") if reserved.get(kind)}
    nodes = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
    return max(spread(ray_compat.most_replicas(), needs, nodes)[context.get_node_id()], 1)


def spread(
    replicas: int, needs: Mapping[str, float], nodes: Mapping[str, Mapping[str, float]]
) -> dict[str, int]:
    """The most replicas on each node, when Serve spreads them evenly over those that have room.

    `needs` has the resources of one replica, and `nodes` those of each node.
    """

    def room_on(resources: Mapping[str, float]) -> int:
        fitting = (int(resources.get(kind, 0) / need + 1e-9) for kind, need in needs.items())
        return min(fitting, default=replicas)

    rooms = {node: room_on(resources) for node, resources in nodes.items()}
    level = 1
    while level < replicas and sum(min(room, level) for room in rooms.values()) < replicas:
        level += 1
    return {node: min(room, level) for node, room in rooms.items()}
