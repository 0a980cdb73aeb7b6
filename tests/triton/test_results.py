"""Every kind of result is the same from `Detector`, `Client`, `run` and JSON."""

import base64
import json
from dataclasses import fields

import numpy as np
import pytest
import urllib3
from PIL import Image

from letterbox_client import Client, Detections
from tests.release.stored import copy_repository
from tests.support import encode, onnx_models
from tests.support.served.detectors import with_rectangle
from tests.support.served.harness import command, serving
from triton_letterbox import Detector
from triton_letterbox.core.masks import Masks
from triton_letterbox.modelspec import overlay, repository, templates
from triton_letterbox.networks.inference import describe

TASKS = ("segment", "pose", "obb", "classify", "raw")
# The tiny networks find an object for each channel that is bright.
YELLOW = encode(np.full((256, 256, 3), (200, 180, 0), np.uint8), "PNG")
BLUE = encode(np.full((100, 90, 3), (0, 0, 250), np.uint8), "PNG")
FILES = [YELLOW, b"not an image", encode(np.zeros((70, 70, 3), np.uint8), "PNG"), BLUE]


def settings_of(task):
    return {"device": "cpu"} | ({"detector_format": "raw"} if task == "raw" else {})


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("results")
    for task in TASKS:
        path = onnx_models.yolo(folder / f"{task}.onnx", "segment" if task == "raw" else task)
        described = describe(path, settings_of(task))
        config = repository.write_onnx(folder / "models", described, task) / "config.pbtxt"
        text = templates.without_queue_limit(config.read_text())
        config.write_text(text.replace(f"count: {templates.ONNX_INSTANCES}", "count: 1"))
    with serving(folder / "models") as triton:
        yield triton, folder


def comparable(value):
    if isinstance(value, list):
        return [*map(comparable, value)]
    if isinstance(value, dict):
        return {name: comparable(each) for name, each in value.items()}
    if isinstance(value, Masks):
        return value.shape, value.rle
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tolist()
    return str(value) if isinstance(value, Exception) else value


@pytest.mark.parametrize("task", TASKS)
def test_the_client_returns_what_the_detector_does(served, scheme, task):
    triton, folder = served
    with Detector(folder / f"{task}.onnx", **settings_of(task)) as detector:
        expected = detector(FILES)
    with Client(triton.address.url(scheme), model=task) as client:
        found = client.detect(FILES)
    for name in (each.name for each in fields(Detections)):
        assert comparable(getattr(found, name)) == comparable(getattr(expected, name)), name
    assert found.labels[0][:2] == ([] if task == "raw" else ["red", "green"])


def test_a_requests_further_results_are_as_long_as_its_largest_count(served):
    files = [YELLOW, FILES[2]]
    pose, segment = (served[0].call(files, model=task) for task in ("pose", "segment"))
    assert pose.as_numpy("labels").tolist() == [[b"red", b"green"], [b"", b""]]
    assert pose.as_numpy("keypoints").shape == (2, 2, onnx_models.KEYPOINTS, 3)
    assert not pose.as_numpy("keypoints")[1].any()
    assert (segment.as_numpy("masks") != b"").tolist() == [[True, True], [False, False]]


@pytest.mark.parametrize(
    ("task", "keys"),
    [
        ("segment", {"box", "mask"}),
        ("pose", {"box", "keypoints"}),
        ("obb", {"box", "oriented_box"}),
        ("classify", set()),
    ],
)
def test_json_has_each_formats_results(served, task, keys):
    url, path = served[0].address.url("http"), f"/v2/models/{task}_json/generate"
    with urllib3.connection_from_url(url) as http:  # an open connection would delay Triton's exit
        answer = http.request("POST", path, json={"image": base64.b64encode(YELLOW).decode()})
    best = json.loads(answer.json()["result"])["detections"][0]
    assert (best["label"], best.keys()) == ("red", {"label", "class", "score", *keys})


def run(served, task, tmp_path):
    """Return the line of the yellow picture."""
    (tmp_path / "a.png").write_bytes(YELLOW)
    (tmp_path / "b.png").write_bytes(b"not an image")
    url = served[0].address.url("grpc")
    done = command("run", ".", "--out=out", "--model", task, "--url", url, cwd=tmp_path)
    assert done.returncode == 1, done.stderr
    good, bad = map(json.loads, (tmp_path / "out/results.jsonl").read_text().splitlines())
    assert good.keys() == bad.keys()
    return good


def is_painted(tmp_path, line):
    """Only what is drawn has much blue."""
    return np.asarray(Image.open(tmp_path / "out" / line["preview"]))[..., 2] > 25


def test_run_writes_and_draws_masks(served, tmp_path):
    line = run(served, "segment", tmp_path)
    mask = Masks([line["masks"][0]["counts"]], *line["masks"][0]["size"])[0]
    assert mask.shape == (256, 256)
    assert (mask[110, 64], mask[230, 20]) == (True, False)
    painted = is_painted(tmp_path, line)
    assert (painted[110, 64], painted[230, 20]) == (True, False)


def test_run_writes_and_draws_key_points(served, tmp_path):
    line = run(served, "pose", tmp_path)
    assert line["keypoints"][0] == [[32, 64, 0.75], [96, 160, 0.75]]
    drawn = np.asarray(Image.open(tmp_path / "out" / line["preview"]))
    assert drawn[161:166, 97:102, 0].min() < 100  # the dot's black rim


def test_run_writes_and_draws_oriented_boxes(served, tmp_path):
    line = run(served, "obb", tmp_path)
    assert line["oriented_boxes"][0] == [64, 112, 64, 96, onnx_models.ANGLE]
    side = 64 + 112j + 32 * np.exp(1j * onnx_models.ANGLE)
    painted = is_painted(tmp_path, line)
    assert painted[round(side.imag), round(side.real)]
    assert not painted[round(line["boxes"][0][3]), round(line["boxes"][0][2])]


def test_run_writes_and_draws_a_classifiers_best(served, tmp_path):
    line = run(served, "classify", tmp_path)
    assert (line["labels"], line["boxes"]) == (["red", "green", "blue"], [])
    assert is_painted(tmp_path, line)[:40, 0].all()


def test_run_writes_raw_outputs_as_files(served, tmp_path):
    line = run(served, "raw", tmp_path)
    shapes = {name: np.load(tmp_path / "out" / p).shape for name, p in line["outputs"].items()}
    assert shapes == {"output0": (39, 84), "output1": (32, 16, 16)}
    assert (line["scale"], line["source_size"]) == ([0.25, 0.25], [256, 256])


def test_run_names_and_picks_the_classes_of_a_released_repository(models, tmp_path):
    (tmp_path / "names.txt").write_text("cat\ncow\ndog\n")
    (tmp_path / "a.jpg").write_bytes(with_rectangle((160, 120), [30, 20, 90, 100])[0])
    options = "--model=detect", "--model-repository", copy_repository("detector", models)
    names = "--labels=names.txt", "--classes=dog"
    done = command("run", "a.jpg", "--out=out", *options, *names, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert json.loads((tmp_path / "out/results.jsonl").read_text())["labels"] == ["dog"]


def test_the_option_labels_gives_a_released_repository_names(models, tmp_path):
    (tmp_path / "names.txt").write_text("cat\ncow\ndog\n")
    view, chosen = tmp_path / "view", {"labels": str(tmp_path / "names.txt")}
    overlay.write(copy_repository("detector", models), chosen, view)
    with serving(view) as triton, Client(triton.address.url("grpc")) as client:
        found = client.detect([with_rectangle((160, 120), [30, 20, 90, 100])[0]], classes="dog")
    assert found.labels == [["dog"]]
