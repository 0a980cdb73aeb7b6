"""`Preprocess` and `Detect`: `Letterbox` and `Detector` as callable classes for `map_batches`."""

import contextlib
import os
from typing import Any

import numpy as np
from ray.data.extensions import ArrowVariableShapedTensorArray

from triton_letterbox.core.errors import SetupError
from triton_letterbox.core.settings import Settings
from triton_letterbox.pipeline.detector import Detector
from triton_letterbox.pipeline.letterbox import Letterbox
from triton_letterbox.postprocess.candidates import to_host
from triton_letterbox.ray.batches import Rows, as_table
from triton_letterbox.ray.columns import result_column, result_types
from triton_letterbox.ray.resources import within_the_grant
from triton_letterbox.ray.shared_model import SharedModel

_METADATA = ("shift", "scale", "source_size")


class Preprocess:
    """Replaces a column of encoded files with `images`, `shift`, `scale` and `source_size`.

    It takes the settings of `Letterbox`, keeps the other columns, and adds `error`, which is null
    for a good image. Under `stride`, each image has its own canvas, whatever its batch.

        data.map_batches(Preprocess, fn_constructor_kwargs={"preset": "imagenet"}, batch_size=64)
    """

    def __init__(self, *, column: str = "bytes", **settings: object) -> None:
        self._column, self._has_stride = column, bool(Settings.parse(settings).stride)
        with within_the_grant(settings) as granted:
            self._letterbox = Letterbox(**granted)

    def __call__(self, batch: Any) -> Any:
        """Return an Arrow table for a batch of any of Ray's formats. Safe from several threads."""
        rows = Rows(batch, self._column, ("images", *_METADATA))
        if self._has_stride and rows.files:
            parts = [self._letterbox([file]) for file in rows.files]
            canvases = [to_host(part.images)[0] for part in parts]
            images = ArrowVariableShapedTensorArray.from_numpy(canvases)
        else:
            parts = [self._letterbox(rows.files)]
            images = as_table({"images": to_host(parts[0].images)})["images"]
        metadata = as_table({n: np.concatenate([getattr(p, n) for p in parts]) for n in _METADATA})
        results = {"images": images} | {name: metadata[name] for name in _METADATA}
        return rows.with_results(results, [error for part in parts for error in part.errors])


class Detect:
    """Replaces a column of encoded files with a column for each result that `Detector` gives.

    `model` is what `share_model` returned, or the path of an ONNX file that every node has. It
    takes the settings of `Detector`, keeps the other columns, and adds `error`, which is null for a
    good image.

        data.map_batches(Detect, fn_constructor_args=[share_model("yolo11n.onnx")], batch_size=1024)
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | SharedModel,
        *,
        column: str = "bytes",
        **settings: object,
    ) -> None:
        with contextlib.ExitStack() as stack:
            if isinstance(model, SharedModel):
                model, its_own = stack.enter_context(model.unpacked())
                settings = its_own | settings
            self._detector = Detector(model, **stack.enter_context(within_the_grant(settings)))
        # Only a good image shows all of a network's outputs, and no limit refuses a single pixel.
        example = self._detector([np.zeros((1, 1, 3), np.uint8)])
        if error := example.errors[0]:
            raise SetupError(f"the detector failed on its first picture: {error}")
        self._column, self._types = column, result_types(example)

    def __call__(self, batch: Any) -> Any:
        """Return an Arrow table for a batch of any of Ray's formats. Safe from several threads."""
        rows = Rows(batch, self._column, self._types)
        found = self._detector(rows.files)
        results = {name: result_column(found, name, kind) for name, kind in self._types.items()}
        return rows.with_results(results, found.errors)
