"""The files of classifiers and embedders reach the flat store from every source.

S3 is in test_sources.py, whose tests share one server.
"""

import json
import shutil
import tarfile
from pathlib import PurePosixPath

import pytest
import task_adapters
import torch
from typer.testing import CliRunner

from lorafleet.cluster.adapters import hub
from lorafleet.cluster.adapters.archives import unpack
from lorafleet.cluster.adapters.sources import Sources
from lorafleet.cluster.cli import cli
from lorafleet.cluster.commands.client import Upload
from lorafleet.cluster.errors import Forbidden
from lorafleet.models.adapter.folder import adapter_files
from lorafleet.models.errors import AdapterError
from lorafleet.models.limits import LIMITS

STORED = {
    **{name: name for name in ("adapter_config.json", "adapter_model.safetensors", "config.json")},
    "modules.json": "modules.json",
    "1_Pooling.config.json": "1_Pooling/config.json",
    "2_Dense.config.json": "2_Dense/config.json",
    "2_Dense.model.safetensors": "2_Dense/model.safetensors",
}
"""Each stored name, with the path that the file was saved under."""
UNREAD = ("model.safetensors", "2_Dense/pytorch_model.bin", "eval/config.json", "2_Dense/run.py")


@pytest.fixture
def saved(tmp_path):
    """An embedder's folder, in which each file holds its own path."""
    folder = tmp_path / "runs/embedder"
    for name in (*STORED.values(), *UNREAD):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)
    return folder


@pytest.fixture
def target(tmp_path):
    (tmp_path / "target").mkdir()
    return tmp_path / "target"


def held(folder):
    return {path.name: path.read_text() for path in folder.iterdir()}


def test_a_folder_is_copied_flat_and_may_be_copied_again(saved, target, tmp_path):
    Sources(None).fetch(str(saved.parent))(target, 1000)
    assert held(target) == STORED
    assert sorted(adapter_files(target)) == sorted(target.iterdir())


@pytest.mark.parametrize("packer", ["zip", "command"])
def test_an_upload_is_unpacked_flat(saved, target, tmp_path, packer):
    archive = tmp_path / "upload.zip"
    if packer == "zip":
        shutil.make_archive(archive.with_suffix(""), "zip", saved.parent)
    else:
        archive.write_bytes(b"".join(Upload.of_files(adapter_files(saved))))
    unpack(archive, target, 10**5)
    assert held(target) == STORED


def test_a_repository_is_downloaded_flat(saved, target, monkeypatch):
    sizes = {PurePosixPath(name): len(name) for name in (*STORED.values(), *UNREAD)}
    monkeypatch.setattr(hub, "_list", lambda *_: ("commit", sizes, None))
    monkeypatch.setattr(hub, "hf_hub_download", lambda _, name, **options: saved / name)
    hub.download("hf://org/embedder", target, 1000)
    assert held(target) == STORED


def test_a_module_outside_the_roots_is_not_read(saved, target, tmp_path):
    (saved / "2_Dense").rename(tmp_path / "outside")
    (saved / "2_Dense").symlink_to(tmp_path / "outside")
    with pytest.raises(Forbidden):
        Sources([str(saved.parent)]).fetch(str(saved))(target, 1000)


@pytest.mark.parametrize("source", ["folder", "tar", "hub"])
@pytest.mark.parametrize(
    ("task_type", "key", "reads_config"),
    [
        ("CAUSAL_LM", "model.norm.weight", False),
        (None, "model.norm.weight", False),
        (None, "score.weight", True),
        ("SEQ_CLS", "score.weight", True),
    ],
)
def test_a_config_that_cannot_be_copied_stops_only_an_adapter_that_reads_it(
    tmp_path, target, monkeypatch, source, task_type, key, reads_config
):
    (folder := tmp_path / "root/adapter").mkdir(parents=True)
    (folder / "adapter_config.json").write_text(json.dumps({"task_type": task_type}))
    torch.save({key: torch.ones(2, 2)}, folder / "adapter_model.bin")
    (folder.parent / "config.json").write_text(" " * 1000)
    (folder / "config.json").symlink_to("../config.json")

    def copy():
        if source == "folder":
            Sources([str(folder)]).fetch(str(folder))(target, 10**5)
        elif source == "tar":
            with tarfile.open(tmp_path / "upload", "w:gz") as archive:
                archive.add(folder, "adapter")
            unpack(tmp_path / "upload", target, 10**5)
        else:
            sizes = {PurePosixPath(path.name): path.stat().st_size for path in folder.iterdir()}
            monkeypatch.setattr(LIMITS.adapter, "text_file_bytes", 999)
            monkeypatch.setattr(hub, "_list", lambda *_: ("commit", sizes, None))
            monkeypatch.setattr(hub, "hf_hub_download", lambda _, name, **options: folder / name)
            hub.download("hf://org/adapter", target, 10**5)

    if reads_config:
        with pytest.raises((AdapterError, Forbidden), match=r"\bconfig\.json"):
            copy()
    else:
        copy()
        assert sorted(path.suffix for path in target.iterdir()) == [".bin", ".json"]


def test_a_transformer_in_a_subfolder_is_not_taken_without_its_modules(saved):
    (inner := saved / "0_Transformer").mkdir()
    for path in list(saved.glob("adapter_*")):
        path.rename(inner / path.name)
    with pytest.raises(AdapterError, match="lies in 0_Transformer"):
        adapter_files(saved)


@pytest.mark.slow
def test_only_a_generating_adapter_has_the_same_digest_without_them(
    server, new_adapter, base, root
):
    task_adapters.make(classifier := root / "classifier", base, "SEQ_CLS")
    for folder, same in ((new_adapter(), True), (classifier, False)):
        before = server.put(folder.name, folder).json()["digest"]
        shutil.copy(base / "config.json", folder)
        assert (server.put(folder.name, folder).json()["digest"] == before) == same
    assert "Task: classify" in CliRunner().invoke(cli, ["check", str(base), str(classifier)]).stdout
