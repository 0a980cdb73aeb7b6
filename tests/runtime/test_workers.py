"""A decoder that crashes, hangs or grows costs one image, and leaves nothing behind."""

import gc
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait

import psutil
import pytest

from tests.support import (
    ROOT,
    assert_failed_row,
    assert_row,
    emulation,
    faulty,
    jpeg,
    jpeg_for_the_cpu,
    lossless,
    scene,
)
from tests.support.served.harness import wait_for
from triton_letterbox import Letterbox
from triton_letterbox.decode.cpu import decoder as cpu
from triton_letterbox.decode.nvimgcodec import remote
from triton_letterbox.decode.scheduler import Scheduler
from triton_letterbox.runtime.workers import process, quarantine

SMALL = {"width": 96, "height": 64}
# Fault: its code, and a part of its message.
FAULTS = {
    "segfault": ("decoder_crashed", "SIGSEGV"),
    "abort": ("decoder_crashed", "SIGABRT"),
    "hang": ("timeout", "over 1.5 s"),
}


def tiff(seed, decoder="any", fault="none"):
    """A file that both nvimgcodec and cpu take."""
    return lossless("tiff", scene(90, 70, seed), description=faulty.order(decoder, fault))


@pytest.fixture(autouse=True)
def faulty_cpu(monkeypatch, caplog):
    monkeypatch.setattr(cpu, "SERVICE", faulty.CPU)
    monkeypatch.syspath_prepend(ROOT)
    caplog.set_level("INFO")


@pytest.fixture(params=emulation.EMULATED_AND_REAL)
def gpu(request, monkeypatch):
    monkeypatch.setattr(remote, "SERVICE", faulty.NVIMGCODEC[request.param])
    with emulation.gpu(request.param, shared=True):
        yield


def starts(caplog, decoder):
    return caplog.text.count(f"started a worker for {decoder}")


def check_one_bad_image(letterbox, caplog, decoder, fault):
    mates, (code, words) = [tiff(seed) for seed in range(6)], FAULTS[fault]
    bad = tiff(9, decoder, fault)

    def send(file):
        batch = letterbox([*mates[:4], file, *mates[4:]])
        assert_failed_row(batch, 4, code)
        assert words in batch.errors[4].message
        for row, mate in zip([0, 1, 2, 3, 5, 6], mates, strict=True):
            assert_row(batch, row, mate)

    for padding in (0, 0, 0, 1, 999):
        send(bad + bytes(padding))
    assert starts(caplog, decoder) == 3


@pytest.mark.parametrize("fault", FAULTS)
def test_a_cpu_fault_costs_one_image_and_two_workers_however_often_it_is_sent(caplog, fault):
    with Letterbox(device="cpu", decoder_threads=1, decode_timeout_s=1.5, **SMALL) as letterbox:
        check_one_bad_image(letterbox, caplog, "cpu", fault)


@pytest.mark.parametrize("fault", FAULTS)
def test_the_culprit_in_a_batch_of_nvimgcodec_is_found(gpu, caplog, fault):
    settings = {"device": "cuda", "decoders": "nvimgcodec", "decode_timeout_s": 1.5}
    with Letterbox(**settings, **SMALL) as letterbox:
        check_one_bad_image(letterbox, caplog, "nvimgcodec", fault)


def test_what_crashes_one_decoder_is_tried_on_the_next(gpu, caplog):
    files = [tiff(0), tiff(1, "nvimgcodec", "segfault"), jpeg(), tiff(2, "any", "abort")]
    with Letterbox(device="cuda", max_decoders_per_gpu=1, **SMALL) as letterbox:
        batch = letterbox(files)
    for row in range(3):
        assert_row(batch, row, files[row])
    assert_failed_row(batch, 3, "decoder_crashed")
    assert "the cpu worker ended with SIGABRT" in batch.errors[3].message


def test_many_copies_of_a_culprit_in_one_batch(caplog):
    with Letterbox(device="cpu", decoder_threads=2, **SMALL) as letterbox:
        batch = letterbox([tiff(0, "cpu", "segfault")] * 100)
    assert {error.code for error in batch.errors} == {"decoder_crashed"}
    assert starts(caplog, "cpu") <= 6


