"""Checks of the driver and the CUDA packages."""

import ctypes
import os
from collections.abc import Iterator
from pathlib import Path

from triton_letterbox.core.errors import SetupError
from triton_letterbox.decode.nvimgcodec import abi
from triton_letterbox.deploy import gpu_check
from triton_letterbox.deploy.doctor.finding import Finding, fail, from_error, ok, warn
from triton_letterbox.deploy.doctor.packages import version_of
from triton_letterbox.gpu import cuda
from triton_letterbox.gpu.driver import DRIVER

_MAJOR, _MINOR = 75, 76  # the attributes of compute capability
_TURING = (7, 5)
_SIZE_LIMIT = "NVIMGCODEC_MAX_IMAGE_SIZE"
_LOOK_AT_THE_GPU = "check nvidia-smi and CUDA_VISIBLE_DEVICES"


def _driver() -> tuple[int, tuple[int, int]]:
    """Return the driver's newest major CUDA version, and the first GPU's compute capability."""
    driver = ctypes.CDLL(DRIVER)
    version, major, minor = (ctypes.c_int() for _ in range(3))
    driver.cuDriverGetVersion(ctypes.byref(version))
    driver.cuDeviceGetAttribute(ctypes.byref(major), _MAJOR, 0)
    driver.cuDeviceGetAttribute(ctypes.byref(minor), _MINOR, 0)
    return version.value // 1000, (major.value, minor.value)


def _has_a_device_file() -> bool:
    return Path("/dev/nvidiactl").exists()


def _packages(best: int) -> Iterator[Finding]:
    """Check CuPy and nvImageCodec. `best` is the major CUDA version to recommend."""
    fix = f"pip install '.[cu{best}]' in the project's folder"
    cupys = {n: found for n in (12, 13) if (found := version_of(f"cupy-cuda{n}x"))}
    afresh = f"pip uninstall {' '.join(f'cupy-cuda{n}x' for n in cupys)}, then {fix}"
    if not cupys:
        yield fail("CuPy is not installed", fix)
        return
    if len(cupys) > 1:
        yield fail("CuPy is installed twice, and each overwrites the other", afresh)
        return
    ((major, cupy),) = cupys.items()
    if major > best:
        yield fail("CUDA 13 needs driver 580 and a Turing or newer GPU", afresh)
    elif not cupy.startswith("13.") and (version_of("numpy") or "").startswith("1."):
        yield fail(f"CuPy {cupy} needs numpy 2", f"pip install 'cupy-cuda{major}x<14' 'numpy<2'")
    else:
        yield ok(f"CuPy {cupy} for CUDA {major}")
    codec = version_of(f"nvidia-nvimgcodec-cu{major}")
    if codec and codec.startswith(abi.SERIES):
        yield ok(f"nvImageCodec {codec}")
    else:
        fact = f"nvImageCodec is {codec or 'missing'}, not 0.9: JPEG 2000 and TIFF take the CPU"
        yield warn(fact, f"pip install '.[cu{major}]' in the project's folder")


def _from_opening(error: SetupError) -> Finding:
    """Return why a GPU did not open. The driver's errors end in a detail, and not in a fix."""
    finding = from_error("FAIL", error)
    has_a_fix = finding.fix.startswith(("check ", "install "))
    return finding if has_a_fix else fail(str(error), _LOOK_AT_THE_GPU)


def check() -> Iterator[Finding]:
    """Yield findings on the driver, the CUDA packages, and whether the first GPU opens."""
    if _SIZE_LIMIT in os.environ:
        fact = f"{_SIZE_LIMIT} does not limit this model, and other code reads it as 1 byte"
        yield warn(fact, "unset it, and set max_pixels")
    if not (count := cuda.gpu_count()):
        if _has_a_device_file():
            yield fail("a GPU is present, but the driver does not offer it", _LOOK_AT_THE_GPU)
        else:
            fix = "if there should be one, install NVIDIA's driver, or give Docker --gpus all"
            yield warn("there is no GPU, so the CPU decodes", fix)
        return
    newest, capability = _driver()
    yield ok(f"{count} GPU{'s' * (count > 1)}, with a driver for CUDA {newest}")
    if newest < 12:
        yield fail("the driver is too old", "install driver 525 or later")
        return
    findings = list(_packages(13 if newest >= 13 and capability >= _TURING else 12))
    yield from findings
    if all(finding.level != "FAIL" for finding in findings):
        try:
            gpu_check.require_usable(0)
        except SetupError as error:
            yield _from_opening(error)
