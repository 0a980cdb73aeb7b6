"""The GPU gives the CPU's bytes for the pictures that the workers leave to it."""

import contextlib
import os

import numpy as np
import pytest
from PIL import Image

from tests.support import assert_row, emulation, encode, noise, on_host, scene
from tests.support.served.harness import wait_for
from triton_letterbox import Letterbox
from triton_letterbox.core.pictures import StoredPicture
from triton_letterbox.core.settings import FILTERS, Settings
from triton_letterbox.pipeline.engine import Engine
from triton_letterbox.render.uploads import PictureUploads

ON_THE_GPU = {"device": "cuda", "decoders": "cpu"}
SMALL = {"width": 48, "height": 40, "dtype": "uint8"}


@pytest.fixture(params=emulation.EMULATED_AND_REAL)
def uploads(request, monkeypatch):
    """For each launch's worth of uploads, how the picture of each row arrived."""
    calls, render = [], PictureUploads.render

    def noting(self, pictures, views, outputs):
        arrived = {view.row: pictures.get(view.image) for view in views}
        calls.append(
            {
                row: picture.layout if isinstance(picture, StoredPicture) else "resized"
                for row, picture in arrived.items()
            }
        )
        return render(self, pictures, views, outputs)

    monkeypatch.setattr(PictureUploads, "render", noting)
    with emulation.gpu(request.param):
        yield calls


def by_row(uploads):
    return [layout for _, layout in sorted(item for call in uploads for item in call.items())]


def assert_equals_the_cpu(files, **settings):
    with Letterbox(**ON_THE_GPU, **settings) as gpu, Letterbox(device="cpu", **settings) as cpu:
        batch, expected = gpu(files), cpu(files)
    assert batch.errors == expected.errors == [None] * len(files)
    np.testing.assert_array_equal(on_host(batch.images), expected.images)


@pytest.mark.parametrize("fit", ["contain", "crop"])
@pytest.mark.parametrize("filter", FILTERS)
def test_each_layout_and_orientation(uploads, filter, fit):
    files, layouts = [], []
    for turn in range(1, 9):
        files += [
            encode(noise(71, 50, turn), "WEBP", turn, quality=95),
            encode(noise(53, 31, turn), "WEBP", turn, lossless=True),
            encode(noise(96, 57, turn)[..., 0], "PNG", turn),
            encode(noise(96, 80, turn), "WEBP", turn),
        ]
        layouts += ["webp", "rgb", "grey", "resized"]
    assert_equals_the_cpu(files, filter=filter, fit=fit, **SMALL)
    assert by_row(uploads) == layouts


def test_a_picture_is_left_to_the_gpu_up_to_the_bytes_of_the_canvas(uploads):
    files = [encode(noise(width, 40), "BMP") for width in (48, 49)]
    files += [encode(noise(width, 40), "WEBP") for width in (96, 97)]
    assert_equals_the_cpu(files, **SMALL)
    assert by_row(uploads) == ["rgb", "resized", "webp", "resized"]


def test_alpha_and_animations_do_not_travel_as_planes(uploads):
    rgba = np.dstack([scene(30, 20), noise(30, 20)[..., 0]])
    more = {"save_all": True, "append_images": [Image.fromarray(noise(30, 20))]}
    files = [encode(rgba, "WEBP"), encode(scene(30, 20), "WEBP", **more)]
    assert_equals_the_cpu(files, background=(9, 99, 199), **SMALL)
    assert by_row(uploads) == ["rgb", "rgb"]
    uploads.clear()
    assert_equals_the_cpu(files, **SMALL)  # which drops the alpha
    assert by_row(uploads) == ["webp", "rgb"]


def test_a_sweep_of_lossy_webp_equals_opencv(uploads):
    random = np.random.default_rng(0)
    sizes = [(width, height) for width in range(1, 7) for height in range(1, 7)]
    sizes += [(96, side) for side in range(1, 65, 3)] + [(side, 64) for side in range(1, 97, 5)]
    sizes += random.integers(1, 105, (60, 2)).tolist()
    files = []
    for seed, size in enumerate(sizes):
        # The coarse ones have saturated colours, which the conversion has to clip.
        pixels = noise(*size, seed) if seed % 2 else scene(*size, seed) // 128 * 255
        files.append(encode(pixels, "WEBP", quality=int(random.integers(101))))
    with Letterbox(**ON_THE_GPU, width=96, height=64, dtype="uint8") as letterbox:
        batch = letterbox(files)
    for row, file in enumerate(files):
        assert_row(batch, row, file)
    assert set(by_row(uploads)) == {"webp"}


def test_pictures_that_have_arrived_share_a_launch(uploads):
    files = [memoryview(encode(noise(30, 20, seed), "WEBP")) for seed in range(5)]
    with contextlib.closing(Engine(Settings.parse(ON_THE_GPU | SMALL), os.getpid())) as engine:
        outputs = engine.allocate(5, on_gpu=True)
        with engine.submit(engine.plan(files), outputs) as submission:
            wait_for(lambda: submission._scheduler._arrivals.qsize() + len(by_row(uploads)) == 5)
            uploads.clear()
            submission.collect()
    assert len(uploads) == 1


def test_outputs_in_host_memory_are_filled_without_the_gpu(uploads):
    files = [encode(noise(30, 20), "WEBP"), encode(noise(30, 20), "BMP")]
    with Letterbox(**ON_THE_GPU, **SMALL) as letterbox:
        batch = letterbox._process([*map(memoryview, files)], on_gpu=False)
    assert not uploads
    for row, file in enumerate(files):
        assert_row(batch, row, file)
