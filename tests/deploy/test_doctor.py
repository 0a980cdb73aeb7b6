"""`doctor` finds each trap, and gives its fix."""

import os
import re
import shutil
from types import SimpleNamespace

import psutil
import pytest

from tests.release.stored import copy_repository
from tests.support import HAS_GPU, ROOT, faulty
from tests.support.served.detectors import add_detector
from tests.support.served.harness import EXPLICIT_LOADING, add_model, command, serving, wait_for
from triton_letterbox.deploy import install
from triton_letterbox.deploy.doctor import gpu, packages, running, shared_memory
from triton_letterbox.deploy.doctor import models as model_checks
from triton_letterbox.gpu import cuda
from triton_letterbox.modelspec import repository, templates
from triton_letterbox.modelspec.flags import ServerFlags
from triton_letterbox.triton import allocator
from triton_letterbox.triton.workarounds import SAFE_FLAG

WARM_UP = """model_warmup { name: "w" batch_size: 1
  inputs { key: "image_bytes" value { data_type: TYPE_UINT8 dims: 9 zero_data: true } } }"""
CACHE = "response_cache { enable: true }"
BACKEND = 'backend: "python"'


def troubles(findings):
    return "\n".join(" | ".join(finding) for finding in findings if finding.level != "ok")


def running_with(*flags, backends=None):
    return model_checks.RunningServer(ServerFlags(flags), backends or install.backend_directory())


@pytest.mark.alone  # `doctor` inspects every Triton on the machine
def test_a_sound_machine_and_the_shipped_models():
    done = command("doctor", "--model-repository", ROOT / "model_repository")
    assert done.returncode == 0, done.stdout
    assert "ok    letterbox: its configuration is sound" in done.stdout
    decoders = re.findall("the right pixels, from (.*)", done.stdout)
    on_a_gpu = ["cuda_jpeg", "cuda_jpeg", "cuda_png", "cpu", "nvimgcodec", "nvimgcodec"]
    assert decoders == (on_a_gpu if HAS_GPU else ["cpu"] * 6)


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        ((" allow_ragged_batch: true }", " }"), r"warn .* \| add `allow_ragged_batch: true`"),
        ((BACKEND, f"{BACKEND} {WARM_UP}"), r"FAIL .* \| remove model_warmup"),
        ((BACKEND, f"{BACKEND} {CACHE}"), r"\Awarn .* response cache .* \| remove response_cache"),
        ((BACKEND, "model_transaction_policy { decoupled: true }"), "FAIL .* cannot be decoupled"),
        ((BACKEND, 'input { name: "b" data_type: TYPE_STRING dims: 1 }'), "exactly one input"),
        (("count: 2 kind: KIND_AUTO", "kind: KIND_CPU"), r"warn .* idle \| set `count: 2`"),
        (
            ("{ default_queue_policy", "{ max_queue_delay_microseconds: 9 default_queue_policy"),
            r"warn .* idle \| remove max_queue_delay_microseconds",
        ),
        (("count: 2", "cuont: 2"), r"FAIL .* the unknown field 'cuont' at \d+:20"),
        (("kind: KIND_AUTO", "kind: KIND_GPU gpus: 99"), r"FAIL .* \| use KIND_AUTO"),
        (("3, 640, 640", "3, 320, 320"), r"FAIL .* it is TYPE_FP32 \[3, 640, 640\]"),
        (('key: "preset"', 'key: "prest"'), "FAIL .* unknown setting 'prest'"),
        (("max_batch_size: 32", "max_batch_size: 3 2"), r"FAIL \| cannot read .* 2:19"),
    ],
)
def test_traps_in_a_configuration(models, edit, expected):
    add_model(models, edits=[edit], instances=2)
    assert re.search(expected, troubles(model_checks.check(models)))


def test_the_first_releases_queue_has_no_limit(models):
    config = copy_repository("plain", models) / "letterbox" / "config.pbtxt"
    text, policy = config.read_text(), "default_queue_policy { max_queue_size: 256 }"
    assert templates.queue_size(32) == 256
    assert re.search(
        f"warn .* queue has no limit.* `{policy}`", troubles(model_checks.check(models))
    )
    config.write_text(text.replace("dynamic_batching { }", f"dynamic_batching {{ {policy} }}"))
    assert "queue" not in troubles(model_checks.check(models))
    config.write_text(text.replace("dynamic_batching { }", ""))
    assert re.search(r"not batched \| add `dynamic_batching", troubles(model_checks.check(models)))


