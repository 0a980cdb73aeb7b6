"""Finding a GPU, loading the CUDA libraries, and owning device memory."""

import ctypes
import functools
import importlib.util
import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from importlib import resources
from pathlib import Path
from typing import Any

from triton_letterbox.core.errors import SetupError
from triton_letterbox.core.settings import Settings
from triton_letterbox.gpu.driver import DRIVER, Context, Kernel, Stream

log = logging.getLogger(__name__)

INSTALL_HINT = "install triton-letterbox with the extra cu12 or cu13, to match the driver"
NVRTC_OPTIONS = ("--std=c++17",)
TABLE_BYTES = 16384
ALIGNMENT = 256
_OUT_OF_MEMORY, _NO_DEVICE = 2, 100  # of CUresult


def aligned(size: int) -> int:
    return (size + ALIGNMENT - 1) & -ALIGNMENT


def read_sources(*paths: str) -> str:
    """CUDA files of this package, as one text whose errors name the right file and line."""
    package = resources.files("triton_letterbox")
    return "".join(f'#line 1 "{path}"\n{package.joinpath(path).read_text()}' for path in paths)


def gpu_count() -> int:
    """GPUs that the driver offers this process. Needs no CUDA package and makes no context."""
    try:
        driver = ctypes.CDLL(DRIVER)
    except OSError:
        if Path("/dev/nvidiactl").exists():
            log.warning("a GPU is present, but its driver library libcuda.so.1 does not load")
        return 0
    count = ctypes.c_int()
    status = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    if status not in (0, _NO_DEVICE):
        log.warning("the NVIDIA driver is installed but unusable (CUDA error %d)", status)
    return count.value


def wants_gpu(settings: Settings) -> bool:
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
    driver = ctypes.CDLL(DRIVER)
    device, uuid = ctypes.c_int(), ctypes.create_string_buffer(16)
    if driver.cuDeviceGet(ctypes.byref(device), index) or driver.cuDeviceGetUuid_v2(uuid, device):
        raise SetupError(f"the driver does not identify GPU {index}")
    return uuid.raw.hex()


@functools.cache
def load_cupy() -> Any:
    """CuPy, able to compile kernels with the NVRTC from pip, which CuPy 13 does not look for."""
    try:
        import cupy
    except ImportError as error:
        raise SetupError(f"CuPy does not import ({error}): {INSTALL_HINT}") from error
    major = cupy.cuda.driver.get_build_version() // 1000
    nvidia = importlib.util.find_spec("nvidia")
    for folder in (nvidia and nvidia.submodule_search_locations) or []:
        for name in (f"libnvrtc-builtins.so.{major}.*", f"libnvrtc.so.{major}"):
            for library in Path(folder).glob(f"*/lib/{name}"):
                ctypes.CDLL(str(library))
    return cupy


class Gpu:
    """One CUDA device. Every thread works on it inside `with gpu.selected():`."""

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

    def selected(self) -> Context:
        return self._context

    def is_lost(self) -> bool:
        """Whether an error has ended this process's use of the GPU for good."""
        try:
            with self.selected():
                self.cupy.cuda.runtime.deviceSynchronize()
        except RuntimeError as error:
            return getattr(error, "status", None) != _OUT_OF_MEMORY
        return False

    def compile(self, source: str, threads: Mapping[str, tuple[int, ...]]) -> list[Kernel]:
        """The kernels of these names and block shapes. CuPy keeps the compiled code on disk."""
        try:
            module = self.cupy.RawModule(code=source, options=NVRTC_OPTIONS)
            return [Kernel(module.get_function(name), *shape) for name, shape in threads.items()]
        except Exception as error:
            raise SetupError(f"CuPy cannot build a kernel ({error}): {INSTALL_HINT}") from error


class DeviceBuffer:
    """Working memory that is kept between batches, outside CuPy's pool so that it really frees."""

    _KIND, _PLACE = "Memory", "on the GPU"

    def __init__(self, gpu: Gpu) -> None:
        self._cuda = gpu.cupy.cuda
        self._memory: Any = None
        self.size = self.address = 0

    def reserve(self, size: int) -> int:
        """The address of at least `size` bytes, of any content. Raises MemoryError."""
        if size > self.size:
            self.release()
            try:
                self._memory = getattr(self._cuda, self._KIND)(size)
            except self._cuda.runtime.CUDARuntimeError as error:
                message = f"cannot allocate {size:,} bytes {self._PLACE}: {error}"
                raise MemoryError(message) from error
            self.address, self.size = self._memory.ptr, self._memory.size
        return self.address

    def release(self) -> None:
        self.size = self.address = 0
        self._memory = None


class PinnedBuffer(DeviceBuffer):
    """The same in host memory that the GPU can copy from by itself."""

    _KIND, _PLACE = "PinnedMemory", "of pinned memory"


class Lane:
    """The stream and the memory of one pass. Its buffer opens with the renderer's table."""

    def __init__(self, gpu: Gpu) -> None:
        self.stream = Stream(gpu.cupy)
        self.buffer, self.staging = DeviceBuffer(gpu), PinnedBuffer(gpu)
        self.claim = 0

    def carve(self, sizes: Iterable[int]) -> list[int]:
        """The addresses of arrays of these sizes behind the table. Raises MemoryError."""
        address = self.buffer.reserve(self.claim) + TABLE_BYTES
        addresses = []
        for size in sizes:
            addresses.append(address)
            address += aligned(size)
        assert address <= self.buffer.address + self.claim
        return addresses

    def release(self) -> None:
        self.buffer.release()
        self.staging.release()
