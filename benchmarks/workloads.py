"""The benchmark's files, made from a folder of photographs.

`coco`, `1080p` and `12mp` are baseline JPEG. The name `kind-source`, as in `webp-1080p`, stands for
the files of one of those, saved again or given another ending.
"""

import functools
import io
import itertools
import multiprocessing
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from benchmarks.endings import ENDINGS

BASELINE = ("coco", "1080p", "12mp")
TRAFFIC = (
    *BASELINE,
    *(f"{kind}-{source}" for kind in ("png", "mixed", "webp") for source in ("coco", "1080p")),
    *(f"progressive-{source}" for source in BASELINE),
)
TRAILER_SOURCES = ("12mp", "1080p")
TRAILERS = tuple(f"{kind}-{source}" for source in TRAILER_SOURCES for kind in ENDINGS)
PNG_OF_CROPS = ("png", "png-pillow")  # their pixels have not been through the JPEG of `1080p`
NAMES = (*TRAFFIC, *TRAILERS, *PNG_OF_CROPS)

_CROP_WIDTH, _CROP_HEIGHT = 2880, 1620
_SMALL_PIXELS = 1_000_000
_MIXED_FILES = 32
# The places in `mixed` of the files that are not baseline JPEG.
_MIXED_PLACES = {"progressive": (1, 7, 14, 20, 26), "png": (4, 17, 29), "webp": (11, 23)}

Pixels = NDArray[Any]
Recipe = tuple[str, bytes]  # a kind, and the baseline JPEG that the file is made from


def _jpeg(pixels: Pixels) -> bytes:
    """Quality 90, 4:2:0, no restart markers."""
    return cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, 90])[1].tobytes()


def _saved(picture: Image.Image, format: str, **options: Any) -> bytes:
    file = io.BytesIO()
    picture.save(file, format, **options)
    return file.getvalue()


def png_by_pillow(pixels: Pixels) -> bytes:
    """Pillow chooses a filter for each row and compresses harder than OpenCV does."""
    return _saved(Image.fromarray(pixels[..., ::-1]), "PNG")


def _saved_again(jpeg: bytes, format: str, **options: Any) -> bytes:
    """Save the pixels of a JPEG file as RGB, without its metadata."""
    pixels = np.asarray(Image.open(io.BytesIO(jpeg)).convert("RGB"))
    return _saved(Image.fromarray(pixels), format, **options)


_CONVERSIONS: dict[str, Callable[[bytes], bytes]] = {
    "progressive": functools.partial(_saved_again, format="JPEG", quality=90, progressive=True),
    "png": functools.partial(_saved_again, format="PNG"),
    "webp": functools.partial(_saved_again, format="WEBP", quality=80),
    **ENDINGS,
}


def on_all_cores() -> ProcessPoolExecutor:
    """Return a pool for encoding files. It has processes, because Pillow may hold the GIL."""
    return ProcessPoolExecutor(len(os.sched_getaffinity(0)), multiprocessing.get_context("spawn"))


def _photographs(folder: Path) -> tuple[list[bytes], Pixels]:
    """Return up to 16 small JPEG files as they are, and the pixels of the largest."""
    small: list[bytes] = []
    camera: Pixels = np.empty((0, 0, 3), np.uint8)
    for path in sorted(folder.iterdir()):
        pixels = cv2.imread(str(path)) if path.suffix.lower() in (".jpg", ".jpeg") else None
        if pixels is None:
            continue
        if pixels.size <= 3 * _SMALL_PIXELS and len(small) < 16:
            small.append(path.read_bytes())
        if pixels.size > camera.size:
            camera = pixels
    if not small or camera.shape[1] < _CROP_WIDTH + 3 or camera.shape[0] < _CROP_HEIGHT + 3:
        raise ValueError(
            f"{str(folder)!r} needs JPEG photographs of up to 1 megapixel, and one from a camera "
            f"that is larger than {_CROP_WIDTH} x {_CROP_HEIGHT}"
        )
    return small, camera


def _crops(camera: Pixels) -> list[Pixels]:
    return [
        cv2.resize(
            camera[y : y + _CROP_HEIGHT, x : x + _CROP_WIDTH],
            (1920, 1080),
            interpolation=cv2.INTER_AREA,
        )
        for y in np.linspace(0, camera.shape[0] - _CROP_HEIGHT, 4, dtype=int)
        for x in np.linspace(0, camera.shape[1] - _CROP_WIDTH, 4, dtype=int)
    ]


def repeated(jpeg: bytes, width: int, height: int) -> bytes:
    """Return a larger JPEG that repeats a photograph, and so has as much detail in each tile."""
    pixels = cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR)
    assert pixels is not None
    below, beside = height - pixels.shape[0], width - pixels.shape[1]
    return _jpeg(cv2.copyMakeBorder(pixels, 0, below, 0, beside, cv2.BORDER_WRAP))


def _recipes(kind: str, jpegs: list[bytes]) -> list[Recipe]:
    if kind != "mixed":
        return [(kind, jpeg) for jpeg in jpegs]
    others = {place: name for name, places in _MIXED_PLACES.items() for place in places}
    kinds = [others.get(place, "baseline") for place in range(_MIXED_FILES)]
    sources = {name: itertools.cycle(jpegs) for name in kinds}
    return [(name, next(sources[name])) for name in kinds]


def _converted(recipes: Iterable[Recipe]) -> dict[Recipe, bytes]:
    """Make each file once, however many workloads have it."""
    distinct = dict.fromkeys(recipes)
    with on_all_cores() as pool:
        jobs = {
            (kind, jpeg): pool.submit(_CONVERSIONS[kind], jpeg)
            for kind, jpeg in distinct
            if kind != "baseline"
        }
        return {each: jobs[each].result() if each in jobs else each[1] for each in distinct}


def kind_and_source(name: str) -> tuple[str, str]:
    """Split a name: `webp-coco` gives webp and coco, and `coco` gives baseline and coco."""
    if name in PNG_OF_CROPS:
        return "png", name
    kind, _, source = name.rpartition("-")
    return kind or "baseline", source


def build(folder: Path, names: Iterable[str]) -> dict[str, list[bytes]]:
    """Return the files of these workloads. Raises ValueError if the photographs do not suit."""
    small, camera = _photographs(folder)
    crops = functools.cache(lambda: _crops(camera))
    threads = ThreadPoolExecutor()

    @functools.cache
    def source_files(source: str) -> list[bytes]:
        match source:
            case "coco":
                return small
            case "1080p":
                return list(threads.map(_jpeg, crops()))
            case "12mp":
                return list(
                    threads.map(_jpeg, [camera, *(cv2.flip(camera, n) for n in (1, 0, -1))])
                )
            case "png":
                return [cv2.imencode(".png", crop)[1].tobytes() for crop in crops()[::5]]
        return list(threads.map(png_by_pillow, crops()[::5]))

    parts = {name: kind_and_source(name) for name in names}
    with threads:
        files = {name: source_files(source) for name, (_, source) in parts.items()}
    recipes = {
        name: _recipes(kind, files[name])
        for name, (kind, source) in parts.items()
        if name != source
    }
    made = _converted(recipe for each in recipes.values() for recipe in each)
    return files | {name: [made[recipe] for recipe in each] for name, each in recipes.items()}
