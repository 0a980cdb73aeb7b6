"""Memory that a server on the same machine writes `images` into, in place of sending it."""

import base64
import contextlib
import logging
import mmap
import os
import threading
import time
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from letterbox_client.errors import ServerError, Unavailable
from letterbox_client.transport import Transport

log = logging.getLogger(__name__)

_LATE_ANSWER_S = 10


class _Region:
    def __init__(self, size: int) -> None:
        self.name, self.size = f"letterbox_client_{uuid.uuid4().hex}", size


class SystemRegion(_Region):
    """A region in /dev/shm. `read` returns a NumPy copy of its content."""

    def register(self, transport: Transport) -> None:
        path = Path("/dev/shm", self.name)
        file = os.open(path, os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o600)
        try:
            os.posix_fallocate(file, 0, self.size)  # or a full /dev/shm would crash the server
            self._memory = mmap.mmap(file, self.size)
            facts = {"key": f"/{self.name}", "offset": 0, "byte_size": self.size}
            transport.register("system", self.name, facts)
        except OSError as error:
            raise ServerError(f"cannot take {self.size:,} bytes in /dev/shm: {error}") from None
        finally:
            path.unlink()  # the server has mapped it, so even a kill leaves no file
            os.close(file)

    def read(self, shape: Sequence[int], dtype: Any) -> Any:
        return np.ndarray(shape, dtype, self._memory).copy()


class CudaRegion(_Region):
    """A region of GPU memory, shared by CUDA IPC. `read` returns a CuPy copy of its content."""

    def __init__(self, size: int, cupy: Any, device: int) -> None:
        super().__init__(size)
        self._cupy, self._device = cupy, device

    def register(self, transport: Transport) -> None:
        cuda = self._cupy.cuda
        with cuda.Device(self._device):
            self._memory = cuda.Memory(self.size)  # not pooled: a handle covers a whole allocation
            handle = base64.b64encode(cuda.runtime.ipcGetMemHandle(self._memory.ptr)).decode()
        facts = {"raw_handle": handle, "device_id": self._device, "byte_size": self.size}
        transport.register("cuda", self.name, facts)

    def read(self, shape: Sequence[int], dtype: Any) -> Any:
        cuda = self._cupy.cuda
        with cuda.Device(self._device):
            array = self._cupy.ndarray(shape, dtype, cuda.MemoryPointer(self._memory, 0)).copy()
            cuda.get_current_stream().synchronize()  # before the server may write there again
        return array


Region = SystemRegion | CudaRegion


class Regions:
    """A pool of shared memory regions, one for each request in flight, made on first need."""

    def __init__(self, kind: str, transport: Transport) -> None:
        self._kind, self._transport, self._lock = kind, transport, threading.Lock()
        self._free: list[Region] = []
        self._retired: list[Region] = []
        self.arrays: Any = np
        if kind == "cuda":
            from triton_letterbox.gpu import cuda

            self._gpu = cuda.Gpu(None)
            self.arrays = self._gpu.cupy

    def _new(self, size: int) -> Region:
        self._drop_retired()
        on_gpu = self._kind == "cuda"
        region = CudaRegion(size, self.arrays, self._gpu.index) if on_gpu else SystemRegion(size)
        try:
            region.register(self._transport)
        except Unavailable:
            raise
        except ServerError as error:
            shared = "GPU" if on_gpu else "/dev/shm"
            needs = f"a server on this machine, as this user or root, with the same {shared}"
            raise ServerError(f"{error} (shared memory needs {needs})") from None
        return region

    @contextlib.contextmanager
    def lease(self, size: int) -> Iterator[Region]:
        """Lend a registered region of at least `size` bytes for the block.

        If the block raises, the region is retired and never lent again.
        """
        with self._lock:
            region = next((each for each in self._free if each.size >= size), None)
            if region:
                self._free.remove(region)
        region, after = region or self._new(size), self._retired
        try:
            yield region
            after = self._free
        except Unavailable:
            with self._lock:  # a restarted server knows none of them
                self._retired += self._free
                self._free.clear()
            raise
        finally:
            # The server may still write the answer to a call that failed, so that region is spent.
            with self._lock:
                after.append(region)

    def _drop_retired(self) -> bool:
        """Unregister the retired regions. Return False if the server is still using one."""
        with self._lock:
            regions, self._retired[:] = list(self._retired), []
        kept, is_gone = [], False
        for region in regions:
            try:
                if not is_gone:
                    self._transport.unregister(self._kind, region.name)
                    continue
            except ServerError as error:
                is_gone = "in use" not in str(error)
            kept.append(region)
        with self._lock:
            self._retired += kept
        return is_gone or not kept

    def close(self) -> None:
        """Unregister all regions, waiting a while for those that the server is still using."""
        self._retired += self._free
        self._free.clear()
        deadline = time.monotonic() + _LATE_ANSWER_S
        while not self._drop_retired():
            if time.monotonic() > deadline:
                log.warning("the server keeps the shared memory of a request that timed out")
                return
            time.sleep(0.1)
