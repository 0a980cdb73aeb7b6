"""One ONNX Runtime session on a GPU, which reads and writes CuPy's memory."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np

from triton_letterbox.core.errors import SetupError
from triton_letterbox.gpu.cuda import Gpu
from triton_letterbox.gpu.driver import Stream
from triton_letterbox.networks import session
from triton_letterbox.networks.inference import Described
from triton_letterbox.networks.onnx_file import require

log = logging.getLogger(__name__)

# No CUDA graph can hold these, because the host has to see their values as they run.
_NOT_IN_A_GRAPH = frozenset(
    {"Compress", "If", "Loop", "NonMaxSuppression", "NonZero", "Scan", "Unique"}
)
_TOLERANCE = 0.01  # of an output's largest value, for kernels whose sums have no fixed order

Arrays = Mapping[str, Any]


def _run_options(**entries: str) -> Any:
    options = require("onnxruntime").RunOptions()
    for name, value in entries.items():
        options.add_run_config_entry(name, value)
    return options


class GpuSession:
    """A session that queues its work on `stream`. It is for one thread, with its GPU selected.

    The caller must keep the stream alive until the session has been destroyed.

    Attributes:
        outputs: if it is a CUDA graph, the arrays that every run fills. Otherwise None.
    """

    def __init__(
        self,
        described: Described,
        gpu: Gpu,
        stream: Stream,
        shapes: session.Shapes,
        as_graph: bool = False,
    ) -> None:
        """It is for inputs of these `shapes`, or if there are none, for any."""
        self._file, self._gpu, self._stream = described.file, gpu, stream
        options = {
            "device_id": str(gpu.index),
            "user_compute_stream": str(stream.cupy_stream.ptr),
            # A search takes over a second for each new shape. DEFAULT's kernels are much slower.
            "cudnn_conv_algo_search": "HEURISTIC" if shapes else "DEFAULT",
            "enable_cuda_graph": str(int(as_graph)),
        }
        if described.settings.fuse_convolutions:
            options |= {"prefer_nhwc": "1", "fuse_conv_bias": "1"}
        self._session = session.on_gpu(self._file, shapes, options)
        # With this option, a plain run would never free its host buffers, and abort at the end.
        self._queued = _run_options(disable_synchronize_execution_providers="1")
        self.outputs: Arrays | None = None

    def _bound(self, inputs: Arrays, outputs: Arrays | None = None) -> Any:
        """Return a binding to these arrays. Without `outputs`, ONNX Runtime allocates them."""
        binding, device = self._session.io_binding(), ("cuda", self._gpu.index)
        for name, array in inputs.items():
            binding.bind_input(name, *device, array.dtype, array.shape, array.data.ptr)
        for name in self._file.outputs:
            place: tuple[Any, ...] = ()
            if outputs:
                place = outputs[name].dtype, outputs[name].shape, outputs[name].data.ptr
            binding.bind_output(name, *device, *place)
        return binding

    def run(self, inputs: Arrays, options: Any = None) -> dict[str, Any]:
        """Run the network on contiguous CuPy arrays, and return new arrays that are finished."""
        self._stream.wait()  # binding copies an input that only CPU nodes read, on no stream
        binding, results = self._bound(inputs), {}
        self._session.run_with_iobinding(binding, options)
        values = binding.get_outputs()
        for (name, declared), value in zip(self._file.outputs.items(), values, strict=True):
            results[name] = array = self._gpu.cupy.empty(value.shape(), declared.dtype)
            if array.size:
                self._stream.copy(array.data.ptr, value.data_ptr(), array.nbytes)
        self._stream.wait()  # the values go back to ONNX Runtime on return
        return results

    def capture(self, inputs: Arrays, image_input: str) -> bool:
        """Record a CUDA graph that reads `inputs`, and return whether it gives the right outputs.

        A graph repeats whatever the host decided while it was recorded, with no error. So it is
        recorded on one picture, and then compared with a plain run on another.
        """
        images = inputs[image_input]
        noise = np.random.default_rng(0).random(images.shape[1:], np.float32)
        noise = (noise * (255 if images.dtype == np.uint8 else 1)).astype(images.dtype)
        # The plain run comes first, since it reuses host buffers that the graph goes on reading.
        images[...] = self._gpu.cupy.asarray(noise)
        self.outputs = self.run(inputs, _run_options(gpu_graph_id="-1"))
        expected = {name: array.get() for name, array in self.outputs.items()}
        self._binding = self._bound(inputs, self.outputs)
        images.fill(0)
        self.replay()
        images[...] = self._gpu.cupy.asarray(noise)
        self.replay()
        return all(_agree(expected[name], array.get()) for name, array in self.outputs.items())

    def replay(self) -> None:
        """Queue the graph, which fills `outputs` from the inputs that it was recorded with."""
        self._session.run_with_iobinding(self._binding, self._queued)


def _agree(expected: Any, got: Any) -> bool:
    if expected.tobytes() == got.tobytes():
        return True
    expected, got = expected.astype(np.float32), got.astype(np.float32)
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return bool(np.allclose(got, expected, rtol=0, atol=_TOLERANCE * largest, equal_nan=True))


def may_be_a_graph(described: Described) -> bool:
    """Return whether neither a network's operators nor a changing canvas rule a CUDA graph out."""
    return described.file.operators.isdisjoint(_NOT_IN_A_GRAPH) and not described.settings.stride


def as_graph(described: Described, gpu: Gpu, stream: Stream, inputs: Arrays) -> GpuSession | None:
    """Return a session that replays a CUDA graph on `inputs`, or None if the network cannot be one.

    A graph launches all of a network's kernels at once, which halves a small batch's time.
    """
    if not may_be_a_graph(described):
        return None
    try:
        shapes = {name: array.shape for name, array in inputs.items()}
        opened = GpuSession(described, gpu, stream, shapes, as_graph=True)
        if opened.capture(inputs, described.spec.input):
            return opened
        reason = "its outputs differ in one"
    except SetupError:
        raise
    except Exception as error:  # any real fault shows again in the session without a graph
        reason = str(error)
        _abandon_capture(gpu, stream)
    log.info("%r runs without a CUDA graph: %s", described.spec.name, reason)
    return None


def _abandon_capture(gpu: Gpu, stream: Stream) -> None:
    """End a recording that has failed, since no thread can allocate GPU memory while one lasts."""
    try:
        gpu.cupy.cuda.runtime.streamEndCapture(stream.cupy_stream.ptr)
    except gpu.errors:
        log.debug("the recording was not valid, or had not begun")
