"""A letterbox and crops of each file by OpenCV and by torchvision, each written for speed."""

import functools
import importlib
import itertools
import threading
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from triton_letterbox.core.presets import PRESETS
from triton_letterbox.gpu import cuda

CANVAS, CROP, FILL = 640, 224, 114
MEAN, STD = PRESETS["imagenet"].mean, PRESETS["imagenet"].std


class Job(NamedTuple):
    """Files of one size, and for each its boxes [K, 4] as whole x1, y1, x2, y2 inside it."""

    files: list[bytes]
    boxes: NDArray[np.int64]
    on_gpu: bool


def _place(width: int, height: int) -> tuple[slice, slice]:
    """Return the rows and the columns of the canvas that a letterboxed picture covers."""
    ratio = CANVAS / max(width, height)
    rows, columns = (
        slice((CANVAS - side) // 2, (CANVAS + side) // 2)
        for side in (round(ratio * height), round(ratio * width))
    )
    return rows, columns


class _Buffers:
    """One thread's memory for one image: the canvas and the crops, as bytes and as tensors."""

    def __init__(self, crops: int, on_gpu: bool, normalise_on_gpu: bool) -> None:
        self._cupy = cuda.load_cupy() if on_gpu else None
        self._normalise_on_gpu = normalise_on_gpu
        empty = importlib.import_module("cupyx").empty_pinned if on_gpu else np.empty
        sides = (1, CANVAS), (crops, CROP)
        self.pixels = [empty((count, side, side, 3), np.uint8) for count, side in sides]
        self.pixels[0][...] = FILL
        self._floats = [empty((count, 3, side, side), np.float32) for count, side in sides]
        pairs = ((0, 0, 0), (255, 255, 255)), (MEAN, STD)
        self._colours: list[Any] = [np.array(pair, np.float32)[..., None, None] for pair in pairs]
        self.tensors: list[Any] = self._floats
        if cupy := self._cupy:
            self._stream = cupy.cuda.Stream(non_blocking=True)
            with self._stream:
                self.tensors = [cupy.empty(each.shape, each.dtype) for each in self._floats]
                self._uploaded = [cupy.empty(each.shape, each.dtype) for each in self.pixels]
                if normalise_on_gpu:
                    self._colours = [cupy.asarray(each) for each in self._colours]

    def finish(self) -> None:
        """Turn the bytes into `tensors`, and wait for them."""
        if not self._normalise_on_gpu:
            for pixels, (mean, std), floats in zip(
                self.pixels, self._colours, self._floats, strict=True
            ):
                np.subtract(_as_rgb_planes(pixels), mean, out=floats)
                floats /= std
        if not self._cupy:
            return
        with self._stream:
            for index, tensor in enumerate(self.tensors):
                if self._normalise_on_gpu:
                    uploaded, colours = self._uploaded[index], self._colours[index]
                    uploaded.set(self.pixels[index])
                    _normalising_kernel()(_as_rgb_planes(uploaded), colours[0], colours[1], tensor)
                else:
                    tensor.set(self._floats[index])
        self._stream.synchronize()


def _as_rgb_planes(bgr: Any) -> Any:
    return bgr.transpose(0, 3, 1, 2)[:, ::-1]


@functools.cache
def _normalising_kernel() -> Any:
    arguments = "uint8 level, float32 mean, float32 deviation", "float32 value"
    return cuda.load_cupy().ElementwiseKernel(
        *arguments, "value = (level - mean) / deviation", "normalise"
    )


class OpenCv:
    """Each call does one image, in pinned memory and on a stream that its thread keeps.

    No thread waits for another, and the tensors are not gathered into a batch.
    """

    def __init__(self, job: Job, normalise_on_gpu: bool) -> None:
        self._job, self._turns, self._own = job, itertools.count(), threading.local()
        self._new_buffers = functools.partial(
            _Buffers, job.boxes.shape[1], job.on_gpu, normalise_on_gpu
        )

    def __call__(self) -> None:
        self.tensors_of(next(self._turns) % len(self._job.files))

    def tensors_of(self, index: int) -> list[Any]:
        """Return an image's letterbox and its crops, which last until this thread's next call."""
        if not hasattr(self._own, "buffers"):
            self._own.buffers = self._new_buffers()
        buffers: _Buffers = self._own.buffers
        picture = cv2.imdecode(np.frombuffer(self._job.files[index], np.uint8), cv2.IMREAD_COLOR)
        assert picture is not None
        (canvas,), crops = buffers.pixels
        covered = canvas[_place(*picture.shape[1::-1])]
        cv2.resize(picture, covered.shape[1::-1], covered)
        for crop, (x1, y1, x2, y2) in zip(crops, self._job.boxes[index].tolist(), strict=True):
            cv2.resize(picture[y1:y2, x1:x2], (CROP, CROP), crop)
        buffers.finish()
        return buffers.tensors


class Torchvision:
    """Each call does the whole batch: nvJPEG's batched decode, one resize, and one `roi_align`."""

    def __init__(self, job: Job) -> None:
        self._torch, self._vision = map(importlib.import_module, ("torch", "torchvision"))
        self._device = "cuda" if job.on_gpu else "cpu"
        torch, count = self._torch, job.boxes.shape[1]
        self._files = [torch.frombuffer(bytearray(each), dtype=torch.uint8) for each in job.files]
        images = np.arange(len(job.files)).repeat(count)
        self._boxes = torch.tensor(np.column_stack([images, job.boxes.reshape(-1, 4)])).float()
        self._mean, self._std = torch.tensor([MEAN, STD], device=self._device)[..., None, None]

    def __call__(self) -> list[Any]:
        torch, vision, device = self._torch, self._vision, self._device
        decoded = vision.io.decode_jpeg(self._files, vision.io.ImageReadMode.RGB, device=device)
        pictures = torch.stack(decoded).float()
        canvas = torch.full((len(pictures), 3, CANVAS, CANVAS), FILL / 255, device=device)
        rows, columns = _place(pictures.shape[3], pictures.shape[2])
        covered = canvas[:, :, rows, columns]
        resized = torch.nn.functional.interpolate(pictures, covered.shape[2:], mode="bilinear")
        torch.div(resized, 255, out=covered)
        boxes = self._boxes.to(device)
        crops = vision.ops.roi_align(pictures, boxes, CROP, sampling_ratio=1, aligned=True)
        crops.sub_(self._mean).div_(self._std)
        if device == "cuda":
            torch.cuda.synchronize()
        return [canvas, crops]
