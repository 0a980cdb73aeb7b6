"""What is inferred about a second model's ONNX file, and what is refused."""

import dataclasses
import json
import re

import numpy as np
import pytest

from tests.networks.test_inference import IMAGENET_MEAN, TIMM, configs
from tests.support.onnx_models import NAMES, Graph, classifier, yolo
from triton_letterbox.core.errors import SetupError
from triton_letterbox.core.settings import SECOND_SETTINGS, DetectSettings
from triton_letterbox.networks import preflight
from triton_letterbox.networks.inference import describe, second_classes
from triton_letterbox.networks.second import describe_second

FACE = {"detector_format": "scrfd", "second_crop": "face"}
PLAIN = {"second_preset": "imagenet"}
FREE = ("width", "height")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def second_of(file, **settings):
    second = describe_second(DetectSettings(detector="any", second_model=file, **settings))
    preflight.require_runnable(second.described)
    return second


def has(second, **wanted):
    assert {name: getattr(second.settings, name) for name in wanted} == wanted


def test_every_setting_that_it_has_for_itself_is_declared():
    assert {
        *SECOND_SETTINGS,
        *SECOND_SETTINGS.values(),
    } < DetectSettings.__dataclass_fields__.keys()


def test_an_ultralytics_classifier_needs_no_setting(path):
    second = second_of(yolo(path, "classify", (32, 32)))
    has(second, detector_format="classify", width=32, fit="crop", score_activation="none")
    assert (second.names, second.outputs) == (NAMES, {"output0": ("TYPE_FP32", [3])})
    assert second.report[0] == f"Second model {str(path)!r}"


def test_it_takes_nothing_of_the_detectors_pixels_but_exif_and_background(path):
    first = {"preset": "yolox", "stride": 32, "dtype": "fp16", "layout": "nhwc", "classes": "1"}
    shared = {"exif": True, "background": (1, 2, 3), "device": "cpu", "gpu_memory_mb": 99}
    second = second_of(classifier(path), **first, **shared, **PLAIN, second_filter="bicubic")
    has(second, stride=None, dtype="fp32", layout="nchw", classes=None, **shared)
    has(second, channel_order="rgb", mean=IMAGENET_MEAN, filter="bicubic", width=64)


def test_a_config_gives_no_background_that_the_detector_lacks(path):
    configs(
        path.parent, {"image_processor_type": "CLIPImageProcessor", "size": 64, "crop_size": 64}
    )
    has(second_of(classifier(path, input="pixel_values")), background=None, filter="bicubic")


def test_labels_make_a_classifier_of_an_embedder(path, tmp_path, caplog):
    assert second_of(classifier(path), **PLAIN).settings.is_raw
    (labels := tmp_path / "names.txt").write_text("a\nb\n")
    second = second_of(path, **PLAIN, second_labels=labels)
    assert second.is_classifier and second.names == {0: "a", 1: "b"}
    assert "has 3 classes, but the labels are for 2" in caplog.text


@pytest.mark.parametrize(
    ("config", "format"),
    [(TIMM, "classify"), (TIMM | {"num_classes": 1000, "num_features": 3}, "raw")],
)
def test_a_timm_config_beside_it(path, config, format):
    (path.parent / "config.json").write_text(json.dumps(config))
    has(second_of(classifier(path)), detector_format=format, crop_fraction=0.95, exif=True)


def test_the_format_raw_settles_a_config_with_other_classes(path):
    (path.parent / "config.json").write_text(json.dumps(TIMM | {"num_classes": 1000}))
    with pytest.raises(ValueError, match=r"1,000 classes.*--second-preprocessor.*--second-format"):
        second_of(classifier(path))
    has(second_of(path, second_format="raw"), crop_fraction=0.95)


def test_another_detector_gives_its_own_outputs_at_their_real_size(path):
    second = second_of(yolo(path, "pose"))
    assert second.settings.is_raw and not second.names
    assert second.outputs == {"output0": ("TYPE_FP32", [13, 84])}


def test_a_face_gets_arcfaces_defaults_beneath_all_else(path):
    second = second_of(classifier(path, FREE), **FACE)
    has(second, width=112, height=112, mean=(127.5,) * 3, std=(127.5,) * 3, fill=(0, 0, 0))
    has(second_of(path, **FACE, second_std=128), mean=(127.5,) * 3, std=(128,) * 3)
    has(second_of(path, **FACE, **PLAIN), mean=IMAGENET_MEAN, width=112)
    has(second_of(classifier(path, (256, 256)), **FACE), width=256, channel_order="rgb")


