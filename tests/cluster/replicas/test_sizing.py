"""What a replica takes of its node, with Ray's answers pretended."""

import json
import shutil
from types import SimpleNamespace

import pytest
import ray
import torch
from hubs import serving_models

from lorafleet.cluster.base_model import locate_base
from lorafleet.cluster.errors import StartError
from lorafleet.cluster.replicas import sizing
from lorafleet.cluster.replicas.deployment import ReplicaDeployment, replica_deployment
from lorafleet.cluster.replicas.sizing import share_of_free, sized_engine, spread
from lorafleet.cluster.settings import Settings
from lorafleet.cluster.start.preflight import require_room_here
from lorafleet.models.errors import ModelError
from lorafleet.worker.settings import GPU_STEP


@pytest.mark.parametrize(
    ("replicas", "needs", "cores", "most"),
    [
        (4, 0.25, [8], [4]),
        (4, 0.25, [0, 8, 8], [0, 2, 2]),
        (8, 8, [0, 8, 8], [0, 1, 1]),  # An autoscaler has yet to bring the other nodes.
        (8, 1, [1, 7], [1, 7]),
        (3, 0.666, [2], [3]),
    ],
)
def test_a_node_is_divided_only_among_the_replicas_that_can_land_on_it(
    replicas, needs, cores, most
):
    nodes = {str(index): {"CPU": each} for index, each in enumerate(cores)}
    assert list(spread(replicas, {"CPU": needs}, nodes).values()) == most


@pytest.mark.parametrize(("free", "taken"), [(100, 50), (60, 50), (20, 20), (200, 100)])
def test_a_later_replica_gets_as_much_as_the_first_while_that_is_free(free, taken):
    assert free * share_of_free(free, 100, 2) == pytest.approx(taken)


@pytest.mark.parametrize("given", [{"CPU": 1}, {"CPU": 1, "GPU": 1}])
def test_a_replica_uses_a_gpu_that_it_sees_only_if_ray_gave_it_one(monkeypatch, given):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    context = SimpleNamespace(get_assigned_resources=lambda: given, get_node_id=lambda: "node")
    monkeypatch.setattr(ray, "get_runtime_context", lambda: context)
    monkeypatch.setattr(sizing, "replicas_on_this_node", lambda ranks: 1)
    agreement = SimpleNamespace(number=lambda topic, offer: offer)
    engine = sized_engine(Settings(model="base"), 1, agreement)
    assert engine.may_use_gpu == (engine.step == GPU_STEP) == ("GPU" in given)


@pytest.mark.parametrize(
    ("fields", "gpus", "rows", "target"),
    [
        ({}, False, None, 16),
        ({}, True, 512, 64),
        ({}, True, 30, 8),
        ({"max_num_seqs": 64}, False, 6, 2),
        ({"max_num_seqs": 2}, True, None, 1),
        ({"max_num_seqs": 1024, "target_ongoing_requests": 5}, True, 2, 5),
    ],
)
def test_autoscaling_aims_at_a_quarter_of_the_batch_unless_it_is_told(fields, gpus, rows, target):
    settings = Settings(model="base", max_replicas=2, **fields)
    deployment = replica_deployment(ReplicaDeployment, settings, 1, gpus, planned_rows=rows)
    assert deployment._deployment_config.autoscaling_config.target_ongoing_requests == target


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"max_model_len": 2**30}, "the model's limit"),
        ({"tensor_parallel_size": 99}, "attention heads"),
        ({"chat_template": "/no/such/template"}, "cannot be read"),
    ],
)
def test_a_flag_that_the_config_rules_out_costs_no_download(base, tmp_path, fields, reason):
    with serving_models(base, tmp_path) as hub:
        with pytest.raises(ModelError, match=reason):
            locate_base(Settings(model="org/base", **fields))
        assert not hub.weights_sent


@pytest.mark.parametrize(
    ("config", "fields", "reason"),
    [
        ({"intermediate_size": 2**36}, {}, "weights need at least"),
        ({}, {"replicas": 2**14}, "processes need at least"),
    ],
)
def test_what_this_machine_cannot_hold_costs_no_download(base, tmp_path, config, fields, reason):
    file = shutil.copytree(base, tmp_path / "model") / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | config))
    with serving_models(file.parent, tmp_path / "cache") as hub:
        with pytest.raises((ModelError, StartError), match=reason):
            locate_base(Settings(model="org/base", **fields), require_room=require_room_here)
        assert not hub.weights_sent
