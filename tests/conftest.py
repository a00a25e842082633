import os

import pytest
import torch

import benchmarks  # noqa: F401 (it finds the source in a checkout that is not installed)

# Set before any test imports a library that reads them.
os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        # The cluster's tests share servers and often wait, so the rest run beside them.
        group = "cluster" if item.path.parent.name == "cluster" else "rest"
        item.add_marker(pytest.mark.xdist_group(group))
        if item.get_closest_marker("triton"):
            item.add_marker(pytest.mark.slow)
