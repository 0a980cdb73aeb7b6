"""`gpu_memory_mb` and `host_memory_mb` hold, and a GPU that is full or lost costs no image."""

import contextlib
import os
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest.mock import Mock

import cv2
import numpy as np
import psutil
import pytest

from tests.support import (
    ROOT,
    assert_failed_row,
    assert_row,
    decoded,
    emulation,
    encode,
    faulty,
    jpeg,
    jpeg_for_the_cpu,
    lossless,
    peek,
    scene,
)
from triton_letterbox import Letterbox
from triton_letterbox.core.settings import MB, Settings
from triton_letterbox.decode.nvimgcodec import needs, remote
from triton_letterbox.gpu import cuda
from triton_letterbox.gpu.driver import CudaError
from triton_letterbox.gpu.workspace import DeviceBuffer
from triton_letterbox.pipeline import forecast
from triton_letterbox.pipeline.engine import Engine
from triton_letterbox.pipeline.plan import plan_letterbox
from triton_letterbox.render.gpu import GpuRenderer

SMALL = {"device": "cuda", "width": 96, "height": 64}


@pytest.fixture(params=emulation.EMULATED_AND_REAL)
def gpu(request, monkeypatch):
    """What our buffers hold of the GPU now and at their peak, and the `room` that they have."""
    seen = SimpleNamespace(peak=0, room=1 << 50, kind=request.param)
    buffers, reserve, lock = weakref.WeakSet(), DeviceBuffer.reserve, threading.Lock()
    seen.now = lambda: sum(buffer.size for buffer in buffers)

    def watched(buffer, size):
        if type(buffer) is not DeviceBuffer or size <= buffer.size:
            return reserve(buffer, size)
        with lock:
            buffer.release()
            address = reserve(buffer, size if seen.now() + size <= seen.room else 1 << 50)
            buffers.add(buffer)
            seen.peak = max(seen.peak, seen.now())
        return address

    monkeypatch.setattr(DeviceBuffer, "reserve", watched)
    monkeypatch.setattr(remote, "SERVICE", faulty.NVIMGCODEC[request.param])
    monkeypatch.syspath_prepend(ROOT)
    with emulation.gpu(request.param, shared=True):
        yield seen


def decoders(letterbox, files):
    engine = letterbox._engine
    metadata = engine.process(
        engine.plan([*map(memoryview, files)]), engine.allocate(len(files), True)
    )
    assert not any(metadata.errors)
    return metadata.decoders


def flat(width, height, seed=0):
    return cv2.resize(scene(16, 12, seed), (width, height), interpolation=cv2.INTER_LINEAR)


def test_batches_are_split_to_fit_and_a_larger_image_takes_the_cpu(gpu):
    files = [encode(flat(1200, 900, seed)) for seed in range(12)] + [encode(flat(4000, 3000))]
    with Letterbox(**SMALL, gpu_memory_mb=16) as letterbox, ThreadPoolExecutor(3) as pool:
        assert decoders(letterbox, files) == ["cuda_jpeg"] * 12 + ["cpu"]
        batches = list(pool.map(letterbox, [files] * 3))
    assert 4 * MB < gpu.peak <= 16 * MB
    assert gpu.now() == 0
    for batch in batches:
        for row, file in enumerate(files):
            assert_row(batch, row, file)


def test_nvimgcodec_shares_the_budget(gpu):
    tiffs = [lossless("tiff", flat(1000, 800, seed)) for seed in range(6)]
    files = [*tiffs, encode(flat(6000, 4000), subsampling=0), lossless("tiff", flat(5000, 5000))]
    with Letterbox(**SMALL, gpu_memory_mb=128) as letterbox:
        for _ in range(2):
            assert decoders(letterbox, files) == ["nvimgcodec"] * 6 + ["cuda_jpeg", "cpu"]
            assert letterbox._engine.gpu_budget.claimed <= 128 * MB
        batch = letterbox(tiffs)
    assert gpu.peak <= 128 * MB
    for row, file in enumerate(tiffs):
        assert_row(batch, row, file)


def test_an_image_that_fits_no_budget_says_which_setting_to_raise(gpu):
    file = encode(flat(4000, 3000))
    for decoders, setting in (("cuda_jpeg", "gpu_memory_mb"), ("cuda_jpeg,cpu", "host_memory_mb")):
        with Letterbox(**SMALL, decoders=decoders, gpu_memory_mb=16, host_memory_mb=32) as small:
            batch = small([file, jpeg()])
        assert_failed_row(batch, 0, "out_of_memory")
        assert setting in batch.errors[0].message
        assert_row(batch, 1, jpeg())


