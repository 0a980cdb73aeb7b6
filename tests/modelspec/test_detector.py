"""How `init` and `detect` call a detector in the repository, given its config and metadata."""

import sys

import pytest
from onnx import helper

from tests.support import onnx_models
from tests.support.onnx_models import ultralytics_metadata
from triton_letterbox.core.settings import DetectSettings
from triton_letterbox.deploy import hazards
from triton_letterbox.modelspec import declared, detector, pbtxt, repository, stored, templates
from triton_letterbox.modelspec.flags import ServerFlags

ONNX, CPU = 'backend: "onnxruntime" ', "instance_group { kind: KIND_CPU } "


def tensors(first=""):
    return (
        f'input {{ name: "images" data_type: TYPE_FP32 dims: [ {first} 3, -1, -1 ] }} '
        f'output {{ name: "output0" data_type: TYPE_FP32 dims: [ {first} 300, 6 ] }} '
    )


BATCHED = tensors() + "max_batch_size: 8 "
MERGED = BATCHED + "dynamic_batching { } "


def add(models, text=ONNX, **export):
    (models / "yolo/1").mkdir(parents=True, exist_ok=True)
    if export:
        value = pbtxt.quoted(str(ultralytics_metadata(**export)))
        text += f'parameters {{ key: "metadata" value {{ string_value: {value} }} }}'
    (models / "yolo/config.pbtxt").write_text(text)
    return models / "yolo"


def calls(folder, *flags, **settings):
    found = declared.read(folder, ServerFlags(flags))
    spec = detector.check(found, DetectSettings(detector="yolo", **settings))
    return spec.batch, spec.sizes


def init(models, **chosen):
    written = repository.write_detect(models, {"detector": "yolo", **chosen})
    return pbtxt.parameters(pbtxt.read(written))


@pytest.mark.parametrize(
    ("text", "export", "wanted"),
    [
        (ONNX, {"nms": False}, (4, ())),
        (ONNX, {"nms": True}, (1, (4,))),
        (ONNX, {"nms": True, "batch": 2}, (2, (4,))),
        (ONNX, {"nms": True, "batch": 8}, (4, ())),
        (ONNX + "max_batch_size: 16 ", {"nms": True, "batch": 8}, (8, (16,))),
        (ONNX, {"nms": True, "dynamic": False}, (1, ())),
        (ONNX, {"dynamic": False, "batch": 8}, (8, (8,))),
        ('backend: "tensorrt"', {"nms": True, "batch": 8}, (8, ())),
        ('backend: "tensorrt" ' + BATCHED, {"nms": True, "batch": 2}, (2, (8,))),
        (ONNX + BATCHED, {"nms": True, "batch": 2}, (2, ())),
        (ONNX + MERGED, {"nms": True, "batch": 2}, (2, (8,))),
        (ONNX + tensors("-1,"), {"nms": True, "batch": 2}, (2, ())),
        (ONNX + tensors("6,"), {}, (6, (6,))),
        (ONNX, {}, (None, ())),
    ],
)
def test_the_real_images_in_a_call_and_its_padding(models, text, export, wanted):
    assert calls(add(models, text, **export)) == wanted


def test_the_servers_default_batch_size_counts(models):
    flag = "--backend-config=onnxruntime,default-max-batch-size=16"
    assert calls(add(models, nms=True), flag) == (1, (16,))


def test_no_setting_removes_the_guard(models):
    folder = add(models, nms=True)
    assert calls(folder, detector_batch_size=4, detector_batch_sizes="1,2") == (1, (4,))


def test_the_setting_gives_the_sizes_if_the_detector_takes_them(models):
    assert calls(add(models, MERGED), detector_batch_sizes="4,1") == (4, (1, 4))
    with pytest.raises(ValueError, match="takes at most 8 in a batch"):
        calls(add(models, MERGED), detector_batch_sizes=16)
    with pytest.raises(ValueError, match="takes exactly 6 in a batch"):
        calls(add(models, tensors("6,")), detector_batch_sizes=4)


