"""We use our own CUDA libraries, although other copies come first on `sys.path`."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from tests.decode.nvimgcodec.test_calls import pytestmark as needs_nvimgcodec
from tests.support import ROOT
from triton_letterbox.decode.nvimgcodec import abi
from triton_letterbox.deploy.doctor import gpu as gpu_checks
from triton_letterbox.gpu import cuda, libraries
from triton_letterbox.runtime.counters import Counters
from triton_letterbox.runtime.workers.worker import Worker

# It is a real library that does nothing when it is loaded, so copies of it can have any name.
LOADABLE = next(Path(psutil.__file__).parent.glob("*.so"))
NVIMGCODEC = abi.package_folder()
CODECS = "libnvjpeg.so.12", "libnvjpeg.so.13", "libnvjpeg2k.so.0", "libnvtiff.so.0"


def install(folder, name, version, *files, content=None):
    """Write a distribution as pip would, with its libraries under `nvidia`."""
    info = folder / f"{name.replace('-', '_')}-{version}.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    (info / "RECORD").write_text("".join(f"nvidia/{file},,\n" for file in files))
    for path in (folder / "nvidia" / file for file in files):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content or LOADABLE.read_bytes())


def mapped(pid=None):
    return {Path(region.path) for region in psutil.Process(pid).memory_maps()}


@pytest.fixture
def dali(tmp_path, monkeypatch):
    """A folder like DALI's in NVIDIA's image, whose libraries would fail if they were used."""
    folder = tmp_path / "dali"
    for major in (12, 13):
        own = "nvimgcodec/libnvimgcodec.so.0", "nvimgcodec/extensions/libnvjpeg_ext.so.0"
        install(folder, f"nvidia-nvimgcodec-cu{major}", "0.5.0.13", *own, content=b"junk")
        files = (f"codecs/{name}" for name in CODECS)
        install(folder, f"nvidia-nvjpeg2k-cu{major}", "0.8.1.40", *files, content=b"junk")
    (folder / "nvidia/__init__.py").touch()
    (folder / "nvidia/nvimgcodec/__init__.py").touch()
    monkeypatch.syspath_prepend(folder)
    monkeypatch.delitem(sys.modules, "nvidia", raising=False)
    monkeypatch.setenv("NVIMGCODEC_EXTENSIONS_PATH", f"{folder}/nvidia/nvimgcodec/extensions")
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{folder}/nvidia/codecs", prepend=os.pathsep)
    yield folder
    sys.modules.pop("nvidia", None)


@pytest.mark.parametrize(
    ("versions", "series", "expected"),
    [
        pytest.param([], "", None, id="none"),
        pytest.param(["0.5.0", "0.10.0"], "0.9.", None, id="only other series"),
        pytest.param(["0.5.0", "0.9.0", "0.10.0"], "0.9.", 1, id="the series"),
        pytest.param(["0.10.0", "0.9.0"], "", 0, id="the newest"),
        pytest.param(["0.9.0", "0.9.0"], "", 1, id="the last of equals"),
    ],
)
def test_which_copy_is_chosen(tmp_path, monkeypatch, versions, series, expected):
    folders = [tmp_path / str(index) for index in range(len(versions))]
    for folder, version in zip(folders, versions, strict=True):
        install(folder, "nvidia-toy-cu12", version, "toy/libtoy.so.0")
    monkeypatch.setattr(sys, "path", [*map(str, folders), *sys.path])
    found = libraries.find("toy", 12, series=series)
    assert (found and folders.index(found.folder)) == expected
    assert libraries.find("toy", 13) is None


@needs_nvimgcodec
def test_a_worker_loads_our_nvimgcodec_and_the_codecs_beside_it(dali, tmp_path, monkeypatch):
    ours = tmp_path / "ours"
    install(ours, "nvidia-nvimgcodec-cu13", "0.9.99", "nvimgcodec/libnvimgcodec.so.0")
    unused = shutil.ignore_patterns("*.cpython-*")
    shutil.copytree(NVIMGCODEC, ours / "nvidia/nvimgcodec", ignore=unused, dirs_exist_ok=True)
    install(ours, "nvidia-nvjpeg", "13.0.0", "cu13/lib/libnvjpeg.so.13")
    install(ours, "nvidia-nvjpeg2k-cu13", "0.8.0", "nvjpeg2k/lib/libnvjpeg2k.so.0")
    install(ours, "nvidia-nvtiff-cu13", "0.8.0", "nvtiff/lib/libnvtiff.so.0")
    monkeypatch.setattr(sys, "path", [*sys.path, str(ours)])
    worker = Worker("nvimgcodec", Counters(), f"{abi.__name__}:load", ())
    worker.start()
    try:
        loaded = mapped(worker._process.pid)
    finally:
        worker.stop()
    names = {path.name.partition(".")[0] for path in loaded if path.is_relative_to(ours)}
    assert names >= {"libnvimgcodec", "libtiff_ext", "libnvjpeg", "libnvjpeg2k", "libnvtiff"}
    assert not any(path.is_relative_to(dali) for path in loaded)


@pytest.mark.parametrize(
    ("major", "name"), [(12, "nvidia-cuda-nvrtc-cu12"), (13, "nvidia-cuda-nvrtc")]
)
def test_nvrtc_is_found_behind_another_nvidia_package(dali, tmp_path, monkeypatch, major, name):
    ours, files = tmp_path / "ours", [f"libnvrtc.so.{major}", f"libnvrtc-builtins.so.{major}.99"]
    other_build = f"libnvrtc.alt.so.{major}"
    install(ours, name, f"{major}.99.0", *(f"nvrtc/lib/{file}" for file in [*files, other_build]))
    monkeypatch.setattr(sys, "path", [*sys.path, str(ours)])
    driver = SimpleNamespace(get_build_version=lambda: 1000 * major + 60)
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(cuda=SimpleNamespace(driver=driver)))
    opened = []
    monkeypatch.setattr(cuda.ctypes, "CDLL", opened.append)
    cuda.load_cupy.__wrapped__()
    assert sorted(opened) == sorted(f"{ours}/nvidia/nvrtc/lib/{file}" for file in files)


def test_doctor_reports_the_nvimgcodec_that_is_used(dali, tmp_path, monkeypatch):
    ours = tmp_path / "ours"
    install(ours, "cupy-cuda13x", "13.6.0")
    monkeypatch.setattr(sys, "path", [str(dali), str(ours)])
    assert "nvImageCodec is 0.5.0.13, not 0.9" in list(gpu_checks._packages(13))[-1].fact
    install(ours, "nvidia-nvimgcodec-cu13", "0.9.0.20", "nvimgcodec/libnvimgcodec.so.0")
    os.utime(ours, (0, 0))  # Python keeps a folder's listing for as long as its time is the same.
    assert list(gpu_checks._packages(13))[-1] == ("ok", "nvImageCodec 0.9.0.20", "")


ON_THE_GPU = """
import os
from tests.decode.nvimgcodec.test_decoder import Engine, PATHS, Settings, decoders
from tests.gpu.test_libraries import mapped
from tests.support import jpeg, lossless, scene

engine = Engine(Settings(**PATHS["nvimgcodec"]), os.getpid())
files = [jpeg(), lossless("jp2", scene(641, 479)), lossless("tiff", scene(641, 479))]
print(*decoders(engine, files))
print(*(path for path in mapped() if path.name.startswith("libnvrtc.so")))
engine.close()
"""


@pytest.mark.gpu
def test_a_gpu_compiles_and_decodes_behind_dalis_folder(dali, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(dali), prepend=os.pathsep)
    monkeypatch.setenv("CUPY_CACHE_DIR", str(tmp_path / "kernels"))
    command = [sys.executable, "-c", ON_THE_GPU]
    used, nvrtc = subprocess.check_output(command, cwd=ROOT, text=True).splitlines()
    assert used.split() == ["nvimgcodec"] * 3
    assert "/site-packages/nvidia/" in nvrtc and " " not in nvrtc
