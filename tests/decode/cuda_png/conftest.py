import pytest

from tests.support import emulation
from triton_letterbox import Letterbox

# The canvas is as large as any picture of the sweeps, and nothing is resized.
EXACT = {"device": "cuda", "width": 320, "height": 320, "dtype": "uint8", "enlarge": False}


@pytest.fixture(scope="module", params=emulation.EMULATED_AND_REAL)
def gpu(request):
    with emulation.gpu(request.param):
        yield request.param


@pytest.fixture(scope="module")
def alone(gpu):
    """cuda_png with no decoder behind it."""
    with Letterbox(decoders="cuda_png", **EXACT) as letterbox:
        yield letterbox
