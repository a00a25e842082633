"""Folders, S3 prefixes and the hub."""

import hashlib
import json
import re
import socket
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants, snapshot_download

from lorafleet.cluster.adapters.sources import Sources
from lorafleet.cluster.errors import Forbidden, SourceMissing, StartError, Unavailable
from lorafleet.models.checkpoint.hub import locate_model
from lorafleet.models.errors import AdapterAbsent, AdapterError, AdapterTooLarge, ModelError
from lorafleet.models.limits import LIMITS

FILES = ["adapter_config.json", "adapter_model.safetensors"]
SAVED = [*FILES, "optimizer.pt"]


def adapter(folder):
    folder.mkdir(parents=True)
    for name in SAVED:
        (folder / name).write_text(folder.name)
    return folder


@pytest.fixture
def fetched(tmp_path_factory):
    """Checks that only the adapter's own files came, and gives the text that they all hold."""

    def fetch(roots, source, limit=1000, **options):
        (target := Path(tempfile.mkdtemp(dir=scratch), "adapter")).mkdir()
        Sources(list(map(str, roots))).fetch(str(source), **options)(target, limit)
        assert sorted(path.name for path in target.iterdir()) == FILES
        (text,) = {path.read_text() for path in target.iterdir()}
        return text

    scratch = tmp_path_factory.mktemp("fetched")
    return fetch


def test_source_is_absolute_or_relative_to_any_root(fetched, tmp_path):
    folder, roots = adapter(tmp_path / "second/team/a"), [tmp_path / "first", tmp_path / "second"]
    assert fetched(roots, folder) == fetched(roots, "team/a/") == fetched(roots, "team") == "a"


def test_root_may_be_a_link_and_hold_links_to_itself(fetched, tmp_path):
    adapter(tmp_path / "real/a")
    (tmp_path / "root").symlink_to("real"), (tmp_path / "real/latest").symlink_to("a")
    assert fetched([tmp_path / "root"], tmp_path / "root/latest") == "a"


@pytest.mark.parametrize("source", ["../root-2/a", "{}/root-2/a", "{}/missing", "link", "partly"])
def test_nothing_outside_the_roots_is_read(fetched, tmp_path, source):
    outside, partly = adapter(tmp_path / "root-2/a"), adapter(tmp_path / "root/partly")
    (tmp_path / "root/link").symlink_to(outside)
    (partly / FILES[1]).unlink(), (partly / FILES[1]).symlink_to(outside / FILES[1])
    with pytest.raises(Forbidden):
        fetched([tmp_path / "root"], source.format(tmp_path))


def test_a_hub_cache_folder_works_only_when_its_blobs_are_allowed_too(fetched, tmp_path):
    blobs, snapshot = (
        adapter(tmp_path / "models--org--a/blobs"),
        tmp_path / "models--org--a/snapshots/e",
    )
    snapshot.mkdir(parents=True)
    for number, name in enumerate(FILES):
        (blobs / name).rename(blobs / str(number))
        (snapshot / name).symlink_to(f"../../blobs/{number}")
    assert fetched([tmp_path], snapshot) == fetched([blobs.parent], snapshot) == "blobs"
    with pytest.raises(Forbidden):
        fetched([snapshot], snapshot)


@pytest.mark.parametrize("swapped", ["a", f"a/{FILES[0]}"])
def test_a_link_that_is_swapped_in_after_the_check_is_not_followed(
    fetched, tmp_path, monkeypatch, swapped
):
    adapter(tmp_path / "root/a"), adapter(tmp_path / "outside/a")
    within, path = Sources._within, tmp_path / "root" / swapped

    def check_and_swap(self, real):
        if real.name == FILES[0] and not path.is_symlink():
            path.rename(tmp_path / "aside"), path.symlink_to(tmp_path / "outside" / swapped)
        return within(self, real)

    monkeypatch.setattr(Sources, "_within", check_and_swap)
    with pytest.raises(AdapterError, match="cannot be read"):
        fetched([tmp_path / "root"], "a")


def test_nothing_tells_what_exists_outside_the_roots(fetched, tmp_path):
    adapter(tmp_path / "root/a"), adapter(tmp_path / "other/x"), adapter(tmp_path / "other/y")
    for detour in ("other", "absent"):
        assert fetched([tmp_path / "root"], f"../{detour}/../root/a") == "a"
    (tmp_path / "root/link").symlink_to("../other")
    with pytest.raises(Forbidden, match="A link in"):
        fetched([tmp_path / "root"], ".")


def test_without_roots_the_refusal_names_the_flag(fetched, tmp_path):
    with pytest.raises(Forbidden, match="Start the server with --adapter-root"):
        fetched([], adapter(tmp_path / "a"))


@pytest.mark.parametrize("source", ["missing", "loop", "a\0", "\ud800", "x" * 300, "ftp://a/b"])
def test_unreadable_source_is_an_adapter_error(fetched, tmp_path, source):
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(AdapterError):
        fetched([tmp_path], source)


def test_root_that_is_a_file_stops_the_start(tmp_path):
    with pytest.raises(StartError, match="not a folder"):
        Sources([str(adapter(tmp_path / "a") / FILES[0])])


