"""A decoded frame gives what the same pixels give as a PNG, wherever and however it is stored."""

import contextlib
import functools
import multiprocessing
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
from PIL import Image

from tests.support import (
    assert_failed_row,
    assert_row,
    device_frames,
    emulation,
    encode,
    jpeg,
    noise,
    on_host,
    ultralytics,
)
from tests.support.device_frames import Foreign, still_being_written
from triton_letterbox import Letterbox
from triton_letterbox.core import frames
from triton_letterbox.core.batch import byte_views
from triton_letterbox.core.presets import PRESETS
from triton_letterbox.core.settings import FILTERS, MB, Settings
from triton_letterbox.gpu.driver import CudaError, Stream
from triton_letterbox.gpu.upload import Uploader
from triton_letterbox.pipeline import forecast
from triton_letterbox.pipeline.engine import Engine
from triton_letterbox.render.gpu import GpuRenderer

SMALL = {"width": 48, "height": 40, "dtype": "uint8", "decoders": "cpu", "decoder_threads": 1}
PIXELS = noise(131, 77)
PLANES = np.ascontiguousarray(PIXELS.transpose(2, 0, 1))
# Name: an array, and the view of it that is the frame.
LAYOUTS = {
    "packed": (PIXELS, lambda a: a),
    "BGR": (PIXELS, lambda a: a[..., ::-1]),
    "wide crop": (PIXELS, lambda a: a[3:70, 9:120]),
    "narrow crop of BGR": (PIXELS, lambda a: a[5:, 100:121, ::-1]),
    "upside down and mirrored": (PIXELS, lambda a: a[::-1, ::-1]),
    "every other pixel": (PIXELS, lambda a: a[::2, ::-2]),
    "transposed": (PIXELS, lambda a: a.transpose(1, 0, 2)),
    "planes": (PLANES, lambda a: a.transpose(1, 2, 0)),
    "BGRA": (np.dstack([PIXELS, PIXELS[..., 0]]), lambda a: a[..., 2::-1]),
    "one row": (PIXELS, lambda a: a[7][None]),
    "one pixel": (PIXELS, lambda a: a[7:8, 9:10, ::-1]),
    "of the canvas's size": (PIXELS, lambda a: a[:40, :48]),
}
FRAMES = [view(array) for array, view in LAYOUTS.values()]
PNGS = [encode(np.ascontiguousarray(frame), "PNG") for frame in FRAMES]


@pytest.fixture(params=emulation.EMULATED_AND_REAL)
def upload(request):
    with device_frames.gpu(request.param) as upload:
        yield upload


@pytest.fixture(params=["cpu", *emulation.EMULATED_AND_REAL])
def device(request):
    with contextlib.nullcontext() if request.param == "cpu" else emulation.gpu(request.param):
        yield "cpu" if request.param == "cpu" else "cuda"


def in_every_layout(upload):
    return [view(upload(array)) for array, view in LAYOUTS.values()]


def assert_same(batch, expected):
    assert batch.errors == expected.errors == [None] * len(expected)
    for name in ("images", "shift", "scale", "source_size"):
        np.testing.assert_array_equal(on_host(getattr(batch, name)), getattr(expected, name))


@functools.cache
def from_pngs(**settings):
    with Letterbox(**SMALL | settings, device="cpu") as letterbox:
        return letterbox(PNGS)


def running(**settings):
    return contextlib.closing(Engine(Settings.parse(SMALL | settings), os.getpid()))


def decoders_of(engine, images):
    outputs = engine.allocate(len(images), on_gpu=bool(engine.gpu))
    metadata = engine.process(engine.plan(byte_views(images)), outputs)
    assert not any(metadata.errors)
    return metadata.decoders, on_host(outputs.images)


@pytest.mark.parametrize("preset", PRESETS)
def test_each_preset_on_the_cpu(preset):
    with Letterbox(**SMALL | {"dtype": "fp32"}, device="cpu", preset=preset) as letterbox:
        assert_same(letterbox(FRAMES), letterbox(PNGS))


@pytest.mark.parametrize("filter", FILTERS)
def test_each_filter_and_layout_in_host_memory(device, filter):
    with Letterbox(**SMALL, device=device, filter=filter) as letterbox:
        assert_same(letterbox(FRAMES), from_pngs(filter=filter))


@pytest.mark.parametrize("filter", FILTERS)
def test_each_filter_and_layout_in_gpu_memory(upload, filter):
    with Letterbox(**SMALL, device="cuda", filter=filter) as letterbox:
        assert_same(letterbox(in_every_layout(upload)), from_pngs(filter=filter))


