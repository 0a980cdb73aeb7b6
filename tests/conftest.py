import os
import sys

import pytest
from hypothesis import HealthCheck, settings

# The tests start hundreds of Python processes, which should not each compile what they import.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

pytest.register_assert_rewrite("tests.support", "tests.decode.cuda_jpeg.checks")
pytest_plugins = ["tests.support.scheduling", "tests.support.served.fixtures"]

from tests.support import PATHS  # noqa: E402
from triton_letterbox import Letterbox  # noqa: E402

# These download gigabytes, so they run only when named, as `make test-deploy` does.
collect_ignore = ["container", "jobs", "reference"]

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(
    scope="module",
    params=[pytest.param(name, marks=[pytest.mark.gpu] * (name != "cpu")) for name in PATHS],
)
def path(request):
    return request.param


@pytest.fixture(scope="module")
def letterbox(path):
    with Letterbox(**PATHS[path]) as letterbox:
        yield letterbox