@pytest.mark.parametrize("decoders", ["cuda_jpeg", "cpu"])
@pytest.mark.parametrize("progressive", [False, True])
def test_a_trailer_needs_no_room_in_either_budget(gpu, decoders, progressive):
    file = jpeg(progressive=progressive)
    video = np.random.default_rng(0).bytes(20 * MB)
    with Letterbox(**SMALL, decoders=decoders, gpu_memory_mb=16, host_memory_mb=32) as letterbox:
        assert_row(letterbox([file + video]), 0, file)


def test_bad_scans_are_the_senders_fault_even_if_the_picture_fits_no_budget():
    file = encode(np.zeros((4000, 4000), np.uint8), progressive=True)
    last = file.rindex(b"\xff\xda")
    files = [file, file[:last], file[:-2] + file[last:-2] * 500 + file[-2:]]
    with Letterbox(device="cpu", host_memory_mb=32) as letterbox:
        codes = [error.code for error in letterbox(files).errors]
    assert codes == ["out_of_memory", "truncated", "too_large"]


def test_a_budget_without_room_for_the_canvas_is_refused_with_the_least_that_works(gpu):
    settings = {"device": "cuda", "width": 4000, "height": 4000}
    with pytest.raises(RuntimeError, match=r"gpu_memory_mb=16 is too little.*at least 56$"):
        Letterbox(**settings, gpu_memory_mb=16)
    Letterbox(**settings, gpu_memory_mb=56).close()


def test_a_full_gpu_shrinks_sub_batches_then_takes_the_cpu_and_recovers(gpu):
    files = [encode(flat(1200, 900, seed)) for seed in range(8)]
    with Letterbox(**SMALL) as letterbox:
        kept = gpu.now()
        for room, decoder in ((0, "cpu"), (5 * MB, "cuda_jpeg"), (1 << 40, "cuda_jpeg")):
            gpu.room = kept + room
            assert decoders(letterbox, files) == [decoder] * 8
            batch = letterbox(files)
            for row, file in enumerate(files):
                assert_row(batch, row, file)
        assert gpu.now() - kept > 8 * 1200 * 900 * 1.5  # one sub-batch again


@pytest.mark.gpu
def test_when_the_memory_is_really_taken(caplog):
    cupy, files = cuda.load_cupy(), [jpeg(1920, 1080, seed) for seed in range(8)]
    with Letterbox(device="cuda") as letterbox:
        letterbox(files[:1])
        cupy.get_default_memory_pool().free_all_blocks()
        with emulation.all_gpu_memory_taken():
            squeezed = letterbox(files)
        batch = letterbox(files)
    assert (type(squeezed.images), type(batch.images)) == (np.ndarray, cupy.ndarray)
    assert "a batch moves to the CPU" in caplog.text
    for row, file in enumerate(files):
        assert_row(squeezed, row, file)
        assert_row(batch, row, file)


@emulation.needs_compiler
def test_after_the_gpu_is_lost_the_cpu_answers(caplog):
    with (
        emulation.gpu("emulated"),
        Letterbox(**SMALL) as letterbox,
        Letterbox(**SMALL, decoders="cuda_jpeg") as without_cpu,
    ):
        letterbox([jpeg()])
        emulation.lose_the_gpu()
        for seed in range(2):
            assert_row(letterbox([jpeg(seed=seed)]), 0, jpeg(seed=seed))
        assert caplog.text.count("degraded") == 1
        assert_failed_row(without_cpu([jpeg()]), 0, "decoder_crashed")


def test_a_bug_of_ours_is_raised_and_not_taken_for_a_fault_of_the_gpu(gpu, monkeypatch, caplog):
    with Letterbox(**SMALL) as letterbox:
        for error in (RuntimeError, NotImplementedError, MemoryError):
            with monkeypatch.context() as patch, pytest.raises(error, match="a bug"):
                patch.setattr(GpuRenderer, "render", Mock(side_effect=error("a bug")))
                letterbox([jpeg()])
        assert decoders(letterbox, [jpeg()]) == ["cuda_jpeg"]
    assert "moves to the CPU" not in caplog.text


def test_an_error_of_cuda_moves_one_batch_to_the_cpu(gpu, monkeypatch, caplog):
    with Letterbox(**SMALL) as letterbox:
        with monkeypatch.context() as patch:
            patch.setattr(GpuRenderer, "render", Mock(side_effect=CudaError(701)))
            batch = letterbox([jpeg()])
        assert type(letterbox([jpeg()]).images) is not np.ndarray
    assert type(batch.images) is np.ndarray
    assert_row(batch, 0, jpeg())
    assert "a batch moves to the CPU" in caplog.text


