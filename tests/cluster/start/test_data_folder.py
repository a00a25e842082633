"""The data folder: who may open it, and what a start says of the others."""

import os
import shutil

import pytest

from lorafleet.cluster.start.data_folder import announce, default_folder, locked, note_store
from lorafleet.cluster.store.store import locate_store


@pytest.fixture
def start(tmp_path, monkeypatch, caplog):
    """Does a start's work on a data folder, and returns the warnings."""
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for name in ("XDG_DATA_HOME", "XDG_STATE_HOME"):
        monkeypatch.delenv(name, raising=False)

    def run(model, weights, folder=None, store=None, register=False):
        folder = folder or default_folder(weights)
        store = locate_store(str(store or folder / "store"))
        caplog.clear()
        with locked(folder), caplog.at_level("INFO", "lorafleet"):
            note_store(folder, store.open(weights), store.url)
            announce(folder, str(model), store.url, weights)
        if register:
            (staged := tmp_path / "staged").mkdir()
            (staged / "adapter_config.json").write_text("{}")
            store.commit(staged, "digest-token")
        assert f"The data folder is {folder}." in caplog.messages
        return [each.getMessage() for each in caplog.records if each.levelname == "WARNING"]

    return run


def test_new_weights_under_one_name_are_told_where_the_adapters_are(start):
    assert start("org/model", "old", register=True) == start("org/model", "old") == []
    (warning,) = start("org/model", "new")
    assert f"--data-dir {default_folder('old')} " in warning
    assert start("org/other", "other") == []


def test_a_link_that_moved_is_the_same_model(start, tmp_path):
    link = tmp_path / "current"
    for release, warnings in (("first", 0), ("second", 1)):
        (tmp_path / release).mkdir()
        link.unlink(missing_ok=True)
        link.symlink_to(release)
        assert len(start(link, release, register=not warnings)) == warnings


def test_a_forgotten_data_dir_is_named_for_as_long_as_it_exists(start, tmp_path):
    start("org/model", "same", folder := tmp_path / "my data", register=True)
    (warning,) = start("org/model", "same")
    assert f"--data-dir '{folder}' " in warning
    shutil.rmtree(folder)
    assert start("org/model", "same") == []


def test_the_default_folder_of_an_earlier_release_is_named(start, tmp_path):
    start("org/model", "same", register=True)
    (default_folder("same") / "models.json").unlink()
    (warning,) = start("org/model", "same", tmp_path / "data")
    assert str(default_folder("same")) in warning


def test_a_folder_without_adapters_or_with_the_same_store_is_not_named(start, tmp_path):
    start("org/model", "same", tmp_path / "empty")
    start("org/model", "same", tmp_path / "one", tmp_path / "shared", register=True)
    assert start("org/model", "same", tmp_path / "two", tmp_path / "shared") == []


def test_a_damaged_note_or_a_home_that_cannot_be_written_stops_no_start(start, tmp_path):
    (tmp_path / "home").touch()
    start("org/model", "same", folder := tmp_path / "data")
    for damage in (b"", b"\xff", b"7"):
        (folder / "models.json").write_bytes(damage)
        assert start("org/model", "same", folder) == []


def test_only_the_folders_that_a_start_creates_are_made_private(start, tmp_path):
    (shared := tmp_path / "shared").mkdir()
    shared.chmod(0o755)
    umask = os.umask(0)
    try:
        start("org/model", "same", shared / "new" / "data")
    finally:
        os.umask(umask)
    folders = shared, shared / "new", shared / "new" / "data", tmp_path / "home"
    assert [each.stat().st_mode & 0o777 for each in folders] == [0o755, 0o700, 0o700, 0o700]
