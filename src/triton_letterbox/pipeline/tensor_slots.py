"""The tensors and streams that a `Detector`'s batches take turns with."""

import contextlib
import queue
import threading
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from triton_letterbox.networks.runtime import OnnxNetwork
from triton_letterbox.pipeline.engine import Engine
from triton_letterbox.pipeline.styles import Style
from triton_letterbox.render.outputs import OutputBuffers


class _Slot(NamedTuple):
    """What a batch in progress has to itself on a GPU: tensors, and a stream for its results."""

    tensors: dict[Style, OutputBuffers]
    stream: Any


class TensorSlots:
    """A few slots, each with a tensor for every network. Safe to call from several threads."""

    def __init__(self, engine: Engine, count: int, rows: Mapping[Style, int]) -> None:
        """`rows` has the number of rows for each style that a network's input is rendered by."""
        self._engine, self._turn = engine, threading.Lock()
        self._idle: queue.SimpleQueue[_Slot] = queue.SimpleQueue()
        if not (gpu := engine.gpu):
            return
        try:
            for _ in range(count):
                with gpu.selected(), gpu.cupy.cuda.Stream(non_blocking=True) as stream:
                    tensors = {style: style.allocate(n, True) for style, n in rows.items()}
                    self._idle.put(_Slot(tensors, stream))
        except BaseException:
            self.close()
            raise

    @contextlib.contextmanager
    def lend(
        self, style: Style, network: OnnxNetwork, count: int, on_gpu: bool
    ) -> Iterator[tuple[OutputBuffers, OnnxNetwork]]:
        """Lend `count` rows for a network. On a GPU, a slot's stream is current in the block."""
        gpu = self._engine.gpu
        # A batch that has moved to the CPU's decoders may still get its outputs on the GPU.
        if not gpu or not (on_gpu or (network.gpu and not self._engine.degraded)):
            yield style.allocate(count, False), network
            return
        with self._turn:  # or a thread with many tiles would take back the slot that it returned
            slot = self._idle.get()
        try:
            with gpu.selected(), slot.stream:
                tensor = slot.tensors[style]
                first_rows = tensor._replace(images=tensor.images[:count])
                yield first_rows if on_gpu else style.allocate(count, False), network
        finally:
            self._idle.put(slot)

    def close(self) -> None:
        """Give their memory back to the GPU. CuPy's pool would keep it for their streams alone."""
        streams = [self._idle.get().stream for _ in range(self._idle.qsize())]
        if (gpu := self._engine.gpu) and not self._engine.degraded:
            with gpu.selected():
                for stream in streams:
                    gpu.cupy.get_default_memory_pool().free_all_blocks(stream)
