"""Repositories with the rectangle finder, and pictures for it."""

import json
import shutil
from pathlib import Path

import numpy as np

from tests.support import encode, upright
from triton_letterbox.modelspec import pbtxt, repository, templates

FP32, INT64 = "TYPE_FP32", "TYPE_INT64"
_OUTPUTS = {
    "yolo": {"output0": (FP32, [8, -1])},
    "end_to_end": {"output0": (FP32, [10, 6])},
    "detr": {"logits": (FP32, [10, 5]), "pred_boxes": (FP32, [10, 4])},
    "rtdetr": {"labels": (INT64, [1]), "boxes": (FP32, [1, 4]), "scores": (FP32, [1])},
    "unbatched": {"corners": (FP32, [2, 2])},
}
_CONFIG = """
backend: "python"
max_batch_size: {batch}
input [ {inputs} ]
output [ {outputs} ]
parameters {{ key: "form" value {{ string_value: "{form}" }} }}
parameters {{ key: "FORCE_CPU_ONLY_INPUT_TENSORS" value {{ string_value: "no" }} }}
"""
_UNDOES = {6: 8, 8: 6}


def add_detector(models, name="finder", form="yolo", batch=32, inputs=None):
    """With `batch` 0 it takes exactly one image, as a static export does."""
    inputs, outputs = inputs or {"images": (FP32, [3, -1, -1])}, _OUTPUTS[form]
    lines = [
        pbtxt.tensor_lines({n: (t, [1] * leads + dims) for n, (t, dims) in tensors.items()})
        for tensors, leads in ((inputs, not batch), (outputs, not batch and form != "unbatched"))
    ]
    (models / name / "1").mkdir(parents=True)
    shutil.copy(Path(__file__).with_name("rectangle_finder.py"), models / name / "1" / "model.py")
    text = _CONFIG.format(batch=batch, inputs=lines[0], outputs=lines[1], form=form)
    (models / name / "config.pbtxt").write_text(text)


def add_detect(models, name="detect", edits=(), with_json=False, **settings):
    """What `init --detector` writes, with one instance, and so without a queue limit."""
    config = (
        repository.write_detect(models, {"detector": "finder", **settings}, name) / "config.pbtxt"
    )
    if not with_json:  # it would be one more process to start
        shutil.rmtree(models / f"{name}_json")
    config.write_text(templates.without_queue_limit(config.read_text()))
    for old, new in [("count: 2", "count: 1"), *edits]:
        assert old in config.read_text()
        config.write_text(config.read_text().replace(old, new))


def take_calls(models, name="finder"):
    """Those since the last time."""
    path = models / name / "1" / "calls.jsonl"
    calls = [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []
    path.unlink(missing_ok=True)
    return calls


def with_rectangle(size, xyxy, orientation=1, format="JPEG"):
    """A file whose upright picture has this size and rectangle, and the rectangle as stored."""
    pixels = np.zeros((size[1], size[0], 3), np.uint8)
    pixels[xyxy[1] : xyxy[3], xyxy[0] : xyxy[2], 1] = 255
    stored = np.ascontiguousarray(upright(pixels, _UNDOES.get(orientation, orientation)))
    rows, columns = np.nonzero(stored[..., 1])
    options = {"quality": 95, "subsampling": 0} if format == "JPEG" else {}
    file = encode(stored, format, orientation, **options)
    return file, [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
