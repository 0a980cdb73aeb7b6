"""A second model's results are the same from `Detector`, `Client`, `run`, JSON and the tensors."""

import base64
import json
from dataclasses import fields

import numpy as np
import pytest
import urllib3
from PIL import Image

from letterbox_client import Client, Detections
from tests.cli.test_run import lines, write
from tests.support import onnx_models
from tests.support.served.harness import command, serving
from tests.triton.test_results import BLUE, FILES, YELLOW, comparable
from triton_letterbox import Detector
from triton_letterbox.modelspec import repository, templates
from triton_letterbox.networks.inference import describe

# YELLOW has a red and a green object, and the red one gets no crop.
NOTHING, BAD = FILES[2], FILES[1]
MEANS = np.array([200, 180, 0]) / 255
ODD = "猫 ../x"


def embedder(path):
    """Write a model with outputs of three types and ranks, whose names are also keys of ours."""
    graph = onnx_models.Graph((32, 32))
    graph.output("label", graph.means, [3], np.float16)
    graph.output("outputs", graph.node("ArgMin", graph.means, axis=1, keepdims=0), [], np.int64)
    graph.output(ODD, graph.linear([[1, 2], [3, 4]]), [2, 2], np.uint8)
    return graph.save(path)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """The server, the detector's file, and the settings of each model."""
    folder = tmp_path_factory.mktemp("second")
    detector = onnx_models.yolo(folder / "detector.onnx")
    common = {"device": "cpu", "second_classes": "green,blue"}
    plain = {"second_preset": "ultralytics", "second_fit": "stretch"}
    chosen = {
        "classify": {"second_model": str(onnx_models.yolo(folder / "c.onnx", "classify"))},
        "embed": {"second_model": str(embedder(folder / "e.onnx")), **plain},
    }
    for name, own in chosen.items():
        own |= common
        written = repository.write_onnx(folder / "models", describe(detector, own), name)
        text = templates.without_queue_limit((written / "config.pbtxt").read_text())
        text = text.replace(f"count: {templates.ONNX_INSTANCES}", "count: 1")
        (written / "config.pbtxt").write_text(text)
    with serving(folder / "models") as triton:
        yield triton, detector, chosen


@pytest.mark.parametrize("model", ["classify", "embed"])
def test_the_client_returns_what_the_detector_does(served, scheme, model):
    triton, path, chosen = served
    with (
        Detector(path, **chosen[model]) as detector,
        Client(triton.address.url(scheme), model=model) as client,
    ):
        pairs = [(client.detect(files), detector(files)) for files in (FILES, [BAD], [NOTHING])]
        pairs += [(found, detector(files)) for files, found in client.detect_stream(FILES, 3)]
    for found, expected in pairs:
        for name in (each.name for each in fields(Detections)):
            assert comparable(getattr(found, name)) == comparable(getattr(expected, name)), name
    assert [each.tolist() for each in pairs[0][0].has_second] == [[False, True], [], [], [True]]


def test_the_tensors_are_as_long_as_the_largest_count(served, scheme):
    files = [BLUE, BAD, YELLOW]
    result = served[0].call(files, scheme, "embed", on_error="mark")
    has_second, means = result.as_numpy("has_second"), result.as_numpy("second.label")
    assert has_second.tolist() == [[True, False], [False, False], [False, True]]
    assert (means.dtype, means.shape, means[~has_second].any()) == (np.float16, (3, 2, 3), False)
    np.testing.assert_allclose(means[2, 1], MEANS, atol=1e-3)
    assert result.as_numpy("second.outputs").tolist() == [[0, 0], [0, 0], [0, 2]]
    labels = served[0].call(files, scheme, "classify", on_error="mark").as_numpy("second_labels")
    assert labels.tolist() == [[b"blue", b""], [b"", b""], [b"", b"red"]]


def test_a_request_without_detections_has_tensors_of_no_rows(served, scheme):
    result = served[0].call([NOTHING, BAD], scheme, "embed", on_error="mark")
    shapes = [result.as_numpy(name).shape for name in ("has_second", f"second.{ODD}")]
    assert shapes == [(2, 0), (2, 0, 2, 2)]


@pytest.mark.parametrize("name", ["has_second", "second_labels", "second_scores", "second.output0"])
def test_a_client_may_ask_for_one_output(served, name):
    every, one = (served[0].call([YELLOW], model="classify", outputs=n) for n in ((), [name]))
    assert [each.name for each in one.get_response().outputs] == [name]
    np.testing.assert_array_equal(one.as_numpy(name), every.as_numpy(name))


def second_in_json(triton, model, file):
    with urllib3.connection_from_url(triton.address.url("http")) as http:
        body = {"image": base64.b64encode(file).decode()}
        answer = http.request("POST", f"/v2/models/{model}_json/generate", json=body).json()
    return [each["second"] for each in json.loads(answer["result"])["detections"]]


def test_json_has_a_classifiers_best_class(served):
    without, second = second_in_json(served[0], "classify", YELLOW)
    assert (without, second["label"]) == (None, "red")
    assert second["score"] == round(max(second["outputs"]["output0"]), 4)
    assert second_in_json(served[0], "classify", NOTHING) == []


def test_json_keeps_a_models_outputs_apart_from_our_keys(served):
    outputs = {"label": pytest.approx(MEANS, abs=1e-3), "outputs": 2, ODD: [[1, 2], [3, 4]]}
    assert second_in_json(served[0], "embed", YELLOW) == [None, {"outputs": outputs}]
    assert second_in_json(served[0], "embed", NOTHING) == []


def run(triton, model, folder):
    """Return the lines of a picture with detections, and of one without."""
    write(folder, {"a.png": YELLOW, "b.png": NOTHING, "c.png": BAD})
    url = triton.address.url("grpc")
    done = command("run", ".", "--out=out", "--model", model, "--url", url, cwd=folder)
    assert done.returncode == 1, done.stderr
    good, empty, bad = lines(folder / "out")
    assert [*good] == [*empty] == [*bad] and bad["second"] is None
    return good, empty


def test_run_saves_each_output_as_a_file(served, tmp_path):
    good, empty = run(served[0], "embed", tmp_path)
    assert good["has_second"] == [False, True] and "second_labels" not in good
    means = np.load(tmp_path / "out" / good["second"]["label"])
    np.testing.assert_allclose(means, [[0, 0, 0], MEANS], atol=1e-3)
    assert np.load(tmp_path / "out" / empty["second"][ODD]).shape == (0, 2, 2)
    assert len(list(tmp_path.glob("out/tensors/*.npy"))) == 6


def test_run_writes_and_draws_a_classifiers_best_class(served, tmp_path):
    good, empty = run(served[0], "classify", tmp_path)
    assert (good["second_labels"], empty["second_labels"]) == (["", "red"], [])
    assert good["second_scores"][0] == 0 < good["second_scores"][1]
    # Both boxes start in the same row, and only what is drawn has much blue.
    painted = np.asarray(Image.open(tmp_path / "out" / good["preview"]))[..., 2] > 60
    without, with_it = (painted[:, int(box[0]) + 3].argmax() for box in good["boxes"])
    assert with_it < without - 8
