"""A stand-in for CuPy that runs our kernels on the CPU, so that CI covers them and their callers.

It shows their logic and their use of memory. Timing and true races need a GPU.
"""

import contextlib
import ctypes
import functools
import hashlib
import mmap
import os
import re
import shutil
import subprocess
import tempfile
import weakref
from pathlib import Path
from types import SimpleNamespace
from typing import ClassVar
from unittest import mock

import numpy as np
import pytest

from triton_letterbox.gpu import cuda, driver
from triton_letterbox.runtime.workers.shared_memory import unnamed_file

HOST_HEADER = Path(__file__).with_name("cuda_on_host.h")
needs_compiler = pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
EMULATED_AND_REAL = [
    pytest.param("emulated", marks=needs_compiler),
    pytest.param("real", marks=pytest.mark.gpu),
]


@functools.cache
def _cache_folder():
    """Many processes of a test run need the same kernels, so what is compiled is kept on disk."""
    folder = Path(__file__).resolve().parents[2] / "build" / "emulated-kernels"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@functools.cache
def _build(code, flags):
    in_steps = int("each_thread" in code)
    launchers = "".join(
        f'extern "C" void launch_{name}(const Dimensions* shape, void** arguments) '
        f"{{ launch({name}, {in_steps}, shape, arguments); }}\n"
        for name in re.findall(r"__global__ void (?:__launch_bounds__\S* )?(\w+)", code)
    )
    source = f"{HOST_HEADER.read_text()}\n{code}\n{launchers}"
    command = ["c++", "-std=c++17", "-shared", "-fPIC", "-ffp-contract=off", "-fno-strict-aliasing"]
    command += [*flags, "-x", "c++", "-"]
    library = _cache_folder() / f"{hashlib.sha256(repr((command, source)).encode()).hexdigest()}.so"
    if not library.exists():
        with tempfile.TemporaryDirectory(dir=library.parent) as folder:
            built = Path(folder, "kernels.so")
            subprocess.run([*command, "-o", built], input=source, text=True, check=True)
            built.rename(library)
    return ctypes.CDLL(str(library))


_STATE = SimpleNamespace(is_on=False, error=0)


def _launch(launcher, *arguments):
    *shape, _, _, parameters, _ = arguments
    function = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(launcher.value)
    function((ctypes.c_uint * 6)(*shape), parameters)  # holds the GIL: one kernel at a time
    return _STATE.error


def _copy(to, source, size, *_):
    ctypes.memmove(to, source, getattr(size, "value", size))


class _CudaRuntimeError(RuntimeError):
    pass


def _synchronize():
    if _STATE.error:
        raise _CudaRuntimeError("cudaErrorIllegalAddress")


_IDLE = "GetErrorName DeviceGet DevicePrimaryCtxRetain CtxPushCurrent_v2 CtxPopCurrent_v2"
_DRIVER = SimpleNamespace(
    cuLaunchKernel=_launch,
    cuMemcpyAsync=_copy,
    cuStreamQuery=lambda _: _STATE.error,
    cuThreadExchangeStreamCaptureMode=lambda _: 0,
    **{f"cu{name}": lambda *_: 0 for name in _IDLE.split()},
)


class _Memory:
    def __init__(self, size):
        self._array = np.full(size, 0xA5, np.uint8)
        self.ptr, self.size = self._array.ctypes.data, size


class _SharedMemory:
    """Another process can map it from `handles[ptr]`."""

    handles: ClassVar = {}

    def __init__(self, size):
        if size > 1 << 40:
            raise _CudaRuntimeError("cudaErrorMemoryAllocation")
        descriptor = unnamed_file(size)
        weakref.finalize(self, os.close, descriptor)
        self._array = np.frombuffer(mmap.mmap(descriptor, 0), np.uint8)
        self.ptr, self.size = self._array.ctypes.data, size
        self.handles[self.ptr] = f"/proc/{os.getpid()}/fd/{descriptor}".encode()


class _Array(np.ndarray):
    @property
    def data(self):
        return SimpleNamespace(ptr=self.ctypes.data)

    def get(self, out=None):
        _synchronize()
        return np.array(self) if out is None else np.copyto(out, self)


class _Queue(contextlib.nullcontext):
    """A stream on which all work is done at once."""

    ptr, synchronize = 0, staticmethod(_synchronize)

    def __enter__(self):
        return self


def _cupy(flags, shared):
    def kernel(library, name):
        address = ctypes.cast(library[f"launch_{name}"], ctypes.c_void_p).value
        return SimpleNamespace(name=name, kernel=SimpleNamespace(ptr=address))

    def module(code, options):
        return SimpleNamespace(get_function=functools.partial(kernel, _build(code, flags)))

    queue = _Queue()
    runtime = SimpleNamespace(
        getDevice=lambda: 0,
        setDevice=lambda index: None,
        deviceSynchronize=_synchronize,
        ipcGetMemHandle=_SharedMemory.handles.get,
        memcpyAsync=_copy,
        memcpyHostToDevice=1,
        memcpyDeviceToHost=2,
        CUDARuntimeError=_CudaRuntimeError,
    )
    return SimpleNamespace(
        RawModule=module,
        get_default_memory_pool=lambda: SimpleNamespace(free_all_blocks=lambda stream: None),
        empty=lambda shape, dtype: np.empty(shape, dtype).view(_Array),
        asarray=lambda array: np.array(array).view(_Array),
        cuda=SimpleNamespace(
            runtime=runtime,
            driver=SimpleNamespace(CUDADriverError=_CudaRuntimeError),
            memory=SimpleNamespace(OutOfMemoryError=_CudaRuntimeError),
            Memory=_SharedMemory if shared else _Memory,
            PinnedMemory=_Memory,
            alloc_pinned_memory=lambda size: np.full(size, 0xA5, np.uint8),
            Stream=lambda non_blocking: queue,
            get_current_stream=lambda: queue,
        ),
    )


@contextlib.contextmanager
def gpu(kind, flags=("-O2",), shared=False):
    """A context in which `device="cuda"` is the "emulated" GPU, or the "real" one.

    A worker can map `shared` memory, but a sanitizer cannot see its ends.
    """
    if kind == "real":
        yield
        return
    cupy = _cupy(flags, shared)
    with (
        mock.patch.multiple(cuda, gpu_count=lambda: 1, load_cupy=lambda: cupy, uuid_of=str),
        mock.patch.object(driver, "load_driver", lambda: _DRIVER),
        mock.patch.multiple(_STATE, is_on=True, error=0),
    ):
        yield


def lose_the_gpu():
    """Cause an error from which this process's CUDA context never recovers."""
    if _STATE.is_on:
        _STATE.error = 700
        return
    source = 'extern "C" __global__ void stray() { *(volatile int*)8 = 1; }'
    cupy = cuda.load_cupy()
    cupy.RawKernel(source, "stray")((1,), (1,), ())
    with pytest.raises(RuntimeError, match="IllegalAddress"):
        cupy.cuda.runtime.deviceSynchronize()


@contextlib.contextmanager
def all_gpu_memory_taken():
    """Of the real GPU, so nothing else may be using it."""
    cupy, taken = cuda.load_cupy(), []
    for size in (1 << shift for shift in range(36, 20, -1)):
        with contextlib.suppress(cupy.cuda.runtime.CUDARuntimeError):
            while True:
                taken.append(cupy.cuda.Memory(size))
    try:
        yield
    finally:
        taken.clear()
