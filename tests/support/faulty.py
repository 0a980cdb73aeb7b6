"""Worker services that really crash, hang or grow on files that ask for it."""

import ctypes
import mmap
import os
import re
import time
from contextlib import nullcontext, suppress
from types import SimpleNamespace

import cv2
import numpy as np
import psutil

from triton_letterbox.decode.cpu.service import CpuService
from triton_letterbox.decode.nvimgcodec import abi, service

CPU = "tests.support.faulty:FaultyCpu"
NVIMGCODEC = {
    "real": "tests.support.faulty:FaultyNvImageCodec",
    "emulated": "tests.support.faulty:Emulated",
}
_ORDER = re.compile(rb"fault=(\w+):(\w+);")


def order(decoder, fault):
    """Text for a file's metadata. `decoder` is cpu, nvimgcodec or any."""
    return f"fault={decoder}:{fault};"


def workers(pid=None):
    """The live worker processes below a process."""
    found = []
    for child in psutil.Process(pid).children(recursive=True):
        with suppress(psutil.Error):
            if "triton_letterbox.runtime.workers.child" in " ".join(child.cmdline()):
                found.append(child)
    return found


def has_ended(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def kill(process):
    with suppress(psutil.NoSuchProcess):
        process.kill()


def _obey(decoder, data):
    found = _ORDER.search(data)
    fault = found[2].decode() if found and found[1].decode() in (decoder, "any") else None
    if fault == "segfault":
        ctypes.string_at(8)
    elif fault == "abort":
        os.abort()
    elif fault == "hang":
        ctypes.PyDLL(None).sleep(600)  # with the GIL, as a codec would
    elif fault == "grow":
        kept = np.ones(300 << 20, np.uint8)
        time.sleep(0.5)
        del kept


class FaultyCpu(CpuService):
    def decode(self, data, *arguments):
        _obey("cpu", data)
        return super().decode(data, *arguments)


class FaultyNvImageCodec(service.NvImageCodecService):
    def _decode_into(self, tasks):
        for task in tasks:
            _obey("nvimgcodec", task.data)
        return super()._decode_into(tasks)


class WithoutEngines(service.NvImageCodecService):
    JPEG_BACKENDS = (abi.BACKEND_KIND_GPU_ONLY, abi.BACKEND_KIND_HYBRID_CPU_GPU)


class _HostAsDevice:
    """Maps the memory that `emulation` exports."""

    index = stream = 0
    context = nullcontext()
    driver = SimpleNamespace()

    def __init__(self, uuid):
        self._maps = {}

    def map(self, handle):
        with open(handle, "r+b") as file:  # noqa: PTH123
            memory = np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint8)
        self._maps[memory.ctypes.data] = memory
        return memory.ctypes.data

    def unmap(self, address):
        del self._maps[address]

    def clear(self, address, size):
        ctypes.memset(address, 0, size)

    def wait(self):
        pass


class _OpenCvAsLibrary:
    """Decodes what the library would return as packed RGB, and passes the probe."""

    def __init__(self, *arguments):
        self._probed = False

    def submit(self, tasks):
        is_probe, self._probed = not self._probed, True
        for task in tasks:
            if task.chroma is None:
                pixels = cv2.imdecode(np.frombuffer(task.data, np.uint8), cv2.IMREAD_COLOR)
                ctypes.memmove(task.address, pixels[..., ::-1].tobytes(), pixels.size)
        return [is_probe or task.chroma is None for task in tasks]

    def close(self):
        pass


class Emulated(FaultyNvImageCodec):
    def __init__(self, *arguments):
        service.Device, service.NativeDecoder, abi.load = _HostAsDevice, _OpenCvAsLibrary, bool
        super().__init__(*arguments)
