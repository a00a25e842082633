import json
import shutil

import pytest

from lorafleet.cluster.errors import StartError
from lorafleet.cluster.store import Store, digest_files


def commit(store, **texts):
    with store.staging() as staged:
        for name, text in texts.items():
            (staged / name).write_text(text)
        digest = digest_files(list(staged.iterdir()))
        store.commit(staged, digest)
    return store.folder(digest)


def test_digest_depends_on_names_and_content_but_not_on_order(tmp_path):
    store = Store(tmp_path, "base")
    assert commit(store, a="1", b="2") == commit(store, b="2", a="1")
    assert len({commit(store, a="1"), commit(store, a="2"), commit(store, b="1")}) == 3


def test_reopening_keeps_files_and_fleet_and_drops_unfinished_copies(tmp_path):
    store = Store(tmp_path, "base")
    folder = commit(store, a="1")
    (tmp_path / "staging" / "unfinished").mkdir()
    assert Store(tmp_path, "base").fleet == store.fleet
    assert (folder / "a").read_text() == "1" and not any((tmp_path / "staging").iterdir())


def test_committing_again_repairs_a_damaged_copy(tmp_path):
    store = Store(tmp_path, "base")
    folder = commit(store, a="1", b="2")
    (folder / "a").unlink(), (folder / "b").write_text("damaged")
    commit(store, a="1", b="2")
    assert [(folder / name).read_text() for name in "ab"] == ["1", "2"]


def test_store_that_lost_its_adapters_folder_takes_them_again(tmp_path):
    shutil.rmtree(commit(Store(tmp_path, "base"), a="1").parent)
    assert commit(Store(tmp_path, "base"), a="1").is_dir()


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"base": "other"}, "another base"),
        ({"format": 2}, "format 2"),
        ({"fleet": None}, "damaged"),
    ],
)
def test_foreign_store_is_refused_and_left_alone(tmp_path, change, reason):
    folder, marker = commit(Store(tmp_path, "base"), a="1"), tmp_path / "fleet.json"
    marker.write_text(json.dumps(json.loads(marker.read_text()) | change))
    with pytest.raises(StartError, match=reason):
        Store(tmp_path, "base")
    assert folder.is_dir()


def test_store_that_cannot_be_written_is_one_sentence(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StartError, match="cannot be written"):
        Store(tmp_path / "file", "base")
