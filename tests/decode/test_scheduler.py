"""The scheduler and the renderer serve a decoder that they have never heard of."""

import contextlib
import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from unittest import mock

import numpy as np
import pytest

from tests.decode import toy
from tests.support import (
    ROOT,
    assert_row,
    emulation,
    encode,
    faulty,
    jpeg,
    lossless,
    scene,
    ultralytics,
)
from triton_letterbox import Letterbox
from triton_letterbox.core import settings
from triton_letterbox.core.settings import MB, Settings
from triton_letterbox.decode.nvimgcodec import remote
from triton_letterbox.gpu.driver import Context, CudaError, Stream
from triton_letterbox.pipeline.engine import Engine
from triton_letterbox.pipeline.pictures import Pictures
from triton_letterbox.render.gpu import GpuRenderer

SMALL = {"device": "cuda", "width": 96, "height": 64, "dtype": "uint8"}


@pytest.fixture(autouse=True, params=emulation.EMULATED_AND_REAL)
def gpu(request, monkeypatch):
    monkeypatch.setitem(settings.DECODERS, "toy", toy.ENTRY)
    monkeypatch.setattr(remote, "SERVICE", faulty.NVIMGCODEC[request.param])
    monkeypatch.syspath_prepend(ROOT)
    with emulation.gpu(request.param, shared=True):
        yield


def running(**chosen):
    return contextlib.closing(Engine(Settings(**SMALL | chosen), os.getpid()))


def spy_on(owner, method):
    return mock.patch.object(owner, method, autospec=True, side_effect=getattr(owner, method))


def test_a_toy_decoder_renders_two_views_of_one_decode():
    pixels = scene(300, 200)
    with (
        running(decoders="toy") as engine,
        spy_on(toy.PpmDecoder, "decode") as decode,
        spy_on(Stream, "launch") as launch,
    ):
        plan = engine.plan_to_hold([memoryview(encode(pixels, "PPM"))])
        with Pictures(engine, plan, style_of=None) as pictures:
            batch = pictures.crops([[[0, 0, 300, 200], [120, 30, 170, 100]]])
    assert (decode.call_count, launch.call_count) == (1, 2)  # one to hold it, and one to render
    assert batch.errors == [None, None]
    for row, source in enumerate([pixels, pixels[30:100, 120:170]]):
        np.testing.assert_array_equal(batch.images.get()[row], ultralytics(source, 96, 64)[0])


def test_a_toy_decoder_gets_routing_sub_batches_fallback_and_timing():
    pictures = [scene(700, 500, seed) for seed in range(9)] + [scene(2600, 2000)]
    files = [encode(pixels, "PPM") for pixels in pictures] + [jpeg()]
    files[4] = files[4].replace(b"P6\n", b"P6\n# a comment\n", 1)
    with (
        running(decoders="toy,cuda_jpeg,cpu", gpu_memory_mb=16) as engine,
        spy_on(toy.PpmDecoder, "decode") as decode,
    ):
        outputs = engine.allocate(len(files), on_gpu=True)
        metadata = engine.process(engine.plan([*map(memoryview, files)]), outputs)
        counted = engine.counters.drain()
        assert engine.gpu_budget.claimed <= 16 * MB
    toys = ["toy"] * 4
    assert metadata.decoders == [*toys, "cuda_frame", *toys, "cpu_frame", "cuda_jpeg"]
    assert decode.call_count > 1
    assert counted["fallbacks", "toy", "unsupported"] == 1
    assert counted["fallbacks", "toy", "out_of_memory"] == 1
    assert counted["stage_seconds", "toy"] > 0
    for image, pixels in zip(outputs.images.get(), pictures, strict=False):
        np.testing.assert_array_equal(image, ultralytics(pixels, 96, 64)[0])


def test_finished_images_are_collected_while_another_decoder_is_busy(monkeypatch):
    may_go_on, decode = threading.Event(), toy.PpmDecoder.decode
    monkeypatch.setattr(toy.PpmDecoder, "is_blocking", True)
    monkeypatch.setattr(toy.PpmDecoder, "decode", lambda *a: may_go_on.wait(60) and decode(*a))
    files = [encode(scene(50, 40), "PPM"), jpeg(), b""]
    with running(decoders="toy,cuda_jpeg") as engine:
        outputs = engine.allocate(3, on_gpu=True)
        with engine.submit(engine.plan([*map(memoryview, files)]), outputs) as submission:
            early = []
            while len(early) < 2:
                early += submission.collect(patience_s=0.01)
            assert (sorted(early), submission.is_finished) == ([1, 2], False)
            assert (outputs.images.get()[2] == 114).all()
            may_go_on.set()
            assert (submission.collect(), submission.is_finished) == ([0], True)