@pytest.mark.parametrize(("side", "batch"), [(300, 8), (900, 2), (900, 5), (900, 16), (2200, 3)])
def test_the_forecast_is_the_peak(gpu, side, batch):
    files = [encode(flat(side, side))] * batch
    with Letterbox(**SMALL, gpu_memory_mb=26) as letterbox:
        engine, kept = letterbox._engine, gpu.now()
        planned = plan_letterbox([memoryview(files[0])], engine.settings).images
        expected = forecast.for_the_gpu(engine.settings, planned, batch, engine.gpu_budget.limit)
        for count in (1, batch // 2, batch, batch, batch):
            letterbox(files[:count])
    # With fewer sub-batches at once, which is up to the threads, it may stay lower.
    assert expected.gpu_bytes / 3 <= gpu.peak - kept <= expected.gpu_bytes


def _largest_rise_of_the_workers(call):
    """In their resident memory together, each counted from its size when it was idle."""
    peaks = []
    idle = {worker: worker.memory_info().rss for worker in faulty.workers()}
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(call)
        while not result.done():
            peaks.append(sum(worker.memory_info().rss - rss for worker, rss in idle.items()))
            time.sleep(0.002)
    return result.result(), max(peaks)


@pytest.mark.parametrize("kind", ["32 PNG", "32 photographs", "200 megapixels"])
def test_large_work_under_one_gigabyte(device, kind):
    size, suffix, count = {
        "32 PNG": ((3072, 3072), ".png", 32),
        "32 photographs": ((4032, 3024), ".jpg", 32),
        "200 megapixels": ((16320, 12240), ".jpg", 1),
    }[kind]
    file = cv2.imencode(suffix, flat(*size))[1].tobytes()
    budgets = {"gpu_memory_mb": 1024, "host_memory_mb": 1024}
    with Letterbox(device=device, dtype="uint8", **budgets) as letterbox:
        letterbox([jpeg_for_the_cpu()] * 16)
        batch, rise = _largest_rise_of_the_workers(lambda: letterbox([file] * count))
    assert rise <= 1024 * MB
    assert batch.errors == [None] * count
    assert_row(batch, count - 1, file)


def test_the_host_budget_makes_workers_take_turns():
    file = encode(flat(6000, 5000))
    with Letterbox(device="cpu", dtype="uint8", host_memory_mb=150) as letterbox:
        letterbox([jpeg()] * 16)
        assert len(faulty.workers()) > 1 or psutil.cpu_count() == 1
        batch, rise = _largest_rise_of_the_workers(lambda: letterbox([file] * 6))
    assert batch.errors == [None] * 6
    assert 80 * MB < rise <= 150 * MB


def test_small_images_pass_large_ones_that_wait_for_host_memory():
    large, small = encode(flat(4000, 3000)), jpeg()
    settings = Settings(device="cpu", width=64, height=64, host_memory_mb=100, decoder_threads=1)
    with contextlib.closing(Engine(settings, os.getpid())) as engine:
        plan = engine.plan([memoryview(file) for file in (large, large, small, large, small)])
        with contextlib.ExitStack() as slow_decode:
            slow_decode.enter_context(engine.host_budget.reserve(80 * MB))
            with engine.submit(plan, engine.allocate(5, False, frozenset({"images"}))) as batch:
                first, deadline = [], time.monotonic() + 30
                while len(first) < 2 and time.monotonic() < deadline:
                    first += batch.collect(0.05)
                slow_decode.close()
                assert (sorted(first), sorted(batch.collect())) == ([2, 4], [0, 1, 3])
                assert batch.metadata().errors == [None] * 5


@pytest.mark.parametrize(
    ("size", "megabytes"),
    [((1280, 720), 6), ((1500, 1300), 12), ((3000, 2700), 30), ((8200, 4200), 114)],
)
def test_a_place_of_the_jpeg_engines_is_as_large_as_on_an_h200(size, megabytes):
    assert needs.Needs(places=(size,)).engines == megabytes * MB


def test_a_place_keeps_its_largest_width_and_height_in_the_librarys_order():
    files = [encode(flat(1920, 1080)), encode(flat(480, 1200), subsampling=0), jpeg(1280, 720)]
    first, full_chroma, second = plan_letterbox([*map(memoryview, files)], Settings()).images
    earlier = needs.of_call([second, full_chroma, first], 4, has_engines=True)
    assert earlier.places == ((480, 1200), (1920, 1080), (1280, 720))
    later = needs.of_call([second, first], 4, has_engines=True).after(earlier)
    assert later.places == ((1920, 1200), (1920, 1080), (1280, 720))
    assert needs.first_group([first, full_chroma, second]) == [first, second]
    assert needs.first_group([full_chroma, first, second]) == [full_chroma]


@pytest.mark.parametrize("format", ["JPEG", "PNG", "BMP", "TIFF", "WEBP", "GIF", "PPM", "AVIF"])
def test_padding_does_not_count_against_the_budget(format):
    black = np.zeros((700, 700, 3), np.uint8)  # where it is stored plainly, it ends in zeros
    padded = encode(black, format) + bytes(40 * MB)
    assert peek(padded).length < 3 * MB
    np.testing.assert_array_equal(decoded(padded), black)
