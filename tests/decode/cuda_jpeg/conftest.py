import pytest

from tests.support import emulation
from triton_letterbox import Letterbox


@pytest.fixture(scope="module", params=emulation.EMULATED_AND_REAL)
def gpu(request):
    with emulation.gpu(request.param):
        yield request.param


@pytest.fixture(scope="module")
def alone(gpu):
    """cuda_jpeg with no decoder behind it. The canvas shows every pixel of a small picture."""
    settings = {"decoders": "cuda_jpeg", "width": 200, "height": 200, "dtype": "uint8"}
    with Letterbox(device="cuda", **settings) as letterbox:
        yield letterbox


@pytest.fixture
def at_full_size(gpu):
    def decode(file, width, height):
        settings = {"decoders": "cuda_jpeg", "width": width, "height": height, "dtype": "uint8"}
        with Letterbox(device="cuda", **settings) as letterbox:
            return letterbox([file])

    return decode
