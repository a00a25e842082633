"""What a server asks of Ray where there are GPUs. They are pretended, and nothing is started."""

from types import SimpleNamespace

import pytest
import torch

from lorafleet.cluster.errors import StartError
from lorafleet.cluster.replicas.deployment import replica_deployment
from lorafleet.cluster.settings import Settings
from lorafleet.cluster.start.deployed import DeployedReplica
from lorafleet.cluster.start.preflight import gpu_bytes


@pytest.fixture
def two_gpus(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    properties = SimpleNamespace(total_memory=80 * 2**30)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)


def test_gpus_are_used_unless_the_cpu_is_asked_for(two_gpus):
    assert gpu_bytes(Settings(model="m", tensor_parallel_size=2)) == 79 * 2**30
    assert gpu_bytes(Settings(model="m", kernels="cpu", replicas=9)) is None


def test_more_ranks_than_gpus_are_refused_with_both_numbers(two_gpus):
    with pytest.raises(StartError, match="makes 6, and there are 2"):
        gpu_bytes(Settings(model="m", max_replicas=3, pipeline_parallel_size=2))


@pytest.mark.parametrize("gpus", [False, True])
def test_every_rank_asks_ray_for_a_gpu_only_where_they_are_used(gpus):
    settings = Settings(model="m", tensor_parallel_size=2)
    config = replica_deployment(DeployedReplica, settings, 2, gpus)._replica_config
    assert config.ray_actor_options["num_gpus"] == gpus
    assert [each.get("GPU", 0) for each in config.placement_group_bundles] == [gpus] * 2


def test_the_smallest_gpu_of_the_ranks_counts(two_gpus, monkeypatch):
    devices = [SimpleNamespace(total_memory=each * 2**30) for each in (80, 24)]
    monkeypatch.setattr(torch.cuda, "get_device_properties", devices.__getitem__)
    assert gpu_bytes(Settings(model="m", tensor_parallel_size=2)) == 23 * 2**30


def test_under_a_driver_that_torch_cannot_use_only_auto_takes_the_cpu(two_gpus, monkeypatch):
    def refuse(_):
        raise RuntimeError("The NVIDIA driver on your system is too old. Please update it.")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "get_device_properties", refuse)
    assert gpu_bytes(Settings(model="m", replicas=9)) is None
    with pytest.raises(StartError, match=r"too old.*update the driver"):
        gpu_bytes(Settings(model="m", kernels="triton"))
