"""Settings given as options change what they name in a configuration, and nothing else."""

import pytest

from tests.support.served.detectors import add_detector
from triton_letterbox.core.errors import SetupError
from triton_letterbox.modelspec import config, overlay, pbtxt, repository

CONFIG = b"""backend: "python"
max_batch_size: 8
input { name: "image_bytes" data_type: TYPE_UINT8 dims: -1 }
"""
IMAGES = b'output { name: "images" data_type: TYPE_FP32 dims: [ 3, 640, 640 ] }'
ALL = {"width": "320", "dtype": "fp16", "device": "cpu", "max_pixels": "1000000"}


@pytest.fixture
def overlaid(tmp_path):
    def apply(text, chosen):
        (tmp_path / "models/letterbox").mkdir(parents=True)
        (tmp_path / "models/letterbox/config.pbtxt").write_bytes(CONFIG + text)
        overlay.write(tmp_path / "models", chosen, tmp_path / "view")
        return pbtxt.load(tmp_path / "view/letterbox")

    return apply


@pytest.mark.parametrize(
    ("text", "unknown"),
    [
        (b"dynamic_batchng { }", "dynamic_batchng"),
        (b"instance_group [ { cuont: 4 kind: KIND_GPU } ]", "cuont"),
        (b"newer [ { a: [ 1, -2.5e-3 ] b < c: NEW > }, { } ]", "newer"),
        (IMAGES.replace(b"}", b"newer: true }"), "newer"),
        (b'parameters { key: "width" value { string_value: "64" newer: 1 } }', "newer"),
    ],
)
def test_an_unknown_field_is_left_for_triton_to_judge_on_its_line(overlaid, text, unknown):
    file = overlaid(text, ALL)
    (field,) = file.unknown
    assert f"the unknown field {unknown!r} at 4:" in file.describe(field)
    assert file.data[field.start : field.end] in text


def test_a_comment_may_hold_any_bytes(overlaid):
    comment = b'# caf\xe9 \x85 " } dims: 1'
    file = overlaid(IMAGES + comment, ALL)
    assert comment in file.data
    assert pbtxt.parameters(file.model)["max_pixels"] == "1000000"


@pytest.mark.parametrize(
    ("output", "chosen", "expected"),
    [
        (b"data_type: TYPE_FP32 dims: [3,640,640]", ALL, ("TYPE_FP16", [3, 640, 320])),
        (b"dims: 3, dims: 640; data_type: 11 dims:640", ALL, ("TYPE_FP16", [3, 640, 320])),
        (b"data_type: TYPE_FP32 dims: [3, # H\r\n 640, 640]", ALL, ("TYPE_FP16", [3, 640, 320])),
        (b"data_type: TYPE_FP32 dims: [3,-1,-1]", ALL, ("TYPE_FP16", [3, -1, -1])),
        (b"data_type: TYPE_FP32 dims: [3,640,640]", {"stride": "32"}, ("TYPE_FP32", [3, -1, -1])),
        # The model refuses these mistakes without options, and so it must with them.
        (b"data_type: TYPE_INT8 dims: [3,99,640]", ALL, ("TYPE_INT8", [3, 99, 320])),
        (b"data_type: TYPE_FP32 dims: [3,9,9]", {"max_pixels": "9"}, ("TYPE_FP32", [3, 9, 9])),
    ],
)
def test_an_output_follows_the_settings(overlaid, output, chosen, expected):
    file = overlaid(b"output: [ < name: 'ima' \"ges\" %s > ]" % output, chosen)
    assert pbtxt.tensors(file.model.output) == {"images": expected}


@pytest.mark.parametrize(
    "stored",
    [
        b'parameters { key: "width" value { string_value: "64" } }',
        b"parameters: [ { value: { string_value: 'bad' }, key: 'wid' 'th' } ]",
        b'parameters { key: "width" }',
        b"",
    ],
)
def test_a_parameter_is_replaced_and_not_repeated(overlaid, stored):
    file = overlaid(stored, {"width": "320"})
    assert pbtxt.parameters(file.model) == {"width": "320"}
    assert len(file.layout.messages("parameters")) == 1


@pytest.mark.parametrize(
    "groups",
    [
        b'instance_group { name: "kept" count: 3 kind: KIND_GPU gpus: [ 0, 1 ] }',
        b'instance_group [ { count: 1 }, { name: "kept" count: 3 gpus: 1 }, { count: 2 } ]',
        b'instance_group { count: 9 passive: true } instance_group { name: "kept" count: 3 }',
    ],
)
def test_device_moves_the_largest_group(overlaid, groups):
    (group,) = overlaid(groups, {"device": "cpu"}).model.instance_group
    assert (group.name, group.count, group.kind, group.gpus) == ("kept", 3, group.KIND_CPU, [])


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (b"instance_group [ { count: 2 }, { cuont: 4 } ]", "'cuont' at 4:34, in an instance_group"),
        (b"dynamic_batching {", "4:19 : expected a field's name or '}', and found the end"),
        (b"\xc2\xa0dynamic_batching { }", r"4:1 : expected a field's name, and found '\\xc2'"),
        (b"instance_group [ { }, ]", "4:23 : expected a value for 'instance_group'"),
        (b"max_batch_size: 9", "4:.* should not have multiple"),
        (b"a {" * 5000, "less nesting"),
    ],
    ids=lambda value: value[:24],
)
def test_a_file_that_cannot_be_edited_is_refused_with_the_place(overlaid, text, reason):
    with pytest.raises(SetupError, match=reason):
        overlaid(text, ALL)


def test_settings_for_an_ensemble_reach_our_model_in_it(models, tmp_path):
    add_detector(models)
    repository.write_ensemble(models, {"detector": "finder"})
    overlay.write(models, {"max_pixels": "9"}, tmp_path / "view", only="ensemble")
    changed = [each.name for each in (tmp_path / "view").iterdir() if not each.is_symlink()]
    assert changed == ["letterbox"]
    assert pbtxt.parameters(pbtxt.read(tmp_path / "view/letterbox"))["max_pixels"] == "9"


def test_a_network_that_is_named_detect_is_left_alone(models, tmp_path):
    repository.write(models, {})
    (models / "detect/1").mkdir(parents=True)
    (models / "detect/config.pbtxt").write_text('backend: "onnxruntime"')
    overlay.write(models, {"device": "cpu"}, tmp_path / "view")
    assert (tmp_path / "view/detect/config.pbtxt").read_text() == 'backend: "onnxruntime"'


def test_a_preset_that_stored_parameters_override_is_warned_of(models, tmp_path, caplog):
    repository.write(models, {"fit": "stretch", "fill": "114", "anchor": "top_left"})
    overlay.write(models, {"width": "64"}, tmp_path / "other")
    assert not caplog.text
    overlay.write(models, {"preset": "yolox", "filter": "bicubic"}, tmp_path / "view")
    assert "overrides the preset yolox with fit=stretch: remove" in caplog.text


def test_a_format_for_a_detector_in_the_repository_brings_its_outputs(models, tmp_path):
    add_detector(models)
    repository.write_detect(models, {"detector": "finder"})
    overlay.write(models, {"detector_format": "raw"}, tmp_path / "view")
    outputs = pbtxt.tensors(pbtxt.read(tmp_path / "view/detect").output)
    assert outputs == {"output0": ("TYPE_FP32", [8, -1])} | config.FACTS
