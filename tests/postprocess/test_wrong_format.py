import numpy as np
import pytest

from tests.postprocess.outputs import GRID, KINDS, counts, make, read
from triton_letterbox.postprocess import FORMATS

IMAGES = [[(10, 20, 50, 100, 0.5, 1)]]
# Softmax and sigmoid logits come under the same names, in the same shapes.
ALIKE = {("detr", "detr_sigmoid"), ("detr_sigmoid", "detr")}
# An angle from 0 to 1 cannot be told from one more class.
ALIKE |= {("raw", "yolo_obb"), ("obb", "yolo"), ("final obb", "yolov5")}


def refusal(xp, format, outputs, **options):
    with pytest.raises(ValueError) as raised:
        read(xp, format, outputs, **options)
    message = str(raised.value)
    assert "\n" not in message
    return message


def hint(message):
    return message.partition("looks like ")[2].replace(",", "").split()


@pytest.mark.parametrize(
    ("kind", "format"),
    [(k, f) for k in KINDS for f in FORMATS if f != KINDS[k][0] and (k, f) not in ALIKE],
)
def test_every_other_format_is_refused_and_names_the_right_one(xp, kind, format):
    right, outputs = make(kind, IMAGES)
    message = refusal(xp, format, outputs)
    assert right in hint(message)
    assert FORMATS[format].expects in message
    for name, tensor in outputs.items():
        assert f"{name!r} {tensor.dtype} {list(tensor.shape)}" in message


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "spoil",
    [
        pytest.param(lambda tensor: tensor[0], id="no batch"),
        pytest.param(lambda tensor: tensor[None], id="an axis more"),
        pytest.param(lambda tensor: tensor.astype(np.int32), id="integers"),
    ],
)
def test_another_layout_is_refused(xp, kind, spoil):
    format, outputs = make(kind, IMAGES)
    refusal(xp, format, {name: spoil(tensor) for name, tensor in outputs.items()})


@pytest.mark.parametrize("kind", ["raw", "yolov5", "yolox", "detr", "rtdetr"])
def test_a_transposed_tensor_is_refused(xp, kind):
    format, outputs = make(kind, IMAGES)
    refusal(xp, format, {name: tensor.swapaxes(1, -1) for name, tensor in outputs.items()})


@pytest.mark.parametrize("kind", KINDS)
def test_a_missing_tensor_is_refused(xp, kind):
    format, outputs = make(kind, IMAGES)
    outputs.popitem()
    refusal(xp, format, outputs)


@pytest.mark.parametrize("kind", ["detr", "rf-detr", "rtdetr"])
def test_tensors_must_agree(xp, kind):
    format, outputs = make(kind, IMAGES)
    for name, tensor in outputs.items():
        assert "shapes" in refusal(xp, format, outputs | {name: tensor[:, 1:]})


def test_ambiguous_tensors_are_refused(xp):
    _, outputs = make("raw", IMAGES)
    assert "exactly one" in refusal(xp, "yolo", outputs | {"other": outputs["output0"]})
    both = make("detr_sigmoid", IMAGES)[1] | make("rf-detr", IMAGES)[1]
    assert "ambiguous" in refusal(xp, "detr_sigmoid", both)


@pytest.mark.parametrize(("kind", "axis"), [("raw", 1), ("yolov5", 2), ("padded", 2)])
@pytest.mark.parametrize("value", [pytest.param(80, id="keypoint"), pytest.param(-0.3, id="mask")])
def test_extra_channels_are_not_taken_for_classes(xp, kind, axis, value):
    format, outputs = make(kind, IMAGES)
    (tensor,) = outputs.values()
    wider = np.insert(tensor, tensor.shape[axis], value, axis)
    assert {"yolo_pose", "yolo_obb"} & set(hint(refusal(xp, format, {"output0": wider})))


def test_mask_prototypes_are_refused(xp):
    outputs = make("raw", [[]])[1] | {"output1": np.zeros((1, 32, 32, 64), np.float32)}
    assert "yolo_segment" in hint(refusal(xp, "yolo", outputs))


@pytest.mark.parametrize("kind", ["yolov5", "decoded yolox", "yolox"])
def test_one_class_with_objectness_is_not_end_to_end(xp, kind):
    format, outputs = make(kind, [[(10, 20, 50, 100, 0.5, 0)]])
    outputs = {"output": outputs["output"][..., :6]}
    assert format in hint(refusal(xp, "yolo", outputs))
    assert counts(read(xp, format, outputs)) == [1]


@pytest.mark.parametrize(
    ("column", "value", "reason"),
    [(5, 0.5, "whole number"), (5, -1, "no index"), (5, 3e9, "no index"), (4, 50, "0 to 1")],
)
def test_a_listed_value_out_of_range_is_refused(xp, column, value, reason):
    format, outputs = make("end to end", IMAGES)
    outputs["output0"][0, 0, column] = value
    assert reason in refusal(xp, format, outputs)


@pytest.mark.parametrize(
    ("kind", "name", "at", "factor"),
    [
        ("raw", "output0", np.s_[:, :4], 1 / 256),
        ("rtdetr", "boxes", ..., 1 / 256),
        ("detr", "pred_boxes", ..., 256),
    ],
)
def test_other_units_are_refused(xp, kind, name, at, factor):
    format, outputs = make(kind, IMAGES)
    outputs[name][at] *= factor
    assert "the boxes are not" in refusal(xp, format, outputs)


@pytest.mark.parametrize("kind", KINDS)
def test_a_speck_in_the_corner_is_not_taken_for_other_units(xp, kind):
    assert counts(read(xp, *make(kind, [[(0, 0, 1, 1, 0.5, 0)]]))) == [1]


def test_yolox_needs_its_own_canvas(xp):
    message = refusal(xp, *make("yolox", IMAGES), canvas=(640, 640))
    assert "640 x 640 has 8400 anchors" in message
    assert str(len(GRID)) in message


def test_a_class_filter_does_not_hide_a_wrong_format(xp):
    assert "yolo_pose" in hint(refusal(xp, "yolo", make("pose", IMAGES)[1], classes=[1]))


@pytest.mark.parametrize("kind", ["pose", "final pose"])
@pytest.mark.parametrize("shape", [None, (1, 3), (2, 2), (9, 3)], ids=str)
def test_a_wrong_shape_of_key_points_names_the_setting(xp, kind, shape):
    assert "keypoint_shape" in refusal(xp, *make(kind, IMAGES), keypoint_shape=shape)


@pytest.mark.parametrize("count", [-1, 21])
def test_a_count_beyond_the_list_is_refused(xp, count):
    format, outputs = make("efficient_nms", IMAGES)
    assert f"a count is {count}" in refusal(xp, format, outputs | {"num_dets": np.int32([count])})


@pytest.mark.parametrize(("kind", "name"), [("efficient_nms", "det_boxes"), ("mmdeploy", "dets")])
def test_a_short_list_of_fractions_is_refused(xp, kind, name):
    format, outputs = make(kind, [IMAGES[0] * 2])
    outputs[name][..., :4] /= 256
    assert "not in pixels" in refusal(xp, format, outputs)
