"""Finding a GPU, loading the CUDA libraries, and compiling kernels."""

import ctypes
import functools
import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib import resources
from pathlib import Path
from typing import Any

from triton_letterbox.core.errors import SetupError
from triton_letterbox.core.settings import Settings
from triton_letterbox.gpu import libraries
from triton_letterbox.gpu.driver import DRIVER, Context, CudaError, Kernel
from triton_letterbox.gpu.structs import size_check
from triton_letterbox.runtime.gpu_budget import GpuMemoryError

log = logging.getLogger(__name__)

INSTALL_HINT = "install triton-letterbox with the extra cu12 or cu13, to match the driver"
NVRTC_OPTIONS = ("--std=c++17",)
_OUT_OF_MEMORY, _NOT_INITIALIZED, _NO_DEVICE = 2, 3, 100  # values of CUresult


def read_sources(*paths: str) -> str:
    """Join CUDA files of this package into one source, whose errors name each file and line."""
    package = resources.files("triton_letterbox")
    return "".join(f'#line 1 "{path}"\n{package.joinpath(path).read_text()}' for path in paths)


def kernel_source(
    constants: Mapping[str, int], paths: Iterable[str], struct_bytes: Mapping[str, int]
) -> str:
    """Return the source of kernels that are written in the steps of threads.cu.

    It defines the constants that Python shares, and checks the sizes that Python gives the structs.
    """
    lines = [f"constexpr auto {name} = {value};" for name, value in constants.items()]
    lines.append(read_sources("gpu/threads.cu", *paths))
    lines += (size_check(name, size) for name, size in struct_bytes.items())
    return "\n".join(lines)


def gpu_count() -> int:
    """Count the GPUs that this process may use. It needs no CUDA package and makes no context."""
    try:
        driver = ctypes.CDLL(DRIVER)
    except OSError:
        if Path("/dev/nvidiactl").exists():
            log.warning("a GPU is present, but its driver library libcuda.so.1 does not load")
        return 0
    count = ctypes.c_int()
    status = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    if status not in (0, _NO_DEVICE):
        hint = ": after a fork, start the process by spawn" * (status == _NOT_INITIALIZED)
        log.warning("the NVIDIA driver is installed but unusable (CUDA error %d)%s", status, hint)
    return count.value


def wants_gpu(settings: Settings) -> bool:
    """Return whether `device` asks for a GPU, or is `auto` on a machine that has one."""
    return settings.device_kind == "cuda" or (settings.device == "auto" and gpu_count() > 0)


@contextmanager
def or_else_the_cpu(settings: Settings) -> Iterator[None]:
    """Under `device=auto`, a GPU that cannot be set up ends the block with a warning."""
    try:
        yield
    except SetupError as error:
        if settings.device != "auto":
            raise
        log.warning("a GPU is present, but the CPU is used: %s", error)


def uuid_of(index: int) -> str:
    """Return the GPU's UUID in hexadecimal, which is the same in every process."""
    driver = ctypes.CDLL(DRIVER)
    device, uuid = ctypes.c_int(), ctypes.create_string_buffer(16)
    status = driver.cuInit(0) or driver.cuDeviceGet(ctypes.byref(device), index)
    if status or driver.cuDeviceGetUuid_v2(uuid, device):
        raise SetupError(f"the driver does not identify GPU {index}")
    return uuid.raw.hex()


@functools.cache
def load_cupy() -> Any:
    """Import CuPy, and load the NVRTC from pip for it, which CuPy 13 does not look for."""
    try:
        import cupy
    except ImportError as error:
        raise SetupError(f"CuPy does not import ({error}): {INSTALL_HINT}") from error
    if nvrtc := libraries.find("cuda-nvrtc", cupy.cuda.driver.get_build_version() // 1000):
        nvrtc.load("libnvrtc-builtins.so.*")
        nvrtc.load("libnvrtc.so.*")
    return cupy


class Gpu:
    """One CUDA device. Every thread works on it inside `with gpu.selected():`.

    Attributes:
        errors: the exceptions by which CUDA reports a failure, whether we or CuPy called it.
    """

    def __init__(self, index: int | None) -> None:
        """Open GPU `index`, or the calling thread's current one."""
        count = gpu_count()
        if (index or 0) >= count:
            raise SetupError(f"there is no GPU {index or 0}: this process sees {count}")
        self.cupy = load_cupy()
        try:
            current: int = self.cupy.cuda.runtime.getDevice()
        except RuntimeError as error:
            raise SetupError(f"CuPy cannot use the GPU ({error}): {INSTALL_HINT}") from error
        self.index = current if index is None else index
        self.uuid = uuid_of(self.index)
        self._context = Context(self.index)
        self.errors: tuple[type[Exception], ...] = (
            CudaError,
            GpuMemoryError,
            self.cupy.cuda.driver.CUDADriverError,
            self.cupy.cuda.runtime.CUDARuntimeError,
            self.cupy.cuda.memory.OutOfMemoryError,
        )

    def selected(self) -> Context:
        return self._context

    def is_lost(self) -> bool:
        """Return whether an error has ended this process's use of the GPU for good."""
        try:
            with self.selected():
                self.cupy.cuda.runtime.deviceSynchronize()
        except self.errors as error:
            return getattr(error, "status", None) != _OUT_OF_MEMORY
        return False

    def compile(self, source: str, threads: Mapping[str, tuple[int, ...]]) -> list[Kernel]:
        """Compile a source, and return the kernels that `threads` names with their block shapes.

        CuPy keeps the compiled code on disk. Raises SetupError.
        """
        try:
            module = self.cupy.RawModule(code=source, options=NVRTC_OPTIONS)
            return [Kernel(module.get_function(name), *shape) for name, shape in threads.items()]
        except Exception as error:
            message = f"CuPy cannot build a kernel ({error}): {INSTALL_HINT}"
            with suppress(Exception):  # NVRTC itself may be what is missing
                message = self.nvrtc_mismatch() or message
            raise SetupError(message) from error

    def nvrtc_mismatch(self) -> str | None:
        """Return the cause and the fix if the loaded NVRTC cannot compile for this GPU."""
        nvrtc = self.cupy.cuda.nvrtc
        architecture = int(self.cupy.cuda.Device(self.index).compute_capability)  # 10.3 is 103
        known = list(nvrtc.getSupportedArchs())
        if architecture in known:
            return None
        major, minor = nvrtc.getVersion()
        if architecture < min(known):
            age, fix = "new", "install triton-letterbox with the extra cu12"
        else:
            age, fix = "old", f"pip install --upgrade 'cuda-toolkit[nvrtc]=={major}.*'"
        return (
            f"NVRTC {major}.{minor} is too {age} for GPU {self.index}, whose compute capability "
            f"is {architecture / 10}: {fix}"
        )
