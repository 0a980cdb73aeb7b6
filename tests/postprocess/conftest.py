import numpy as np
import pytest

from triton_letterbox.gpu.cuda import load_cupy


@pytest.fixture(params=["numpy", pytest.param("cupy", marks=pytest.mark.gpu)])
def xp(request):
    return np if request.param == "numpy" else load_cupy()
