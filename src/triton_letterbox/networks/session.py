"""Opening an ONNX Runtime session on the device that was asked for, and on no other."""

import contextlib
import functools
import io
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from triton_letterbox.core.errors import SetupError
from triton_letterbox.networks.inference import Described
from triton_letterbox.networks.interface import MASK, SIZES, DetectorError
from triton_letterbox.networks.onnx_file import OnnxFile, require

log = logging.getLogger(__name__)

Shapes = Mapping[str, Sequence[int]]

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
GPU_EXTRAS = (
    "uninstall onnxruntime and onnxruntime-gpu, then install triton-letterbox with the extra "
    "onnx-cu12 or onnx-cu13, to match the driver"
)
_ERRORS_ONLY = 3  # one of ONNX Runtime's log levels


def require_gpu_runtime() -> None:
    """Raise SetupError if the installed ONNX Runtime is not one for GPUs. It makes no context."""
    if CUDA not in require("onnxruntime").get_available_providers():
        raise SetupError(f"the installed ONNX Runtime cannot use a GPU: {GPU_EXTRAS}")


@functools.cache
def _load_cuda_libraries() -> str:
    """Load cuDNN and cuBLAS from NVIDIA's wheels, and return what was said of any failure."""
    # At each session, it would warn that its CUDA provider is not a plug-in.
    require("onnxruntime").set_default_logger_severity(_ERRORS_ONLY)
    with contextlib.redirect_stdout(io.StringIO()) as said:
        require("onnxruntime").preload_dlls()
    return " ".join(said.getvalue().split())


def input_shapes(described: Described, size: int) -> dict[str, tuple[int, ...]]:
    """Return the shape of each of a network's inputs, for a batch of `size` on the whole canvas."""
    settings, spec = described.settings, described.spec
    canvas = settings.height, settings.width
    shapes = {spec.input: (size, *settings.tensor_dims(settings.width, settings.height))}
    if SIZES in spec.other_inputs:
        shapes[SIZES] = size, 2
    if MASK in spec.other_inputs:
        sides = zip(spec.other_inputs[MASK][1], canvas, strict=True)
        shapes[MASK] = size, *(fixed if fixed > 0 else side for fixed, side in sides)
    return shapes


def _named_sizes(file: OnnxFile, shapes: Shapes) -> dict[str, int]:
    """Return the size of each named free dimension, unless its name stands for two sizes."""
    found: dict[str, set[int]] = {}
    for name, shape in shapes.items():
        for declared, size in zip(file.inputs[name].shape, shape, strict=False):
            if isinstance(declared, str):
                found.setdefault(declared, set()).add(size)
    return {name: min(sizes) for name, sizes in found.items() if len(sizes) == 1}


def _open(
    file: OnnxFile, options: Any, threads: int, provider: str, named: Mapping[str, str]
) -> Any:
    options.log_severity_level, options.intra_op_num_threads = _ERRORS_ONLY, threads
    # Its threads would otherwise spin between calls, on the cores that decode.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = require("onnxruntime").InferenceSession(
        str(file.path), options, [(provider, dict(named))], enable_fallback=False
    )
    session.disable_fallback()  # or `run` would move to the CPU after an error
    return session


def on_cpu(file: OnnxFile, threads: int) -> Any:
    """Return a session on the CPU."""
    return _open(file, require("onnxruntime").SessionOptions(), threads, CPU, {})


def on_gpu(file: OnnxFile, shapes: Shapes, provider_options: Mapping[str, str]) -> Any:
    """Return a session on a GPU, which will only get inputs of these `shapes` if any are given.

    Raises SetupError if ONNX Runtime turns to the CPU, which it would do with only a warning.
    """
    complaint, options = _load_cuda_libraries(), require("onnxruntime").SessionOptions()
    # With its sizes known, the arithmetic on shapes in a dynamic export is done once, here.
    for name, size in _named_sizes(file, shapes).items():
        options.add_free_dimension_override_by_name(name, size)
    options.enable_mem_pattern = False  # it would allocate every tensor a second time
    provider_options = {"arena_extend_strategy": "kSameAsRequested", **provider_options}
    session = _open(file, options, 1, CUDA, provider_options)
    if session.get_providers()[0] != CUDA:
        raise SetupError(
            f"ONNX Runtime cannot use the GPU ({complaint or 'see its messages above'}): "
            f"{GPU_EXTRAS}, or give device=cpu"
        )
    return session


@contextlib.contextmanager
def failures_of(who: str) -> Iterator[None]:
    """Raise DetectorError for an exception in the block. ONNX Runtime's share no base class."""
    try:
        yield
    except (DetectorError, SetupError):
        raise
    except Exception as error:
        raise DetectorError(f"{who} failed: {error}") from error
