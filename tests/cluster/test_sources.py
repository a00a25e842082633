import pytest

from lorafleet.cluster.errors import Forbidden, StartError
from lorafleet.cluster.sources import Roots
from lorafleet.models.errors import AdapterError

FILES = ["adapter_config.json", "adapter_model.safetensors"]


def adapter(folder):
    folder.mkdir(parents=True)
    for name in (*FILES, "optimizer.pt"):
        (folder / name).touch()
    return [folder / name for name in FILES]


def test_source_is_absolute_or_relative_to_any_root(tmp_path):
    files = adapter(tmp_path / "second/team/a")
    roots = Roots([tmp_path / "first", tmp_path / "second"])
    assert roots.files(str(files[0].parent)) == roots.files("team/a/") == files


def test_root_may_be_a_link_and_hold_links_to_itself(tmp_path):
    files = adapter(tmp_path / "real/a")
    (tmp_path / "root").symlink_to("real"), (tmp_path / "real/latest").symlink_to("a")
    found = Roots([tmp_path / "root"]).files(str(tmp_path / "root/latest"))
    assert [path.resolve() for path in found] == files


@pytest.mark.parametrize("source", ["../root-2/a", "{}/root-2/a", "{}/missing", "link", "partly"])
def test_nothing_outside_the_roots_is_read(tmp_path, source):
    outside, (_, weights) = adapter(tmp_path / "root-2/a"), adapter(tmp_path / "root/partly")
    (tmp_path / "root/link").symlink_to(outside[0].parent)
    weights.unlink(), weights.symlink_to(outside[1])
    with pytest.raises(Forbidden):
        Roots([tmp_path / "root"]).files(source.format(tmp_path))


def test_without_roots_the_refusal_names_the_flag(tmp_path):
    with pytest.raises(Forbidden, match="Start the server with --adapter-root"):
        Roots([]).files(str(adapter(tmp_path / "a")[0].parent))


@pytest.mark.parametrize("source", ["missing", "loop", "a\0", "\ud800", "x" * 300, "ftp://a/b"])
def test_unreadable_source_is_an_adapter_error(tmp_path, source):
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(AdapterError):
        Roots([tmp_path]).files(source)


def test_root_that_is_a_file_stops_the_start(tmp_path):
    with pytest.raises(StartError, match="not a folder"):
        Roots([adapter(tmp_path / "a")[0]])
