"""A thread and a CUDA stream that run a network at one batch size."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

import numpy as np

from triton_letterbox.gpu.cuda import Gpu
from triton_letterbox.gpu.driver import Stream
from triton_letterbox.networks import gpu_session
from triton_letterbox.networks.gpu_session import Arrays, GpuSession
from triton_letterbox.networks.inference import Described
from triton_letterbox.networks.session import input_shapes

T = TypeVar("T")


class NetworkThread:
    """Runs a session for any caller, since ONNX Runtime keeps its graphs and handles by thread.

    Call `open`, `replay` and `run` only through `submit`. A ThreadPoolExecutor would not do,
    because it refuses work once the main thread has returned.

    Attributes:
        size: the batch size, to which every call is padded.
        graph_outputs: if the session is a CUDA graph, the arrays that it fills. Otherwise None.
    """

    def __init__(self, described: Described, gpu: Gpu, size: int) -> None:
        self._described, self._gpu, self.size = described, gpu, size
        self._session: GpuSession | None = None
        self._inputs: dict[str, Any] = {}
        self.graph_outputs: Arrays | None = None
        with gpu.selected():
            self._stream = Stream(gpu.cupy)
        self._jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._lock, self._is_closed = threading.Lock(), False
        self._thread = threading.Thread(target=self._work, name="network", daemon=True)
        self._thread.start()

    def submit(self, job: Callable[..., T], *arguments: Any) -> "Future[T]":
        """Have the thread call `job` with these arguments, after the jobs before it."""
        future: Future[T] = Future()
        with self._lock:
            if self._is_closed:
                raise RuntimeError("the network is closed, as it is when Python exits")
            self._jobs.put((future, job, arguments))
        return future

    def _work(self) -> None:
        cupy = self._gpu.cupy
        with self._gpu.selected(), self._stream.cupy_stream:
            pool = cupy.cuda.MemoryPool()  # of its own, so that `close` gives the memory back
            with cupy.cuda.using_allocator(pool.malloc):
                while self._do(self._jobs.get()):
                    pass
            self._session, self._inputs, self.graph_outputs = None, {}, None

    @staticmethod
    def _do(item: Any) -> bool:
        if item is not None:
            future, job, arguments = item
            try:
                future.set_result(job(*arguments))
            except Exception as error:
                future.set_exception(error)
        return item is not None

    def open(self, tries_a_graph: bool) -> None:
        """Open the session and run it, so that no later call waits for that."""
        described, gpu, stream = self._described, self._gpu, self._stream
        shapes = input_shapes(described, self.size)
        for name, shape in shapes.items():
            self._inputs[name] = gpu.cupy.ones(shape, described.file.inputs[name].dtype)
        if tries_a_graph and (graph := gpu_session.as_graph(described, gpu, stream, self._inputs)):
            self._session, self.graph_outputs = graph, graph.outputs
            return
        self._session = GpuSession(
            described, gpu, stream, {} if described.settings.stride else shapes
        )
        self._session.run(self._inputs)

    def _fill(self, inputs: Arrays) -> dict[str, Any]:
        """Queue the copying of a call's inputs, and return them padded to the session's size.

        The padding is whatever an earlier call left there.
        """
        padded = {}
        for name, given in inputs.items():
            buffer = self._inputs[name]
            whole = buffer.reshape(-1)[: self.size * given.size // len(given)]
            padded[name] = whole.reshape(self.size, *given.shape[1:])
            if isinstance(given, np.ndarray) or given.dtype != buffer.dtype:
                padded[name][: len(given)] = self._gpu.cupy.asarray(given)
            else:
                self._stream.copy(buffer.data.ptr, given.data.ptr, given.nbytes)
        return padded

    def replay(self, inputs: Arrays, outputs: Arrays) -> Any:
        """Queue the graph, to fill the rows of `outputs`. Returns an event that follows it."""
        assert self._session and self.graph_outputs
        self._fill(inputs)
        self._session.replay()
        for name, target in outputs.items():
            self._stream.copy(target.data.ptr, self.graph_outputs[name].data.ptr, target.nbytes)
        return self._stream.cupy_stream.record(self._gpu.cupy.cuda.Event(disable_timing=True))

    def run(self, inputs: Arrays) -> dict[str, Any]:
        """Run the session, and return its finished outputs, the padding's included."""
        assert self._session
        if not self.graph_outputs:
            return self._session.run(self._fill(inputs))
        empty_like = self._gpu.cupy.empty_like
        outputs = {name: empty_like(array) for name, array in self.graph_outputs.items()}
        self.replay(inputs, outputs).synchronize()
        return outputs

    def close(self) -> None:
        """Finish the jobs, and free the session."""
        with self._lock:
            self._is_closed = True
            self._jobs.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join()