def embedder(path, make_output, dims, **options):
    graph = Graph(**options)
    graph.output("embedding", make_output(graph), dims)
    return graph.save(path)


def with_a_batch_of_one_built_in(path):
    return embedder(path, lambda g: g.node("Reshape", g.means, np.array([1, 3])), [3])


def summed_over_the_batch(path):
    return embedder(path, lambda g: g.node("ReduceSum", g.means, np.array([0])), [3])


def without_a_batch(path):
    graph = Graph(batch=1)
    flat, graph.batch = graph.node("Reshape", graph.means, np.array([3])), 3
    graph.output("embedding", flat, [])
    return graph.save(path)


def with_one_score(path):
    return embedder(path, lambda graph: graph.linear([0]), [1])


CLASSIFY = PLAIN | {"second_format": "classify"}


@pytest.mark.parametrize(
    ("write", "settings", "message"),
    [
        (classifier, {}, "give --second-preset .* or --second-preprocessor CONFIG$"),
        (lambda p: classifier(p, FREE), PLAIN, "give --second-width and --second-height$"),
        (classifier, PLAIN | {"second_width": 32}, "so second_width cannot be 32"),
        (classifier, PLAIN | {"second_dtype": "fp16"}, "so second_dtype cannot be fp16"),
        (lambda p: classifier(p, (3, 3)), PLAIN, "give --second-layout nchw or nhwc"),
        (classifier, {"second_preprocessor": "absent"}, "no such file.*begin with --second-"),
        (yolo, {"second_width": 40}, "a second_width that is a multiple of 32"),
        (classifier, FACE, "multiple of 112 or 128.*takes 64 x 64: give --second-width"),
        (lambda p: classifier(p, (112, 224)), FACE, "needs a square"),
        (without_a_batch, PLAIN, "'embedding' of the second model .* no row for each crop"),
        (summed_over_the_batch, PLAIN, "no row for each crop"),
        (with_a_batch_of_one_built_in, PLAIN, "give --second-batch-size 1"),
        (yolo, CLASSIFY, r"\[7, 84\] for a crop.*give --second-format raw"),
        (with_one_score, CLASSIFY, "give --second-score-activation none or sigmoid"),
        (lambda p: p, PLAIN, "model.onnx' is not there"),
    ],
)
def test_a_refusal_names_the_second_models_own_option(path, write, settings, message):
    with pytest.raises((ValueError, SetupError), match=message) as refusal:
        second_of(write(path), **settings)
    assert not re.search(r"--(?!second-)\w", str(refusal.value))


def test_the_fixes_that_refusals_give_work(path):
    second = second_of(with_a_batch_of_one_built_in(path), **PLAIN, second_batch_size=1)
    assert second.spec.batch == 1
    assert second_of(with_one_score(path), **CLASSIFY, second_score_activation="none").is_classifier


def test_second_classes_are_the_detectors(path):
    described = describe(yolo(path), {"second_model": "b.onnx", "second_classes": "blue,0"})
    assert second_classes(described.settings, described.names) == {0, 2}
    with pytest.raises(ValueError, match=r"second_classes has 'bleu'.*did you mean 'blue'"):
        describe(path, {"second_model": "b.onnx", "second_classes": "bleu"})


@pytest.mark.parametrize(("task", "merge"), [("detect", "greedy_nmm"), ("segment", "nms")])
def test_the_merge_follows_an_inferred_format_and_survives_a_copy(path, task, merge):
    chosen = {"tile_size": "64x32", "tile_merge": None, "second_model": path, "second_mean": 1}
    described = describe(yolo(path, task), chosen)
    assert described.settings.tile_merge == merge and "tile_merge" not in described.chosen
    assert dataclasses.replace(described.settings) == described.settings
    assert "64 x 32 with an overlap of 0.2" in "".join(described.report)


def test_settings_of_a_feature_that_is_off_get_a_warning(path, caplog):
    describe(yolo(path), {"tile_size": 64, "tile_overlap": 0.1, "second_model": None})
    assert not caplog.messages
    describe(path, {"tile_overlap": 0.2, "max_tiles": 9, "second_width": 32})
    assert caplog.messages == [
        "tile_overlap and max_tiles cannot apply without tile_size",
        "second_width cannot apply without second_model",
    ]
