"""DETR from Transformers, as a model for Triton's Python backend."""

import signal
from typing import Any

import torch
import triton_python_backend_utils as pb_utils
from transformers import DetrForObjectDetection

CHECKPOINT = "facebook/detr-resnet-50"


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        on_gpu = args["model_instance_kind"] == "GPU"
        self._device = f"cuda:{args['model_instance_device_id']}" if on_gpu else "cpu"
        self._model = DetrForObjectDetection.from_pretrained(CHECKPOINT).to(self._device)
        torch.backends.cudnn.allow_tf32 = False  # slower, but check.py expects float32's precision

    def execute(self, requests: list[Any]) -> list[Any]:
        """The `detect` model does the batching, so each request is a whole batch."""
        return [self._answer(request) for request in requests]

    def _answer(self, request: Any) -> Any:
        tensor = pb_utils.get_input_tensor_by_name(request, "pixel_values")
        pixels = torch.from_dlpack(tensor.to_dlpack())  # no copy, on either device
        with torch.inference_mode():
            outputs = self._model(pixels.to(self._device))
        names = "logits", "pred_boxes"
        return pb_utils.InferenceResponse(
            [pb_utils.Tensor(name, outputs[name].cpu().numpy()) for name in names]
        )

    def finalize(self) -> None:
        signal.alarm(3)  # on Triton 2.51, a model that has had GPU tensors can hang as it ends
