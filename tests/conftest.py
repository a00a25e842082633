import os
import signal
from contextlib import suppress
from pathlib import Path

import pytest
import torch

import benchmarks  # noqa: F401 (it finds the source in a checkout that is not installed)

# Set before any test imports a library that reads them.
os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

# A shell's background job ignores Ctrl-C, and so would the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

with suppress(ImportError):  # `make gpu` does without it.
    from hypothesis import HealthCheck, settings

    patient = settings(deadline=None, suppress_health_check=list(HealthCheck), database=None)
    settings.register_profile("fixed", patient, max_examples=60, derandomize=True)
    settings.register_profile("long", patient, max_examples=int(os.environ.get("FUZZ_CASES", 5000)))
    settings.load_profile("fixed")


def group_of(path):
    """The tests of a group run in one process.

    The cluster's tests share servers and often wait, so the rest run beside them. Long files that
    start their own servers go to whichever process is free first.
    """
    if path.stem in {"test_autoscaling", "test_parallel", "test_replicas", "test_soak"}:
        return path.stem
    return "cluster" if path.is_relative_to(Path(__file__).with_name("cluster")) else "rest"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        item.add_marker(pytest.mark.xdist_group(group_of(item.path)))
        if item.get_closest_marker("triton"):
            item.add_marker(pytest.mark.slow)
