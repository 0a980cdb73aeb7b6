"""What is inferred about an ONNX file, and what is refused because it cannot be told."""

import json

import numpy as np
import pytest
from onnx import helper

from tests.support import onnx_models
from tests.support.onnx_models import NAMES, Graph, classifier, detr, ultralytics_metadata, yolo
from triton_letterbox import Detector
from triton_letterbox.core.errors import SetupError
from triton_letterbox.networks import preflight, trial_run
from triton_letterbox.networks.inference import describe

PLAIN = {"preset": "ultralytics", "detector_format": "classify"}
IMAGENET_MEAN = (123.675, 116.28, 103.53)
VIT = {"image_processor_type": "ViTImageProcessor", "size": 64}
TIMM = {"num_classes": 3, "pretrained_cfg": {"input_size": [3, 64, 64], "crop_pct": 0.95}}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def has(described, **wanted):
    assert {name: getattr(described.settings, name) for name in wanted} == wanted


def configs(folder, processor=VIT, **model):
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    (folder / "config.json").write_text(json.dumps({"id2label": NAMES} | model))


@pytest.mark.parametrize(
    ("task", "wanted"),
    [
        ("detect", {"detector_format": "yolo", "fit": "contain"}),
        ("segment", {"detector_format": "yolo_segment"}),
        ("pose", {"detector_format": "yolo_pose", "keypoint_shape": (2, 3)}),
        ("obb", {"detector_format": "yolo_obb"}),
        ("classify", {"detector_format": "classify", "fit": "stretch", "std": (255,) * 3}),
    ],
)
@pytest.mark.parametrize("dynamic", [True, False])
def test_each_task_of_ultralytics(path, task, wanted, dynamic):
    described = describe(yolo(path, task, (96, 64), batch=2, dynamic=dynamic), {})
    has(described, width=96, height=64, **wanted)
    assert described.names == NAMES
    assert (described.spec.batch, described.spec.sizes) == ((None, ()) if dynamic else (2, (2,)))
    preflight.require_runnable(described)


def test_the_report_warns_of_sideways_photographs_unless_exif_is_chosen(path):
    file = yolo(path)
    assert "--exif true" in describe(file, {"preset": "imagenet"}).report[-1]
    for value in "true", "false":
        report = "".join(describe(file, {"preset": "imagenet", "exif": value}).report)
        assert f"exif={value} (from your settings)" in report and "sideways" not in report


def test_the_report_gives_each_facts_source(path):
    assert describe(yolo(path, nms=True, batch=2), {"height": "32", "fill": 0}).report[1:] == [
        "  Format   yolo (from Ultralytics' metadata)",
        "  Canvas   64 x 32 (from Ultralytics' metadata and your settings)",
        "  Tensor   fp32, nchw (from its shapes)",
        "  Pixels   preset=ultralytics fill=0,0,0 (from Ultralytics' metadata and your settings)",
        "  Classes  3: 'red', 'green', 'blue' (from Ultralytics' metadata)",
        "  Batch    at most 2 in a call (from nms=True in Ultralytics' metadata)",
    ]


@pytest.mark.parametrize(("given", "batch"), [(None, 2), (1, 1), (32, 2)])
def test_no_setting_lifts_the_limit_of_an_nms_export(path, given, batch):
    assert (
        describe(yolo(path, nms=True, batch=2), {"detector_batch_size": given}).spec.batch == batch
    )


@pytest.mark.parametrize(("operators", "batch"), [(["NonMaxSuppression"] * 3, 3), (["Trilu"], 1)])
def test_an_nms_export_without_metadata_is_limited_by_its_graph(path, operators, batch):
    graph = Graph()
    graph.nodes += [helper.make_node(each, [], []) for each in operators]
    graph.output("output0", graph.linear(np.zeros((300, 6))), [300, 6])
    assert describe(graph.save(path), PLAIN | {"detector_format": "yolo"}).spec.batch == batch


def test_a_dynamically_quantised_model_gives_each_image_its_own_result(path):
    graph = Graph()
    parts = ["levels", "step", "zero"]
    graph.nodes.append(helper.make_node("DynamicQuantizeLinear", [graph.means], parts))
    graph.output("y", graph.node("DequantizeLinear", *parts), [3])
    dark, white = (np.full((64, 64, 3), rgb, np.uint8) for rgb in ((1, 2, 3), 255))
    settings = PLAIN | {"detector_format": "raw", "mean": 0.5, "std": 255, "device": "cpu"}
    with Detector(graph.save(path), **settings) as detector:
        alone, beside = (detector(images).outputs[0]["y"] for images in ([dark], [dark, white]))
    np.testing.assert_allclose(alone * 255, [0.5, 1.5, 2.5], atol=0.01)
    np.testing.assert_array_equal(alone, beside)


