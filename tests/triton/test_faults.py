"""Real signals and real CUDA errors under a real Triton, and what the metrics show of them."""

import functools
import json
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from tritonclient.utils import InferenceServerException

from tests.decode.cpu.files import png
from tests.deploy.test_lifecycle import health
from tests.runtime.test_workers import tiff
from tests.support import (
    ROOT,
    assert_failed_row,
    assert_row,
    emulation,
    faulty,
    half,
    jpeg,
    jpeg_for_the_cpu,
    lossless,
    scene,
)
from tests.support.served.harness import EXPLICIT_LOADING, add_model, serving, wait_for
from tests.triton.test_workarounds import add_ensemble

SMALL = {"width": 96, "height": 64}
WAITS_FOR_THREE = (
    "dynamic_batching { }",
    "dynamic_batching { preferred_batch_size: 3 max_queue_delay_microseconds: 20000000 }",
)
KINDS = pytest.mark.parametrize(
    "kind", [pytest.param(None, id="cpu"), *emulation.EMULATED_AND_REAL]
)
GPU_KINDS = pytest.mark.parametrize("kind", emulation.EMULATED_AND_REAL)


def placed(kind):
    if kind == "real":
        return {"device": "cuda:0"}
    return {"device": "cpu", "output_memory": "host"}


def make_faulty(models, kind, name="letterbox", detects=False, patience_s=None):
    folder = models / name / "1"
    shutil.copy(ROOT / "tests/support/served/faulty_model.py", folder / "model.py")
    options = {"root": str(ROOT), "gpu": kind, "detects": detects, "patience_s": patience_s}
    (folder / "options.json").write_text(json.dumps(options))


def add_faulty(models, kind, edits=(), **settings):
    add_model(models, edits=edits, **SMALL | placed(kind) | settings)
    make_faulty(models, kind)


@KINDS
def test_crashes_and_hangs_cost_one_image_each(models, kind):
    add_faulty(models, kind, decode_timeout_s=1.5, decoder_threads=1)
    files = [tiff(0), tiff(1, "any", "segfault"), jpeg(), tiff(2, "any", "abort")]
    files += [tiff(3, "any", "hang"), tiff(4)]
    with serving(models) as triton:
        restarts = []
        for _ in range(5):
            batch = triton.infer(files, on_error="mark")
            for row in (0, 2, 5):
                assert_row(batch, row, files[row])
            for row, code in ((1, "decoder_crashed"), (3, "decoder_crashed"), (4, "timeout")):
                assert_failed_row(batch, row, code)
            restarts.append(triton.metric("worker_restarts_total"))
        assert 5 <= restarts[2] == restarts[4] <= 13
        assert triton.metric("errors_total", code="decoder_crashed") == 10
        assert triton.metric("errors_total", code="timeout") == 5
        with pytest.raises(InferenceServerException, match="image 0: decoder_crashed") as caught:
            triton.infer(files[1:2])
        assert caught.value.status() == "StatusCode.UNAVAILABLE"


@KINDS
def test_workers_that_get_signals_from_outside_cost_nothing(models, kind):
    add_faulty(models, kind, decoder_threads=1)
    files = [tiff(0), jpeg_for_the_cpu()]
    with serving(models) as triton:
        for number in (signal.SIGSEGV, signal.SIGKILL, signal.SIGTERM, None):
            batch = triton.infer(files)
            for row, file in enumerate(files):
                assert_row(batch, row, file)
            workers = faulty.workers(triton.pid)
            assert len(workers) == triton.metric("decoders_alive") == (2 if kind else 1)
            for worker in workers if number else ():
                worker.send_signal(number)
                wait_for(lambda worker=worker: faulty.has_ended(worker))
        assert triton.metric("worker_restarts_total") == 3 * len(workers)


def slow_file(kind):
    """A file that goes to a CPU worker, and hangs it."""
    hang = faulty.order("cpu", "hang")
    return lossless("tiff-lzw", scene(90, 70), description=hang) if kind else jpeg(comment=hang)


def send_in_order(triton, pool, model, calls):
    """Start the calls so that they make one batch in this order. The last one fills the batch."""
    started = []
    for call in calls:
        pending = functools.partial(
            triton.metric, "nv_inference_pending_request_count", model=model
        )
        wait_for(lambda pending=pending: pending() == len(started))
        started.append(pool.submit(call))
    return started


def end_the_hang(triton, call):
    """Kill the workers until the slow image has failed."""
    assert not call.done()
    while not call.done():
        for worker in faulty.workers(triton.pid):
            psutil.wait_procs([worker], 1.5)
            faulty.kill(worker)


