import os

import pytest
import torch

import benchmarks  # noqa: F401 (it finds the source in a checkout that is not installed)

# Set before any test imports a library that reads them.
os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


def group_of(path):
    """The tests of a group run in one process.

    The cluster's tests share servers and often wait, so the rest run beside them. Long files that
    start their own servers go to whichever process is free first.
    """
    if path.parent.name != "cluster":
        return "rest"
    if path.stem in {"test_autoscaling", "test_parallel", "test_replicas"}:
        return path.stem
    return "cluster"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        item.add_marker(pytest.mark.xdist_group(group_of(item.path)))
        if item.get_closest_marker("triton"):
            item.add_marker(pytest.mark.slow)
