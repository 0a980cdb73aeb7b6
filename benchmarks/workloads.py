"""The benchmark's files, made from a folder of photographs."""

import io
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

NAMES = ("coco", "1080p", "12mp", "png", "png-pillow")

_CROP_WIDTH, _CROP_HEIGHT = 2880, 1620
_SMALL_PIXELS = 1_000_000


def _jpeg(pixels: NDArray[Any]) -> bytes:
    """Quality 90, 4:2:0, no restart markers."""
    return cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, 90])[1].tobytes()


def _png_by_pillow(pixels: NDArray[Any]) -> bytes:
    """Pillow chooses a filter for each row and compresses harder, so its files decode slower."""
    file = io.BytesIO()
    Image.fromarray(pixels[..., ::-1]).save(file, "PNG")
    return file.getvalue()


def build(folder: Path) -> dict[str, list[bytes]]:
    """`coco` is up to 16 small JPEG files as they are. The rest come from the largest one."""
    small: list[bytes] = []
    camera: NDArray[Any] = np.empty((0, 0, 3), np.uint8)
    for path in sorted(folder.iterdir()):
        pixels = cv2.imread(str(path)) if path.suffix.lower() in (".jpg", ".jpeg") else None
        if pixels is None:
            continue
        if pixels.size <= 3 * _SMALL_PIXELS and len(small) < 16:
            small.append(path.read_bytes())
        if pixels.size > camera.size:
            camera = pixels
    spare_y, spare_x = camera.shape[0] - _CROP_HEIGHT, camera.shape[1] - _CROP_WIDTH
    if not small or spare_x < 3 or spare_y < 3:
        raise ValueError(
            f"{str(folder)!r} needs JPEG photographs of up to 1 megapixel, and one from a camera "
            f"that is larger than {_CROP_WIDTH} x {_CROP_HEIGHT}"
        )
    crops = [
        cv2.resize(
            camera[y : y + _CROP_HEIGHT, x : x + _CROP_WIDTH],
            (1920, 1080),
            interpolation=cv2.INTER_AREA,
        )
        for y in np.linspace(0, spare_y, 4, dtype=int)
        for x in np.linspace(0, spare_x, 4, dtype=int)
    ]
    return {
        "coco": small,
        "1080p": [_jpeg(crop) for crop in crops],
        "12mp": [_jpeg(camera), *(_jpeg(cv2.flip(camera, code)) for code in (1, 0, -1))],
        "png": [cv2.imencode(".png", crop)[1].tobytes() for crop in crops[::5]],
        "png-pillow": [_png_by_pillow(crop) for crop in crops[::5]],
    }