def test_a_preset_replaces_all_of_the_inferred_preprocessing(path):
    yolo(path, "classify")
    has(describe(path, {}), fit="crop", crop_fraction=1, mean=(0, 0, 0), score_activation="none")
    has(describe(path, {"preset": "imagenet"}), crop_fraction=0.875, mean=IMAGENET_MEAN)


@pytest.mark.parametrize(
    "marks", [{"head": "RTDETRDecoder"}, {"description": "Ultralytics rtdetr-l model"}]
)
def test_rtdetr_is_stretched(path, marks):
    metadata = {k: v for k, v in ultralytics_metadata().items() if k != "head"} | marks
    yolo(path, end2end=True, metadata=metadata)
    has(describe(path, {}), detector_format="ultralytics_rtdetr", fit="stretch")


def test_older_metadata(path):
    older = {k: ultralytics_metadata()[k] for k in ("stride", "task", "batch", "imgsz", "names")}
    has(describe(yolo(path, metadata=older), {}), detector_format="yolo", width=64)
    oldest = {"stride": 32, "names": ["a", "b"]}
    graph = Graph((32, 32))
    graph.output("output0", graph.linear(np.zeros((63, 7))), [63, 7])
    described = describe(graph.save(path, oldest), {})
    has(described, detector_format="yolov5", width=32, preset="ultralytics")
    assert described.names == {0: "a", 1: "b"}


@pytest.mark.parametrize(
    ("metadata", "chosen", "reason"),
    [
        ({"task": "depth"}, {}, "has the task 'depth', which no format reads: give --detector-f"),
        ({"imgsz": "large"}, {}, "its metadata is not as Ultralytics writes it"),
        ({"names": "{0: 'cut"}, {}, "its metadata is not as Ultralytics writes it"),
        ({"args": "{'nms': Tr"}, {}, "its metadata is not as Ultralytics writes it"),
        ({}, {"width": 100}, "needs a width that is a multiple of 32, and not 100"),
        ({}, {"dtype": "fp16"}, "so dtype cannot be fp16"),
        ({}, {"layout": "nhwc"}, "so layout cannot be nhwc"),
        ({}, {"detector_input": "x"}, "has no input 'x'"),
        ({}, {"colour": "red"}, "unknown setting 'colour'"),
    ],
)
def test_what_cannot_work_is_refused(path, metadata, chosen, reason):
    with pytest.raises(ValueError, match=reason):
        describe(yolo(path, metadata=ultralytics_metadata() | metadata), chosen)


@pytest.mark.parametrize("chosen", [{"width": 32}, {"stride": 32}, {"detector_batch_sizes": "1,4"}])
def test_a_fixed_shape_cannot_be_overridden(path, chosen):
    with pytest.raises(ValueError, match=f"leave.* out|{next(iter(chosen))}"):
        describe(yolo(path, dynamic=False), chosen)


def test_a_format_against_the_metadata_is_warned_of(path, caplog):
    describe(yolo(path, "obb"), {"detector_format": "yolo"})
    assert "is read as yolo, though Ultralytics' metadata says yolo_obb" in caplog.text


def test_rfdetr(path):
    facts = {
        "task": "detect",
        "input_shape": [-1, 3, 32, 64],
        "means": [0.485, 0.456, 0.406],
        "stds": [0.5, 0.5, 0.25],
        "class_names": ["person", "car"],
        "class_id_to_name": {"1": "person", "3": "car"},
    }
    detr(path, ("w", "h"), ("labels", "dets"), metadata={"rfdetr_inference": json.dumps(facts)})
    described = describe(path, {})
    has(described, preset="rfdetr", detector_format="detr_sigmoid", width=64, height=32)
    has(described, mean=IMAGENET_MEAN, std=(127.5, 127.5, 63.75))
    has(describe(path, {"channel_order": "bgr"}), std=(63.75, 127.5, 127.5))
    assert described.names == {1: "person", 3: "car"}


def test_a_file_without_metadata_names_every_missing_option_at_once(path):
    with pytest.raises(
        ValueError, match=r"give --preset.* --width and --height.* --detector-format"
    ):
        describe(yolo(path, metadata={}), {})
    chosen = {"preset": "ultralytics", "width": 64, "height": 64}
    with pytest.raises(ValueError, match=r"perhaps yolo.*'output0' float32 \[1, 7, 84\]"):
        describe(path, chosen)
    assert describe(path, chosen | {"detector_format": "yolo"}).names == {}


def test_the_names_of_the_outputs_may_show_the_format(path):
    has(
        describe(detr(path, names=("labels", "dets")), {"preset": "rfdetr"}),
        detector_format="detr_sigmoid",
    )
    with pytest.raises(ValueError, match="perhaps detr or detr_sigmoid"):
        describe(detr(path), {"preset": "rtdetr"})


