"""`Letterbox`, `Detector` and their results in other processes, by a pickle or by a fork."""

import copy
import dataclasses
import json
import multiprocessing
import pickle
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest

from tests.support import encode, on_host, onnx_models, scenes
from triton_letterbox import Detector, ImageError, Letterbox
from triton_letterbox.core.masks import Masks
from triton_letterbox.networks.role import DETECTOR, SECOND

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")

FILES = [encode(scenes.with_objects(), "PNG"), b"not an image", encode(scenes.with_objects(1))]


@pytest.fixture(autouse=True)
def users_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx_models.finder(Path("model.onnx"), "segment")
    onnx_models.yolo(Path("second.onnx"), "classify")


def letterbox_on(device):
    return Letterbox(device=device, width=48, height=32, fill=7, decoder_threads=1)


def detector_on(device):
    settings = {"classes": "red,blue", "second_model": "second.onnx", "decoder_threads": 1}
    return Detector("model.onnx", device=device, **settings)


each_class = pytest.mark.parametrize("make", [letterbox_on, detector_on])


def plain(value):
    """Return a result as values that == compares."""
    if dataclasses.is_dataclass(value):
        value = vars(value)
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items()}
    if isinstance(value, list):
        return [*map(plain, value)]
    if isinstance(value, ImageError):
        return value.code, value.message
    if isinstance(value, Masks):
        return value.shape, value.rle
    return (value.dtype, on_host(value).tolist()) if hasattr(value, "dtype") else value


def in_a_fork(work):
    """Return what `work` returns in a forked child."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    child = context.Process(target=lambda: theirs.send(work()), daemon=True)
    child.start()
    theirs.close()
    result = ours.recv()
    child.join()
    assert child.exitcode == 0
    return result


@each_class
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_another_process_returns_the_same_results(make, method, device):
    context = multiprocessing.get_context(method)
    with make(device) as original, ProcessPoolExecutor(1, context) as pool:
        assert plain(pool.submit(original, FILES).result()) == plain(original(FILES))


@each_class
def test_a_copy_starts_on_first_use_and_has_a_life_of_its_own(make, device):
    with make(device) as original:
        expected = plain(original(FILES))
        workers = psutil.Process().children()
        first, unused = copy.deepcopy(original), copy.deepcopy(original)
        assert psutil.Process().children() == workers
    with first, ThreadPoolExecutor(3) as pool:
        assert [*map(plain, pool.map(first, [FILES] * 3))] == [expected] * 3
    unused.close()
    for closed in original, first, unused:
        with pytest.raises(RuntimeError, match="is closed"):
            closed(FILES)
    with pickle.loads(pickle.dumps(original)) as reopened:
        assert plain(reopened(FILES)) == expected


def test_a_detector_keeps_its_paths_and_what_it_read(monkeypatch):
    Path("names.txt").write_text("cat\ndog\nowl\n")
    with Detector("model.onnx", labels="names.txt", second_model="second.onnx") as detector:
        expected = detector(FILES)
    Path("names.txt").unlink()
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    with pickle.loads(pickle.dumps(detector)) as again:
        assert plain(again(FILES)) == plain(expected)
    assert sorted(expected.labels[0]) == ["cat", "dog", "owl"]


def test_a_letterbox_keeps_its_preprocessors_values():
    config = Path("preprocessor_config.json")
    values = {"image_processor_type": "ViTImageProcessor", "size": {"height": 24, "width": 16}}
    config.write_text(json.dumps(values))
    with Letterbox(preprocessor=config, device="cpu") as letterbox:
        config.unlink()
        with pickle.loads(pickle.dumps(letterbox)) as again:
            assert again(FILES).images.shape == (3, 3, 24, 16)
            assert plain(again(FILES)) == plain(letterbox(FILES))


def test_the_roles_of_the_networks_keep_their_identity():
    first, second = pickle.loads(pickle.dumps([DETECTOR, SECOND]))
    assert first is DETECTOR
    assert second is SECOND


@pytest.mark.parametrize("name", ["model.onnx", "weights.data", "second.onnx"])
def test_a_copy_refuses_a_file_that_has_changed(name):
    onnx_models.yolo(Path("model.onnx"), external_data="weights.data")
    path = Path(name)
    with detector_on("cpu") as detector:
        expected, content = plain(detector(FILES)), path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    with pickle.loads(pickle.dumps(detector)) as again:
        with pytest.raises(RuntimeError, match=f"{name}' has changed since this Detector was made"):
            again(FILES)
        path.unlink()
        with pytest.raises(RuntimeError, match=f"cannot read .*{name}.* at the same path"):
            again(FILES)
        path.write_bytes(content)
        assert plain(again(FILES)) == expected


def test_pictures_say_why_they_cannot_be_pickled():
    with letterbox_on("cpu") as letterbox, letterbox.decode(FILES) as pictures:
        with pytest.raises(TypeError, match="send the files, or a Batch"):
            pickle.dumps(pictures)
        warps = pictures.warps([np.eye(2, 3)[None]] * 3)
    assert plain(pickle.loads(pickle.dumps(warps))) == plain(warps)


@each_class
def test_a_fork_and_its_own_fork_work_on_the_cpu_and_leave_the_parent_alone(make):
    program = f"""
