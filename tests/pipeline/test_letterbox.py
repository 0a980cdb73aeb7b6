"""The Python interface."""

import multiprocessing
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support import HAS_GPU, PATHS, TOLERANCE, assert_row, jpeg, on_host
from triton_letterbox import Letterbox
from triton_letterbox.gpu import cuda


def test_the_result_is_on_the_device(letterbox, path):
    batch = letterbox([jpeg(1920, 1080)])
    assert type(batch.images).__module__.split(".")[0] == ("numpy" if path == "cpu" else "cupy")
    assert (batch.shift.dtype, batch.scale.dtype, batch.source_size.dtype) == ("f4", "f4", "i4")
    np.testing.assert_allclose(
        batch.boxes_to_source(0, [[0, 0, 320, 500]]), [[0, 0, 960, 1080]], 1e-6
    )


def test_no_images(letterbox):
    batch = letterbox([])
    assert (batch.images.shape, batch.shift.shape, batch.errors) == ((0, 3, 640, 640), (0, 2), [])


def test_any_kind_of_bytes(letterbox, path):
    file = jpeg()
    array = np.frombuffer(file, np.uint8)
    batch = letterbox(iter([bytearray(file), memoryview(file), array, array.repeat(2)[::2]]))
    for row in range(4):
        assert_row(batch, row, file, TOLERANCE[path])


@pytest.mark.parametrize("files", [b"bytes", ["photo.jpg"], [None], [np.zeros(9, np.int8)]])
def test_what_is_not_a_list_of_files(letterbox, files):
    with pytest.raises(TypeError, match="encoded file"):
        letterbox(files)


def test_threads_get_their_own_results_to_keep(path):
    files = [jpeg(200 + 150 * n, 700 - 50 * n, seed=n) for n in range(8)]
    calls = [files[n % 8 :] + files[: n % 3] for n in range(48)]
    with (
        Letterbox(**PATHS[path], width=160, height=160) as letterbox,
        ThreadPoolExecutor(6) as pool,
    ):
        expected = dict(zip(files, on_host(letterbox(files).images), strict=True))
        batches = list(pool.map(letterbox, calls))
    for call, batch in zip(calls, batches, strict=True):
        np.testing.assert_array_equal(on_host(batch.images), [expected[file] for file in call])


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_worker_can_use_its_parents_cpu_letterbox():
    with Letterbox(device="cpu", decoder_threads=1) as letterbox:
        letterbox([jpeg()])
        worker = multiprocessing.get_context("fork").Process(
            target=lambda: assert_row(letterbox([jpeg()]), 0, jpeg()), daemon=True
        )
        worker.start()
        worker.join(30)
    assert worker.exitcode == 0


def test_a_thread_may_go_on_after_the_main_one_has_returned(path):
    script = f"""
import sys, threading
from triton_letterbox import Letterbox
file, letterbox = sys.stdin.buffer.read(), Letterbox(width=8, height=8, **{PATHS[path]!r})
letterbox([file])
def later():
    threading.main_thread().join()
    print(set(letterbox([file] * 70).errors))
threading.Thread(target=later).start()
"""
    result = subprocess.run([sys.executable, "-c", script], input=jpeg(), capture_output=True)
    assert (result.stdout, result.stderr) == (b"{None}\n", b"")


def test_closed(device):
    letterbox = Letterbox(device=device)
    letterbox.close()
    letterbox.close()
    with pytest.raises(RuntimeError, match="closed"):
        letterbox([jpeg()])


def test_a_program_may_end_without_closing(path):
    script = f"""
import sys
from triton_letterbox import Letterbox
file = sys.stdin.buffer.read()
Letterbox(**{PATHS[path]!r})([file] * 3)
kept = Letterbox(**{PATHS[path]!r})
print(kept([file] * 3).errors)
"""
    result = subprocess.run([sys.executable, "-c", script], input=jpeg(), capture_output=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, b"[None, None, None]\n", b"")


def test_auto_takes_a_gpu_if_there_is_one():
    with Letterbox() as letterbox:
        assert isinstance(letterbox([jpeg()]).images, np.ndarray) != HAS_GPU


def test_a_gpu_without_cupy_is_not_passed_over_in_silence(monkeypatch, caplog):
    monkeypatch.setattr(cuda, "gpu_count", lambda: 1)
    monkeypatch.setattr(cuda, "load_cupy", cuda.load_cupy.__wrapped__)
    monkeypatch.setitem(sys.modules, "cupy", None)
    with Letterbox() as letterbox:
        assert_row(letterbox([jpeg()]), 0, jpeg())
    assert "a GPU is present, but the CPU is used" in caplog.text
    with pytest.raises(RuntimeError, match="cu12 or cu13"):
        Letterbox(device="cuda")


def test_the_client_imports_no_decoder_and_no_cuda():
    script = "import sys, letterbox_client; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "letterbox_client.client" in loaded
    assert not {"cv2", "PIL", "simplejpeg", "cupy", "nvidia", "triton_letterbox.gpu.cuda"} & set(
        loaded
    )
