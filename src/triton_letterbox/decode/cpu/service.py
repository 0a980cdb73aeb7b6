"""What a worker process of the `cpu` decoder does."""

import cv2
import numpy as np
from numpy.typing import NDArray

from triton_letterbox.core.errors import ImageError
from triton_letterbox.core.geometry import Placement
from triton_letterbox.core.pictures import HostPicture
from triton_letterbox.core.settings import Settings
from triton_letterbox.decode.cpu import codecs
from triton_letterbox.formats import Header


class CpuService:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        cv2.setNumThreads(0)  # the workers are the parallelism

    def decode(
        self, file: NDArray[np.uint8], header: Header, at: Placement
    ) -> HostPicture | ImageError:
        """Resizing here means that only the small picture travels."""
        return codecs.picture(file.data, header, at, self._settings)
