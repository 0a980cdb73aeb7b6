"""Triton itself must not turn right pixels into wrong ones."""

import shutil
import site
import subprocess
import sys
import sysconfig
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support import HAS_GPU, ROOT, assert_row, jpeg
from tests.support.served.harness import add_model, serving
from triton_letterbox.triton.workarounds import pinned_pool_is_off

NUMPY_2 = Path(sys.prefix, "numpy2")  # `make test` puts it there

ECHO = """
backend: "python"
max_batch_size: 32
input { name: "tensor" data_type: TYPE_FP32 dims: [ 3, 640, 640 ] }
output { name: "seen" data_type: TYPE_FP32 dims: [ 3, 640, 640 ] }
instance_group { kind: KIND_CPU }
"""
ENSEMBLE = """
platform: "ensemble"
max_batch_size: 32
input { name: "image_bytes" data_type: TYPE_UINT8 dims: -1 }
output { name: "images" data_type: TYPE_FP32 dims: [ 3, 640, 640 ] }
output { name: "shift" data_type: TYPE_FP32 dims: 2 }
output { name: "scale" data_type: TYPE_FP32 dims: 2 }
output { name: "source_size" data_type: TYPE_INT32 dims: 2 }
ensemble_scheduling {
  step {
    model_name: "letterbox"
    model_version: -1
    input_map { key: "image_bytes" value: "image_bytes" }
    output_map { key: "images" value: "between" }
    output_map { key: "shift" value: "shift" }
    output_map { key: "scale" value: "scale" }
    output_map { key: "source_size" value: "source_size" }
  }
  step {
    model_name: "echo"
    model_version: -1
    input_map { key: "tensor" value: "between" }
    output_map { key: "seen" value: "images" }
  }
}
"""


def add_ensemble(models, instances=2, **settings):
    add_model(models, instances=instances, **settings)
    for name, config in {"echo": ECHO, "ensemble": ENSEMBLE}.items():
        (models / name / "1").mkdir(parents=True)
        (models / name / "config.pbtxt").write_text(config)
    shutil.copy(ROOT / "tests/support/served/slow_echo.py", models / "echo" / "1" / "model.py")


@pytest.mark.parametrize("safe", [True, False], ids=["flags of serve", "defaults of Triton"])
def test_every_pixel_of_200_concurrent_requests_through_an_ensemble(models, safe):
    add_ensemble(models)
    files = [jpeg(300 + n, 500 - n, seed=n) for n in range(200)]
    with serving(models, safe=safe) as triton, ThreadPoolExecutor(len(files)) as pool:
        batches = pool.map(lambda file: triton.infer([file], model="ensemble"), files)
        for file, batch in zip(files, batches, strict=True):
            assert_row(batch, 0, file)
        full = triton.infer(files[:32], model="ensemble")
        for row, file in enumerate(files[:32]):
            assert_row(full, row, file)
    assert f"with outputs in {'GPU' if HAS_GPU and safe else 'host'} memory" in triton.log
    advice = "start the server with --pinned-memory-pool-byte-size=0"
    assert (advice in triton.log) == (HAS_GPU and not safe)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("", False),
        ("--pinned-memory-pool-byte-size=0", True),
        ("--pinned-memory-pool-byte-size 0 --log-verbose=1", True),
        ("--pinned=0", True),
        ("--pinned-memory-pool-byte-size=1024", False),
        ("--pinned-memory-pool-byte-size=0 --pinned-memory-pool-byte-size=1024", False),
        ("--cuda-memory-pool-byte-size=0:2000000000", False),
    ],
)
def test_reading_the_servers_flags(arguments, expected):
    assert pinned_pool_is_off(["tritonserver", *arguments.split()]) is expected


@pytest.mark.skipif(not NUMPY_2.exists(), reason="needs the copy of numpy 2 from `make test`")
def test_the_model_refuses_numpy_2_on_a_backend_that_it_corrupts(tmp_path):
    venv.create(tmp_path, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": tmp_path}))
    ours = "".join(f"import site; site.addsitedir({p!r})\n" for p in site.getsitepackages())
    (packages / "numpy2.pth").write_text(f"{NUMPY_2}\n{ours}")
    (tmp_path / "a.jpg").write_bytes(jpeg())
    command = [tmp_path / "bin" / "python", "-m", "triton_letterbox", "scan", "a.jpg"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 2
    assert "silently corrupts tensors with numpy 2." in done.stderr
    assert "install 'numpy<2'" in done.stderr
