"""Each preset gives the bytes of the OpenCV or Pillow calls that it stands for."""

import contextlib
import io
from dataclasses import fields
from unittest import mock

import cv2
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image

from tests.support import (
    CORPUS,
    LOSSLESS,
    ROOT,
    emulation,
    encode,
    half,
    jpeg,
    lossless,
    needs_corpus,
    noise,
    on_host,
    references,
    scene,
    ultralytics,
    upright,
)
from tests.support.references import EXACT, assert_preset_row
from triton_letterbox import Letterbox
from triton_letterbox.core import colours
from triton_letterbox.core.presets import PRESETS, Preset
from triton_letterbox.core.settings import FILTERS, Settings
from triton_letterbox.gpu.driver import Stream

ON_A_GPU = emulation.EMULATED_AND_REAL
SIZES = st.one_of(
    st.tuples(st.integers(1, 20), st.integers(1, 20)),
    st.tuples(st.integers(1, 1100), st.integers(1, 1100)),
    st.tuples(st.integers(1, 4000), st.integers(9, 23)),
    st.tuples(st.integers(9, 23), st.integers(1, 4000)),
)


@contextlib.contextmanager
def running(where, decoders="cuda_jpeg", **chosen):
    """By default a GPU has no other decoder to fall back to."""
    if where == "cpu":
        with Letterbox(device="cpu", **chosen) as letterbox:
            yield letterbox
        return
    with emulation.gpu(where), Letterbox(device="cuda", decoders=decoders, **chosen) as letterbox:
        yield letterbox


def canvas_for(preset, width, height):
    return {"width": height if preset == "imagenet" else width, "height": height}


@pytest.mark.parametrize("where", ["cpu", *ON_A_GPU])
@pytest.mark.parametrize("preset", EXACT)
def test_a_sweep_of_sizes(where, preset):
    with running(where, preset=preset, **canvas_for(preset, 320, 224)) as letterbox:

        @settings(max_examples=30)
        @given(SIZES, st.integers(0, 2), st.integers(1, 8))
        @example((1, 1), 2, 1)
        @example((320, 224), 0, 1)
        @example((640, 361), 2, 1)  # a tie
        @example((154, 100), 2, 1)  # whose long side YOLOX makes one short
        @example((9, 4000), 1, 1)
        def check(size, subsampling, orientation):
            file = encode(noise(*size), subsampling=subsampling, orientation=orientation)
            assert_preset_row(letterbox([file]), 0, preset, file)

        check()


@needs_corpus
@pytest.mark.parametrize("where", ["cpu", *ON_A_GPU])
@pytest.mark.parametrize("preset", EXACT)
def test_the_photographs(where, preset):
    files = [path.read_bytes() for path in sorted(CORPUS.glob("photos/*.jpg"))]
    side = 224 if preset == "imagenet" else 640
    with running(where, preset=preset, width=side, height=side) as letterbox:
        batch = letterbox(files)
    for row, file in enumerate(files):
        assert_preset_row(batch, row, preset, file)


FACES = [
    jpeg(112, 112),
    jpeg(224, 224),
    jpeg(250, 250, orientation=6),
    jpeg(96, 130),
    jpeg(2100, 1500),
]


def settings_in_the_manual(row_name):
    lines = (ROOT / "docs/presets.md").read_text().splitlines()
    (row,) = (line for line in lines if line.startswith("| Face") and row_name in line)
    return dict(pair.split("=") for pair in row.split("|")[2].strip(" `").split())


@pytest.mark.parametrize("where", ["cpu", *ON_A_GPU])
def test_a_face_pipeline_needs_settings_alone(where):
    with running(where, **settings_in_the_manual("torchvision")) as letterbox:
        images = on_host(letterbox(FACES).images)
    for image, file in zip(images, FACES, strict=True):
        face = np.asarray(references.pillow_resize(Image.open(io.BytesIO(file)), (112, 112)))
        np.testing.assert_array_equal(image, references.tensor(face, *references.IMAGENET))


