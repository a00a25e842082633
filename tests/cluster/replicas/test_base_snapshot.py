"""What a replica loads, when the model has changed since the start or lies on another node."""

import shutil
from unittest.mock import Mock

import pytest
import tiny
from huggingface_hub import constants

from lorafleet.cluster.base_model import locate_base
from lorafleet.cluster.replicas.base_snapshot import BaseSnapshot
from lorafleet.cluster.settings import Settings
from lorafleet.cluster.start import deployed
from lorafleet.models.checkpoint.base import BaseCheckpoint
from lorafleet.models.errors import ModelError

OLD, NEW = "a" * 40, "b" * 40


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return tiny.make_base(tmp_path_factory.mktemp("other"), seed=1)


def started(settings):
    return BaseSnapshot.of(settings, BaseCheckpoint(locate_base(settings)))


def test_another_node_loads_the_gateways_commit_although_the_branch_has_moved(
    base, other, tmp_path, monkeypatch
):
    def use_cache(node, main, snapshots):
        repository = tmp_path / node / "models--org--model"
        for commit, folder in snapshots.items():
            shutil.copytree(folder, repository / "snapshots" / commit)
        (repository / "refs").mkdir()
        (repository / "refs" / "main").write_text(main)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / node))

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    use_cache("gateway", OLD, {OLD: base})
    snapshot = started(settings := Settings(model="org/model"))
    shutil.rmtree(tmp_path / "gateway")
    use_cache("replica", NEW, {OLD: base, NEW: other})
    assert locate_base(settings).name == NEW
    assert snapshot.open(settings).base.fingerprint == BaseCheckpoint(base).fingerprint


def test_a_link_that_moved_leads_to_the_first_release_or_to_a_refusal(base, other, tmp_path):
    (link := tmp_path / "current").symlink_to(first := shutil.copytree(base, tmp_path / "first"))
    snapshot = started(settings := Settings(model=str(link)))
    link.unlink()
    link.symlink_to(other)
    assert snapshot.open(settings).base.folder == first
    shutil.rmtree(first)
    with pytest.raises(ModelError, match="holds another base model"):
        snapshot.open(settings)
    link.unlink()
    with pytest.raises(ModelError, match="every node needs that folder"):
        snapshot.open(settings)


def test_a_replica_has_the_chat_template_that_the_server_started_with(base, tmp_path):
    (file := tmp_path / "template.jinja").write_text("first")
    snapshot = started(settings := Settings(model=str(base), chat_template=file))
    file.write_text("second")
    assert snapshot.open(settings).tokenizers.base.chat_template == "first"


class SharedValues(dict):
    find, text = dict.get, dict.setdefault


@pytest.fixture
def deploy_replica(monkeypatch, tmp_path):
    """Starts a replica of one deployment, up to its engine, and gives the snapshot that it got."""
    agreement, start_engine = SharedValues(), Mock(return_value=None)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    monkeypatch.setattr(deployed.Agreement, "of_this_replica", lambda build: agreement)
    monkeypatch.setattr(deployed.ReplicaDeployment, "__init__", start_engine)
    monkeypatch.setattr(deployed, "cores_per_rank", lambda settings: 1)

    def start(model):
        deployed.DeployedReplica(Settings(model=str(model)), "build")
        return start_engine.call_args.args[1]

    return start


def test_without_a_launcher_the_first_replica_decides(base, other, tmp_path, deploy_replica):
    (link := tmp_path / "current").symlink_to(first := shutil.copytree(base, tmp_path / "first"))
    snapshot = deploy_replica(link)
    link.unlink()
    link.symlink_to(other)
    assert deploy_replica(link) == snapshot == started(Settings(model=str(first)))
    shutil.copytree(other, first, dirs_exist_ok=True)
    with pytest.raises(ModelError, match="holds another base model"):
        deploy_replica(link)
    assert len(list(tmp_path.glob("data/lorafleet/*"))) == 1


def test_a_first_replica_that_refuses_its_files_decides_nothing(base, tmp_path, deploy_replica):
    (shutil.copytree(base, model := tmp_path / "model") / "tokenizer.json").write_text("{")
    with pytest.raises(ModelError):
        deploy_replica(model)
    shutil.copytree(base, model, dirs_exist_ok=True)
    assert deploy_replica(model).folder == model