def test_frames_mix_with_files_and_bad_frames_cost_only_themselves(device):
    read_only = np.frombuffer(PIXELS.tobytes(), np.uint8).reshape(PIXELS.shape)
    huge = np.broadcast_to(np.uint8(9), (100_000, 100_000, 3))
    grey = np.broadcast_to(PIXELS[..., :1], PIXELS.shape)
    images = [jpeg(), read_only, PIXELS[:0], b"", huge, Foreign(PIXELS), PIXELS[:, :0], grey]
    with Letterbox(**SMALL, device=device) as letterbox:
        for batch in letterbox([*images, PIXELS.data]), letterbox(iter([*images, PIXELS.data])):
            for row, source in {0: jpeg(), 1: PIXELS, 5: PIXELS, 7: grey, 8: PIXELS}.items():
                assert_row(batch, row, source)
            for row, code in {2: "empty", 3: "empty", 4: "too_large", 6: "empty"}.items():
                assert_failed_row(batch, row, code)
    assert "max_pixels" in batch.errors[4].message


def test_frames_share_a_canvas_with_files_under_stride(device):
    with Letterbox(**SMALL, device=device, stride=8) as letterbox:
        batch = letterbox([PIXELS, PNGS[0]])
    assert batch.images.shape == (2, 3, 32, 48)
    np.testing.assert_array_equal(*on_host(batch.images))


@pytest.mark.parametrize(
    ("images", "message"),
    [
        (PIXELS, r"not one frame: give \[frame\]"),
        ([b"", PIXELS / 255], r"image 1 .* not float64 \[77, 131, 3\]: give the values 0 to 255"),
        ([PLANES], r"not uint8 \[3, 77, 131\]: move the channels last"),
        ([PIXELS[None]], "in place of the list"),
        ([LAYOUTS["BGRA"][0]], "drop the alpha"),
        ([PIXELS[..., 0]], "repeat a grey picture"),
        ([Foreign(PIXELS.astype(np.int16))], "not int16"),
        ([Image.fromarray(PIXELS)], "not Image"),
        ([mock.Mock(__dlpack_device__=lambda: (8, 0))], "neither in host memory nor on an NVIDIA"),
    ],
)
def test_what_is_not_a_frame(images, message):
    with pytest.raises(TypeError, match=message):
        byte_views(images)


