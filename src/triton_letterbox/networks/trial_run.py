"""Running an ONNX file once on the CPU, to learn its outputs and to find faults before a start."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from triton_letterbox.core.errors import SetupError
from triton_letterbox.core.settings import Settings
from triton_letterbox.networks import onnx_file
from triton_letterbox.networks.interface import MASK, SIZES
from triton_letterbox.networks.onnx_file import OnnxFile
from triton_letterbox.networks.role import Role

_QUIET = 4  # ONNX Runtime would print each error that it also raises


class NotOnTheCpu(SetupError):
    """ONNX Runtime knows an operator of the model, but has no code to run it on the CPU."""


def _reason(error: Exception) -> str:
    """Return the first line of ONNX Runtime's message, without its prefix and code."""
    return str(error).strip().split("\n")[0].split(" : ", 3)[-1].rpartition(" failed:")[2].strip()


def _open(file: OnnxFile) -> Any:
    runtime = onnx_file.require("onnxruntime")
    options = runtime.SessionOptions()
    options.log_severity_level = _QUIET
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    try:
        return runtime.InferenceSession(str(file.path), options, ["CPUExecutionProvider"])
    except Exception as error:  # Its exceptions have no common class.
        kind = NotOnTheCpu if type(error).__name__ == "NotImplemented" else SetupError
        fix = "export it again with standard operators, or upgrade ONNX Runtime"
        if any(operator.endswith("_TRT") for operator in file.operators):
            fix = "it uses a TensorRT plugin, so build an engine and put that in a repository"
        raise kind(
            f"ONNX Runtime {runtime.__version__} cannot load {str(file.path)!r} "
            f"({_reason(error)}): {fix}"
        ) from None


def _inputs(file: OnnxFile, settings: Settings, count: int) -> dict[str, NDArray[Any]]:
    """Return `count` blank images, and what goes with them."""
    width, height, inputs = settings.width, settings.height, {}
    for name, (dtype, shape) in file.inputs.items():
        if name == SIZES:
            inputs[name] = np.tile(np.array([width, height], dtype), (count, 1))
        elif name == MASK:
            sides = zip(shape[1:], (height, width), strict=True)
            inputs[name] = np.ones(
                [count, *(a if isinstance(a, int) else b for a, b in sides)], dtype
            )
        else:
            inputs[name] = np.zeros([count, *settings.tensor_dims(width, height)], dtype)
    return inputs


def outputs(
    file: OnnxFile, settings: Settings, counts: Iterable[int], role: Role
) -> list[dict[str, NDArray[Any]]]:
    """Load the file, and return its outputs for each of these `counts` of blank images.

    With no count, it is only loaded. Raises SetupError.
    """
    session, results = _open(file), []
    for count in counts:
        try:
            results.append(session.run(None, _inputs(file, settings, count)))
        except Exception as error:
            most, width, height = map(role.option, ("detector_batch_size", "width", "height"))
            fix = f"give {most} 1" if results else f"check {width} and {height}"
            raise SetupError(
                f"{str(file.path)!r} fails on a batch of {count} at {settings.width} x "
                f"{settings.height} ({_reason(error)}): {fix}"
            ) from None
    return [dict(zip(file.outputs, arrays, strict=True)) for arrays in results]
