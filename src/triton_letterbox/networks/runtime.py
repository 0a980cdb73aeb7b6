"""An ONNX file as a `Network`, on a GPU or on the CPU."""

import itertools
import threading
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np

from triton_letterbox.core.errors import SetupError
from triton_letterbox.decode.factory import usable_cores
from triton_letterbox.gpu import cuda
from triton_letterbox.networks import batch_sizes, footprint, session
from triton_letterbox.networks.inference import Described
from triton_letterbox.networks.interface import DetectorError, DetectorSpec
from triton_letterbox.networks.network_thread import NetworkThread
from triton_letterbox.networks.role import DETECTOR
from triton_letterbox.networks.session import require_gpu_runtime
from triton_letterbox.postprocess import wants_gpu_outputs
from triton_letterbox.postprocess.candidates import to_host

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
        with session.failures_of(spec.who):
            self._session = session.on_cpu(self._file, threads)
        shapes = session.input_shapes(described, self.spec.size_for(min(2, self.spec.batch or 1)))
        self({name: np.ones(shape, np.uint8) for name, shape in shapes.items()})

    def __call__(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        declared = self._file.inputs
        given = {name: np.asarray(to_host(inputs[name]), declared[name].dtype) for name in inputs}
        with session.failures_of(self.spec.who):
            return dict(zip(self._file.outputs, self._session.run(None, given), strict=True))

    def close(self) -> None:
        self._session = None


class GpuNetwork:
    """An ONNX file on a GPU, with the attributes of `CpuNetwork`. It pads its batches itself.

    ONNX Runtime plans every convolution again whenever the batch size changes, which takes over a
    second. So each of a few sizes has a session of its own, and the parts of a batch run side by
    side on their streams.
    """

    def __init__(self, described: Described, gpu: cuda.Gpu, most: int) -> None:
        spec, sizes = described.spec, footprint.gpu_sizes(described, most)
        self._gpu, self._sizes, self._rows = gpu, sizes, most
        self._most = min(spec.batch or sizes[-1], sizes[-1])
        self.gpu = gpu if wants_gpu_outputs(described.settings.detector_format) else None
        threads = [NetworkThread(described, gpu, size) for size in sizes]
        self._turns = {n: itertools.cycle([t for t in threads if t.size == n]) for n in sizes}
        self.close = weakref.finalize(self, _close_all, threads)
        are_graphs = True
        try:
            with _OPENING, session.failures_of(spec.who):
                for thread in threads:
                    thread.submit(thread.open, are_graphs).result()
                    are_graphs = thread.graph_outputs is not None
        except BaseException:
            self.close()
            raise
        self._row_outputs = {} if spec.unbatched else _row_outputs(threads)
        self.spec = spec._replace(batch=most if self._row_outputs else self._most, sizes=())
        self.summary = (
            f"{spec.name!r} runs on GPU {gpu.index}, in batches of {', '.join(map(str, sizes))}"
            + ", as CUDA graphs" * are_graphs
        )

    def __call__(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        count = len(inputs[self.spec.input])
        with session.failures_of(self.spec.who), self._gpu.selected():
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
            thread, start = next(self._turns[size]), start + taken
            jobs.append(thread.submit(thread.replay, given, filled))
        events = [job.result() for job in jobs if not job.exception()]
        if len(events) < len(jobs):  # the other parts must not write into memory that is freed
            for event in events:
                event.synchronize()
        for job in jobs:
            cupy.cuda.get_current_stream().wait_event(job.result())
        return outputs

    def _run(self, inputs: Mapping[str, Any], count: int) -> dict[str, Any]:
        thread = next(self._turns[next(size for size in self._sizes if size >= count)])
        outputs = thread.submit(thread.run, inputs).result()
        return {
            name: array[:count] if array.shape[:1] == (thread.size,) else array
            for name, array in outputs.items()
        }


def _row_outputs(threads: list[NetworkThread]) -> dict[str, tuple[tuple[int, ...], Any]]:
    """Return the shape and dtype of one image's outputs, if every session's graph agrees on them.

    Only then can several sessions fill the outputs of one batch.
    """
    first = threads[0].graph_outputs or {}
    rows = {name: (array.shape[1:], array.dtype) for name, array in first.items()}
    for thread in threads:
        shapes = {name: array.shape for name, array in (thread.graph_outputs or {}).items()}
        if shapes != {name: (thread.size, *shape) for name, (shape, _) in rows.items()}:
            return {}
    return rows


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
        advice, role = "", described.spec.role
        most_name = role.setting("detector_batch_size")
        if any(words in str(error).lower() for words in _OUT_OF_MEMORY):
            sizes = "smaller detector_batch_sizes" if role is DETECTOR else f"a smaller {most_name}"
            advice = f" (give {sizes}, or fewer instances)"
        elif not (described.spec.sizes or described.spec.batch):
            advice = f" (if it takes only one image at a time, give {most_name}=1)"
        raise SetupError(f"{error}{advice}") from None