@pytest.mark.parametrize("where", ["cpu", *ON_A_GPU])
def test_arcface_needs_settings_alone(where):
    with running(where, **settings_in_the_manual("ArcFace")) as letterbox:
        images = on_host(letterbox(FACES).images)
    faces = [cv2.imdecode(np.frombuffer(file, np.uint8), cv2.IMREAD_COLOR) for file in FACES]
    blob = cv2.dnn.blobFromImages(faces, 1 / 127.5, (112, 112), (127.5,) * 3, swapRB=True)
    # OpenCV multiplies by the reciprocal where we divide.
    np.testing.assert_allclose(images, blob, rtol=0, atol=1.2e-7)


@pytest.mark.parametrize("where", ON_A_GPU)
@pytest.mark.parametrize("filter", FILTERS)
@settings(max_examples=10)
@given(
    size=SIZES,
    kind=st.integers(0, 3),
    chosen=st.fixed_dictionaries(
        {
            "fit": st.sampled_from(["contain", "stretch", "crop", "squash"]),
            "anchor": st.sampled_from(["centre", "centre_floor", "top_left"]),
            "crop_fraction": st.sampled_from([1, 0.8]),
            "pass_order": st.sampled_from(["across_first", "by_size"]),
            "rescale_first": st.booleans(),
            "layout": st.sampled_from(["nchw", "nhwc"]),
            "rounding": st.sampled_from(["even", "up", "up_float32", "truncate_aspect"]),
            "enlarge": st.booleans(),
            "channel_order": st.sampled_from(["rgb", "bgr"]),
            "width": st.sampled_from([8, 104]),
            "height": st.sampled_from([8, 72]),
            "stride": st.sampled_from([None, 8]),
        }
    ),
)
def test_any_settings_give_the_same_bytes_on_both_devices(where, filter, size, kind, chosen):
    pixels = noise(*size)[..., 0] if kind == 3 else noise(*size)
    files = [encode(pixels, subsampling=kind % 3, orientation=n) for n in range(1, 9)]
    files += [b"", encode(pixels, "PNG"), half(jpeg())]
    chosen = {"filter": filter, "fill": "1,20,200", "mean": "1,2,3", **chosen}
    with running("cpu", **chosen) as cpu, running(where, "cuda_jpeg,cpu", **chosen) as gpu:
        ours, expected = gpu(files), cpu(files)
    assert [bool(error) for error in ours.errors] == [False] * 8 + [True, False, True]
    for name in ("images", "shift", "scale", "source_size"):
        np.testing.assert_array_equal(on_host(getattr(ours, name)), getattr(expected, name))


@pytest.mark.gpu
@pytest.mark.parametrize("preset", PRESETS)
def test_from_nvimgcodec(preset):
    pixels = scene(901, 677)
    files = [jpeg(1901, 1277, orientation=6), lossless("jp2", pixels)]
    files.append(lossless("tiff", pixels))
    chosen = {"preset": preset, "dtype": "uint8"}
    with running("cpu", **chosen) as cpu, running("real", "nvimgcodec", **chosen) as gpu:
        ours, expected = gpu(files), cpu(files)
    assert ours.errors == [None] * 3
    levels = np.abs(on_host(ours.images).astype(int) - expected.images).max(axis=(1, 2, 3))
    assert levels[0] <= 3
    assert not levels[1:].any()


@pytest.mark.parametrize("where", ON_A_GPU)
@pytest.mark.parametrize("preset", ["yolox", "imagenet", "dali"])
def test_the_launches_do_not_depend_on_the_batch(where, preset):
    counts = []
    with running(where, preset=preset, width=64, height=64, stride=32) as letterbox:
        for files in [jpeg()], [jpeg(30 + 9 * n, 300 - 9 * n) for n in range(30)]:
            with mock.patch.object(
                Stream, "launch", autospec=True, side_effect=Stream.launch
            ) as spy:
                assert not any(letterbox(files).errors)
            counts.append(spy.call_count)
    assert counts[0] == counts[1]


