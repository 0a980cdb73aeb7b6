"""Each family's preprocessing, as the calls of OpenCV or Pillow that it makes.

A function takes a file and a canvas. It returns the tensor's bytes [H, W, 3] in its channel
order, the shift, the scale and the source's size.
"""

import io

import cv2
import numpy as np
from PIL import Image

from tests import support

IMAGENET = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)


def _bgr(file):
    return cv2.imdecode(np.frombuffer(file, np.uint8), cv2.IMREAD_COLOR)


def _opened(file):
    return Image.open(io.BytesIO(file)).convert("RGB")


def pillow_resize(image, size):
    """As Pillow 11.3 does it. Version 13 filters down first on some tall pictures."""
    return image.resize((size[0], image.height), Image.BILINEAR).resize(size, Image.BILINEAR)


def _at_the_top_left(pixels, size, canvas_size, fill):
    (h, w), (new_w, new_h) = pixels.shape[:2], np.maximum(size, 1).tolist()
    canvas = np.full((*canvas_size[::-1], 3), fill, np.uint8)
    canvas[:new_h, :new_w] = cv2.resize(pixels, (new_w, new_h), interpolation=cv2.INTER_LINEAR)
    return canvas, (0, 0), (new_w / w, new_h / h), (w, h)


def ultralytics(file, width, height):
    canvas, *facts = support.ultralytics(support.opencv_decode(file), width, height)
    return canvas.transpose(1, 2, 0), *facts


def yolox(file, width, height):
    h, w, _ = (pixels := _bgr(file)).shape
    r = min(height / h, width / w)
    return _at_the_top_left(pixels, (int(w * r), int(h * r)), (width, height), 114)


def rtmdet(file, width, height):
    h, w, _ = (pixels := _bgr(file)).shape
    r = min(height / h, width / w)
    return _at_the_top_left(pixels, (int(w * r + 0.5), int(h * r + 0.5)), (width, height), 114)


def scrfd(file, width, height):
    pixels = cv2.cvtColor(_bgr(file), cv2.COLOR_BGR2RGB)
    q = pixels.shape[0] / pixels.shape[1]
    size = (int(height / q), height) if q > height / width else (width, int(width * q))
    return _at_the_top_left(pixels, size, (width, height), 0)


def rtdetr(file, width, height):
    w, h = (image := _opened(file)).size
    canvas = np.asarray(pillow_resize(image, (width, height)))
    return canvas, (0, 0), (width / w, height / h), (w, h)


def imagenet(file, width, height):
    assert width == height
    w, h = (image := _opened(file)).size
    short = int(width / 0.875)
    new_w, new_h = (short, int(short * h / w)) if w <= h else (int(short * w / h), short)
    left, top = round((new_w - width) / 2), round((new_h - height) / 2)
    canvas = pillow_resize(image, (new_w, new_h)).crop((left, top, left + width, top + height))
    return np.asarray(canvas), (-left, -top), (new_w / w, new_h / h), (w, h)


# Preset: its function, and the mean and std in the tensor's channel order.
EXACT = {
    "ultralytics": (ultralytics, 0, 255),
    "yolox": (yolox, 0, 1),
    "rtmdet": (rtmdet, (103.53, 116.28, 123.675), (57.375, 57.12, 58.395)),
    "rtdetr": (rtdetr, 0, 255),
    "scrfd": (scrfd, 127.5, 128),
    "imagenet": (imagenet, *IMAGENET),
}


def tensor(canvas, mean, std):
    return ((canvas.astype(np.float32) - np.float32(mean)) / np.float32(std)).transpose(2, 0, 1)


def assert_preset_row(batch, row, preset, file):
    assert batch.errors[row] is None, batch.errors[row]
    image, (function, mean, std) = support.on_host(batch.images[row]), EXACT[preset]
    canvas, shift, scale, size = function(file, image.shape[2], image.shape[1])
    np.testing.assert_array_equal(image, tensor(canvas, mean, std))
    assert tuple(batch.shift[row]) == shift
    assert tuple(batch.scale[row]) == tuple(np.float32(scale))
    assert tuple(batch.source_size[row]) == size