def test_a_gpu_frame_without_cupy(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(TypeError, match="image 0 is on a GPU, which needs CuPy"):
        byte_views([mock.Mock(__dlpack_device__=lambda: (2, 0))])


def test_a_stack_of_frames_is_a_list_and_is_not_copied():
    stack = np.stack([PIXELS, PIXELS[::-1]])
    for frame, given in zip(byte_views(stack), stack, strict=True):
        assert (frame.ctypes.data, frame.shape) == (given.ctypes.data, given.shape)


def refilling(buffers, fill):
    """Yield a frame in each layout, and then spoil it."""
    for buffer, (array, view) in zip(buffers, LAYOUTS.values(), strict=True):
        yield view(buffer)
        fill(buffer, np.zeros(array.shape, np.uint8))


def test_a_generator_may_refill_its_buffer():
    buffers = [array.copy() for array, _ in LAYOUTS.values()]
    with Letterbox(**SMALL, device="cpu") as letterbox:
        assert_same(letterbox(refilling(buffers, np.copyto)), from_pngs())


def test_a_generator_may_refill_its_buffer_on_the_gpu(upload):
    buffers = [upload(array) for array, _ in LAYOUTS.values()]
    with Letterbox(**SMALL, device="cuda") as letterbox:
        assert_same(letterbox(refilling(buffers, lambda a, zeros: a.set(zeros))), from_pngs())


def test_no_frame_or_ppm_starts_a_worker_and_other_pnm_does(device):
    name = f"{device}_frame"
    black = np.zeros((9, 9, 3), np.uint8)  # as a file, its pixels look like padding
    files = [encode(PIXELS, "PPM") + b"a trailer", encode(black, "PPM") + bytes(99)]
    with running(device=device) as engine:
        names, images = decoders_of(engine, [PIXELS, *files])
        assert (names, engine.workers_alive()) == ([name] * 3, {"cpu": 0})
        others = [b"P6 1 1 100\nabc", b"P3 1 1 255\n1 2 3\n", encode(PIXELS[..., 0], "PPM")]
        assert decoders_of(engine, others)[0] == ["cpu"] * 3
    for image, pixels in zip(images, [PIXELS, PIXELS, black], strict=True):
        np.testing.assert_array_equal(image, ultralytics(pixels, 48, 40)[0])


def test_other_views_of_a_frame(device):
    frame = PIXELS.copy()[..., ::-1]
    expected = ultralytics(frame[9:39, 20:70], 48, 40)[0]
    with Letterbox(device=device, width=48, height=40, dtype="uint8") as letterbox:
        pictures = letterbox.decode([frame])
        frame[:] = 0  # a camera's next frame
        batch = pictures.crops([[[20, 9, 70, 39]]])
    np.testing.assert_array_equal(on_host(batch.images)[0], expected)


def test_gpu_frames_are_read_in_place_by_one_launch(upload):
    given = [*in_every_layout(upload), Foreign(upload(PIXELS))]
    with (
        running(device="cuda") as engine,
        mock.patch.object(frames.DeviceFrame, "to_host", side_effect=AssertionError),
        mock.patch.object(Uploader, "send", side_effect=AssertionError),
        mock.patch.object(Stream, "copy", autospec=True, side_effect=Stream.copy) as copy,
    ):
        _, images = decoders_of(engine, given)
    assert copy.call_count == 1  # of the renderer's table
    np.testing.assert_array_equal(images, [*from_pngs().images, from_pngs().images[0]])


@pytest.mark.parametrize("how", ["in place", "through DLPack", "from a generator", "for the CPU"])
def test_the_producers_stream_is_waited_for_even_by_another_thread(upload, how):
    with (
        running(device="cpu" if how == "for the CPU" else "cuda") as engine,
        ThreadPoolExecutor(1) as pool,
    ):
        decoders_of(engine, [upload(PIXELS)])  # a first allocation would wait for the whole GPU
        with still_being_written(upload, PIXELS) as array:
            given = [Foreign(array) if how == "through DLPack" else array]
            sources = byte_views(iter(given) if how == "from a generator" else given)
            _, images = pool.submit(decoders_of, engine, sources).result()
    np.testing.assert_array_equal(images[0], from_pngs().images[0])


def test_gpu_frames_for_the_cpu_and_after_a_fallback(upload):
    given = in_every_layout(upload)
    with Letterbox(**SMALL, device="cpu") as letterbox:
        assert_same(letterbox(given), from_pngs())
    with (
        Letterbox(**SMALL | {"decoders": "cuda_jpeg"}, device="cuda") as letterbox,
        mock.patch.object(GpuRenderer, "render", side_effect=CudaError(701)),
    ):
        for images in given, FRAMES:
            batch = letterbox(images)
            assert type(batch.images) is np.ndarray
            assert_same(batch, from_pngs())


def test_bad_gpu_frames(upload):
    array = upload(PIXELS)
    with Letterbox(**SMALL, device="cuda", max_pixels=5000) as letterbox:
        batch = letterbox([array[:0], array, array[:30]])
        with pytest.raises(TypeError, match="move the channels last"):
            letterbox([upload(PLANES)])
        with pytest.raises(TypeError, match="not one frame"):
            letterbox(array)
    assert_failed_row(batch, 0, "empty")
    assert_failed_row(batch, 1, "too_large")
    assert_row(batch, 2, PIXELS[:30])


@emulation.needs_compiler
def test_frames_from_another_gpu_among_all_the_other_kinds():
    with device_frames.gpu("emulated") as upload, running(device="cuda") as engine:
        elsewhere = in_every_layout(functools.partial(upload, device=1))
        triples = zip(elsewhere, FRAMES, in_every_layout(upload), strict=True)
        with mock.patch.object(frames.DeviceFrame, "to_host", side_effect=AssertionError):
            _, images = decoders_of(engine, [frame for triple in triples for frame in triple])
    np.testing.assert_array_equal(images, from_pngs().images.repeat(3, axis=0))


@emulation.needs_compiler
def test_a_lost_gpu_costs_only_the_frames_that_were_on_it():
    with device_frames.gpu("emulated") as upload, Letterbox(**SMALL, device="cuda") as letterbox:
        images = [upload(PIXELS), PIXELS]
        emulation.lose_the_gpu()
        for batch in letterbox(images), letterbox(iter(images)):
            assert_failed_row(batch, 0, "decoder_crashed")
            assert_row(batch, 1, PIXELS)


def test_frames_stay_within_the_gpu_budget(upload):
    fitting, large = noise(900, 700), noise(2600, 2000)
    with running(device="cuda", gpu_memory_mb=16) as engine:
        names, images = decoders_of(engine, [*[fitting] * 9, large, upload(large)])
        assert engine.gpu_budget.claimed <= 16 * MB
    assert names == [*["cuda_frame"] * 9, "cpu_frame", "cuda_frame"]
    for image, pixels in zip(images, [*[fitting] * 9, large, large], strict=True):
        np.testing.assert_array_equal(image, ultralytics(pixels, 48, 40)[0])


@pytest.mark.parametrize("count", [1, 5, 20])
def test_the_forecast_covers_ppm_files(upload, count):
    files = [encode(noise(900, 700), "PPM")] * count
    with running(device="cuda", gpu_memory_mb=48) as engine:
        planned, budget = engine.plan(byte_views(files[:1])).images, engine.gpu_budget
        expected = forecast.for_the_gpu(engine.settings, planned, count, budget.limit)
        decoders_of(engine, files)
        assert expected.gpu_bytes / 3 <= budget.claimed <= expected.gpu_bytes


def test_a_frame_whose_copy_does_not_fit_the_host_budget():
    large = np.zeros((3000, 3000, 3), np.uint8)
    with Letterbox(**SMALL, device="cpu", host_memory_mb=16) as letterbox:
        batch = letterbox([large[:, ::-1], large[..., ::-1]])
    assert_failed_row(batch, 0, "out_of_memory")
    assert_row(batch, 1, large)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_worker_can_resize_frames():
    frame = noise(1280, 720)
    with Letterbox(device="cpu") as letterbox:
        letterbox([frame])
        worker = multiprocessing.get_context("fork").Process(
            target=lambda: assert_row(letterbox([frame]), 0, frame), daemon=True
        )
        worker.start()
        worker.join(30)
    assert worker.exitcode == 0
