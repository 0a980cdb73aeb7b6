"""The progressive decoder among the others: routing, threads, memory and its start."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.decode.cuda_jpeg.files import END
from tests.decode.cuda_jpeg.progressive.encoder import SCRIPTS, Coefficients, written
from tests.decode.cuda_jpeg.progressive.files import encoded
from tests.support import ROOT, assert_failed_row, assert_row, half, jpeg, scene
from triton_letterbox import Letterbox
from triton_letterbox.core.settings import MB, Settings
from triton_letterbox.decode.cuda_jpeg.progressive import indexing
from triton_letterbox.decode.cuda_jpeg.progressive.decoder import ProgressiveJpeg
from triton_letterbox.gpu.driver import Stream
from triton_letterbox.pipeline import forecast
from triton_letterbox.pipeline.engine import Engine

SMALL = {"device": "cuda", "width": 96, "height": 64}
INCOMPLETE = written(Coefficients(scene(40, 30)), SCRIPTS["libjpeg"][:5])


def decoders(letterbox, files):
    engine = letterbox._engine
    plan = engine.plan([*map(memoryview, files)])
    return engine.process(plan, engine.allocate(len(files), True)).decoders


def walkers():
    return {each for each in threading.enumerate() if each.name.startswith("letterbox-walk")}


def test_what_it_declines_goes_to_the_cpu(gpu):
    good = encoded(scene(90, 70))
    files = [good, INCOMPLETE, jpeg(), half(good), good[:-2] + b"\1" + END]
    with Letterbox(**SMALL) as letterbox:
        assert decoders(letterbox, files) == ["cuda_jpeg", "cpu", "cuda_jpeg", "cpu", "cpu"]
        batch = letterbox(files)
    assert_failed_row(batch, 3, "truncated")
    for row in 0, 2, 4:
        assert_row(batch, row, files[row])
    assert batch.errors[1] is None


def test_a_sub_batch_takes_one_launch(alone, monkeypatch):
    launched, launch = [], Stream.launch
    monkeypatch.setattr(Stream, "launch", lambda *a: launched.append(a[1].name) or launch(*a))
    alone([jpeg(20 + n, 30, subsampling=n % 3, progressive=True) for n in range(30)])
    assert launched == ["decode_scans", "letterbox"]


def test_callers_share_the_threads_and_close_ends_them(gpu):
    files = [encoded(scene(40 + 90 * n, 500 - 30 * n, n), quality=95) for n in range(8)]
    calls = [files[n % 8 :] + files[: n % 3] for n in range(18)]
    before = walkers()
    with Letterbox(**SMALL, decoder_threads=2) as letterbox, ThreadPoolExecutor(6) as pool:
        batches = list(pool.map(letterbox, calls))
        assert 1 <= len(walkers() - before) <= 2
    assert walkers() <= before
    for call, batch in zip(calls, batches, strict=True):
        for row, file in enumerate(call):
            assert_row(batch, row, file)


def test_a_failed_walk_leaves_no_thread_at_work_and_the_next_batch_right(alone, monkeypatch):
    walk, running = indexing.Staged.walk, set()

    def failing(staged, index_file, number, parts):
        if number == 3:
            raise ZeroDivisionError
        running.add(number)
        walk(staged, index_file, number, parts)
        running.remove(number)

    files = [encoded(scene(300, 200, seed)) for seed in range(12)]
    with monkeypatch.context() as patch:
        patch.setattr(indexing.Staged, "walk", failing)
        with pytest.raises(ZeroDivisionError):
            alone(files)
        assert not running
    assert_row(alone(files), 3, files[3])


@pytest.mark.parametrize(("budget", "count"), [(16, 9), (64, 30), (2048, 1), (2048, 20)])
def test_the_budget_and_the_forecast_hold(gpu, monkeypatch, budget, count):
    workspaces, decode = set(), ProgressiveJpeg.decode
    monkeypatch.setattr(ProgressiveJpeg, "decode", lambda *a: workspaces.add(a[2]) or decode(*a))
    files = [encoded(scene(1000, 700), restart=5)] * count
    settings = Settings(**SMALL, decoders="cuda_jpeg", gpu_memory_mb=budget)
    engine = Engine(settings, os.getpid())
    plan = engine.plan([*map(memoryview, files)])
    expected = forecast.for_the_gpu(settings, plan.images[:1], count, engine.gpu_budget.limit)
    errors = engine.process(plan, engine.allocate(count, True)).errors
    on_gpu = sum(each.buffer.size for each in workspaces)
    pinned = sum(each.staging.size for each in workspaces)
    engine.close()
    assert errors == [None] * count
    assert expected.gpu_bytes / 3 <= on_gpu <= expected.gpu_bytes <= budget * MB
    assert expected.pinned_bytes / 4 <= pinned <= expected.pinned_bytes


def test_an_image_that_is_larger_than_the_budget_takes_the_cpu(gpu):
    with Letterbox(**SMALL, gpu_memory_mb=16) as letterbox:
        files = [encoded(scene(3000, 2000), "444"), encoded(scene(30, 20))]
        assert decoders(letterbox, files) == ["cpu", "cuda_jpeg"]


def test_without_numba_the_cpu_decodes_with_a_warning(gpu, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, f"{indexing.__package__}.walk", None)
    with Letterbox(**SMALL) as letterbox:
        assert decoders(letterbox, [jpeg(), jpeg(progressive=True)]) == ["cuda_jpeg", "cpu"]
    assert "Numba does not load" in caplog.text


def test_only_a_gpu_decoder_imports_numba():
    script = """
import sys
from tests.support import jpeg
from triton_letterbox import Letterbox, cli
with Letterbox(device="cpu") as letterbox:
    assert letterbox([jpeg(progressive=True)]).errors == [None]
cli.main(["plan", "--device=cuda"])
assert "triton_letterbox.decode.cuda_jpeg.progressive.decoder" in sys.modules
assert "numba" not in sys.modules
"""
    no_gpu = os.environ | {"CUDA_VISIBLE_DEVICES": ""}  # on one, `plan` starts a decoder to measure
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, env=no_gpu, check=True)
