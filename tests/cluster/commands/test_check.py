"""`lorafleet check`, which judges an adapter without a server."""

import subprocess

import pytest
import servers
import tiny
from typer.testing import CliRunner

from lorafleet.cluster.cli import cli


def test_check_says_what_an_adapter_holds(base, new_adapter):
    folder = new_adapter(modules_to_save=["lm_head"])
    result = CliRunner().invoke(cli, ["check", str(base), str(folder)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    assert "Holds: lora, whole_head" in result.stdout and "--max-heads place" in result.stdout


@pytest.mark.slow
def test_check_exits_1_with_the_reason(new_adapter, tmp_path):
    command = [*servers.PROGRAM, "check", tiny.make_base(tmp_path, hidden_size=32), new_adapter()]
    result = subprocess.run(command, capture_output=True, text=True, timeout=servers.PATIENCE)
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert "made for another base" in line