def test_nhwc_and_uint8(path):
    described = describe(classifier(path, (48, 32), layout="nhwc", dtype=np.uint8), PLAIN)
    has(described, layout="nhwc", dtype="uint8", width=48, height=32)
    preflight.require_runnable(described)


@pytest.mark.parametrize(
    ("dtype", "shape", "reason"),
    [
        (np.int64, ["batch", "sequence"], r"is not a model of images.*int64 \[batch, sequence\]"),
        (np.float32, [1, 3, 8, 64, 64], "is not a model of images"),
        (np.float32, [3, 64, 64], "is not a model of images"),
        (np.float32, [1, 1, "h", "w"], "we make images of 3 channels"),
        (np.float32, [1, 64, 64, 4], "we make images of 3 channels"),
        (np.float64, [1, 3, 64, 64], "we make float32, float16 or uint8"),
        (np.float32, [None] * 4, "give --layout nchw or nhwc"),
    ],
)
def test_an_input_that_is_not_for_our_images(path, dtype, shape, reason):
    graph = Graph()
    graph.output("y", graph.means, [3])
    graph.inputs.clear()
    graph.input("images", dtype, shape)
    with pytest.raises(ValueError, match=reason):
        describe(graph.save(path), PLAIN)


def test_a_further_input_is_refused(path):
    graph = Graph()
    graph.input("input_ids", np.int64, ["batch", 77])
    graph.output("y", graph.means, [3])
    with pytest.raises(ValueError, match="also needs 'input_ids'"):
        describe(graph.save(path), PLAIN)


def test_an_output_with_a_fixed_first_size_allows_one_image(path):
    graph = Graph()
    graph.batch = 3
    graph.output("y", graph.node("Transpose", graph.means), [1])
    spec = describe(graph.save(path), PLAIN | {"detector_format": "raw"}).spec
    assert (spec.batch, spec.unbatched) == (1, ("y",))


@pytest.mark.parametrize("name", ["model.onnx", "onnx/model_fp16.onnx"])
def test_the_configs_of_transformers(tmp_path, name):
    configs(tmp_path, problem_type="multi_label_classification")
    classifier((tmp_path / name).with_name("model_int8.onnx"))
    described = describe(classifier(tmp_path / name, ("w", "h"), input="pixel_values"), {})
    has(described, detector_format="classify", width=64, mean=(127.5,) * 3, fit="stretch")
    has(described, score_activation="sigmoid")
    assert described.names == NAMES
    assert "preprocessor_config.json" in described.report[4]


@pytest.mark.parametrize(("classes", "format"), [(3, "detr"), (4, "detr_sigmoid")])
def test_the_number_of_classes_tells_the_two_kinds_of_detr(path, classes, format):
    processor = {"image_processor_type": "DetrImageProcessor"}
    configs(path.parent, processor, id2label=dict.fromkeys(range(classes), "a"))
    described = describe(detr(path, mask=True), {})
    has(described, detector_format=format, width=64, mean=IMAGENET_MEAN)
    preflight.require_runnable(described)


def test_classes_with_a_gap_do_not_tell_the_kind_of_detr(path):
    processor = {"image_processor_type": "DetrImageProcessor"}
    configs(path.parent, processor, id2label=dict.fromkeys((1, 2, 3), "a"))
    with pytest.raises(ValueError, match="perhaps detr or detr_sigmoid"):
        describe(detr(path), {})


def test_a_model_of_many_labels_keeps_its_sigmoid_under_other_names(path, tmp_path):
    configs(tmp_path, problem_type="multi_label_classification")
    (tmp_path / "names.txt").write_text("x\ny\nz\n")
    chosen = {"detector_format": "classify", "labels": tmp_path / "names.txt"}
    has(describe(classifier(path, input="pixel_values"), chosen), score_activation="sigmoid")


def test_a_regression_is_raw(path):
    configs(path.parent, problem_type="regression")
    described = describe(classifier(path, input="pixel_values"), {})
    assert (described.settings.detector_format, described.names) == ("raw", {})


def test_an_encoder_is_raw(path):
    configs(path.parent)
    described = describe(classifier(path, input="pixel_values", output="pooler_output"), {})
    assert (described.settings.detector_format, described.names) == ("raw", {})


def test_the_config_of_timm(path):
    path.with_name("config.json").write_text(json.dumps(TIMM))
    has(describe(classifier(path), {}), detector_format="classify", crop_fraction=0.95)