@pytest.mark.timeout(400)  # nvImageCodec is evicted often, and is slow to return on a busy GPU
def test_threads_that_need_every_decoder_and_the_whole_budget_never_deadlock():
    files = [encode(scene(900, 700), "PPM"), encode(scene(2600, 2400), "PPM")]
    files += [jpeg(900, 700), jpeg(), lossless("tiff", scene(400, 300))]
    files.append(encode(scene(90, 70), "PNG"))
    choose = random.Random(0)
    calls = [choose.choices(files, [6, 1, 6, 3, 2, 1], k=choose.randint(1, 14)) for _ in range(40)]
    chosen = {"decoders": "toy,cuda_jpeg,nvimgcodec,cpu", "max_decoders_per_gpu": 1}
    with Letterbox(**SMALL, **chosen, gpu_memory_mb=32) as letterbox:
        expected = dict(zip(files, letterbox(files).images.get(), strict=True))
        with ThreadPoolExecutor(8) as pool:
            batches = list(pool.map(letterbox, calls))
    for call, batch in zip(calls, batches, strict=True):
        assert not any(batch.errors)
        np.testing.assert_array_equal(batch.images.get(), [expected[file] for file in call])


@pytest.mark.timeout(120)
def test_a_batch_that_is_given_up_returns_all_its_memory(monkeypatch):
    files = [encode(scene(700, 500), "PPM")] * 12 + [jpeg(), lossless("tiff", scene(90, 70))]
    with Letterbox(**SMALL, decoders="toy,cuda_jpeg,nvimgcodec", gpu_memory_mb=64) as letterbox:
        budget = letterbox._engine.gpu_budget
        with monkeypatch.context() as patch:
            patch.setattr(GpuRenderer, "render", mock.Mock(side_effect=KeyboardInterrupt))
            for _ in range(8):  # more often than a decoder has workspaces
                with pytest.raises(KeyboardInterrupt):
                    letterbox(files)
        assert_row(letterbox(files), 12, jpeg())
    assert budget.claimed == 0


SPLIT = [encode(scene(700, 500), "PPM")] * 12  # three sub-batches under a budget of 24 MB


@pytest.mark.timeout(120)
def test_an_interruption_just_after_a_sub_batch_was_queued_loses_no_workspace(monkeypatch):
    submit = ThreadPoolExecutor.submit

    def interrupted(pool, work):
        submit(pool, work).result()
        raise KeyboardInterrupt

    with Letterbox(**SMALL, decoders="toy", gpu_memory_mb=24) as letterbox:
        with monkeypatch.context() as patch:
            patch.setattr(ThreadPoolExecutor, "submit", interrupted)
            for _ in range(4):
                with pytest.raises(KeyboardInterrupt):
                    letterbox(SPLIT)
        assert not any(letterbox(SPLIT).errors)
    assert letterbox._engine.gpu_budget.claimed == 0


@pytest.mark.timeout(120)
def test_leases_are_closed_even_if_the_gpu_cannot_be_selected(monkeypatch):
    with running(decoders="toy", gpu_memory_mb=24) as engine:
        for _ in range(4):
            plan = engine.plan([*map(memoryview, SPLIT)])
            submission = engine.submit(plan, engine.allocate(len(SPLIT), on_gpu=True))
            wait(submission._scheduler._running)
            with monkeypatch.context() as patch, pytest.raises(CudaError):
                patch.setattr(Context, "__enter__", mock.Mock(side_effect=CudaError(700)))
                submission.close()
    assert engine.gpu_budget.claimed == 0


def test_an_image_that_finds_no_memory_does_not_keep_the_others_apart(monkeypatch):
    calls, decode = [], remote.RemoteDecoder.decode

    def without_memory_for_the_first(decoder, images, seconds):
        calls.append(len(images))
        if images[0].index == 0:
            raise MemoryError("no room")
        return decode(decoder, images, seconds)

    monkeypatch.setattr(remote.RemoteDecoder, "decode", without_memory_for_the_first)
    with Letterbox(**SMALL, decoders="nvimgcodec") as letterbox:
        batch = letterbox([lossless("tiff", scene(90, 70))] * 8)
    assert [error and error.code for error in batch.errors] == ["out_of_memory"] + [None] * 7
    assert calls == [8, 8, 4, 2, 1, 1, 2, 4]
