"""Uploads, as the usual programs pack them and as nobody should."""

import io
import math
import random
import stat
import tarfile
import tempfile
import zipfile
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest
from fuzzing import Damage, damages
from hypothesis import example, given
from hypothesis import strategies as st

from lorafleet.cluster.adapters.archives import SNIFF_BYTES, is_archive, unpack
from lorafleet.cluster.commands.client import Upload
from lorafleet.cluster.errors import CommandError
from lorafleet.models.errors import AdapterError, AdapterTooLarge
from lorafleet.models.limits import LIMITS

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
FILES = {CONFIG: b"{}", WEIGHTS: random.Random(0).randbytes(700), "chat_template.jinja": b"{{x}}"}


class Link(str):
    pass


class Unseekable(io.BytesIO):
    def seek(self, *_):
        raise OSError


def as_zip(entries, method=zipfile.ZIP_DEFLATED, buffer=io.BytesIO, wide=False):
    with zipfile.ZipFile(file := buffer(), "w") as archive:
        for name, data in entries.items():
            info = zipfile.ZipInfo(name)
            info.compress_type = method
            if isinstance(data, Link):
                info.external_attr, data = (stat.S_IFLNK | 0o777) << 16, data.encode()
            with archive.open(info, "w", force_zip64=wide) as entry:
                entry.write(data)
    return file.getvalue()


def as_tar(entries, compression="", format=tarfile.PAX_FORMAT):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode=f"w:{compression}", format=format) as archive:
        for name, data in entries.items():
            info = tarfile.TarInfo(name)
            if isinstance(data, Link):
                info.type, info.linkname, data = tarfile.SYMTYPE, data, b""
            elif name.endswith("/"):
                info.type = tarfile.DIRTYPE
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return file.getvalue()


PACKERS = {
    "zip": as_zip,
    "zip-stored": partial(as_zip, method=zipfile.ZIP_STORED),
    "zip64-streamed": partial(as_zip, buffer=Unseekable, wide=True),
    "tar": as_tar,
    "tar-gnu": partial(as_tar, format=tarfile.GNU_FORMAT),
    **{f"tar-{kind}": partial(as_tar, compression=kind) for kind in ("gz", "bz2", "xz")},
}


def under(prefix, files=FILES):
    return {prefix + name: data for name, data in files.items()}


LAYOUTS = {
    "flat": FILES,
    "dot": {"./": b""} | under("./"),
    "deep": under("home/ünï/runs/7/out/"),
    "macos": {"a/": b"", "a/.DS_Store": b"x"} | under("a/") | under("a/._") | under("__MACOSX/a/"),
    "windows": {"my adapter\\": b"", "my adapter\\desktop.ini": b"x"} | under("my adapter\\"),
    "trainer": under("a/checkpoint-5/", dict.fromkeys(FILES, b"old"))
    | under("a/")
    | {"a/optimizer.pt": b"x", "a/latest": Link("checkpoint-5")},
}


@pytest.fixture
def unpacked(tmp_path):
    def run(data, limit=2**24):
        (tmp_path / "upload").write_bytes(data)
        with tempfile.TemporaryDirectory(dir=tmp_path) as target:
            unpack(tmp_path / "upload", Path(target), limit)
            return {path.name: path.read_bytes() for path in Path(target).iterdir()}

    return run


@pytest.mark.parametrize("packer", PACKERS)
def test_every_way_of_packing_gives_the_same_files(unpacked, packer):
    for layout, entries in LAYOUTS.items():
        data = PACKERS[packer](entries)
        assert is_archive(data[:SNIFF_BYTES]) and unpacked(data) == FILES, layout


@pytest.mark.parametrize("pack", [as_zip, as_tar])
@pytest.mark.parametrize(
    ("entries", "reason"),
    [
        ({}, "no adapter_config.json"),
        ({CONFIG: b"{}"}, "no weights file"),
        (under("a/") | under("b/"), "several adapters; name one of them: a, b"),
        (FILES | {"../escaped": b"x"}, "leads out"),
        (FILES | {"..\\escaped": b"x"}, "leads out"),
        (FILES | {"C:\\escaped": b"x"}, "leads out"),
        (FILES | {WEIGHTS: Link("../upload")}, "leads out"),
        (FILES | {"other": b"x", WEIGHTS: Link("other")}, "is a link"),
    ],
)
def test_bad_archive_names_the_cause(unpacked, tmp_path, pack, entries, reason):
    with pytest.raises(AdapterError, match=reason):
        unpacked(pack(entries))
    assert list(tmp_path.rglob("*escaped")) == []