@pytest.mark.parametrize(
    ("options", "model", "other_file", "reason"),
    [
        ({"input": "images"}, {}, None, "an export of Transformers takes 'pixel_values'"),
        ({"size": (32, 32)}, {}, None, "it has a width of 64, and the model takes 32"),
        ({}, {"id2label": {0: "a", 1: "b"}}, None, "it has 2 classes, and the model has 3 scores"),
        ({}, {}, "other.onnx", "the folder also holds 'other.onnx'"),
    ],
)
def test_another_models_config_is_not_applied(path, options, model, other_file, reason):
    configs(path.parent, **model)
    classifier(path, **{"input": "pixel_values"} | options)
    if other_file:
        classifier(path.with_name(other_file))
    with pytest.raises(ValueError, match=f"may belong to another model.*{reason}"):
        describe(path, {})
    assert describe(path, PLAIN).names == {}


def test_a_config_that_is_given_needs_no_proof(path, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    configs(tmp_path / "elsewhere")
    described = describe(classifier(path), {"preprocessor": tmp_path / "elsewhere"})
    assert (described.settings.detector_format, described.names) == ("classify", NAMES)


def test_a_config_is_ignored_beside_metadata_or_above_another_folder(path, tmp_path):
    configs(tmp_path)
    has(describe(yolo(path), {}), mean=(0, 0, 0))
    with pytest.raises(ValueError, match="does not say how its images are prepared"):
        describe(classifier(tmp_path / "inner/model.onnx", input="pixel_values"), {})


def test_complete_settings_need_no_run(path, monkeypatch):
    monkeypatch.delattr(trial_run, "outputs")
    chosen = {"preset": "yolox", "width": 64, "height": 64, "detector_format": "yolo"}
    has(describe(yolo(path, metadata={}), chosen), channel_order="bgr")


def test_a_file_of_labels_wins(path, tmp_path):
    (tmp_path / "names.txt").write_text("x\ny\nz\n")
    assert describe(yolo(path), {"labels": tmp_path / "names.txt"}).names == dict(enumerate("xyz"))


@pytest.mark.parametrize(
    ("write", "format", "count"),
    [
        (yolo, "yolo", 3),
        (lambda path: yolo(path, metadata={}), "yolo", 3),
        (lambda path: yolo(path, metadata={}, dynamic=False), "yolo", 3),
        (classifier, "classify", 3),
        (detr, "detr", 3),
        (detr, "detr_sigmoid", 4),
    ],
)
def test_labels_for_more_or_fewer_classes_are_warned_of(path, caplog, write, format, count):
    labels = write(path).with_name("names.txt")
    chosen = PLAIN | {"detector_format": format, "labels": labels, "width": 64, "height": 64}
    for length in count - 1, count, count + 1:
        caplog.clear()
        labels.write_text("\n".join("vwxyz"[:length]))
        describe(path, chosen)
        warning = f"has {count} classes, but the labels are for {length}"
        assert (warning in caplog.text) if length != count else not caplog.text


@pytest.mark.parametrize(
    ("export", "chosen", "warning"),
    [
        ({}, {"iou": 0.3, "agnostic_nms": True}, None),
        ({"nms": True}, {"confidence": 0.3}, None),
        ({"nms": True}, {"iou": 0.3}, "iou cannot apply"),
        ({"end2end": True}, {"agnostic_nms": True}, "agnostic_nms cannot apply"),
        ({}, {"detector_format": "raw"}, None),
        ({}, {"detector_format": "raw", "classes": "red"}, "classes cannot apply"),
    ],
)
def test_a_setting_that_can_have_no_effect_is_warned_of(path, caplog, export, chosen, warning):
    preflight.require_runnable(describe(yolo(path, **export), chosen))
    assert [each.partition(":")[0] for each in caplog.messages] == [warning] * bool(warning)


@pytest.mark.parametrize(
    ("operator", "fix"), [("Unheard", "standard operators"), ("EfficientNMS_TRT", "TensorRT")]
)
def test_an_operator_that_onnx_runtime_lacks(path, operator, fix):
    graph = Graph()
    graph.output("y", graph.node(operator, graph.means), [3])
    with pytest.raises(SetupError, match=f"cannot load.*{operator}.*{fix}"):
        preflight.require_runnable(describe(graph.save(path), PLAIN))


def test_a_batch_of_one_that_is_built_in_is_found(path):
    graph = Graph()
    graph.output("y", graph.node("Reshape", graph.means, np.array([1, 3])), [3])
    with pytest.raises(SetupError, match=r"batch of 2.*give --detector-batch-size 1"):
        preflight.require_runnable(describe(graph.save(path), PLAIN))
    preflight.require_runnable(describe(path, PLAIN | {"detector_batch_size": 1}))


@pytest.mark.parametrize(
    ("chosen", "reason"),
    [
        ({"detector_format": "detr"}, "does not fit its --detector-format"),
        ({"classes": "rde"}, "'red'"),
    ],
)
def test_a_wrong_format_or_class_is_found_before_a_start(path, chosen, reason):
    with pytest.raises(ValueError, match=reason):
        preflight.require_runnable(describe(onnx_models.yolo(path), chosen))
