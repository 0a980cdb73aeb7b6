"""A batch's detections as the tensors of its responses."""

from collections.abc import Collection, Sequence
from typing import Any

import triton_python_backend_utils as pb_utils

from triton_letterbox.core import result_tensors
from triton_letterbox.core.results import Found
from triton_letterbox.core.settings import DetectSettings
from triton_letterbox.core.views import Frame
from triton_letterbox.networks.interface import Tensors
from triton_letterbox.triton.responses import kept_tensor


class DetectionTensors:
    """What was found in each row of a batch, as a `TensorSource`."""

    def __init__(
        self,
        found: list[Found],
        names: Collection[str],
        settings: DetectSettings,
        declared: Tensors,
    ) -> None:
        """`names` are those of the `declared` outputs that come from `found`."""
        self._found, self.names, self._declared = found, names, declared
        self._is_raw, self._most = settings.is_raw, settings.max_detections

    def tensor(self, name: str, rows: slice, frames: Sequence[Frame] | None) -> Any:
        found = self._found[rows]
        if self._is_raw:
            own = [(each.outputs or {}).get(name) for each in found]
            array = result_tensors.stacked(own, *self._form_of(name))
        elif name.startswith(result_tensors.SECOND):
            array = result_tensors.second_tensor_of(name, found, *self._form_of(name))
        elif name == "count" and len(found) == 1:
            return kept_tensor(name, len(found[0].scores))
        else:
            array = result_tensors.tensor_of(name, found, self._most)
        return pb_utils.Tensor(name, array)

    def _form_of(self, name: str) -> tuple[Any, list[int]]:
        """Return the NumPy dtype and the dims that an output is declared with."""
        data_type, dims = self._declared[name]
        return pb_utils.triton_string_to_numpy(data_type), dims
