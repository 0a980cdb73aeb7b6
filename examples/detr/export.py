"""Export DETR from Transformers to an ONNX file, with its two configs beside it."""

import warnings
from pathlib import Path

import torch
from transformers import DetrForObjectDetection, DetrImageProcessorPil, logging

CHECKPOINT = "facebook/detr-resnet-50"
SIDE = 800


def export(path: Path) -> None:
    """Write the file for a canvas of SIDE x SIDE, and for any number of images."""
    logging.set_verbosity_error()
    model = DetrForObjectDetection.from_pretrained(CHECKPOINT).eval()
    model.config.save_pretrained(path.parent)  # the names of the classes
    DetrImageProcessorPil.from_pretrained(CHECKPOINT).save_pretrained(path.parent)  # the pixels
    names = "pixel_values", "logits", "pred_boxes"
    partial = path.with_suffix(".partial")  # so that an interrupted export is not taken for whole
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")  # of the sizes that tracing fixes
        torch.onnx.export(
            _OnlyResults(model),
            (torch.zeros(1, 3, SIDE, SIDE),),
            str(partial),
            input_names=names[:1],
            output_names=names[1:],
            dynamic_axes={name: {0: "batch"} for name in names},
            opset_version=17,
            dynamo=False,
        )
    partial.replace(path)


class _OnlyResults(torch.nn.Module):  # type: ignore[misc]
    """Leaves out DETR's hidden states, which would be further outputs of the file."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model
        self.eval()

    def forward(self, pixel_values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        outputs = self.model(pixel_values)
        return outputs.logits, outputs.pred_boxes