@pytest.mark.parametrize("decoders", ["cpu", "nvimgcodec"])
def test_a_worker_that_is_killed_from_outside_costs_no_image(gpu, decoders):
    files = [tiff(seed) for seed in range(8)]
    with (
        Letterbox(device="cuda", decoders=decoders, decoder_threads=1, **SMALL) as letterbox,
        ThreadPoolExecutor(1) as pool,
    ):
        for is_busy in (False, True):
            letterbox(files)
            (worker,) = faulty.workers()
            worker.suspend() if is_busy else worker.kill()
            call = pool.submit(letterbox, files)
            if is_busy:
                assert wait([call], 0.3).not_done
                worker.send_signal(signal.SIGKILL)
            for row, file in enumerate(files):
                assert_row(call.result(), row, file)


def test_one_timeout_is_not_held_against_a_file():
    with Letterbox(device="cpu", decode_timeout_s=1, **SMALL) as letterbox:
        letterbox([jpeg()])
        faulty.workers()[0].suspend()
        assert_failed_row(letterbox([jpeg()]), 0, "timeout")
        assert_row(letterbox([jpeg()]), 0, jpeg())


def test_a_culprit_is_forgotten_in_time(monkeypatch):
    known, file = quarantine.Quarantine(), memoryview(b"abc")
    known.add(file, "timeout", "slow", is_sure=True)
    assert known.find(file) == ("timeout", "slow")
    assert known.find(memoryview(b"abd")) is None
    now = quarantine.time.monotonic()
    monkeypatch.setattr(quarantine.time, "monotonic", lambda: now + 601)
    assert known.find(file) is None


@pytest.mark.parametrize(("megabytes", "fits"), [(100, False), (400, True)])
def test_a_worker_that_outgrows_its_estimate_gets_the_budget_and_no_more(caplog, megabytes, fits):
    files = [tiff(0, "cpu", "grow"), tiff(1)]
    with Letterbox(device="cpu", host_memory_mb=megabytes, **SMALL) as letterbox:
        for _ in range(3):
            batch = letterbox(files)
    assert caplog.text.count("outgrew") == (1 if fits else 2)
    assert_row(batch, 0, files[0]) if fits else assert_failed_row(batch, 0, "out_of_memory")
    assert_row(batch, 1, files[1])


def test_a_worker_that_cannot_start_is_not_tried_for_every_image(monkeypatch, caplog):
    monkeypatch.setattr(cpu, "SERVICE", "no_such_codec:Service")
    with Letterbox(device="cpu", decoder_threads=1, **SMALL) as letterbox:
        batch = letterbox([jpeg()] * 20)
    assert {error.code for error in batch.errors} == {"decoder_crashed"}
    assert "no_such_codec" in batch.errors[0].message
    assert caplog.text.count("does not start") == 1


def test_while_no_more_workers_can_start_those_that_run_serve(monkeypatch):
    with Letterbox(device="cpu", **SMALL) as letterbox:
        letterbox([jpeg()])
        monkeypatch.setattr(process, "_python", lambda: "/no/such/python")
        assert letterbox([jpeg()] * 32).errors == [None] * 32


def test_close_does_not_wait_for_a_hung_decode_that_ctrl_c_left(monkeypatch):
    def interrupt(*_):
        assert not psutil.wait_procs(faulty.workers(), 0.2)[0]
        raise KeyboardInterrupt

    with Letterbox(device="cpu", decode_timeout_s=1000, **SMALL) as letterbox:
        letterbox([jpeg()])
        monkeypatch.setattr(Scheduler, "_receive", interrupt)
        with pytest.raises(KeyboardInterrupt):
            letterbox([tiff(0, "cpu", "hang")])
    assert not faulty.workers()


def test_workers_start_on_first_need_and_end_with_their_letterbox(gpu):
    with Letterbox(device="cuda", **SMALL) as letterbox:
        letterbox([jpeg()])
        assert not faulty.workers()
        letterbox([tiff(0), jpeg_for_the_cpu()])
        assert len(faulty.workers()) == 2
    assert not faulty.workers()
    Letterbox(device="cpu")([jpeg()])
    gc.collect()
    wait_for(lambda: not faulty.workers())


