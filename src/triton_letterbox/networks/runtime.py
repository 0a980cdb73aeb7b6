"""An ONNX file as a `Network`, on a GPU or on the CPU."""

import itertools
import threading
import weakref
from collections.abc import Mapping
from concurrent.futures import wait
from typing import Any

import numpy as np

from triton_letterbox.core.errors import SetupError
from triton_letterbox.decode.factory import usable_cores
from triton_letterbox.gpu import cuda
from triton_letterbox.networks import batch_sizes, footprint, session
from triton_letterbox.networks.inference import Described
from triton_letterbox.networks.interface import DetectorError, DetectorSpec
from triton_letterbox.networks.network_thread import NetworkThread
from triton_letterbox.networks.session import require_gpu_runtime
from triton_letterbox.postprocess import wants_gpu_outputs
from triton_letterbox.postprocess.candidates import to_host

__all__ = ["OnnxNetwork", "cpu_spec", "open_network", "require_gpu_runtime"]

_CPU_BATCH = 4  # a larger batch is no faster on the CPU, and takes more memory

_OUT_OF_MEMORY = ("failed to allocate", "out of memory", "bad_alloc")
_OPENING = threading.Lock()  # ONNX Runtime records one CUDA graph at a time


def cpu_spec(described: Described) -> DetectorSpec:
    """Return how to call a network on the CPU, where a change of batch size costs nothing."""
    spec, settings = described.spec, described.settings
    sizes = spec.sizes or settings.detector_batch_sizes or ()
    most = sizes[-1] if sizes else settings.detector_batch_size or _CPU_BATCH
    return spec._replace(batch=min(spec.batch or most, most), sizes=sizes)


class CpuNetwork:
    """An ONNX file on the CPU. Safe to call from several threads.

    Attributes:
        spec: how to call it.
        gpu: the GPU that its outputs are on, or None if they are in host memory.
        summary: where and how it runs, for a log.
    """

    gpu = None

    def __init__(self, described: Described, threads: int) -> None:
        self._file = described.file
        self.spec = spec = cpu_spec(described)
        self.summary = f"{spec.name!r} runs on the CPU, in {threads} threads"
        with session.failures_of(spec.name):
            self._session = session.on_cpu(self._file, threads)
        shapes = session.input_shapes(described, self.spec.size_for(min(2, self.spec.batch or 1)))
        self({name: np.ones(shape, np.uint8) for name, shape in shapes.items()})

    def __call__(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        declared = self._file.inputs
        given = {name: np.asarray(to_host(inputs[name]), declared[name].dtype) for name in inputs}
        with session.failures_of(self.spec.name):
            return dict(zip(self._file.outputs, self._session.run(None, given), strict=True))

    def close(self) -> None:
        self._session = None


class GpuNetwork:
    """An ONNX file on a GPU, with the attributes of `CpuNetwork`. It pads its batches itself.

    ONNX Runtime plans every convolution again whenever the batch size changes, which takes over a
    second. So each of a few sizes has a session of its own.
    """

    def __init__(self, described: Described, gpu: cuda.Gpu, most: int) -> None:
        self._gpu, spec, copies = gpu, described.spec, footprint.gpu_sizes(described, most)
        self._sizes, self._rows = copies[0], most
        self._most = min(spec.batch or self._sizes[-1], self._sizes[-1])
        self.gpu = gpu if wants_gpu_outputs(described.settings.detector_format) else None
        self._threads = [NetworkThread(described, gpu) for _ in copies]
        self._turns = itertools.cycle(self._threads)
        self.close = weakref.finalize(self, _close_all, self._threads)
        try:
            with _OPENING, session.failures_of(spec.name):
                for thread in self._threads:
                    thread.submit(thread.open, self._sizes).result()
        except BaseException:
            self.close()
            raise
        largest = self._threads[0].graph_outputs or {}
        # Graphs whose outputs have a row for each image can share the outputs of a whole batch.
        self._row_outputs = {name: (each.shape[1:], each.dtype) for name, each in largest.items()}
        if not all(thread.graph_outputs for thread in self._threads) or any(
            each.shape[:1] != self._sizes[-1:] for each in largest.values()
        ):
            self._row_outputs = {}
        self.spec = spec._replace(batch=most if self._row_outputs else self._most, sizes=())
        self.summary = (
            f"{spec.name!r} runs on GPU {gpu.index}, in batches of "
            f"{', '.join(map(str, self._sizes))}{', as CUDA graphs' * bool(largest)}"
        )

    def __call__(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        count = len(inputs[self.spec.input])
        with session.failures_of(self.spec.name), self._gpu.selected():
            outputs = self._replay(inputs, count) if self._row_outputs else self._run(inputs, count)
            return outputs if self.gpu else {n: a.get() for n, a in outputs.items()}

    def _replay(self, inputs: Mapping[str, Any], count: int) -> dict[str, Any]:
        """Queue graphs for a batch of any size, and have the caller's stream wait for them."""
        cupy, jobs, start = self._gpu.cupy, [], 0
        # With the same size for every batch, CuPy's pool never has to grow again.
        outputs = {
            name: cupy.empty((self._rows, *shape), dtype)[:count]
            for name, (shape, dtype) in self._row_outputs.items()
        }
        for taken, size in batch_sizes.cut(count, self._sizes, self._most):
            given, filled = (
                {name: array[start : start + taken] for name, array in each.items()}
                for each in (inputs, outputs)
            )
            thread, start = next(self._turns), start + taken
            jobs.append(thread.submit(thread.replay, given, size, filled))
        wait(jobs)
        for job in jobs:
            cupy.cuda.get_current_stream().wait_event(job.result())
        return outputs

    def _run(self, inputs: Mapping[str, Any], count: int) -> dict[str, Any]:
        size, thread = next(size for size in self._sizes if size >= count), next(self._turns)
        outputs = thread.submit(thread.run, inputs, size).result()
        return {
            name: array[:count] if array.shape[:1] == (size,) else array
            for name, array in outputs.items()
        }


def _close_all(threads: list[NetworkThread]) -> None:
    for thread in threads:
        thread.close()


OnnxNetwork = CpuNetwork | GpuNetwork


def open_network(
    described: Described, gpu: cuda.Gpu | None, most: int, instances: int = 1
) -> OnnxNetwork:
    """Open a network for batches of up to `most` images, on `gpu` if there is one.

    On the CPU, it shares the cores with the other `instances`. Raises SetupError if it cannot run.
    Under `device=auto`, an ONNX Runtime that was built for the CPU alone is only warned of.
    """
    usable = None
    if gpu:
        with cuda.or_else_the_cpu(described.settings):
            require_gpu_runtime()
            usable = gpu
    try:
        if usable:
            return GpuNetwork(described, usable, most)
        return CpuNetwork(described, max(usable_cores() // instances, 1))
    except DetectorError as error:
        advice = ""
        if any(words in str(error).lower() for words in _OUT_OF_MEMORY):
            advice = " (give smaller detector_batch_sizes, or fewer instances)"
        elif not (described.spec.sizes or described.spec.batch):
            advice = " (if it takes only one image at a time, give detector_batch_size=1)"
        raise SetupError(f"{error}{advice}") from None