def test_absolute_path_is_never_written(unpacked, tmp_path):
    with pytest.raises(AdapterError, match="leads out"):
        unpacked(as_tar(FILES | {f"{tmp_path}/escaped": b"x"}))
    assert not (tmp_path / "escaped").exists()


@pytest.mark.parametrize("packer", ["zip", "tar-gz"])
def test_archive_cannot_expand_past_the_limits(unpacked, packer):
    with pytest.raises(AdapterTooLarge, match="expands"):
        unpacked(PACKERS[packer](FILES | {WEIGHTS: bytes(2**21)}), limit=2**20)
    filler = dict.fromkeys(map(str, range(LIMITS.upload.archive_entries)), b"")
    with pytest.raises(AdapterTooLarge, match="entries"):
        unpacked(PACKERS[packer](FILES | filler))


@pytest.mark.parametrize("packer", PACKERS)
def test_cut_off_archive_is_refused_or_whole(unpacked, packer):
    data = PACKERS[packer](FILES)
    for length in (*range(0, len(data), 128), *range(len(data) - 30, len(data))):
        try:
            found = unpacked(data[:length])
        except AdapterError:
            continue
        assert found == FILES, length


@pytest.mark.fuzz
@pytest.mark.parametrize("packer", PACKERS)
@given(damages)
@example(Damage([]))
@example(Damage([(1536, 512, b""), (1537, 512, b"")]))
@example(Damage([(2560, None, b"x")]))
@example(Damage([(2560, None, bytes(tarfile.BLOCKSIZE))]))
def test_damage_gives_the_same_files_or_a_refusal(unpacked, packer, damage):
    sound = PACKERS[packer](FILES)
    data = damage.to(sound)
    try:
        found = unpacked(data)
    except AdapterError:
        assert data != sound
        return
    if found != FILES:
        # Only a plain tar's headers have checksums, so damage can leave a sound tar of other files.
        assert packer in ("tar", "tar-gnu") and {CONFIG, WEIGHTS} <= found.keys() <= FILES.keys()
        assert is_tar_of_only(data, {name: found[name] for name in FILES if name in found})


def is_tar_of_only(data, files):
    """Whether it holds these files at their right sizes, in order, and then nothing but zeros."""
    block, name_to_size = tarfile.BLOCKSIZE, slice(0, 136)
    for name, contents in files.items():
        if data[name_to_size] != as_tar({name: FILES[name]})[name_to_size]:
            return False
        if data[block : block + len(FILES[name])] != contents:
            return False
        data = data[block * (1 + math.ceil(len(contents) / block)) :]
    return len(data) >= block and not any(data)


parts = st.sampled_from(["", ".", "..", "a", "C:", "__MACOSX", "é", "a" * 300, *FILES])
paths = st.builds(str.join, st.sampled_from("/\\"), st.lists(parts, min_size=1, max_size=4))


@pytest.mark.fuzz
@pytest.mark.parametrize("pack", [as_zip, as_tar])
@given(st.dictionaries(paths.filter(bool), st.just(b"") | paths.map(Link), max_size=4), paths)
def test_any_names_and_links_give_only_an_adapters_files(unpacked, tmp_path, pack, others, folder):
    with suppress(AdapterError):
        assert unpacked(pack(under(f"{folder}/") | others)).keys() <= FILES.keys()
    assert [path.name for path in tmp_path.iterdir()] == ["upload"]


def test_unread_formats_are_named(unpacked):
    with pytest.raises(AdapterError, match="Zstandard is not read"):
        unpacked(b"\x28\xb5\x2f\xfd" + bytes(100))
    with pytest.raises(AdapterError, match="not compressed with Deflate"):
        unpacked(as_zip(FILES, zipfile.ZIP_LZMA))


def test_the_command_lines_tar_follows_links_and_notices_a_change(unpacked, tmp_path):
    for number, (name, data) in enumerate(FILES.items()):
        (tmp_path / str(number)).write_bytes(data), (tmp_path / name).symlink_to(str(number))
    upload = Upload.of_files([tmp_path / name for name in FILES])
    data = b"".join(upload)
    assert len(data) == upload.size and unpacked(data) == FILES
    (tmp_path / CONFIG).write_text("{ }")
    with pytest.raises(CommandError, match="changed while"):
        list(upload)
