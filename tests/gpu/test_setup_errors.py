"""A GPU that cannot be used is reported with its cause, and with a fix that a user can follow."""

import re
from types import SimpleNamespace

import pytest

from tests.support import ROOT
from triton_letterbox.core.errors import SetupError
from triton_letterbox.deploy.doctor import gpu as gpu_checks
from triton_letterbox.gpu import cuda

# Some of the architectures that each version of NVRTC lists.
ARCHITECTURES = {
    (12, 6): (50, 70, 75, 90),
    (12, 8): (50, 70, 75, 90, 100, 120),
    (13, 0): (75, 90, 100, 103, 120, 121),
}


def gpu_that_fails_to_compile(capability, version):
    def fail(**_):
        raise RuntimeError("no kernel image")

    nvrtc = SimpleNamespace(
        getVersion=lambda: version, getSupportedArchs=ARCHITECTURES[version].__iter__
    )
    device = SimpleNamespace(compute_capability=capability)
    gpu = cuda.Gpu.__new__(cuda.Gpu)
    gpu.index = 0
    gpu.cupy = SimpleNamespace(
        RawModule=fail, cuda=SimpleNamespace(nvrtc=nvrtc, Device=lambda _: device)
    )
    return gpu


@pytest.mark.parametrize(
    ("capability", "version", "expected"),
    [
        pytest.param("100", (12, 6), r"NVRTC 12.6 is too old .* 10.0: .*--upgrade", id="B200"),
        pytest.param("103", (12, 8), r"NVRTC 12.8 is too old .* 10.3: .*--upgrade", id="B300"),
        pytest.param("70", (13, 0), r"NVRTC 13.0 is too new .* 7.0: .*cu12", id="V100"),
        pytest.param("90", (12, 6), r"CuPy cannot build a kernel \(no kernel image\)", id="H100"),
    ],
)
def test_a_failed_compilation_names_an_nvrtc_that_lacks_the_gpu(capability, version, expected):
    with pytest.raises(SetupError, match=expected):
        gpu_that_fails_to_compile(capability, version).compile("", {})


def test_a_failed_compilation_without_nvrtc_keeps_its_own_error():
    gpu = gpu_that_fails_to_compile("90", (12, 6))
    del gpu.cupy.cuda.nvrtc
    with pytest.raises(SetupError, match="no kernel image"):
        gpu.compile("", {})


@pytest.mark.gpu
def test_the_real_nvrtc_lists_this_gpu():
    gpu = cuda.Gpu(None)
    assert gpu.nvrtc_mismatch() is None
    with gpu.selected(), pytest.raises(SetupError, match="CuPy cannot build a kernel"):
        gpu.compile("no program", {"main": (1,)})


def test_cu12_brings_an_nvrtc_for_blackwell():
    (minor,) = re.findall(r"nvrtc\]>=12\.(\d+)", (ROOT / "pyproject.toml").read_text())
    assert int(minor) >= 8


@pytest.mark.parametrize(
    ("fact", "fix"),
    [
        ("there is no GPU 0: this process sees 0", None),
        ("cannot use GPU 0: CUDA error 2: CUDA_ERROR_OUT_OF_MEMORY", None),
        ("the driver does not identify GPU 0", None),
        ("GPU 0 did not open in 120 s", "check nvidia-smi"),
        ("CuPy does not import (a: b)", cuda.INSTALL_HINT),
    ],
)
def test_doctor_keeps_an_error_whole_unless_it_ends_in_a_fix(monkeypatch, fact, fix):
    def fail(_):
        raise SetupError(f"{fact}: {fix}" if fix else fact)

    monkeypatch.setattr(cuda, "gpu_count", lambda: 1)
    monkeypatch.setattr(gpu_checks, "_driver", lambda: (13, (9, 0)))
    monkeypatch.setattr(gpu_checks, "_packages", lambda _: [])
    monkeypatch.setattr(gpu_checks.gpu_check, "require_usable", fail)
    *_, last = gpu_checks.check()
    assert last == ("FAIL", fact, fix or "check nvidia-smi and CUDA_VISIBLE_DEVICES")
