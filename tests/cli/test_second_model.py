"""The commands with tiles and a second model, against the real server."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from letterbox_client import Client
from tests.cli.test_own_model import AWKWARD, COLOURS, users_folder  # noqa: F401
from tests.cli.test_run import lines
from tests.cli.test_serve import serve
from tests.support import onnx_models
from tests.support.served.detectors import add_detector, with_rectangle
from tests.support.served.harness import command, serving

MODELS = Path("models")
MEANS_PY = """
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        crops = (pb_utils.get_input_tensor_by_name(each, "crops").as_numpy() for each in requests)
        means = (pb_utils.Tensor("means", each.mean((2, 3))) for each in crops)
        return [pb_utils.InferenceResponse([each]) for each in means]
"""
MEANS_CONFIG = """
backend: "python"
max_batch_size: 4
input { name: "crops" data_type: TYPE_FP32 dims: [ 3, 16, 16 ] }
output { name: "means" data_type: TYPE_FP32 dims: [ 3 ] }
"""
STRETCHED = "--second-fit=stretch", "--second-mean=0", "--second-std=255"


def add_means():
    (MODELS / "means/1").mkdir(parents=True)
    (MODELS / "means/1/model.py").write_text(MEANS_PY)
    (MODELS / "means/config.pbtxt").write_text(MEANS_CONFIG)
    return "means"


def assert_crops_are_green(url, file=COLOURS[1]):
    with Client(url) as client:
        found = client.detect([file, b""])
    np.testing.assert_allclose(found.second[0]["means"], [[0, 1, 0]], atol=0.1)
    assert found.second[1]["means"].shape == (0, 3)
    return found


@pytest.mark.parametrize("second_is_a_file", [True, False])
@pytest.mark.parametrize("detector_is_a_file", [True, False])
def test_init_takes_a_file_or_a_model_for_each(tmp_path, detector_is_a_file, second_is_a_file):
    if detector_is_a_file:
        detector, file = onnx_models.yolo(Path("given/a.onnx")), COLOURS[1]
    else:
        add_detector(MODELS)
        detector, file = "finder", with_rectangle((640, 320), [160, 80, 480, 240], format="PNG")[0]
    path = Path("given/b/a.onnx")
    second = onnx_models.classifier(path, output="means") if second_is_a_file else add_means()
    Path("names.txt").write_text("rot\ngrün\nblau\n")
    options = "--detector", detector, "--second-model", second, "--second-labels=names.txt"
    done = command("init", MODELS, *options, *STRETCHED)
    assert done.returncode == 0 and f"Second model {str(second)!r}" in done.stderr
    shutil.rmtree("given", ignore_errors=True), Path("names.txt").unlink()
    with serving(MODELS.rename(tmp_path / "modèles")) as triton:
        found = assert_crops_are_green(triton.address.url("grpc"), file)
    assert list(found.second_labels[0]) == ["grün"]


def test_serve_adds_it_to_a_stored_repository():
    assert command("init", MODELS, "--detector", onnx_models.yolo(Path("a.onnx"))).returncode == 0
    onnx_models.classifier(Path(AWKWARD), output="means")
    with serve("--model-repository", MODELS, "--second-model", AWKWARD, *STRETCHED) as (*_, url):
        assert assert_crops_are_green(url).second_labels is None


def test_serve_takes_a_file_beside_a_repository_that_has_only_the_second_model():
    options = "--model-repository", MODELS, "--second-model", add_means(), *STRETCHED
    with serve(onnx_models.yolo(Path("a.onnx")), *options) as (*_, url):
        assert_crops_are_green(url)
    assert [each.name for each in MODELS.iterdir()] == ["means"]


def test_run_takes_two_files_and_tiles():
    onnx_models.yolo(Path("a.onnx"))
    onnx_models.yolo(Path("b.onnx"), "classify", external_data="b.data")
    tiles = "--tile-size=64", "--tile-overlap=0", "--tile-whole=no"
    options = "--model=a.onnx", "--second-model=b.onnx", "--second-classes=red,blue", *tiles
    done = command("run", "photos", "--out=found", *options)
    assert done.returncode == 0 and "Tiles    64 x 64 with an overlap of 0," in done.stderr
    labels = [line["second_labels"] for line in lines(Path("found"))]
    assert labels == [["red"] * 4, [""] * 4, ["blue"] * 4]
    assert "max_detections" not in done.stderr
    done = command("run", "photos", "--out=found", "--model=a.onnx", "--max-detections=2", *tiles)
    assert done.stderr.count("may have more than max_detections=2") == 1


def test_a_face_is_judged_by_the_format_that_the_file_gives():
    onnx_models.yolo(Path("a.onnx"), "pose", metadata=onnx_models.ultralytics_metadata("pose"))
    onnx_models.classifier(Path("b.onnx"), ("width", "height"))
    options = "plan", "--model=a.onnx", "--second-model=b.onnx", "--second-crop=face"
    assert "needs five key points" in command(*options).stderr
    metadata = onnx_models.ultralytics_metadata("pose", kpt_shape=[5, 3])
    onnx_models.yolo(Path("a.onnx"), "pose", metadata=metadata)
    assert command(*options).returncode == 0
    assert "always with the linear filter" in command(*options, "--second-filter=bicubic").stderr