@KINDS
def test_a_slow_image_does_not_hold_up_the_other_requests_of_its_batch(models, kind):
    add_ensemble(models, instances=1, edits=[WAITS_FOR_THREE], **placed(kind))
    make_faulty(models, kind)
    files = [jpeg(seed=1), slow_file(kind), jpeg(seed=2)]
    with serving(models) as triton, ThreadPoolExecutor(3) as pool:
        calls = [pool.submit(triton.infer, [file], model="ensemble") for file in files]
        for index in (0, 2):
            assert_row(calls[index].result(), 0, files[index])
        end_the_hang(triton, calls[1])
        assert "decoder_crashed" in str(calls[1].exception())
        batch = triton.infer([jpeg(seed=3)] * 3, model="ensemble")
        assert_row(batch, 2, jpeg(seed=3))


@GPU_KINDS
def test_a_slow_image_does_not_hold_up_the_later_slices_of_its_batch(models, kind):
    waits = WAITS_FOR_THREE[0], WAITS_FOR_THREE[1].replace("size: 3", "size: 10")
    add_faulty(models, kind, [waits], width=640, height=640, gpu_memory_mb=32)
    requests = [[slow_file(kind)], [jpeg(seed=n) for n in range(7)], [jpeg(), tiff(0)]]
    with serving(models) as triton, ThreadPoolExecutor(3) as pool:
        sends = (functools.partial(triton.infer, files) for files in requests)
        slow, *others = send_in_order(triton, pool, "letterbox", sends)
        for call, files in zip(others, requests[1:], strict=True):
            for row, file in enumerate(files):
                assert_row(call.result(), row, file)
        end_the_hang(triton, slow)
        assert "decoder_crashed" in str(slow.exception())
        assert "has room for the outputs of 3 images" in triton.log


@KINDS
def test_a_bug_anywhere_in_execute_costs_its_batch_at_most(models, kind):
    add_faulty(models, kind)
    fatal = ["triton.model.RequestBatch", "pipeline.submission.Submission._render"]
    fatal.append("triton.model.build_response")
    harmless = ["triton.metrics.Metrics.count", "pipeline.engine.Engine.workers_alive"]
    with serving(models) as triton:
        for target in fatal:
            with pytest.raises(InferenceServerException) as caught:
                triton.infer([jpeg()], raise_in=f"triton_letterbox.{target}")
            assert caught.value.message() == "internal error: see the server's log"
        for target in harmless:
            assert_row(triton.infer([jpeg()], raise_in=f"triton_letterbox.{target}"), 0, jpeg())
        assert triton.log.count("RuntimeError: a bug") == len(fatal + harmless)
        assert triton.infer([jpeg()]).info[0]["decoder"] == ("cuda_jpeg" if kind else "cpu")
        assert triton.metric("fallbacks_total") == 0


@KINDS
def test_nothing_outlives_a_server_that_is_killed(models, kind):
    add_faulty(models, kind)
    with serving(models) as triton, ThreadPoolExecutor(1) as pool:
        triton.infer([tiff(0), jpeg_for_the_cpu()] * 4)
        call = pool.submit(triton.infer, [tiff(0, "any", "hang")])
        family = psutil.Process(triton.pid).children(recursive=True)
        assert len(family) > 1
        mapped = {Path(m.path) for process in family for m in process.memory_maps()}
        assert any(path.parent == Path("/dev/shm") for path in mapped)
        assert not psutil.wait_procs(family, 0.5)[0]
        os.kill(triton.pid, signal.SIGKILL)
        triton.reap()
        wait_for(lambda: all(map(faulty.has_ended, family)))
        assert call.exception()
        names = {Path("/dev/shm", path.name.removesuffix(" (deleted)")) for path in mapped}
        assert not [path for path in names if path.exists()]


@GPU_KINDS
@pytest.mark.parametrize("output_memory", ["auto", "host"])
def test_after_a_fatal_cuda_error_the_cpu_answers_and_the_model_says_so(
    models, kind, output_memory
):
    add_faulty(models, kind, **({"output_memory": output_memory} if kind == "real" else {}))
    files, ready = [jpeg(), tiff(0), half(jpeg())], models / "letterbox" / "1" / "ready.txt"
    with serving(models, EXPLICIT_LOADING, "--load-model=letterbox") as triton:
        for step in ("sound", "lose_the_gpu", "later", "reloaded"):
            if step == "reloaded":
                triton.unload("letterbox")
                wait_for(lambda: not triton.instances())
                triton.load("letterbox")
            is_lost = step in ("lose_the_gpu", "later")
            batch = triton.infer(files, on_error="mark", **{step: True})
            assert_row(batch, 0, files[0])
            assert_row(batch, 1, files[1])
            assert_failed_row(batch, 2, "truncated")
            assert batch.info[0]["decoder"] == ("cpu" if is_lost else "cuda_jpeg")
            assert triton.metric("degraded") == is_lost
            assert triton.metric("decoders_alive", decoder="nvimgcodec") == (not is_lost)
            assert ready.read_text() == "True"  # or a newer Triton would let no model call this one
            status, said = health(triton.address)
            assert (status, "has lost its GPU" in said) == (is_lost, is_lost)
        assert triton.log.count("degraded: the GPU is lost") == 1


