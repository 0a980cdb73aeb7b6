"""The second model's network and tensor in an instance of `detect`."""

import contextlib
import logging
from collections.abc import Iterator

from triton_letterbox.networks.interface import Network
from triton_letterbox.networks.runtime import open_network
from triton_letterbox.networks.second import Second
from triton_letterbox.pipeline import memory_split
from triton_letterbox.pipeline.engine import Engine
from triton_letterbox.pipeline.second_model import crop_style
from triton_letterbox.render.outputs import OutputBuffers
from triton_letterbox.triton.network import ModelNetwork
from triton_letterbox.triton.outputs import GpuOutputs, HostOutputs

log = logging.getLogger(__name__)

_IMAGES = frozenset({"images"})


class SecondNetwork:
    """An ONNX file or another model of the server, and the rows that its crops are rendered into.

    Attributes:
        style, spec: how to render its crops, and how to call it.
    """

    def __init__(self, engine: Engine, second: Second, lends_gpu: bool, instances: int) -> None:
        """Raises SetupError if an ONNX file cannot run."""
        self.style, self.spec, self._onnx = crop_style(engine, second), second.spec, None
        rows = memory_split.crop_rows(second.settings)
        self._on_host = HostOutputs(self.style, _IMAGES)
        if engine.gpu:
            self._on_gpu = GpuOutputs(self.style, _IMAGES, rows, lends_gpu)
        if second.described:
            self._onnx = open_network(second.described, engine.gpu, rows, instances)
            self.spec = self._onnx.spec
            log.info("%s", self._onnx.summary)

    @contextlib.contextmanager
    def lend(self, count: int, on_gpu: bool) -> Iterator[tuple[OutputBuffers, Network]]:
        """Lend the first `count` rows, and the network, to a `Stage`."""
        outputs = self._on_gpu if on_gpu else self._on_host
        network = self._onnx or ModelNetwork(self.spec, outputs, (), None)
        yield outputs.buffers(count, _IMAGES), network

    def close(self) -> None:
        if self._onnx:
            self._onnx.close()