@pytest.mark.parametrize("name", ["model.onnx", "model.onnx/model.onnx"])
def test_the_onnx_file_stands_in_for_a_missing_config(models, name):
    onnx_models.yolo(models / "yolo/1" / name, "pose", nms=True, batch=2)
    assert calls(models / "yolo") == (2, (4,))
    assert init(models)["keypoint_shape"] == "2,3"


def test_an_onnx_file_that_cannot_be_checked_for_nms_is_warned_of(models, monkeypatch, caplog):
    onnx_models.yolo(models / "yolo/1/model.onnx", nms=True)
    monkeypatch.setitem(sys.modules, "onnx", None)
    assert calls(add(models, nms=True)) == (1, (4,)) and not caplog.text
    calls(add(models))
    assert "without the package onnx" in caplog.text


@pytest.mark.parametrize("batch", [1, 8])
def test_init_warns_of_dynamic_quantisation_in_batches(models, caplog, batch):
    graph = onnx_models.Graph()
    graph.nodes.append(helper.make_node("DynamicQuantizeLinear", [graph.means], ["a", "b", "c"]))
    graph.output("output0", "a", [3])
    graph.save(add(models, f"{ONNX} max_batch_size: {batch}") / "1/model.onnx")
    init(models)
    assert ("is quantised dynamically" in caplog.text) == (batch > 1)


def test_init_warns_of_labels_for_another_number_of_classes(models, tmp_path, caplog):
    add(models, nms=False)
    (tmp_path / "names.txt").write_text("background\nx\ny\nz\n")
    init(models, labels=str(tmp_path / "names.txt"))
    assert "'yolo' has 3 classes, but the labels are for 4" in caplog.text


@pytest.mark.parametrize(
    ("text", "chosen", "sizes"),
    [
        (ONNX + MERGED, {}, "8"),
        (ONNX + tensors("-1,"), {}, "32"),
        (ONNX + BATCHED, {"detector_batch_size": 2}, "2"),
        (ONNX + MERGED, {"detector_batch_sizes": "none"}, "none"),
        (ONNX + MERGED, {"device": "cpu"}, None),
        (ONNX + MERGED + CPU, {}, None),
        (ONNX + tensors("1,"), {}, None),
        (ONNX, {}, None),
        ('backend: "tensorrt" ' + MERGED, {}, None),
    ],
)
def test_init_pads_for_the_onnx_backend_on_a_gpu(models, text, chosen, sizes):
    add(models, text)
    assert init(models, **chosen).get("detector_batch_sizes") == sizes


def test_init_takes_the_task_and_the_canvas_from_the_metadata(models):
    add(models, task="pose", size=(96, 64))
    wanted = {
        "detector_format": "yolo_pose",
        "width": "96",
        "height": "64",
        "keypoint_shape": "2,3",
    }
    assert wanted.items() <= init(models).items()
    assert init(models) == init(models)


def test_damaged_metadata_is_refused(models):
    config = add(models, nms=True) / "config.pbtxt"
    config.write_text(config.read_text().replace("False}", "False"))
    with pytest.raises(ValueError, match="'metadata' is not a Python dict"):
        init(models)


def test_a_repository_of_the_first_release_stays_as_it_is(models):
    add(models)
    config = repository.write_detect(models, {"detector": "yolo", "device": "cpu"}) / "config.pbtxt"
    first = min(templates.as_earlier_releases_wrote(config.read_text()), key=len)
    config.write_text(first.replace("KIND_CPU", "KIND_AUTO"))
    add(models, size=(96, 64), nms=True)
    assert init(models)["width"] == "640"


def test_an_ensemble_is_refused_where_it_would_lose_images(models):
    add(models, ONNX + BATCHED, nms=True, batch=2)
    assert pbtxt.read(repository.write_ensemble(models, {"detector": "yolo"})).max_batch_size == 2
    add(models, ONNX + MERGED, nms=True, batch=2)
    with pytest.raises(ValueError, match=r"batches of 8: leave out --ensemble"):
        repository.write_ensemble(models, {"detector": "yolo"})
    ((name, finding),) = hazards.find(stored.models([models]), None)
    assert name == "ensemble" and "nms=True and batch=2" in finding.fact
