"""Export DETR from Transformers, and ResNet-18 from timm, to ONNX files with their configs."""

import json
import warnings
from pathlib import Path

import timm
import torch
from transformers import DetrForObjectDetection, DetrImageProcessorPil, logging

CHECKPOINT = "facebook/detr-resnet-50"
CLASSIFIER = "timm/resnet18.a1_in1k"
SIDE = 800


def export(path: Path) -> None:
    """Write DETR's file for a canvas of SIDE x SIDE."""
    logging.set_verbosity_error()
    model = DetrForObjectDetection.from_pretrained(CHECKPOINT).eval()
    model.config.save_pretrained(path.parent)  # the names of the classes
    DetrImageProcessorPil.from_pretrained(CHECKPOINT).save_pretrained(path.parent)  # the pixels
    _write(_OnlyResults(model), (3, SIDE, SIDE), ("pixel_values", "logits", "pred_boxes"), path)


def export_classifier(path: Path) -> None:
    """Write the classifier's file, and timm's config with a short name for each class."""
    model = timm.create_model(f"hf-hub:{CLASSIFIER}", pretrained=True).eval()
    described = timm.data.ImageNetInfo().index_to_description
    config = {
        "num_classes": model.num_classes,
        "label_names": [described(number).split(",")[0] for number in range(model.num_classes)],
        "pretrained_cfg": model.pretrained_cfg,  # the pixels
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    path.with_name("config.json").write_text(json.dumps(config, indent=2))
    _write(model, model.pretrained_cfg["input_size"], ("images", "logits"), path)


def _write(
    model: torch.nn.Module, dims: tuple[int, ...], names: tuple[str, ...], path: Path
) -> None:
    """Write a file for any number of images. `names` are its input's and then its outputs'."""
    partial = path.with_suffix(".partial")  # so that an interrupted export is not taken for whole
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")  # of the sizes that tracing fixes
        torch.onnx.export(
            model,
            (torch.zeros(1, *dims),),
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
