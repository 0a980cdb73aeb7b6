"""A pytest plugin that marks tests by rule, and picks the number of xdist's workers.

docs/testing.md says what each marker means, and which target runs it.
"""

import os
import re
from pathlib import Path

import psutil
import pytest

from tests.support import HAS_GPU, gpu_memory, needs_corpus

TESTS = Path(__file__).parents[1]

# Paths are folders or files under tests/.
SERVED = ("cli", "client", "deploy", "manual", "release", "triton")
NOT_SERVED = ("client/datasets",)

# Tests that read the corpus are slow too, and so are the served ones outside QUICK_SERVED.
SLOW = (
    "client/datasets/test_damage.py",
    "decode/cpu/test_needs.py",
    "decode/cuda_jpeg/progressive/test_exact.py",
    "decode/cuda_jpeg/test_exact.py",
    "pipeline/test_memory.py",
    "pipeline/test_pickling.py",
    "pipeline/test_presets.py",
    "render/test_kernel.py",
    "runtime/test_native.py",
    "runtime/test_workers.py",
)
SLOW_NAMES = re.compile("sweep|fuzz|mutations|any_size|is_bounded|cut_anywhere|cut_behind")
QUICK_SERVED = ("triton/test_model.py",)  # its tests share one server

# A test that calls one of these takes all the GPU's memory, or measures how much is free.
WHOLE_GPU_CALLS = {"all_gpu_memory_taken", "memGetInfo", "gpu_memory"}

# What one worker's tests may hold at a time. The largest start about eight model instances.
HOST_BYTES_PER_WORKER = 4 << 30
GPU_BYTES_PER_WORKER = 8 << 30


def _is_in(item, paths):
    return any(item.path.is_relative_to(TESTS / path) for path in paths)


def _is_served(item):
    return "triton" in item.fixturenames or (_is_in(item, SERVED) and not _is_in(item, NOT_SERVED))


def _is_slow(item):
    if _is_served(item):
        return not _is_in(item, QUICK_SERVED)
    reads_corpus = needs_corpus.mark in item.iter_markers()
    return reads_corpus or _is_in(item, SLOW) or SLOW_NAMES.search(item.originalname)


def _markers_by_rule(item):
    if _is_served(item):
        yield "served"
    if _is_slow(item):
        yield "slow"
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
            item.add_marker(pytest.mark.skip(reason="runs without -n: use `pytest -m alone`"))


def pytest_xdist_auto_num_workers():
    """For `-n auto`: one more than there are cores, since many tests wait, as memory allows."""
    if "PYTEST_XDIST_AUTO_NUM_WORKERS" in os.environ:
        return None  # xdist's own hook reads it
    limits = [len(os.sched_getaffinity(0)) + 1]
    limits.append(psutil.virtual_memory().available // HOST_BYTES_PER_WORKER)
    if HAS_GPU:
        limits.append(gpu_memory().free // GPU_BYTES_PER_WORKER)
    return max(min(limits), 1)