@pytest.mark.parametrize("where", ["cpu", *ON_A_GPU])
def test_stride_pads_a_call_to_one_canvas(where):
    files = [jpeg(1920, 1080), b"", jpeg(640, 427), encode(scene(900, 100), "PNG")]
    with running(where, "cuda_jpeg,cpu", stride=32, dtype="uint8") as letterbox:
        alone, together, none = letterbox(files[:1]), letterbox(files), letterbox([b""])
    assert (alone.images.shape, alone.shift.tolist()) == ((1, 3, 384, 640), [[0, 12]])
    assert (together.images.shape, none.images.shape) == ((4, 3, 448, 640), (1, 3, 640, 640))
    assert (on_host(together.images[1]) == 114).all()
    for row in (0, 2, 3):
        canvas, shift, *_ = references.ultralytics(files[row], 640, 448)
        np.testing.assert_array_equal(on_host(together.images[row]), canvas.transpose(2, 0, 1))
        assert tuple(together.shift[row]) == shift


def test_small_pictures_stay_as_they_are_without_enlarge(device):
    pixels = scene(41, 30)
    with Letterbox(device=device, enlarge=False, dtype="uint8", fill="#102030") as letterbox:
        batch = letterbox([encode(pixels, "PNG")])
    expected = np.full((640, 640, 3), (16, 32, 48), np.uint8)
    expected[305:335, 299:340] = pixels
    np.testing.assert_array_equal(on_host(batch.images[0]), expected.transpose(2, 0, 1))
    assert (batch.shift.tolist(), batch.scale.tolist()) == ([[299, 305]], [[1, 1]])


@pytest.mark.parametrize("kind", ["png", "webp", "tiff", "tiff-lzw", "tiff-jpeg"])
def test_without_exif_the_picture_is_as_stored(device, kind):
    format, options = LOSSLESS.get(kind, ("TIFF", {"compression": "jpeg"}))
    files = [encode(scene(90, 50), format, n, **options) for n in range(1, 9)]
    with Letterbox(device=device, exif=False, dtype="uint8") as letterbox:
        batch = letterbox(files)
    stored = np.asarray(Image.open(io.BytesIO(files[0])).convert("RGB"))
    assert batch.source_size.tolist() == [[90, 50]] * 8
    for image in on_host(batch.images):
        np.testing.assert_array_equal(image, ultralytics(stored)[0])


def test_a_heic_is_turned_even_without_exif():
    file = (ROOT / "tests/decode/cpu/heic/orientation-7.heic").read_bytes()
    with Letterbox(device="cpu") as turning, Letterbox(device="cpu", exif=False) as ignoring:
        np.testing.assert_array_equal(ignoring([file]).images, turning([file]).images)


@pytest.mark.parametrize("filter", FILTERS[1:])
def test_antialiasing_turns_before_it_filters(filter):
    pixels = noise(301, 203)
    turned = [encode(pixels, "PNG", orientation=n) for n in range(1, 9)]
    plain = [encode(np.ascontiguousarray(upright(pixels, n)), "PNG") for n in range(1, 9)]
    with Letterbox(device="cpu", filter=filter, width=97, height=64) as letterbox:
        np.testing.assert_array_equal(letterbox(turned).images, letterbox(plain).images)


def test_a_crop_of_a_thread_is_refused_alone(device):
    with Letterbox(device=device, preset="imagenet", width=224, height=224) as letterbox:
        batch = letterbox([jpeg(1, 60000), jpeg()])
    assert batch.errors[0].code == "too_large"
    assert "256 x 15360000" in batch.errors[0].message
    assert_preset_row(batch, 1, "imagenet", jpeg())


@pytest.mark.parametrize("preset", PRESETS)
def test_a_preset_is_only_settings(preset):
    named = Settings(preset=preset)
    spelled_out = Settings.parse({name: named.text(name) for name in Preset._fields})
    assert [getattr(spelled_out, each.name) for each in fields(Settings)][1:] == [
        getattr(named, each.name) for each in fields(Settings)
    ][1:]


@pytest.mark.parametrize("dtype", ["fp32", "fp16", "uint8"])
@pytest.mark.parametrize("preset", PRESETS)
def test_a_tensor_gives_back_its_picture(preset, dtype):
    pixels, chosen = noise(64, 64), {"preset": preset, "dtype": dtype, "crop_fraction": 1}
    with Letterbox(device="cpu", width=64, height=64, **chosen) as letterbox:
        image, failed = letterbox([encode(pixels, "PNG"), b""]).images
    np.testing.assert_array_equal(colours.picture(Settings(**chosen), image), pixels)
    np.testing.assert_array_equal(colours.padding(Settings(**chosen)), failed[:, 0, 0])