def test_first_use_finds_only_an_adapters_own_plain_path(tmp_path):
    adapter(tmp_path / "root/team/a"), (tmp_path / "root/out").symlink_to(adapter(tmp_path / "b"))
    names = ["team/a", "team", "team/a/", "team/./a", "team//a", "../b", "out", f"{tmp_path}/b"]
    assert list(filter(Sources([str(tmp_path / "root")]).has, names)) == ["team/a"]


@pytest.mark.slow
def test_s3_prefixes_are_read_only_under_a_root(fetched, s3_files, s3_url):
    folders = ["root/a", "root/a/checkpoint-1", "root/run/é b+%20", "root/a-2", "root-2/a"]
    files = {f"{s3_url}/{f}/{name}": f.encode() for f in folders for name in SAVED}
    s3_files.pipe(files, batch_size=1)  # A SeaweedFS that has just started fails parallel writes.
    roots = [root := f"{s3_url}/root/"]
    assert fetched(roots, f"{root}a") == fetched(roots, f"{root}a/") == "root/a"
    assert fetched(roots, "run") == fetched(roots, f"{root}run/é b+%20") == folders[2]
    assert list(filter(Sources(roots).has, ["a", "run", "b", "../root-2/a"])) == ["a"]
    for source in (f"{s3_url}/root-2/a", f"{root}../root-2/a", "../root-2/a", f"{root}*", s3_url):
        with pytest.raises(Forbidden):
            fetched(roots, source)
    for source in (f"{root}missing", "missing", f"{root}a/{FILES[0]}"):
        with pytest.raises(SourceMissing):
            fetched(roots, source)
    with pytest.raises(AdapterError, match="several adapters"):
        fetched(roots, root)
    with pytest.raises(AdapterTooLarge):
        fetched(roots, "a", limit=5)


@pytest.mark.slow
@pytest.mark.parametrize("below", ["", "run/last/"])
def test_s3_brings_the_files_that_lie_in_subfolders(s3_files, s3_url, tmp_path, below):
    nested = "additional_chat_templates/tool_use.jinja", "1_Pooling/config.json"
    for name in (*FILES, "modules.json", *nested):
        s3_files.pipe_file(f"{s3_url}/{below}{name}", b"x")
    Sources([s3_url]).fetch(s3_url)(tmp_path, 1000)
    assert (tmp_path / "tool_use.jinja").exists() and (tmp_path / "1_Pooling.config.json").exists()


@pytest.mark.slow
def test_s3_is_searched_through_a_bounded_number_of_folders(fetched, s3_files, s3_url, monkeypatch):
    monkeypatch.setattr(LIMITS.adapter, "s3_folders", 3)
    for number in range(4):
        s3_files.pipe_file(f"{s3_url}/checkpoint-{number}/optimizer.pt", b"x")
    with pytest.raises(AdapterError, match="over 3 folders"):
        fetched([s3_url], s3_url)
    s3_files.pipe({f"{s3_url}/{name}": b"top" for name in FILES}, batch_size=1)
    assert fetched([s3_url], s3_url) == "top"


