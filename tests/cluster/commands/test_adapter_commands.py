"""`lorafleet adapters`, as run from a shell."""

import json
import os
import pty
import shutil
import socket
import subprocess
from contextlib import suppress

import pytest
import servers


@pytest.fixture
def command(server):
    def run(*words, status=0, **options):
        result = subprocess.run(
            [*servers.PROGRAM, "adapters", *map(str, words)],
            env=os.environ | {"LORAFLEET_URL": str(server.openai.base_url), "TERM": "xterm"},
            text=True,
            timeout=servers.PATIENCE,
            **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options,
        )
        assert result.returncode == status, result.stderr
        return result.stderr if status else result.stdout

    return run


@pytest.mark.slow
def test_a_blend_from_the_command_line(server, command):
    added = json.loads(command("blend", "mix", "first=0.7", "second@1=-2", "--json"))
    assert added["source"] == "blend: 0.7 first@1, -2.0 second@1"
    server.http.delete("/v1/adapters/mix")
    assert "NAME=WEIGHT" in command("blend", "mix", "first", status=1)


@pytest.mark.slow  # It runs the command 14 times.
def test_an_adapters_life_from_the_command_line(server, command, new_adapter, expected, tmp_path):
    name, (first, staged, third) = "../team/cli:1", [new_adapter() for _ in range(3)]
    local = shutil.copytree(first, tmp_path / "my [adapter]")
    assert command("add", name, local).startswith(f"Added {name}@1 (")
    archive = shutil.make_archive(tmp_path / "staged", "zip", staged)
    assert json.loads(command("add", name, archive, "--no-activate", "--json"))["version"] == 2
    assert server.tokens(name) == expected(first)
    command("add", name, third.name, "--note=best")  # Only the server finds it, under its root.
    rows = [line.split() for line in command("show", name).splitlines()[-3:]]
    assert [row[:2] for row in rows] == [["1", "-"], ["2", "staged"], ["3", "active"]]
    assert rows[2][-1] == "best"
    heading, *rows = map(str.split, command("list").splitlines())
    assert heading == ["NAME", "VERSION", "SIZE", "PLACEMENT", "FEATURES", "TASK"]
    assert [name, "3", "generate"] in [[*row[:2], row[-1]] for row in rows]

    assert command("rollback", name) == f"{name}@1 is active.\n"
    assert server.tokens(name) == expected(first)
    assert "no version that served before 1" in command("rollback", name, status=1)
    command("rollback", name, 2)
    assert server.tokens(name) == expected(staged)
    assert "is active" in command("remove", f"{name}@2", status=1)
    command("remove", f"{name}@3")
    assert [line[0] for line in command("show", name).splitlines()[-2:]] == ["1", "2"]
    command("remove", name)
    assert command("show", name, status=1) == f'lorafleet: The model "{name}" does not exist.\n'


def test_upload_shows_its_progress_on_a_terminal(command, new_adapter):
    screen, terminal = pty.openpty()
    command("add", "watched", new_adapter(), stderr=terminal)
    os.close(terminal)
    shown = b""
    with suppress(OSError):  # Linux's way to say that it has all been read.
        while piece := os.read(screen, 4096):
            shown += piece
    os.close(screen)
    assert b"Uploaded" in shown and b"KiB" in shown


@pytest.mark.slow
def test_failures_are_one_line(command, new_adapter, tmp_path):
    broken = new_adapter()
    (broken / "adapter_model.safetensors").write_bytes(b"cut")
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        for words, reason in {
            ("add", "a", broken): "truncated or corrupt",
            ("add", "a", tmp_path): "has no adapter_config.json",
            ("add", "a", tmp_path / "misspelled"): "is not on this machine",
            ("add", "a b?#", new_adapter()): "not a valid adapter name",
            ("list", "--url", f"127.0.0.1:{silent.getsockname()[1]}"): "cannot be reached",
        }.items():
            (line,) = command(*words, status=1).splitlines()
            assert line.startswith("lorafleet: ") and reason in line
