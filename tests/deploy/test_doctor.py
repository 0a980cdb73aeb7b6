"""`doctor` finds each trap, and gives its fix."""

import os
import re
import shutil
from types import SimpleNamespace

import pytest

from tests.support import HAS_GPU, ROOT, faulty
from tests.support.served.detectors import add_detect, add_detector
from tests.support.served.harness import add_model, command, serving, wait_for
from triton_letterbox.deploy import install
from triton_letterbox.deploy.doctor import gpu, packages, shared_memory
from triton_letterbox.deploy.doctor import models as model_checks
from triton_letterbox.gpu import cuda
from triton_letterbox.modelspec import repository
from triton_letterbox.triton import allocator

WARM_UP = """model_warmup { name: "w" batch_size: 1
  inputs { key: "image_bytes" value { data_type: TYPE_UINT8 dims: 9 zero_data: true } } }"""
BATCHING = "dynamic_batching { }"


def troubles(findings):
    return "\n".join(" | ".join(finding) for finding in findings if finding.level != "ok")


@pytest.mark.alone  # `doctor` inspects every Triton on the machine
def test_a_sound_machine_and_the_shipped_models():
    done = command("doctor", "--model-repository", ROOT / "model_repository")
    assert done.returncode == 0, done.stdout
    assert "ok    letterbox: its configuration is sound" in done.stdout
    decoders = re.findall("the right pixels, from (.*)", done.stdout)
    assert decoders == (["cuda_jpeg", "cpu", *["nvimgcodec"] * 2] if HAS_GPU else ["cpu"] * 4)


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        ((" allow_ragged_batch: true }", " }"), r"warn .* \| add `allow_ragged_batch: true`"),
        ((BATCHING, ""), r"warn .* not batched \| add `dynamic_batching"),
        ((BATCHING, f"{BATCHING} {WARM_UP}"), r"FAIL .* \| remove model_warmup"),
        ((BATCHING, "model_transaction_policy { decoupled: true }"), "FAIL .* cannot be decoupled"),
        ((BATCHING, 'input { name: "b" data_type: TYPE_STRING dims: 1 }'), "exactly one input"),
        (("kind: KIND_AUTO", "kind: KIND_GPU gpus: 99"), r"FAIL .* \| use KIND_AUTO"),
        (("3, 640, 640", "3, 320, 320"), r"FAIL .* it is TYPE_FP32 \[3, 640, 640\]"),
        (('key: "preset"', 'key: "prest"'), "FAIL .* unknown setting 'prest'"),
        (("max_batch_size: 32", "max_batch_size: 3 2"), r"FAIL \| cannot read .* 3:1"),
    ],
)
def test_traps_in_a_configuration(models, edit, expected):
    add_model(models, edits=[edit], instances=2)
    assert re.search(expected, troubles(model_checks.check(models)))


def test_a_path_with_a_space(tmp_path):
    add_model(tmp_path / "my models", instances=2)
    assert "at which Triton 24.10 hangs" in troubles(model_checks.check(tmp_path / "my models"))


def test_traps_in_settings(models, monkeypatch):
    monkeypatch.setattr(cuda, "gpu_count", lambda: 1)
    add_model(models, decoder_threads=128, output_memory="gpu")
    found = troubles(model_checks.check(models, pool_is_off=False))
    assert "set `count: 2`" in found and "decoder_threads is cut" in found
    assert re.search("FAIL .* wrong pixels .*--pinned-memory-pool-byte-size=0", found)
    assert "wrong pixels" not in troubles(model_checks.check(models, pool_is_off=True))


def test_a_python_detector_that_gets_host_tensors(models):
    add_detector(models)
    add_detect(models, edits=[("count: 1", "count: 2")])
    repository.write_ensemble(models, {"detector": "finder"})
    assert troubles(model_checks.check(models)) == ""
    config = models / "finder" / "config.pbtxt"
    config.write_text(config.read_text().replace('"no"', '"yes"'))
    assert troubles(model_checks.check(models)).count("FORCE_CPU_ONLY_INPUT_TENSORS") == 2


def section(pid):
    done = command("doctor")
    return done.returncode, re.search(rf"process {pid}\n((?: .*\n)*)", done.stdout)[1]


@pytest.mark.alone
def test_a_server_that_was_started_by_hand_and_lost_an_instance(models, monkeypatch):
    add_model(models, instances=2)
    with serving(models) as triton:
        assert "Fix" not in section(triton.pid)[1]
    monkeypatch.setattr(allocator, "ENVIRONMENT", {})
    monkeypatch.setenv("NVIDIA_TRITON_SERVER_VERSION", "25.07")
    with serving(models, "--exit-timeout-secs=0", safe=False) as triton:
        (victim := triton.instances()[0]).kill()
        wait_for(lambda: faulty.has_ended(victim))
        status, said = section(triton.pid)
    assert status == 1 and f"FAIL  the process {victim.pid} of a Python model has died" in said
    fixes = "--pinned-memory-pool-byte-size=0", "MALLOC_TOP_PAD_=", "--http-max-input-size="
    assert all(fix in said for fix in fixes)
    assert ("--cuda-memory-pool-byte-size=0:629145600" in said) == HAS_GPU


