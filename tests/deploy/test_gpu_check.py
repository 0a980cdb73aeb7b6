"""The tools around a server try the GPU in a child process, and keep no CUDA context."""

import ctypes
import os
import subprocess
import sys

import psutil
import pytest

from tests.support import ROOT
from triton_letterbox.core.errors import SetupError
from triton_letterbox.deploy import gpu_check, launch
from triton_letterbox.deploy.doctor import gpu as gpu_checks
from triton_letterbox.gpu import cuda

NO_GPU = "there is no GPU 0: this process sees 0"


@pytest.fixture
def unusable_gpu(monkeypatch):
    """This process counts one GPU and must not open it. Its children see none."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(cuda, "gpu_count", lambda: 1)
    monkeypatch.setattr(cuda, "Gpu", lambda _: pytest.fail("this process opened the GPU"))


@pytest.fixture
def fake_gpu(tmp_path, monkeypatch):
    """Give the child a statement to run in place of opening GPU `index`."""

    def install(statement):
        source = f"import os, pathlib, time\ndef Gpu(index):\n    {statement}\n"
        (tmp_path / "fake_gpu.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setattr(gpu_check, "_GPU_CLASS", "fake_gpu:Gpu")

    return install


def config_to_serve(folder, **chosen):
    return (launch.models_to_serve(None, chosen, folder) / "letterbox/config.pbtxt").read_text()


def test_auto_takes_the_cpu_if_the_child_cannot_open_the_gpu(unusable_gpu, tmp_path, caplog):
    assert "kind: KIND_CPU" in config_to_serve(tmp_path)
    assert caplog.messages == [f"a GPU is present, but the CPU is used: {NO_GPU}"]


def test_cuda_fails_with_the_childs_message(unusable_gpu, tmp_path):
    with pytest.raises(SetupError, match=r"\Athere is no GPU 3: this process sees 0\Z"):
        config_to_serve(tmp_path, device="cuda:3")


def test_doctor_reports_the_childs_message(unusable_gpu, monkeypatch):
    monkeypatch.setattr(gpu_checks, "_driver", lambda: (13, (9, 0)))
    monkeypatch.setattr(gpu_checks, "_packages", lambda _: [])
    *_, last = gpu_checks.check()
    assert (last.level, last.fact) == ("FAIL", NO_GPU)


def test_a_gpu_that_opens_is_used_and_the_child_is_gone(unusable_gpu, fake_gpu, tmp_path):
    note = tmp_path / "note"
    fake_gpu(f"pathlib.Path({str(note)!r}).write_text('%d %d' % (index, os.getpid()))")
    assert "kind: KIND_GPU gpus: [ 2 ]" in config_to_serve(tmp_path / "models", device="cuda:2")
    index, pid = map(int, note.read_text().split())
    assert index == 2 and pid != os.getpid() and not psutil.pid_exists(pid)


def test_the_child_imports_nothing_from_the_current_folder(unusable_gpu, tmp_path, monkeypatch):
    for name in "triton_letterbox", "numpy":
        (tmp_path / f"{name}.py").write_text("raise SystemExit(7)")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [folder for folder in sys.path if folder])
    with pytest.raises(SetupError, match=NO_GPU):
        gpu_check.require_usable(0)


def test_a_child_that_dies(fake_gpu):
    fake_gpu("os._exit(3)")
    with pytest.raises(SetupError, match="opens GPU 0 ended with exit status 3"):
        gpu_check.require_usable(0)


def test_a_child_that_hangs_is_ended(fake_gpu, monkeypatch):
    fake_gpu("time.sleep(600)")
    monkeypatch.setattr(gpu_check, "_TIMEOUT_S", 1)
    before = set(psutil.Process().children())
    with pytest.raises(SetupError, match="GPU 0 did not open in 1 s"):
        gpu_check.require_usable(0)
    assert set(psutil.Process().children()) <= before


def active_contexts():
    """The GPUs on which this process has an active primary context."""
    driver, active = ctypes.CDLL("libcuda.so.1"), []
    for index in range(cuda.gpu_count()):
        device, flags, is_active = ctypes.c_int(), ctypes.c_uint(), ctypes.c_int()
        assert driver.cuDeviceGet(ctypes.byref(device), index) == 0
        state = ctypes.byref(flags), ctypes.byref(is_active)
        assert driver.cuDevicePrimaryCtxGetState(device, *state) == 0
        active += [index] * bool(is_active.value)
    return active


LAUNCHER = """
import sys
from pathlib import Path
from tests.deploy.test_gpu_check import active_contexts, config_to_serve, cuda, gpu_checks
from triton_letterbox.deploy.server import safe_flags

folder = Path(sys.argv[1])
assert active_contexts() == [], "the imports made a context"
for device, kind in ("auto", "KIND_AUTO"), ("cuda", "KIND_GPU"):
    assert f"kind: {kind}" in config_to_serve(folder / device, device=device)
    safe_flags(folder / device)
    assert active_contexts() == [], f"device={device} left a context"
findings = list(gpu_checks.check())
assert all(finding.level != "FAIL" for finding in findings), findings
assert active_contexts() == [], "doctor left a context"
gpu = cuda.Gpu(0)
assert active_contexts() == [0], "the test cannot see a context"
"""


@pytest.mark.gpu
def test_choosing_the_models_leaves_no_cuda_context(tmp_path):
    """It needs a new process, because other tests have opened the GPU in this one."""
    command = [sys.executable, "-c", LAUNCHER, str(tmp_path)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