class Hub(BaseHTTPRequestHandler):
    """The routes of the hub's that a download needs."""

    COMMITS = {"main": "a" * 40, "v1": "b" * 40, "refs/pr/7": "c" * 40, "team/x": "d" * 40}
    FAULTS = {"gated": (403, "GatedRepo"), "missing": (404, "RepoNotFound"), "busy": (503, "")}
    PATHS = [*SAVED, *(f"runs/two/{name}" for name in SAVED)]

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        listing = re.fullmatch(r"/api/models/org/(\w+)(?:/revision/(.*))?", path)
        file = re.fullmatch(r"/org/(\w+)/resolve/(\w+)/(.*)", path)
        if "/tree/" in path:
            tree = [{"type": "file", "path": name, "size": 2, "oid": "0"} for name in self.PATHS]
            return self.reply(200, json.dumps(tree))
        if not (listing or file):
            return self.reply(404)
        repository, revision, *_ = (listing or file).groups("main")
        if repository == "private" and self.headers["authorization"] != "Bearer hf_test":
            repository = "missing"
        if repository in self.FAULTS:
            status, code = self.FAULTS[repository]
            return self.reply(status, **{"x-error-code": code})
        if file:
            data = f"{revision[0]}:{file[3].rpartition('/')[0]}"
            etag = hashlib.sha1(path.encode()).hexdigest()
            return self.reply(200, data, **{"x-repo-commit": revision, "etag": f'"{etag}"'})
        if revision not in self.COMMITS:
            return self.reply(404, **{"x-error-code": "RevisionNotFound"})
        siblings = [{"rfilename": name, "size": 10} for name in self.PATHS]
        fields = {"id": f"org/{repository}", "sha": self.COMMITS[revision], "siblings": siblings}
        self.reply(200, json.dumps(fields))

    do_HEAD = do_GET

    def reply(self, status, text="", **headers):
        self.send_response(status)
        for name, value in (headers | {"content-length": len(text)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_TOKEN", "hf_test")
        yield
        server.shutdown()


@pytest.mark.parametrize(
    ("source", "found"),
    [
        ("hf://org/repo", "a:"),
        ("hf://org/private/", "a:"),
        ("hf://org/repo@v1", "b:"),
        ("hf://org/repo/runs/two", "a:runs/two"),
        ("hf://org/repo@refs/pr/7/runs", "c:runs/two"),
        ("hf://org/repo@team%2Fx/runs/two/", "d:runs/two"),
        ("org/repo", "a:"),
    ],
)
def test_hub_source_names_a_revision_and_a_folder(fetched, hub, tmp_path, source, found):
    assert fetched([], source, bare_hub_names=True) == found
    assert list(tmp_path.rglob("adapter_*")) == []


@pytest.mark.parametrize(
    ("source", "kind", "reason"),
    [
        ("hf://org/missing", SourceMissing, "not on the hub"),
        ("hf://org/repo@v9", SourceMissing, "revision"),
        ("hf://org/repo/nothing", SourceMissing, "no files"),
        ("hf://org/gated", AdapterError, "gated"),
        ("hf://org/busy", Unavailable, "cannot be downloaded"),
        ("hf://org", AdapterError, "must look like"),
        ("hf://org/repo/../other", AdapterError, "must look like"),
        ("hf://org/repo@%2E%2E%2Fother", AdapterError, "must look like"),
    ],
)
def test_bad_hub_source_names_the_cause(fetched, hub, source, kind, reason):
    with pytest.raises(kind, match=reason):
        fetched([], source)


def test_a_tenant_reads_the_hub_only_below_its_own_roots(hub, tmp_path):
    (target := tmp_path / "adapter").mkdir()
    for roots in (["hf://org"], ["hf://ORG/private/"]):
        assert Sources.of_tenant(roots).fetch("org/private", True)(target, 1000).commit
    for roots in ([], ["hf://or"], ["hf://org/priv"], [str(tmp_path)]):
        for source in ("hf://org/private", "hf://org/missing@v1", "org/private"):
            with pytest.raises(Forbidden):
                Sources.of_tenant(roots).fetch(source, True)(target, 1000)


def test_a_branch_is_recorded_with_its_commit(hub, tmp_path):
    (target := tmp_path / "adapter").mkdir()
    assert Sources([]).fetch("hf://org/repo@v1")(target, 1000) == ("hf://org/repo@v1", "b" * 40)


def test_size_on_the_hub_is_checked_before_downloading(fetched, hub):
    with pytest.raises(AdapterTooLarge):
        fetched([], "hf://org/repo", limit=15)


def test_offline_the_hubs_cache_is_read(fetched, hub, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    repository, commit = tmp_path / "models--org--repo", "e" * 40
    adapter(repository / "snapshots" / commit / "cached")
    (repository / "refs").mkdir(), (repository / "refs/main").write_text(commit)
    assert fetched([], "hf://org/repo/cached") == "cached"
    with pytest.raises(SourceMissing, match="HF_HUB_OFFLINE"):
        fetched([], "hf://org/other")


def test_offline_only_the_adapters_own_files_must_be_cached(fetched, hub, tmp_path, monkeypatch):
    snapshot_download("org/repo", allow_patterns=[*FILES, f"runs/two/{FILES[0]}"])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert fetched([], "hf://org/repo") == "a:"
    with pytest.raises(AdapterAbsent):
        fetched([], "hf://org/repo/runs/two")


@pytest.mark.parametrize(
    "uncached",
    ["chat_template.jinja", "vit.safetensors", "modules.json", "2_Normalize/config.json"],
)
@pytest.mark.parametrize("below", ["", "sub/"])
def test_offline_a_partly_cached_adapter_is_refused(fetched, hub, monkeypatch, below, uncached):
    monkeypatch.setattr(Hub, "PATHS", [below + name for name in (*FILES, uncached)])
    snapshot_download("org/repo", allow_patterns=Hub.PATHS[:-1])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(SourceMissing, match="not whole in the hub's cache"):
        fetched([], "hf://org/repo")


def test_offline_a_config_must_be_cached_only_for_a_classifier(fetched, hub, monkeypatch):
    unread = "config.json", "adapters.safetensors", "100_steps/config.json"
    monkeypatch.setattr(Hub, "PATHS", [*FILES, *unread])
    cached = Path(snapshot_download("org/repo", allow_patterns=FILES))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    for name in FILES:
        (cached / name).write_text('{"task_type": "CAUSAL_LM"}')
    assert "CAUSAL_LM" in fetched([], "hf://org/repo")
    (cached / FILES[0]).write_text('{"task_type": "SEQ_CLS"}')
    with pytest.raises(SourceMissing, match="not whole in the hub's cache"):
        fetched([], "hf://org/repo")


def test_a_silent_hub_holds_up_no_start(hub, tmp_path, monkeypatch):
    cached = locate_model("org/repo")
    monkeypatch.setattr(LIMITS.storage, "hub_base_seconds", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{silent.getsockname()[1]}")
        assert locate_model("org/repo") == cached
        with pytest.raises(ModelError, match=r"the hub cannot be reached .*timed out"):
            locate_model("org/other")
