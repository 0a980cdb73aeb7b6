"""What a worker process of the `cpu` decoder does."""

import cv2

from triton_letterbox.core.errors import ImageError
from triton_letterbox.core.settings import Settings
from triton_letterbox.decode.cpu import codecs
from triton_letterbox.decode.cpu.messages import Fields, pack_picture, unpack_image


class CpuService:
    """Decodes one file for each call."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        cv2.setNumThreads(0)  # the workers are the parallelism

    def decode(
        self, file: memoryview, header: Fields, resize_to: Fields | None, is_for_gpu: bool
    ) -> Fields | ImageError:
        """Return what `codecs.picture` makes of a packed image, with the picture packed too."""
        result = codecs.picture(file, *unpack_image(header, resize_to), self._settings, is_for_gpu)
        return result if isinstance(result, ImageError) else pack_picture(result)
