"""An environment in which Ray keeps to this machine, for the benchmark and the tests."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

ROOT = Path(__file__).resolve().parents[1]
_IN_HOME = {
    "CUDA_CACHE_PATH": ".nv/ComputeCache",
    "CUPY_CACHE_DIR": ".cupy/kernel_cache",
    "PYTHONUSERBASE": ".local",
}
# Ray reads some of these as it is imported.
ENVIRONMENT = {
    # It then listens on loopback alone, and does not look for its address by a route to 8.8.8.8.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "",  # A cluster would still report that its reports are off.
    "TPU_VISIBLE_CHIPS": "",  # It takes any device in /dev/vfio for a TPU, and asks Google's cloud.
    "RAY_ENABLE_AUTO_CONNECT": "0",  # Nothing starts it by accident, outside `isolated`.
    "RAY_DATA_DISABLE_PROGRESS_BARS": "1",
}


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """Give any Ray that starts in the block a temporary folder and a home of its own.

    Without a cluster's config in its home, Ray asks three clouds' metadata services where it is,
    even with its dashboard and its usage statistics off.
    """
    kept = {name: os.environ.get(name, str(Path.home() / path)) for name, path in _IN_HOME.items()}
    # Workers import the classes of the benchmark and the tests.
    kept["PYTHONPATH"] = os.pathsep.join(filter(None, (str(ROOT), os.environ.get("PYTHONPATH"))))
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as folder:
        Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
        with mock.patch.dict(os.environ, ENVIRONMENT | kept, HOME=folder, RAY_TMPDIR=folder):
            os.environ.pop("RAY_ADDRESS", None)
            yield
