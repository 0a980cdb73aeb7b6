"""What a worker process of the `cpu` decoder does."""

import cv2
import numpy as np
from numpy.typing import NDArray

from triton_letterbox.core.errors import ImageError
from triton_letterbox.core.geometry import Placement
from triton_letterbox.core.pictures import HostPicture, StoredPicture
from triton_letterbox.core.settings import Settings
from triton_letterbox.decode.cpu import codecs
from triton_letterbox.formats import Header


class CpuService:
    """Decodes one file for each call."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        cv2.setNumThreads(0)  # the workers are the parallelism

    def decode(
        self, file: NDArray[np.uint8], header: Header, resize_to: Placement | None, is_for_gpu: bool
    ) -> HostPicture | StoredPicture | ImageError:
        """Return the file's picture. If it is resized here, only the small picture travels back."""
        return codecs.picture(file.data, header, resize_to, self._settings, is_for_gpu)
