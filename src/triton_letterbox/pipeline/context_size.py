"""What a process takes of a GPU before it has allocated anything, which differs between GPUs."""

import os
from typing import Any

import numpy as np
import simplejpeg

from triton_letterbox.core.errors import SetupError
from triton_letterbox.core.settings import MB, Settings
from triton_letterbox.gpu.cuda import INSTALL_HINT, uuid_of
from triton_letterbox.pipeline.engine import Engine
from triton_letterbox.render.uploads import kept_bytes

ON_AN_H200 = 524 * MB
GROWTH = 24 * MB  # what a context gains in use, for streams, page tables and kernels that load late


class Nvml:
    """The use of one GPU's memory, as nvidia-smi shows it."""

    def __init__(self, uuid: str) -> None:
        try:
            import pynvml
        except ImportError:
            raise SetupError(f"nvidia-ml-py is not installed: {INSTALL_HINT}") from None
        self._nvml = pynvml
        try:
            pynvml.nvmlInit()
            handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
            self._handle: Any = next(
                handle
                for handle in handles
                if pynvml.nvmlDeviceGetUUID(handle).replace("-", "").endswith(uuid)
            )
            self.used()
        except (pynvml.NVMLError, StopIteration) as error:
            raise SetupError(f"NVML does not show the GPU's memory: {error!r}") from None

    def used(self) -> int:
        return int(self._nvml.nvmlDeviceGetMemoryInfo(self._handle).used)

    def used_by(self, pid: int) -> int | None:
        """Return a process's bytes, or None in most containers, whose pids NVML does not know."""
        processes = self._nvml.nvmlDeviceGetComputeRunningProcesses(self._handle)
        return next((each.usedGpuMemory for each in processes if each.pid == pid), None)


def measure(index: int) -> int:
    """Measure a CUDA context on GPU `index` in bytes. This process must not have one yet.

    Raises SetupError if it cannot be done.
    """
    nvml = Nvml(uuid_of(index))
    before = nvml.used()
    settings = Settings(device=f"cuda:{index}", decoders=("cuda_jpeg",), width=8, height=8)
    engine = Engine(settings, os.getpid())
    try:
        sample = simplejpeg.encode_jpeg(np.zeros((8, 8, 3), np.uint8))
        engine.process(engine.plan([memoryview(sample)]), engine.allocate(1, True))
        used = nvml.used_by(os.getpid()) or nvml.used() - before
        context = used - kept_bytes(settings) - engine.gpu_budget.claimed
    finally:
        engine.close()
    if context <= 0:
        raise SetupError("another process freed GPU memory during the measurement")
    return context
