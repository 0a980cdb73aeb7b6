"""Calling another model of the same server, through Triton's BLS."""

import re
from collections.abc import Collection, Mapping
from typing import Any

import triton_python_backend_utils as pb_utils

from triton_letterbox.gpu.cuda import Gpu
from triton_letterbox.networks.interface import DetectorError, DetectorSpec
from triton_letterbox.triton import workarounds
from triton_letterbox.triton.outputs import Outputs

_ABOUT_SHAPES = re.compile("unexpected shape|batch-size must be")


class ModelNetwork:
    """A model in the repository as a `Network`."""

    def __init__(
        self, spec: DetectorSpec, rendered: Outputs, wanted: Collection[str], gpu: Gpu | None
    ) -> None:
        """Its images will be rows of `rendered`, and it returns the `wanted` outputs, or else all.

        They come as CuPy arrays on `gpu` where the model allows that, and otherwise as NumPy's.
        """
        self._spec, self._rendered, self._wanted, self._gpu = spec, rendered, list(wanted), gpu

    def __call__(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        spec, gpu = self._spec, self._gpu
        tensors = [self._rendered.as_input(spec.input, inputs[spec.input])]
        for name, (data_type, _) in spec.other_inputs.items():
            dtype = pb_utils.triton_string_to_numpy(data_type)
            tensors.append(pb_utils.Tensor(name, inputs[name].astype(dtype)))
        if gpu:
            memory = pb_utils.PreferredMemory(pb_utils.TRITONSERVER_MEMORY_GPU, gpu.index)
        else:
            memory = pb_utils.PreferredMemory(pb_utils.TRITONSERVER_MEMORY_CPU, 0)
        response = pb_utils.InferenceRequest(
            model_name=spec.name,
            inputs=tensors,
            requested_output_names=self._wanted,
            preferred_memory=memory,
        ).exec()
        if response.has_error():
            raise self._error(response.error().message(), len(inputs[spec.input]))
        return {
            tensor.name(): tensor.as_numpy()
            if tensor.is_cpu() or not gpu
            else gpu.cupy.from_dlpack(tensor)
            for tensor in response.output_tensors()
        }

    def _error(self, reason: str, count: int) -> DetectorError:
        is_transient = workarounds.is_transient(reason)
        if not self._spec.batch and count > 1 and _ABOUT_SHAPES.search(reason):
            setting = self._spec.role.setting("detector_batch_size")
            reason += f" (if it cannot take {count} images at once, set {setting})"
        return DetectorError(f"{self._spec.who} failed: {reason}", is_transient)
