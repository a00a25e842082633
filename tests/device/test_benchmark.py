"""The GPU's benchmark, rehearsed in the interpreter at tiny sizes."""

import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import failing_session
import pytest
import torch

from benchmarks.gpu import report
from benchmarks.gpu.isolation import run_isolated
from benchmarks.gpu.peers import cublas, wheels
from benchmarks.gpu.stages import ceilings, projections, sampling, serving, steps
from benchmarks.random_model import MISTRAL_7B, RandomBase

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.cuda.is_available(), reason="on a GPU the benchmark itself runs"),
]


def run(stage, session, cases, **options):
    messages = session(SimpleNamespace(rank=16, **options), cases, [])
    return [{"stage": stage} | message for message in messages if isinstance(message, dict)]


def test_the_sweep_and_the_benchmark_import_with_only_torchs_usual_company():
    absent = "pydantic", "ray", "redis", "fastapi", "av", "llguidance"
    program = f"import sys; sys.modules.update(dict.fromkeys({absent}))\n"
    program += "import benchmarks.gpu.__main__, benchmarks.gpu.tune.__main__"
    subprocess.run([sys.executable, "-c", program], cwd=Path(__file__).parents[2], check=True)


def test_a_crash_an_error_or_a_hang_costs_only_its_own_case():
    cases = ["first", "has a bad part", "raises", "hangs", "last"]
    records = list(run_isolated(failing_session.session, cases, time.monotonic() + 60, patience=1))
    assert [(record["case"], record.get("error")) for record in records] == [
        ("first", None),
        ("has a bad part", "the process died, with status 3"),
        ("has a bad part", None),
        ("raises", "ValueError: no good"),
        ("hangs", "no result came for 1 s"),
        ("last", None),
    ]


def test_the_deadline_ends_a_stage_and_names_what_is_left():
    records = run_isolated(failing_session.session, ["hangs", "last"], time.monotonic() + 1)
    assert [record["case"] for record in records if record["left"]] == ["hangs", "last"]


def test_the_summary_has_a_figure_for_what_ran_and_a_dash_for_the_rest(capsys):
    records = run("ceilings", ceilings.session, ceilings.CASES)
    records += run("steps", steps.session, [steps.ADAPTED_DECODING, steps.PREFILL])
    records += run("sampling", sampling.session, sampling.CASES[2:3])
    assert [record for record in records if {"error", "peer_error"} & record.keys()] == []
    report.report(records)
    printed = capsys.readouterr().out
    summary = printed.partition("Result |\n| --- | --- |\n")[2].splitlines()
    assert [not row.endswith("| - |") for row in summary] == [0, 1, 0, 0, 0, 1, 0, 0]
    assert str(sampling.CASES[2]) in printed


def test_a_peer_whose_results_differ_gets_no_time(monkeypatch):
    cublas._row_wise.cache_clear()
    monkeypatch.setattr(cublas, "_activate", lambda x: x.chunk(2, -1)[0])
    (record,) = run("steps", steps.session, [steps.DECODING._replace(beside_cublas=True)])
    cublas._row_wise.cache_clear()
    assert "it differs by" in record["peer_error"] and "peer_seconds" not in record


def test_a_peer_that_is_missing_is_named_and_ours_still_runs(monkeypatch, tmp_path):
    monkeypatch.setattr(wheels, "FOLDER", tmp_path)
    for peer in projections.PEERS.values():
        peer._modules.cache_clear()
    ours, *peers = run("projections", projections.session, projections.CASES[4:5])
    assert ours["seconds"] > 0
    assert [peer["peer"] for peer in peers if "is missing" in peer["skipped"]] == ["vLLM", "SGLang"]


def test_the_roofline_counts_the_bytes_of_mistral_7b():
    """Its layers and head have 7.114 billion weights, and a rank-16 adapter 41.9 million."""
    base = RandomBase(MISTRAL_7B, hollow=True)
    alone, adapted = (
        ceilings.least_work(base, step.load, 16)["bytes"]
        for step in (steps.DECODING, steps.ADAPTED_DECODING)
    )
    assert alone == 2 * 7_113_539_584 + 32 * 513 * 131_072
    assert adapted - alone == 32 * 2 * 41_943_040


@pytest.mark.exhaustive
@pytest.mark.skipif(not wheels.SGLANG.folder.is_dir(), reason="the peers have not been fetched")
def test_every_configuration_of_the_peers_kernels_gives_right_results():
    _, *peers = run("projections", projections.session, projections.CASES[4:5])
    times = [seconds for peer in peers for seconds in peer["all"].values()]
    assert len(times) == 7 and all(isinstance(seconds, float) for seconds in times)


@pytest.mark.exhaustive
def test_packed_formats_experts_states_own_heads_and_the_engine_are_checked_and_timed(tmp_path):
    own_heads = [step for step in steps.DENSE if step.load.adapted == "heads"]
    records = run("steps", steps.session, [*own_heads, steps.PACKED[2], steps.EXPERTS[2]])
    records += run("recurrent", steps.session, steps.RECURRENT[-1:])
    records += run("engine", serving.engine_session, serving.CASES, scratch=tmp_path, cores=1)
    assert [record.get("error") for record in records] == [None] * 5
    assert all(record["seconds"] > 0 for record in records)