import os, sys
from tests.pipeline.test_pickling import FILES, plain, {make.__name__} as make
inherited = make("cpu")
expected = plain(inherited(FILES))
for generation in range(3):
    if generation < 2 and os.fork():
        assert os.wait()[1] == 0
        break
    assert plain(inherited(FILES)) == expected
print(generation, plain(inherited(FILES)) == expected)
if generation == 1:
    inherited.close()
"""
    # Each process ends as Python does, by freeing its objects, which multiprocessing's do not.
    root = Path(__file__).parents[2]
    command = [sys.executable, "-c", f"import sys; sys.path.append({str(root)!r})" + program]
    ended = subprocess.run(command, capture_output=True, text=True, check=True, timeout=200)
    assert ended.stdout.splitlines() == ["2 True", "1 True", "0 True"]


@pytest.fixture(params=["pretended", pytest.param("real", marks=pytest.mark.gpu)])
def on_a_gpu(request):
    """Make an object on a GPU, or one on the CPU that takes itself for that."""

    def on_a_gpu(make, device):
        if request.param == "real":
            return make(device)
        made = make("cpu")
        made._running.get().uses_gpu = True
        made._running._settings = dataclasses.replace(made._running._settings, device=device)
        return made

    return on_a_gpu


@each_class
def test_a_fork_that_is_to_use_a_gpu_is_told_to_spawn(make, on_a_gpu):
    def work():
        with inherited, pytest.raises(RuntimeError) as raised:
            inherited(FILES)
        return str(raised.value)

    with on_a_gpu(make, "cuda") as inherited:
        expected = plain(inherited(FILES))
        assert 'multiprocessing_context="spawn"' in in_a_fork(work)
        assert plain(inherited(FILES)) == expected


@each_class
def test_a_fork_under_device_auto_moves_to_the_cpu_with_a_warning(make, on_a_gpu, caplog):
    with on_a_gpu(make, "auto") as inherited, make("cpu") as on_the_cpu:
        inherited(FILES)
        result, log = in_a_fork(lambda: (inherited(FILES), caplog.text))
        assert plain(result) == plain(on_the_cpu(FILES))
    assert 'multiprocessing_context="spawn"' in log


def test_pictures_on_a_gpu_count_as_closed_in_a_fork(on_a_gpu):
    def work():
        with pytest.raises(RuntimeError, match="is closed"):
            pictures.render()

    with on_a_gpu(letterbox_on, "cuda") as letterbox, letterbox.decode(FILES) as pictures:
        in_a_fork(work)
        assert plain(pictures.render()) == plain(letterbox(FILES))