def add_other(models, config, *files, name="other"):
    for file in files:
        (models / name / file).parent.mkdir(parents=True, exist_ok=True)
        (models / name / file).touch()
    if config is not None:
        (models / name / "config.pbtxt").write_text(config)


@pytest.mark.parametrize(
    ("config", "files", "expected"),
    [
        ('backend: "onnxruntime"', ["1/a"], "the backend 'onnxruntime'"),
        ('platform: "tensorrt_plan"', ["1/a"], "the backend 'tensorrt'"),
        ('default_model_filename: "model.pt"', ["1/model.pt"], "the backend 'pytorch'"),
        (None, ["1/model.onnx"], "the backend 'onnxruntime'"),
        ("max_batch_size: 1", ["1/model.xml"], "the backend 'openvino'"),
        (None, ["1/model.py"], None),
        ('backend: "own"', ["1/libtriton_own.so"], None),
        ('backend: "own"', ["1/a", "libtriton_own.so"], None),
        ('backend: "own"', ["1/libtriton_own.so", "2/a"], "the backend 'own'"),
        ('backend: "own" runtime: "x.so"', ["1/x.so"], None),
        ('backend: "dali"', ["1/a"], None),
        ('backend: "vllm"', ["1/a"], None),
        (None, ["1/best.onnx"], "cannot tell which backend"),
        (BACKEND, ["model.py"], "no folder of a version"),
        (BACKEND, ["1/model.py", "10/a", "9/model.py"], "no file '10/model.py'"),
    ],
)
def test_what_another_model_needs(models, tmp_path, monkeypatch, config, files, expected):
    installed = "python/libtriton_python.so", "dali/libtriton_dali.so", "vllm/model.py"
    add_other(tmp_path, None, *installed, name="backends")
    monkeypatch.setattr(install, "backend_directory", lambda: tmp_path / "backends")
    add_model(models)
    add_other(models, config, *files)
    failures = troubles(each for each in model_checks.check(models) if each.level == "FAIL")
    assert re.search(f"other: .*{expected}", failures) if expected else not failures


def test_a_running_server_is_judged_by_its_own_flags(models, monkeypatch):
    add_model(models, instances=2)
    add_other(models, 'backend: "absent"', "1/a")
    text = (models / "letterbox/config.pbtxt").read_text()
    (models / "letterbox/configs").mkdir()
    (models / "letterbox/configs/big.pbtxt").write_text(text.replace("size: 32", "size: 64", 1))
    (models / "letterbox/config.pbtxt").write_text("not read")
    flags = "--model-config-name", "big", "--cuda-memory-pool-byte-size=0:200000000"
    with serving(models, EXPLICIT_LOADING, "--load-model=letterbox", *flags) as triton:
        process = psutil.Process(triton.pid)
        monkeypatch.setattr(cuda, "gpu_count", lambda: 1)
        found = troubles(running.check(process, running.inspect(process)))
    assert "FAIL" not in found and "cannot read" not in found
    assert "other, if it is loaded: it needs the backend 'absent'" in found
    assert f"--cuda-memory-pool-byte-size=0:{4 * 64 * 3 * 640 * 640 * 4}" in found


def test_a_path_with_a_space(tmp_path):
    add_model(tmp_path / "my models", instances=2)
    assert "at which Triton 24.10 hangs" in troubles(model_checks.check(tmp_path / "my models"))


def test_traps_in_settings(models, monkeypatch):
    monkeypatch.setattr(cuda, "gpu_count", lambda: 1)
    add_model(models, decoder_threads=128, output_memory="gpu")
    found = troubles(model_checks.check(models, running_with()))
    assert "set `count: 2`" in found and "decoder_threads is cut" in found
    assert re.search("FAIL .* wrong pixels .*--pinned-memory-pool-byte-size=0", found)
    assert "wrong pixels" not in troubles(model_checks.check(models, running_with(SAFE_FLAG)))


def test_a_python_detector_that_gets_host_tensors(models):
    add_detector(models)
    repository.write_detect(models, {"detector": "finder"})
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


@pytest.mark.parametrize("prefix", ["triton_python_backend_shm_region_", "triton_letterbox_"])
def test_dockers_small_shared_memory_and_a_crashed_servers_file(tmp_path, monkeypatch, prefix):
    monkeypatch.setattr(shared_memory, "FOLDER", tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=64 << 20))
    (tmp_path / f"{prefix}2").touch()
    found = troubles(shared_memory.check())
    assert re.search(r"FAIL .* 64 MB free.*--shm-size.*\nwarn .*_2 \| .*delete", found)
