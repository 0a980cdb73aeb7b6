"""A view of a rectangle gives the bytes that the same rectangle gives as a file of its own."""

import contextlib
import os

import numpy as np
import pytest

from tests.support import emulation, encode, noise, on_host, opencv_decode
from triton_letterbox import Letterbox
from triton_letterbox.core.settings import FILTERS, Settings
from triton_letterbox.core.views import View
from triton_letterbox.pipeline.engine import Engine
from triton_letterbox.render.descriptors import MAX_VIEWS


def rectangles(random, width, height, count):
    """The whole picture, its last pixel, and random ones, as left, top, right and bottom."""
    yield from [(0, 0, width, height), (width - 1, height - 1, width, height)]
    for _ in range(count - 2):
        (left, right), (top, bottom) = (sorted(random.choice(n, 2, False)) for n in (width, height))
        yield int(left), int(top), int(right), int(bottom)


@pytest.mark.parametrize("where", ["cpu", *emulation.EMULATED_AND_REAL])
@pytest.mark.parametrize("filter", FILTERS)
def test_the_views_of_each_decoder_and_orientation(where, filter):
    chosen = {"filter": filter, "width": 48, "height": 40, "dtype": "uint8"}
    files = [encode(noise(131, 90), subsampling=n % 3, orientation=n) for n in range(1, 9)]
    files += [encode(noise(131, 90), "PNG", orientation=6), encode(noise(60, 70)[..., 0], "PNG")]
    files += [encode(noise(131, 90), "WEBP"), encode(noise(60, 70)[..., 0], "BMP")]
    random, views, crops = np.random.default_rng(0), [], []
    with contextlib.ExitStack() as stack:
        if where != "cpu":
            stack.enter_context(emulation.gpu(where))
        engine = Engine(Settings(device="cpu" if where == "cpu" else "cuda", **chosen), os.getpid())
        stack.callback(engine.close)
        for index, file in enumerate(files):
            pixels = opencv_decode(file)
            views.append([])
            count = 5 if index else MAX_VIEWS + 1  # more than one launch holds
            for left, top, right, bottom in rectangles(random, *pixels.shape[1::-1], count):
                placement = engine.geometry.place(right - left, bottom - top)
                views[-1].append(View(index, placement, len(crops), left, top))
                crops.append(encode(np.ascontiguousarray(pixels[top:bottom, left:right]), "BMP"))
        outputs = engine.allocate(len(crops), where != "cpu")
        plan = engine.plan([*map(memoryview, files)]).with_views(views)
        metadata = engine.process(plan, outputs)
    with Letterbox(device="cpu", **chosen) as letterbox:
        expected = letterbox(crops)
    assert set(metadata.decoders) == {"cpu", *(() if where == "cpu" else ("cuda_jpeg", "cuda_png"))}
    np.testing.assert_array_equal(on_host(outputs.images), expected.images)
    np.testing.assert_array_equal(metadata.scale, expected.scale)
