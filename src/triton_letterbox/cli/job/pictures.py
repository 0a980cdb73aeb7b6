"""Previews and crops, for which worker processes decode an image again and draw on it."""

import io
import logging
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from letterbox_client import ImageError, Record
from triton_letterbox.cli import whole_files
from triton_letterbox.cli.job.drawing import Decoded, draw
from triton_letterbox.core.pictures import HostPicture
from triton_letterbox.core.regions import rectangles_in
from triton_letterbox.core.results import Found
from triton_letterbox.core.settings import MB, Settings
from triton_letterbox.decode.cpu.decoder import need_of
from triton_letterbox.decode.cpu.messages import Fields, pack_image, unpack_picture
from triton_letterbox.decode.cpu.service import CpuService
from triton_letterbox.pipeline.plan import plan_letterbox
from triton_letterbox.runtime.counters import Counters
from triton_letterbox.runtime.host_budget import HostBudget
from triton_letterbox.runtime.share import ALONE
from triton_letterbox.runtime.workers.pool import WorkerPool
from triton_letterbox.runtime.workers.worker import Worker, WorkerFailure

log = logging.getLogger(__name__)

_LONGEST_SIDE = 16384  # of a preview
_DRAWING_BYTES = 12  # for each pixel, besides those of decoding
_DRAWING_S = 120  # besides `decode_timeout_s`

Crops = list[bytes | None]  # a PNG file for each box, or None for an empty one


def encoded(picture: Image.Image, format: str) -> bytes:
    """Return a picture as a JPEG or PNG file, which is quick to write."""
    picture.save(content := io.BytesIO(), format, quality=90, compress_level=1)
    return content.getvalue()


class PictureService:
    """What a worker process does. Drawing holds the GIL, so threads would not share the work."""

    def __init__(self, settings: Settings) -> None:
        self._decoder = CpuService(settings)

    def _pixels(self, file: memoryview, header: Fields, size: Fields | None) -> NDArray[np.uint8]:
        if isinstance(result := self._decoder.decode(file, header, size, False), ImageError):
            raise result
        picture = unpack_picture(result)
        assert isinstance(picture, HostPicture)
        return picture.pixels

    def make(
        self,
        file: memoryview,
        header: Fields,
        resize_to: Fields | None,
        found: Found,
        scale: tuple[float, float],
        preview: str | None,
        has_crops: bool,
    ) -> Crops | str | OSError:
        """Write any `preview` of a packed image and return its crops, or else what went wrong."""
        pixels = None
        try:
            if preview:
                pixels = self._pixels(file, header, resize_to)
                content = encoded(draw(Decoded(pixels, scale), found), "JPEG")
                with whole_files.writing(Path(preview)) as out:
                    out.write(content)
            if not has_crops:
                return []
            if pixels is None or resize_to:
                pixels = self._pixels(file, header, None)
        except ImageError as error:
            return error.message
        except OSError as error:
            return error
        height, width, _ = pixels.shape
        crops: Crops = [None] * len(found.boxes)
        for row, rectangle in enumerate(rectangles_in(found.boxes, (width, height))):
            if not isinstance(rectangle, ImageError):
                left, top, across, down = rectangle
                crop = Image.fromarray(pixels[top : top + down, left : left + across])
                crops[row] = encoded(crop, "PNG")
        return crops


class PictureMaker:
    """Decodes by a model's rules, so that its boxes are in the frame of the pixels.

    As many threads may call it at once as it has `workers`. They share one `host_memory_mb`.
    """

    def __init__(self, model: Settings, workers: int, crops: bool) -> None:
        whole = Settings(width=_LONGEST_SIDE, height=_LONGEST_SIDE, enlarge=False)
        self._settings = settings = replace(
            whole,
            exif=model.exif,
            background=model.background,
            max_pixels=model.max_pixels,
            max_bytes=model.max_bytes,
            host_memory_mb=max(whole.host_memory_mb, model.host_memory_mb),
            decode_timeout_s=max(whole.decode_timeout_s, model.decode_timeout_s),
        )
        self._crops = crops
        self._budget = HostBudget(settings.host_memory_mb * MB, os.getpid(), ALONE)
        arguments = "drawing", Counters(), f"{__name__}:{PictureService.__name__}", (settings,)
        self._workers = WorkerPool([Worker(*arguments) for _ in range(workers)])

    def make(self, record: Record, found: Found, preview: str | None) -> Crops | None:
        """Write an image's `preview`, if that path is given, and return any crops.

        If it does not decode here, warn and return None. Raises OSError if writing fails.
        """
        has_crops = self._crops and len(found.boxes) > 0
        result = self._ask(record, found, preview, has_crops) if preview or has_crops else []
        if isinstance(result, OSError):
            raise result
        if isinstance(result, str):
            losses = ["is not drawn"] * bool(preview) + ["gets no crops"] * has_crops
            log.warning("%s %s: %s", record, " and ".join(losses), result)
            return None
        return result

    def _ask(
        self, record: Record, found: Found, preview: str | None, has_crops: bool
    ) -> Crops | str | OSError:
        settings, budget = self._settings, self._budget
        plan = plan_letterbox([memoryview(record.data)], settings)
        if error := plan.errors[0]:
            return error.message
        (image,), at = plan.images, plan.views[0].placement
        drawing = _DRAWING_BYTES * image.header.width * image.header.height
        need = min(need_of(image, settings) + drawing, budget.limit)
        with budget.reserve(need), self._workers.borrowed() as running_worker:
            for _ in range(2):  # Something else may have killed the worker.
                try:
                    result: Crops | str | OSError = running_worker().call(
                        "make",
                        *(*pack_image(image), found, (at.scale_x, at.scale_y), preview, has_crops),
                        seconds=settings.decode_timeout_s + _DRAWING_S,
                        most_bytes=budget.limit + drawing,
                    )
                except WorkerFailure as failure:
                    result = str(failure)
                else:
                    break
        return result

    def close(self) -> None:
        """End the workers. A call that is under way raises SetupError."""
        self._workers.close()
