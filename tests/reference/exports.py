"""Ultralytics' own ONNX exports of untrained models, whose outputs vary as a trained one's do.

    python -m tests.reference.exports yolo11n imgsz=640 dynamic=True quantize=16

prints the path of an export. They are kept in build/reference-exports, or in $REFERENCE_EXPORTS.
"""

import ast
import hashlib
import os
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np

CACHE = Path(
    os.environ.get("REFERENCE_EXPORTS", Path(__file__).parents[2] / "build/reference-exports")
)
PASSING = 0.02  # the share of anchors that score over 0.25 on the pictures of the calibration

os.environ.setdefault("YOLO_OFFLINE", "true")
os.environ.setdefault("YOLO_AUTOINSTALL", "false")
os.environ.setdefault("YOLO_VERBOSE", "false")


def photographs():
    """The paths of the two photographs that come with Ultralytics."""
    from ultralytics.utils import ASSETS

    return [ASSETS / "bus.jpg", ASSETS / "zidane.jpg"]


def export(model="yolo11n", imgsz=160, **options):
    """The path of an export of, say, yolo26n-seg. The options are those of `YOLO.export`."""
    import ultralytics

    recipe = repr((ultralytics.__version__, imgsz, sorted(options.items())))
    key = hashlib.sha256(recipe.encode() + Path(__file__).read_bytes()).hexdigest()[:12]
    path = CACHE / key / f"{model}.onnx"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            yolo = untrained(model, imgsz)
            yolo.model.pt_path = str(Path(folder, f"{model}.pt"))  # the export goes beside it
            made = yolo.export(format="onnx", imgsz=imgsz, **{"simplify": False} | options)
            shutil.move(made, path)
    return path


def untrained(model, imgsz):
    """A `YOLO` with seeded weights, calibrated so that its outputs depend on the picture."""
    import torch
    from ultralytics import YOLO

    torch.manual_seed(0)
    yolo = YOLO(f"{model}.yaml")
    network, pictures = yolo.model, torch.from_numpy(_pictures(imgsz))
    for layer in network.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
            # Deep random layers amplify small differences unless they stay nearly linear.
            torch.nn.init.constant_(layer.bias, 2.0)
    head = network.model[-1]
    hooks = [
        branch[-1].register_forward_hook(calibrate)
        for suffix, calibrate in (("cv2", _spread(0.7)), ("cv3", _scores), ("cv4", _spread(1)))
        for name in (suffix, f"one2one_{suffix}")
        for branch in getattr(head, name, None) or ()
        if isinstance(branch[-1], torch.nn.Conv2d)  # YOLO26's key points have a layer more
    ]
    if hasattr(head, "linear"):
        hooks.append(head.linear.register_forward_hook(_spread(2)))
    with torch.no_grad():
        network.train()(pictures)
    for hook in hooks:
        hook.remove()
    network.eval()
    return yolo


def _pictures(imgsz):
    """The photographs on the canvas, both stretched and padded, as floats [4, 3, H, W]."""
    from PIL import Image, ImageOps

    size = (imgsz, imgsz) if isinstance(imgsz, int) else tuple(imgsz)[::-1]
    opened = [Image.open(path).convert("RGB") for path in photographs()]
    pictures = [each.resize(size) for each in opened]
    pictures += [ImageOps.pad(each, size, color=(114, 114, 114)) for each in opened]
    return np.ascontiguousarray(np.float32(pictures).transpose(0, 3, 1, 2) / 255)


def _spread(deviation):
    """A hook that scales a last layer, so that its outputs vary about its bias by this much."""

    def hook(layer, _, output):
        rows = (output.movedim(1, -1) - layer.bias).flatten(0, -2)
        gain = deviation / (rows - rows.mean(0)).std()
        layer.weight *= gain
        layer.bias -= gain * rows.mean(0)

    return hook


def _scores(layer, _, output):
    """A hook that sets a last layer of class scores, so that PASSING of its anchors pass 0.25."""
    rows = (output.movedim(1, -1) - layer.bias).flatten(0, -2)
    logits = rows - rows.mean(0)
    gain = 1 / logits.std()
    layer.weight *= gain
    threshold = (gain * logits).amax(-1).quantile(1 - PASSING)
    layer.bias.copy_(np.log(0.25 / 0.75) - threshold - gain * rows.mean(0))


if __name__ == "__main__":
    pairs = (argument.split("=") for argument in sys.argv[2:])
    print(export(sys.argv[1], **{name: ast.literal_eval(value) for name, value in pairs}))