@pytest.mark.parametrize(
    ("versions", "release", "expected"),
    [
        ({"numpy": "2.1.0"}, None, r"FAIL \| Triton 24.10 silently corrupts .* 'numpy<2'"),
        ({"nvidia-pytriton": "0.5.7"}, None, "FAIL .* nvidia-pytriton==0.7.0"),
        ({"numpy": "2.1.0"}, "24.09", "FAIL .* 'numpy<2'"),
        ({"numpy": "2.1.0"}, "25.07", r"\Awarn .* started by hand .* first on its PATH\Z"),
    ],
)
def test_traps_in_the_servers_packages(monkeypatch, versions, release, expected):
    monkeypatch.setattr(
        packages, "version_of", ({"numpy": "1.26.4", "nvidia-pytriton": "0.7.0"} | versions).get
    )
    if release:
        monkeypatch.setattr(install, "installed_server", lambda: "/opt/tritonserver")
        monkeypatch.setenv("NVIDIA_TRITON_SERVER_VERSION", release)
        monkeypatch.setenv("PATH", os.defpath)
    assert re.search(expected, troubles(packages.server()))


def test_an_old_glibc_no_libpython_and_no_server(monkeypatch):
    monkeypatch.setattr(packages.platform, "libc_ver", lambda: ("glibc", "2.31"))
    assert "not x86_64 with glibc 2.31 | use the container" in troubles(packages.server())
    monkeypatch.setattr(install.sysconfig, "get_python_version", lambda: "3.99")
    assert "| install your system's package libpython3.99" in troubles(packages.server())
    monkeypatch.setattr(install.importlib.util, "find_spec", lambda _: None)
    monkeypatch.setattr(packages, "version_of", {"tritonserver": "2.73"}.get)
    assert re.search(
        r"the extra 'server'.*\n.* bindings, but no server", troubles(packages.server())
    )


@pytest.mark.parametrize(
    ("driver", "versions", "expected"),
    [
        ((13, (9, 0)), {}, r"CuPy is not installed \| pip install '.\[cu13\]'"),
        ((13, (7, 0)), {}, r"'.\[cu12\]'"),
        ((12, (9, 0)), {"cupy-cuda13x": "13.6.0"}, r"needs driver 580 .*'.\[cu12\]'"),
        ((13, (9, 0)), {"cupy-cuda12x": "13.6", "cupy-cuda13x": "13.6"}, "installed twice"),
        ((13, (9, 0)), {"cupy-cuda13x": "14.0.1", "numpy": "1.26.4"}, "'cupy-cuda13x<14'"),
        ((12, (9, 0)), {"cupy-cuda12x": "13.6", "nvidia-nvimgcodec-cu12": "0.6.0"}, "not 0.9"),
        ((11, (8, 0)), {}, "the driver is too old"),
    ],
)
def test_traps_in_the_gpus_packages(monkeypatch, driver, versions, expected):
    monkeypatch.setattr(gpu, "cuda", SimpleNamespace(gpu_count=lambda: 1))
    monkeypatch.setattr(gpu.gpu_check, "require_usable", lambda _: None)
    monkeypatch.setattr(gpu, "_driver", lambda: driver)
    monkeypatch.setattr(gpu, "version_of", versions.get)
    assert re.search(expected, troubles(gpu.check()))


def test_a_hidden_gpu_and_nvimgcodecs_variable(monkeypatch):
    monkeypatch.setattr(cuda, "gpu_count", lambda: 0)
    monkeypatch.setattr(gpu, "_has_a_device_file", lambda: True)
    monkeypatch.setenv("NVIMGCODEC_MAX_IMAGE_SIZE", "100000000")
    assert re.search(r"set max_pixels\nFAIL .*CUDA_VISIBLE_DEVICES", troubles(gpu.check()))


def test_dockers_small_shared_memory_and_a_crashed_servers_file(tmp_path, monkeypatch):
    monkeypatch.setattr(shared_memory, "FOLDER", tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=64 << 20))
    (tmp_path / "triton_python_backend_shm_region_2").touch()
    found = troubles(shared_memory.check())
    assert re.search(r"FAIL .* 64 MB free.*--shm-size.*\nwarn .*region_2 \| .*delete", found)
