"""cuda_png among the other decoders: routing, metrics, launches, threads and memory."""

import contextlib
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from benchmarks.slow_pngs import false_headers
from tests.decode.cpu.files import cgbi, png
from tests.decode.cuda_png.files import random_file
from tests.decode.cuda_png.test_statuses import BAD, GOOD, ODD
from tests.support import assert_row, encode, jpeg, jpeg_for_the_cpu, noise, on_host, scene
from triton_letterbox import Letterbox
from triton_letterbox.core.settings import Settings
from triton_letterbox.decode.cuda_png import statuses
from triton_letterbox.gpu.driver import Stream
from triton_letterbox.pipeline import forecast
from triton_letterbox.pipeline.engine import Engine

SMALL = {"device": "cuda", "width": 96, "height": 64, "dtype": "uint8"}


def running(**settings):
    return contextlib.closing(Engine(Settings(**SMALL, **settings), os.getpid()))


def decoders(engine, files):
    plan = engine.plan([*map(memoryview, files)])
    return engine.process(plan, engine.allocate(len(files), True)).decoders


def test_it_is_a_default_and_a_list_without_it_keeps_its_meaning(gpu):
    with running() as engine:
        assert decoders(engine, [GOOD, jpeg()]) == ["cuda_png", "cuda_jpeg"]
    with running(decoders="cuda_jpeg,nvimgcodec,cpu") as engine:
        assert decoders(engine, [GOOD, jpeg()]) == ["cpu", "cuda_jpeg"]


def test_the_metrics_say_why_each_file_went_to_the_cpu(gpu):
    causes = {
        "interlaced": png(scene(20, 10), 8, 2, interlaced=True),
        "cgbi": cgbi(scene(20, 10)),
        "chunks": ODD["text among the pixels"],
        "size": encode(np.zeros((1, 65536), np.uint8), "PNG"),
        "damaged": BAD["a filter"][0],
        "irregular": BAD["a byte too many"][0],
        "slow": false_headers((640, 400)),
        "out_of_memory": encode(np.zeros((4000, 3000), np.uint8), "PNG"),
    }
    with running(gpu_memory_mb=16) as engine:
        files = [*causes.values(), jpeg_for_the_cpu(), encode(scene(9, 9), "BMP"), GOOD]
        assert decoders(engine, files) == ["cpu"] * 10 + ["cuda_png"]
        counted = {key[1:]: n for key, n in engine.counters.drain().items() if key[0] == "declined"}
    expected = {("cuda_png", "PNG", cause): 1 for cause in causes}
    assert counted == expected | {("cuda_jpeg", "JPEG", "coding"): 1}


def test_the_launches_do_not_depend_on_the_number_of_images(gpu, monkeypatch):
    launched, launch = [], Stream.launch
    monkeypatch.setattr(Stream, "launch", lambda *a: launched.append(a[1].name) or launch(*a))
    with running() as engine:
        decoders(engine, [GOOD])
        for_one = launched.copy()
        decoders(engine, [encode(scene(20 + n, 30), "PNG") for n in range(30)])
    assert launched == for_one * 2


def test_threads_share_a_small_budget_with_jpeg(gpu):
    random = np.random.default_rng(0)
    files = [random_file(random) for _ in range(12)] + [encode(scene(600, 500), "PNG")]
    files += [jpeg(900, 700), jpeg(progressive=True)]
    calls = [[files[n] for n in random.integers(len(files), size=9)] for _ in range(12)]
    with Letterbox(**SMALL, gpu_memory_mb=16) as letterbox, ThreadPoolExecutor(4) as pool:
        batches = list(pool.map(letterbox, calls))
    for call, batch in zip(calls, batches, strict=True):
        for row, file in enumerate(call):
            assert_row(batch, row, file)


@pytest.mark.parametrize(("side", "batch"), [(100, 8), (500, 2), (500, 9), (1200, 3)])
def test_the_forecast_holds_for_gpu_and_pinned_memory(gpu, side, batch):
    files = [encode(noise(side, side), "PNG", compress_level=0)] * batch
    with running(gpu_memory_mb=26) as engine:
        images, budget = engine.plan([memoryview(files[0])]).images, engine.gpu_budget
        expected = forecast.for_the_gpu(engine.settings, images, batch, budget.limit)
        for count in 1, batch, batch:
            assert decoders(engine, files[:count]) == ["cuda_png"] * count
        assert expected.gpu_bytes / 3 <= budget.claimed <= expected.gpu_bytes
        assert sum(each.staging.size for each in budget._idle) <= expected.pinned_bytes


def test_the_forecast_allows_for_workspaces_that_change_hands(gpu):
    small, large = encode(noise(50, 50), "PNG"), encode(noise(700, 700), "PNG")
    with running() as engine:
        files, budget = [small, large, jpeg(), jpeg(1500, 1000)], engine.gpu_budget
        images = engine.plan([*map(memoryview, files)]).images
        expected = forecast.for_the_gpu(engine.settings, images, 4, budget.limit)
        for batch in [small, jpeg()], [large] * 4, [large] * 3 + [jpeg(1500, 1000)]:
            decoders(engine, batch)
        claims = [each.claim for each in budget._idle]
        assert sum(claims) <= expected.gpu_bytes == len(claims) * max(claims)


@pytest.mark.parametrize("name", ["half a stream", "a copy from before the start"])
def test_a_failed_image_never_shows_the_pixels_of_an_earlier_one(gpu, monkeypatch, name):
    monkeypatch.setattr(statuses, "_status", lambda *_: None)  # so its row is not filled again
    shown = []
    with Letterbox(**SMALL) as letterbox:
        for seed in range(2):
            letterbox([encode(noise(300, 300, seed), "PNG")])
            shown.append(on_host(letterbox([BAD[name][0]]).images))
    np.testing.assert_array_equal(*shown)
