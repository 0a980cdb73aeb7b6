"""A real Ray cluster of two nodes on loopback, and a plain form of results to compare."""

import contextlib
import dataclasses
import os
from unittest import mock

import numpy as np
import psutil
import pytest

from benchmarks import local_ray
from tests.support import HAS_GPU
from triton_letterbox.core.masks import Masks

with mock.patch.dict(os.environ, local_ray.ENVIRONMENT):
    import ray
    from ray.cluster_utils import Cluster

assert not ray._private.ray_constants.ENABLE_RAY_CLUSTER, "import this module before Ray"

DEVICE = "cuda" if HAS_GPU else "cpu"
# On a machine with a GPU, both nodes offer that one.
NODE = {
    "num_cpus": 2,
    "num_gpus": int(HAS_GPU),
    "resources": {"actors": 1},  # With this, a test puts one actor on each node.
    "object_store_memory": 512 << 20,
}
ON_THE_DEVICE = {"num_gpus": int(HAS_GPU)}


@contextlib.contextmanager
def two_nodes():
    """Give a connected `Cluster`. Its workers start in another folder than any test's."""
    with local_ray.isolated():
        cluster = Cluster(shutdown_at_exit=False)
        try:
            cluster.add_node(**NODE, include_dashboard=False)
            cluster.add_node(**NODE)
            ray.init(address=cluster.address)
            yield cluster
        finally:
            ray.shutdown()
            cluster.shutdown()


def processes_of(node):
    """The workers and agents of a node, and whatever they have started."""
    (raylet,) = node.all_processes["raylet"]
    return psutil.Process(raylet.process.pid).children(recursive=True)


def _plain(value):
    if isinstance(value, Masks):
        return value.coco()
    if isinstance(value, dict):
        return {name: array.tolist() for name, array in value.items()} or None
    return value.tolist() if isinstance(value, np.ndarray) else value


def as_on_this_device(value):
    """Rows to compare with. On a GPU, a network's last digits depend on the size of its batch."""
    if isinstance(value, dict):
        return {name: as_on_this_device(each) for name, each in value.items()}
    if isinstance(value, list):
        return [as_on_this_device(each) for each in value]
    return pytest.approx(value, 2e-3, 2e-3) if HAS_GPU and isinstance(value, float) else value


def plain_error(error):
    return error and {"code": error.code, "message": error.message}


def rows_of(found):
    """What `Detect` should add for each image of a `Detections`."""
    columns = {each.name: getattr(found, each.name) for each in dataclasses.fields(found)}
    errors = columns.pop("errors")
    return [
        {name: _plain(rows[n]) for name, rows in columns.items() if rows}
        | {"error": plain_error(error)}
        for n, error in enumerate(errors)
    ]
