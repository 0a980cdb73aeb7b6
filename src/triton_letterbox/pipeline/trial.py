"""Trying a network on one picture at the start, so that a wrong setting shows at once."""

import numpy as np
import simplejpeg

from triton_letterbox import postprocess
from triton_letterbox.core.errors import SetupError
from triton_letterbox.core.selection import Names, selection_of
from triton_letterbox.core.settings import DetectSettings
from triton_letterbox.networks.interface import DetectorError
from triton_letterbox.networks.runtime import OnnxNetwork
from triton_letterbox.pipeline.detections import read_results
from triton_letterbox.pipeline.detector_calls import call_detector
from triton_letterbox.pipeline.engine import Engine
from triton_letterbox.render.outputs import OutputBuffers


def sample_file() -> memoryview:
    """Return a small JPEG of noise."""
    pixels = np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8)
    return memoryview(simplejpeg.encode_jpeg(pixels))


def try_network(engine: Engine, network: OnnxNetwork, buffers: OutputBuffers, names: Names) -> None:
    """Take a picture through every stage, into the first row of `buffers`. Raises SetupError.

    This also compiles the kernels that read the network's outputs.
    """
    settings = engine.settings
    assert isinstance(settings, DetectSettings)
    postprocess.warm_up(settings, network.gpu)
    metadata = engine.process(engine.plan([sample_file()]), buffers)
    buffers = buffers._replace(frames=metadata.frames)
    results = call_detector(network, network.spec, buffers, metadata, [0])
    try:
        read_results(results, metadata, settings, [selection_of(settings, names)], names)
    except DetectorError as error:
        raise SetupError(str(error)) from None
    engine.counters.drain()
