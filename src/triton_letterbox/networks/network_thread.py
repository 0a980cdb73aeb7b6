"""A thread and a CUDA stream that run a network, with a session for each batch size."""

import queue
import threading
from collections.abc import Callable, Mapping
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
    """Runs a network for any caller, since ONNX Runtime keeps its graphs and handles by thread.

    Call `open`, `replay` and `run` only through `submit`. A ThreadPoolExecutor would not do,
    because it refuses work once the main thread has returned.

    Attributes:
        graph_outputs: if every session is a CUDA graph, the outputs of the largest. Otherwise None.
    """

    def __init__(self, described: Described, gpu: Gpu) -> None:
        self._described, self._gpu = described, gpu
        self._sessions: dict[int, GpuSession] = {}
        self._inputs: dict[str, Any] = {}
        self.graph_outputs: Arrays | None = None
        with gpu.selected():
            self._stream = Stream(gpu.cupy)
        self._jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="network", daemon=True)
        self._thread.start()

    def submit(self, job: Callable[..., T], *arguments: Any) -> "Future[T]":
        """Have the thread call `job` with these arguments, after the jobs before it."""
        future: Future[T] = Future()
        self._jobs.put((future, job, arguments))
        return future

    def _work(self) -> None:
        cupy = self._gpu.cupy
        with self._gpu.selected(), self._stream.cupy_stream:
            pool = cupy.cuda.MemoryPool()  # of its own, so that `close` gives the memory back
            with cupy.cuda.using_allocator(pool.malloc):
                while self._do(self._jobs.get()):
                    pass
            self._sessions.clear()
            self._inputs.clear()
            self.graph_outputs = None

    @staticmethod
    def _do(item: Any) -> bool:
        if item is not None:
            future, job, arguments = item
            try:
                future.set_result(job(*arguments))
            except Exception as error:
                future.set_exception(error)
        return item is not None

    def open(self, sizes: tuple[int, ...]) -> None:
        """Open a session for each batch size, and run it, so that no later call waits for that.

        Under `stride` the canvas changes, so there is one session for any shape.
        """
        described, gpu, stream = self._described, self._gpu, self._stream
        for name, shape in input_shapes(described, sizes[-1]).items():
            self._inputs[name] = gpu.cupy.ones(shape, described.file.inputs[name].dtype)
        if described.settings.stride:
            self._sessions = dict.fromkeys(sizes, GpuSession(described, gpu, stream, {}))
            self._sessions[sizes[0]].run(self._first(sizes[0]))
            return
        are_graphs = True
        for size in sizes:
            inputs = self._first(size)
            opened = are_graphs and gpu_session.as_graph(described, gpu, stream, inputs)
            if not opened:
                are_graphs = False
                opened = GpuSession(described, gpu, stream, input_shapes(described, size))
                opened.run(inputs)
            self._sessions[size] = opened
        if are_graphs:
            self.graph_outputs = self._sessions[sizes[-1]].outputs

    def _first(self, size: int) -> dict[str, Any]:
        return {name: array[:size] for name, array in self._inputs.items()}

    def _fill(self, inputs: Arrays, size: int) -> dict[str, Any]:
        """Queue the copying of a call's inputs, and return them padded to a batch of `size`.

        The padding is whatever an earlier call left there.
        """
        padded = {}
        for name, given in inputs.items():
            buffer = self._inputs[name]
            whole = buffer.reshape(-1)[: size * given.size // len(given)]
            padded[name] = whole.reshape(size, *given.shape[1:])
            if isinstance(given, np.ndarray) or given.dtype != buffer.dtype:
                padded[name][: len(given)] = self._gpu.cupy.asarray(given)
            else:
                self._stream.copy(buffer.data.ptr, given.data.ptr, given.nbytes)
        return padded

    def replay(self, inputs: Arrays, size: int, outputs: Mapping[str, Any]) -> Any:
        """Queue the graph for `size`, to fill `outputs`. Returns an event that follows it."""
        session = self._sessions[size]
        assert session.outputs
        self._fill(inputs, size)
        session.replay()
        for name, target in outputs.items():
            self._stream.copy(target.data.ptr, session.outputs[name].data.ptr, target.nbytes)
        return self._stream.cupy_stream.record(self._gpu.cupy.cuda.Event(disable_timing=True))

    def run(self, inputs: Arrays, size: int) -> dict[str, Any]:
        """Run the session for `size`, and return its finished outputs, the padding's included."""
        session, padded = self._sessions[size], self._fill(inputs, size)
        if not session.outputs:
            return session.run(padded)
        session.replay()
        outputs = {name: array.copy() for name, array in session.outputs.items()}
        self._stream.wait()
        return outputs

    def close(self) -> None:
        """Finish the jobs, and free the sessions."""
        self._jobs.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join()
