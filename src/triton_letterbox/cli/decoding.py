"""Decoding an image again in the command's own process, for its preview and its crops."""

import logging
import os
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from letterbox_client import Record
from triton_letterbox.core.pictures import HostPicture
from triton_letterbox.core.settings import MB, Settings
from triton_letterbox.decode.cpu.decoder import CpuDecoder
from triton_letterbox.decode.interface import Resources
from triton_letterbox.pipeline.plan import plan_letterbox
from triton_letterbox.runtime.counters import Counters
from triton_letterbox.runtime.gpu_budget import GpuBudget
from triton_letterbox.runtime.host_budget import HostBudget
from triton_letterbox.runtime.share import ALONE

log = logging.getLogger(__name__)

_LONGEST_SIDE = 16384  # of a preview


class Decoded(NamedTuple):
    """RGB pixels [height, width, 3], and how many of them span a source pixel, across and down."""

    pixels: NDArray[np.uint8]
    scale: tuple[float, float]


class PictureReader:
    """Decodes by a model's rules, so that the model's boxes are in the frame of the pixels."""

    def __init__(self, model: Settings) -> None:
        whole = Settings(width=_LONGEST_SIDE, height=_LONGEST_SIDE, enlarge=False)
        self._settings = replace(
            whole,
            exif=model.exif,
            background=model.background,
            max_pixels=model.max_pixels,
            max_bytes=model.max_bytes,
            host_memory_mb=max(whole.host_memory_mb, model.host_memory_mb),
            decode_timeout_s=max(whole.decode_timeout_s, model.decode_timeout_s),
        )
        budget = HostBudget(self._settings.host_memory_mb * MB, os.getpid(), ALONE)
        resources = Resources(
            self._settings, None, 1, GpuBudget(0), budget, Counters(), os.getpid()
        )
        self._decoder = CpuDecoder(resources, is_first=True)

    def for_preview(self, source: Record) -> Decoded | None:
        """Return the picture, shrunk if it is too large for a preview, or warn of a failure."""
        return self._read(source, True, "is not drawn")

    def for_crops(self, source: Record) -> Decoded | None:
        """Return the picture at its full resolution, or warn of a failure."""
        return self._read(source, False, "gets no crops")

    def _read(self, source: Record, may_shrink: bool, consequence: str) -> Decoded | None:
        plan = plan_letterbox([memoryview(source.data)], self._settings)
        images = plan.images if may_shrink else [replace(i, resize_to=None) for i in plan.images]
        decoded = self._decoder.decode_one(images[0]) if images else plan.errors[0]
        if not isinstance(decoded, HostPicture):
            log.warning("%s %s: %s", source, consequence, decoded and decoded.message)
            return None
        at = plan.views[0].placement
        return Decoded(decoded.pixels, (at.scale_x, at.scale_y) if may_shrink else (1, 1))

    def close(self) -> None:
        self._decoder.close()
