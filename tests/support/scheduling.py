"""A pytest plugin that marks tests by rule, and picks the number of xdist's workers.

docs/testing.md says what each marker means, and which target runs it.
"""

import os
from pathlib import Path

import psutil
import pytest

from tests.support import HAS_GPU, gpu_memory

TESTS = Path(__file__).parents[1]

# Paths are folders or files under tests/.
SERVED = ("cli", "client", "deploy", "manual", "release", "triton")
NOT_SERVED = ("client/datasets",)

# A test that calls one of these takes all the GPU's memory, or measures how much is free.
WHOLE_GPU_CALLS = {"all_gpu_memory_taken", "memGetInfo", "gpu_memory"}

# What one worker's tests may hold at a time. The largest start about eight model instances.
HOST_BYTES_PER_WORKER = 4 << 30
GPU_BYTES_PER_WORKER = 8 << 30


def _is_in(item, paths):
    return any(item.path.is_relative_to(TESTS / path) for path in paths)


def _markers_by_rule(item):
    if "triton" in item.fixturenames or (_is_in(item, SERVED) and not _is_in(item, NOT_SERVED)):
        yield "served"
    if WHOLE_GPU_CALLS.intersection(item.function.__code__.co_names):
        yield "alone"
    if "compute_sanitizer" in item.originalname:
        yield "sanitizer"


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(config, items):
    has_neighbours = getattr(config, "workerinput", {}).get("workercount", 1) > 1
    for item in items:
        for name in _markers_by_rule(item):
            item.add_marker(name)
        if item.get_closest_marker("gpu") and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        elif item.get_closest_marker("alone") and has_neighbours:
            item.add_marker(
                pytest.mark.skip(reason="runs without -n: use `pytest -m alone`")
            )


def pytest_xdist_auto_num_workers():
    """For `-n auto`: one more than there are cores, since many tests wait, as memory allows."""
    if "PYTEST_XDIST_AUTO_NUM_WORKERS" in os.environ:
        return None  # xdist's own hook reads it
    limits = [len(os.sched_getaffinity(0)) + 1]
    limits.append(psutil.virtual_memory().available // HOST_BYTES_PER_WORKER)
    if HAS_GPU:
        limits.append(gpu_memory().free // GPU_BYTES_PER_WORKER)
    return max(min(limits), 1)
