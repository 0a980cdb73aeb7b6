import numpy as np
import pytest

from tests.support import emulation
from triton_letterbox.gpu import cuda, driver


@pytest.fixture(params=["numpy", *emulation.EMULATED_AND_REAL])
def xp(request):
    """The module whose arrays a detector's outputs are: NumPy, or CuPy on either kind of GPU."""
    if request.param == "numpy":
        yield np
        return
    with emulation.gpu(request.param), cuda.Gpu(0).selected():
        yield cuda.load_cupy()


@pytest.fixture(params=emulation.EMULATED_AND_REAL)
def cupy(request):
    with emulation.gpu(request.param), cuda.Gpu(0).selected():
        yield cuda.load_cupy()


@pytest.fixture
def waits(monkeypatch):
    """A list that grows with each wait for a stream."""
    seen, wait = [], driver.Stream.wait
    monkeypatch.setattr(driver.Stream, "wait", lambda stream: seen.append(wait(stream)))
    return seen