@pytest.mark.gpu
def test_while_another_process_has_the_memory(models):
    add_model(models, device="cuda:0", dtype="uint8")
    files = [jpeg(3000, 2000, seed) for seed in range(4)] + [tiff(0)]

    def decoders():
        batch = triton.infer(files)
        for row, file in enumerate(files):
            assert_row(batch, row, file)
        return [info["decoder"] for info in batch.info]

    with serving(models) as triton:
        with emulation.all_gpu_memory_taken():
            assert decoders() == ["cpu"] * 5
        assert decoders()[:4] == ["cuda_jpeg"] * 4
        wait_for(lambda: decoders()[4] == "nvimgcodec")
        assert triton.metric("fallbacks_total", decoder="cuda_jpeg", reason="out_of_memory") == 4
        assert triton.metric("degraded") == 0


@GPU_KINDS
def test_outputs_that_exceed_the_budget_go_through_the_host_in_slices(models, kind):
    add_faulty(models, kind, width=640, height=640, gpu_memory_mb=48)
    files = [jpeg(seed=seed) for seed in range(13)]
    with serving(models) as triton:
        for count in (13, 2, 7):
            batch = triton.infer(files[-count:])
            for row, file in enumerate(files[-count:]):
                assert_row(batch, row, file)
            assert {info["decoder"] for info in batch.info} == {"cuda_jpeg"}
        assert "has room for the outputs of 6 images" in triton.log
        assert triton.metric("memory_bytes", kind="gpu") <= 48 << 20


def test_metrics(models, device):
    add_model(models, instances=2, device=device, **SMALL)
    files = [jpeg(), jpeg(seed=1), lossless("png", scene(50, 40)), b"x", half(jpeg())]
    files.append(png(scene(20, 10), 8, 2, interlaced=True))
    on_cpu = device == "cpu"
    first, second = ("cpu", "cpu") if on_cpu else ("cuda_jpeg", "cuda_png")
    with serving(models) as triton:
        assert triton.metric("outputs_on_gpu") == (0 if device == "cpu" else 2)
        for _ in range(4):
            triton.infer(files, on_error="mark")
        labels = {"model": "letterbox", "version": "1"}
        assert triton.metric("images_total", format="JPEG", decoder=first, **labels) == 8
        assert triton.metric("images_total", format="PNG") == 8
        assert triton.metric("images_total", format="PNG", decoder=second) == (8 if on_cpu else 4)
        assert triton.metric("images_total") == 16
        declined = {"decoder": "cuda_png", "format": "PNG", "cause": "interlaced"}
        assert triton.metric("declined_total", **declined) == (0 if on_cpu else 4)
        assert triton.metric("errors_total", code="unknown_format") == 4
        assert triton.metric("errors_total", code="truncated") == 4
        for stage in ("headers", first, "render"):
            assert triton.metric("stage_seconds_total", stage=stage) > 0
        assert triton.metric("memory_bytes", kind="host") > 0
        assert (triton.metric("memory_bytes", kind="gpu") > 0) == (device != "cpu")
        assert triton.metric("decoders_alive", decoder="cpu") == len(faulty.workers(triton.pid))


def test_reloading_in_place_keeps_the_server_and_the_series(models):
    add_model(models, instances=2, device="cpu", **SMALL)
    config = models / "letterbox" / "config.pbtxt"
    with serving(models, EXPLICIT_LOADING, "--load-model=letterbox") as triton:
        for old, new, count in (('"ultralytics"', '"Ultralytics"', 2), ("count: 2", "count: 1", 1)):
            triton.infer([jpeg()])
            config.write_text(config.read_text().replace(old, new))
            triton.load("letterbox")
            wait_for(lambda count=count: len(triton.instances()) == count)
            before = triton.metric("images_total")
            assert_row(triton.infer([jpeg()]), 0, jpeg())
            assert triton.metric("images_total") == before + 1
            assert triton.metric("decoders_alive") == count
        triton.unload("letterbox")
        wait_for(lambda: not triton.instances())
        assert triton.metric("decoders_alive") == 0


def test_the_model_serves_without_metrics(models):
    add_model(models, **SMALL)
    with serving(models, "--allow-metrics=false") as triton:
        assert_row(triton.infer([jpeg()]), 0, jpeg())
