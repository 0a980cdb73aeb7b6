"""What `init --detector` makes of the files and options that users give them."""

import pytest

from tests.support.served.detectors import FP32, INT64, add_detect, add_detector
from tests.support.served.harness import command
from triton_letterbox.modelspec import overlay, pbtxt, repository

IMAGES = {"images": (FP32, [3, 256, 320])}


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (
            ["--confidence=0.5"],
            "confidence is a setting of the model that `init --detector` writes",
        ),
        (["--ensemble"], "--ensemble needs --detector"),
        (["--detector=../finder"], "detector must be a model's name"),
        (["--detector=finder", "--name=finder"], "give another --name"),
        (["--detector=finder", "--name=a/b"], "--name must be a model's name"),
        (["--detector=finder", "--iou=7"], "iou must be a number from 0 to 1"),
        (["--detector=finder", "--width=64"], "takes 'images' as TYPE_FP32 [3, 256, 320], but"),
        (["--detector=finder", "--stride=32"], "it is TYPE_FP32 [3, -1, -1]"),
        (["--detector=finder", "--detector-input=x"], "has no input 'x', only images"),
        (["--detector=finder", "--ensemble"], "a max_batch_size over 0"),
        (["--detector=finder", "--ensemble", "--iou=0.5"], "leave out iou"),
        (["--detector=masked"], "give --detector-format detr or detr_sigmoid"),
        (["--detector=masked", "--detector-format=detr"], "needs anchor=top_left or fit=stretch"),
        (["--detector=nhwc", "--layout=nchw"], "takes 'images' as TYPE_FP32 [-1, -1, 3], but"),
        (["--detector=flat"], "as [1, 256, 320], with no batch dimension"),
        (["--detector=absent", "--detector-format=raw"], "must be in its config.pbtxt"),
    ],
)
def test_a_mistake_in_init_is_one_line_and_writes_nothing(models, arguments, reason):
    add_detector(models, batch=0, inputs=IMAGES)
    add_detector(models, "masked", "detr", inputs=IMAGES | {"pixel_mask": (INT64, [-1, -1])})
    add_detector(models, "nhwc", inputs={"images": (FP32, [-1, -1, 3])})
    add_detector(models, "flat", batch=0, inputs={"images": (FP32, [256, 320])})
    done = command("init", models, *arguments)
    (line,) = done.stderr.splitlines()
    assert (done.returncode, len([*models.iterdir()])) == (2, 4)
    assert reason in line


@pytest.mark.parametrize(
    ("settings", "warns"),
    [
        ({"detector_format": "yolox"}, True),
        ({"detector_format": "yolox", "preset": "ultralytics"}, False),
        ({"detector_format": "yolov5"}, False),
    ],
)
def test_another_family_without_a_preset_is_warned_of(models, caplog, settings, warns):
    add_detector(models)
    add_detect(models, **settings)
    assert ("usually needs --preset yolox" in caplog.text) == warns


def test_the_dtype_comes_from_an_input_of_any_size(models):
    add_detector(models, inputs={"images": ("TYPE_FP16", [-1, -1, -1])})
    add_detect(models)
    assert pbtxt.parameters(pbtxt.read(models / "detect"))["dtype"] == "fp16"


def test_init_names_a_field_of_the_detector_that_it_ignores(models, caplog):
    add_detector(models)
    config = models / "finder" / "config.pbtxt"
    config.write_bytes(b"# caf\xe9\ndynamic_batchng [ { } ]" + config.read_bytes())
    add_detect(models)
    assert "has the unknown field 'dynamic_batchng' at 2:1, which is ignored" in caplog.text


def test_settings_reach_a_model_under_another_name(models, tmp_path):
    add_detector(models)
    repository.write(models, {"preset": "dali"}, "my_dali_model")
    overlay.write(models, {"gpu_memory_mb": "512"}, tmp_path / "view")
    stored = {each.name: pbtxt.parameters(pbtxt.read(each)) for each in tmp_path.glob("view/*")}
    assert stored["my_dali_model"]["gpu_memory_mb"] == "512"
    assert "gpu_memory_mb" not in stored["finder"]