def test_a_worker_outlives_the_thread_that_first_needed_it(gpu, caplog):
    with Letterbox(device="cuda", **SMALL) as letterbox:
        for _ in range(3):
            with ThreadPoolExecutor(1) as pool:
                assert pool.submit(letterbox, [tiff(0)]).result().errors == [None]
    assert starts(caplog, "nvimgcodec") == 1


def test_a_hung_worker_ends_with_a_program_that_is_killed(tmp_path):
    script = f"""
import sys
from triton_letterbox import Letterbox
from triton_letterbox.decode.cpu import decoder as cpu
cpu.SERVICE = {faulty.CPU!r}
letterbox = Letterbox(device="cpu")
for path in sys.argv[1:]:
    letterbox([open(path, "rb").read()])
    print(flush=True)
"""
    paths = tmp_path / "good", tmp_path / "hangs"
    for path, fault in zip(paths, ("none", "hang"), strict=True):
        path.write_bytes(tiff(0, "cpu", fault))
    command = [sys.executable, "-c", script, *paths]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE) as program:
        program.stdout.readline()
        (worker,) = faulty.workers(program.pid)
        assert not psutil.wait_procs([worker], 0.3)[0]
        os.kill(program.pid, signal.SIGKILL)
    wait_for(lambda: faulty.has_ended(worker))


def test_a_worker_imports_nothing_from_the_current_folder(tmp_path, monkeypatch):
    (tmp_path / "numpy.py").write_text("raise SystemExit(3)")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [path for path in sys.path if path])
    with Letterbox(device="cpu", **SMALL) as letterbox:
        assert_row(letterbox([jpeg()]), 0, jpeg())


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_during_a_call_can_close_and_leaves_the_parents_workers_alone():
    with Letterbox(device="cpu") as letterbox, ThreadPoolExecutor(1) as pool:
        letterbox([jpeg()])
        (worker,) = faulty.workers()
        worker.suspend()
        call = pool.submit(letterbox, [jpeg()])
        assert wait([call], 0.2).not_done
        child = multiprocessing.get_context("fork").Process(target=letterbox.close, daemon=True)
        child.start()
        child.join(20)
        worker.resume()
        assert_row(call.result(), 0, jpeg())
        assert (child.exitcode, faulty.workers()) == (0, [worker])


def test_a_file_is_never_lent_to_an_object_that_could_join_a_cycle():
    """Older Pythons crash if they collect a memoryview and a PickleBuffer of it together."""
    with Letterbox(device="cpu") as letterbox, ThreadPoolExecutor(1) as pool:
        file = lossless("bmp", scene(1400, 1100))  # too long for the shared file, so it waits
        letterbox([file])
        (worker,) = faulty.workers()
        worker.suspend()
        call = pool.submit(letterbox, [file])
        assert wait([call], 0.3).not_done
        buffers = [each for each in gc.get_objects() if type(each) is pickle.PickleBuffer]
        lenders = [type(lender) for lender in gc.get_referents(*buffers)]
        worker.resume()
        assert_row(call.result(), 0, file)
    assert memoryview not in lenders


def test_workers_do_without_a_shared_file(monkeypatch):
    monkeypatch.setattr(process, "SHARED_BYTES", -1)  # which the system refuses
    file = lossless("bmp", scene(400, 300))
    with Letterbox(device="cpu") as letterbox:
        assert_row(letterbox([file]), 0, file)
        assert not [each for each in faulty.workers()[0].memory_maps() if "memfd" in each.path]


def test_replacing_a_worker_leaves_no_descriptor_or_shared_file_behind():
    def held():
        gc.collect()
        maps = psutil.Process().memory_maps(grouped=False)
        return psutil.Process().num_fds(), sum("memfd:letterbox" in each.path for each in maps)

    with Letterbox(device="cpu", decoder_threads=1, **SMALL) as letterbox:
        letterbox([jpeg()])
        before = held()
        assert_failed_row(letterbox([tiff(0, "cpu", "segfault")]), 0, "decoder_crashed")
        assert_row(letterbox([jpeg()]), 0, jpeg())
        assert held() == before


def test_nvimgcodec_on_a_python_without_memfd_create(gpu, monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    with Letterbox(device="cuda", decoders="nvimgcodec", **SMALL) as letterbox:
        assert_row(letterbox([tiff(0)]), 0, tiff(0))
