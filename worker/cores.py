"""The cores that this process may use."""

import os


def own_cores() -> int:
    """Unlike Ray's count, it knows of `taskset`."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
