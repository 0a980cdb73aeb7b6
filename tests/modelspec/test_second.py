"""Storing a second model, declaring its outputs, and replacing it in a stored repository."""

import json
import re
import shutil
from pathlib import Path

import pytest

from tests.deploy.test_doctor import troubles
from tests.networks.test_inference import IMAGENET_MEAN, TIMM, configs
from tests.support.onnx_models import NAMES, classifier, yolo
from tests.support.served.detectors import FP32, add_detector
from triton_letterbox.core.errors import SetupError
from triton_letterbox.deploy import launch, shared_memory
from triton_letterbox.deploy.doctor import models as model_checks
from triton_letterbox.modelspec import config, pbtxt, repository, sizes, stored
from triton_letterbox.modelspec.flags import ServerFlags
from triton_letterbox.modelspec.second import stored_second
from triton_letterbox.networks.inference import describe

MODELS = Path("models")
EMBEDDER = {"second_model": "embedder.onnx", "second_preset": "imagenet"}
OF_A_CLASSIFIER = {"second.output0", "has_second", "second_labels", "second_scores"}


@pytest.fixture(autouse=True)
def users_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yolo(Path("yolo.onnx"))
    yolo(Path("kinds.onnx"), "classify", (32, 32))
    classifier(Path("embedder.onnx"), (48, 48), output="embedding")


def init(file="yolo.onnx", **chosen):
    return repository.write_onnx(MODELS, describe(file, chosen))


def add_network(name="kinds", batch=8, side=32, backend="python"):
    """A model of the repository that gives three scores. It is never run here."""
    (MODELS / name / "1").mkdir(parents=True)
    (MODELS / name / "1/model.py").touch()
    (MODELS / name / "config.pbtxt").write_text(
        f'backend: "{backend}" max_batch_size: {batch}\n'
        f"input [ {pbtxt.tensor_lines({'crops': (FP32, [3, side, side])})} ]\n"
        f"output [ {pbtxt.tensor_lines({'logits': (FP32, [3])})} ]\n"
    )


def loaded(models=MODELS):
    """What the served model would read: its settings, its outputs and its second model."""
    model = stored.StoredModel(models / "detect", pbtxt.read(models / "detect"))
    settings, outputs = model.settings(), pbtxt.tensors(model.config.output)
    config._check_outputs(outputs, settings)
    if not settings.second_model:
        return settings, outputs, None
    second = stored_second(settings, model.version_folder.absolute(), ServerFlags())
    config.check_second_outputs(outputs, second)
    return settings, outputs, second


def overlaid(**chosen):
    Path("view").mkdir()
    return loaded(launch.models_to_serve(MODELS, chosen, Path("view")))


def test_files_of_the_same_names_do_not_clash_and_nothing_else_is_needed():
    yolo(Path("a/model.onnx"), external_data="model.data")
    yolo(Path("b/model.onnx"), "pose", external_data="model.data")
    for _ in range(2):
        init("a/model.onnx", second_model="b/model.onnx")
    weights = [Path(each, "model.data").read_bytes() for each in "ab"]
    shutil.rmtree("a"), shutil.rmtree("b")
    assert [each.read_bytes() for each in sorted(MODELS.rglob("model.data"))] == weights
    assert loaded()[1]["second.output0"] == (FP32, [-1, 13, 84])


def test_weights_where_the_second_model_goes_are_refused():
    yolo(Path("a.onnx"), external_data="second")
    with pytest.raises(ValueError, match="weights in 'second', a name that the second model"):
        init("a.onnx", **EMBEDDER)
    assert not MODELS.exists()


def test_all_that_a_config_said_is_stored_as_plain_values():
    classifier(Path("hub/猫.onnx"), input="pixel_values")
    configs(Path("hub"), problem_type="multi_label_classification")
    init(second_model="hub/猫.onnx", second_preprocessor="hub", second_channel_order="bgr")
    shutil.rmtree("hub")
    settings, outputs, second = loaded()
    assert settings.second_preprocessor is None and second.names == NAMES
    own = second.settings
    assert (own.score_activation, own.mean, own.channel_order) == ("sigmoid", (127.5,) * 3, "bgr")
    assert outputs["second_scores"] == (FP32, [-1])


@pytest.mark.parametrize("detector", ["yolo.onnx", "finder"])
def test_a_model_of_the_repository_takes_a_config_beside_it(detector):
    add_network(side=64), add_detector(MODELS)
    (MODELS / "kinds/1/config.json").write_text(json.dumps(TIMM | {"label_names": [*"abc"]}))
    if detector == "finder":
        repository.write_detect(MODELS, {"detector": "finder", "second_model": "kinds"})
    else:
        init(second_model="kinds")
    (MODELS / "kinds/1/config.json").unlink()
    second = loaded()[2]
    assert (second.described, second.spec.input, second.spec.batch) == (None, "crops", 8)
    assert (second.names[2], second.settings.crop_fraction) == ("c", 0.95)


@pytest.mark.parametrize(("gpus", "padded_to"), [(0, ()), (1, (8,))])
def test_calls_are_padded_only_for_tritons_onnx_backend_on_a_gpu(monkeypatch, gpus, padded_to):
    add_network(backend="onnxruntime")
    init(second_model="kinds", second_preset="imagenet")
    monkeypatch.setattr("triton_letterbox.gpu.cuda.gpu_count", lambda: gpus)
    assert loaded()[2].spec.sizes == padded_to


@pytest.mark.parametrize(
    ("chosen", "message"),
    [
        ({"second_model": "detect"}, "cannot be its own second model"),
        ({"second_model": "letterbox"}, "takes files, and not a tensor"),
        ({"second_model": "absent"}, "'absent' is not in the repository"),
        ({"second_model": "bare"}, "outputs of the second model 'bare' must be in its config"),
        ({"second_model": "kinds"}, "give --second-preset"),
        (
            {"second_model": "kinds", "second_preset": "imagenet", "second_width": 9},
            r"the second model 'kinds' takes .* check --second-width",
        ),
        (
            {
                "second_model": "whole",
                "second_preset": "imagenet",
                "second_width": 8,
                "second_height": 8,
            },
            "'corners' of the second model 'whole' has no row for each crop",
        ),
        (EMBEDDER | {"second_classes": "cat"}, "second_classes has 'cat'"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(chosen, message):
    add_network(), add_detector(MODELS), add_detector(MODELS, "whole", "unbatched", 0)
    repository.write(MODELS, {})
    (MODELS / "bare").mkdir()
    with pytest.raises((ValueError, SetupError), match=message):
        repository.write_detect(MODELS, {"detector": "finder", **chosen})
    assert not (MODELS / "detect").exists()


def test_an_overlay_declares_the_new_outputs_and_changes_no_stored_file():
    init()
    before = sorted(MODELS.rglob("*")), (MODELS / "detect/config.pbtxt").read_text()
    settings, outputs, second = overlaid(second_model="kinds.onnx", max_detections="7")
    assert outputs.keys() > OF_A_CLASSIFIER and outputs["boxes"] == (FP32, [7, 4])
    assert second.names == NAMES and settings.max_detections == 7
    assert (sorted(MODELS.rglob("*")), (MODELS / "detect/config.pbtxt").read_text()) == before


def test_another_second_model_keeps_nothing_of_the_stored_one():
    init(second_model="kinds.onnx", second_classes="red")
    settings, outputs, second = overlaid(**EMBEDDER)
    assert [*filter(config.is_of_second, outputs)] == ["second.embedding", "has_second"]
    own = second.settings
    assert (own.width, own.mean, own.score_activation) == (48, IMAGENET_MEAN, "auto")
    assert settings.second_classes == "red"


def test_an_overlay_can_turn_it_off(caplog):
    init(second_model="kinds.onnx")
    assert not any(map(config.is_of_second, overlaid(second_model="none")[1]))
    assert not caplog.messages


def test_a_preset_and_labels_replace_what_was_stored_for_them():
    init(**EMBEDDER, second_mean=1)
    Path("names.txt").write_text("a\nb\nc\n")
    second = overlaid(second_preset="scrfd", second_labels="names.txt")[2]
    assert (second.settings.mean, second.names[1]) == ((127.5,) * 3, "b") and second.is_classifier


@pytest.mark.parametrize("chosen", [{"detector": "masks.onnx"}, {"detector_format": "yolov5"}, {}])
def test_the_stored_second_model_outlasts_other_options(chosen, caplog):
    Path("names.txt").write_text("a\nb\nc\n")
    yolo(Path("masks.onnx"), "segment")
    init(second_model="kinds.onnx", second_labels="names.txt", tile_size=64)
    settings, outputs, second = overlaid(**chosen, tile_overlap="0.5")
    assert outputs.keys() > OF_A_CLASSIFIER and second.names[0] == "a"
    assert settings.tile_merge == ("nms" if "detector" in chosen else "greedy_nmm")
    assert "cannot apply" not in caplog.text


def test_an_overlay_warns_of_options_without_effect(caplog):
    init()
    overlaid(second_width="32")
    assert caplog.messages == ["second_width cannot apply without second_model"]


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("", "", r"\A\Z"),
        ("[ -1, 3 ]", "[ -1, 4 ]", r"FAIL .* no 'second.output0' of TYPE_FP32 \[-1, 4\]"),
        ("[ -1, 3 ]", "[ 300, 3 ]", r"FAIL .* declare 'second.output0' as TYPE_FP32 \[-1, 3\]"),
        ("second.output0", "second.other", "FAIL .* gives no 'second.other'"),
        ('{ name: "has_second" data_type: TYPE_BOOL dims: [ -1 ] },', "", "FAIL .* need outputs"),
        ("TYPE_BOOL", "TYPE_INT32", "FAIL .* 'has_second' is declared as TYPE_INT32"),
        ('"classify"', '"raw"', "FAIL .* gives no 'second_labels'"),
        ("second/kinds.onnx", "second/lost.onnx", "FAIL .*lost.onnx' is not there"),
        ("second/kinds.onnx", "lost", "FAIL .* 'lost' is not in the repository"),
        ("second/kinds.onnx", "none", "FAIL .* needs the parameter second_model"),
        ('"gpu_memory_mb"', '"max_tiles"', "warn .* max_tiles cannot apply without tile_size"),
    ],
)
def test_doctor_checks_it(old, new, expected):
    path = init(second_model="kinds.onnx", device="cpu") / "config.pbtxt"
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))
    findings = (each for each in model_checks.check(MODELS) if "/dev/shm" not in each.fact)
    assert re.search(expected, troubles(findings))


def test_shared_memory_counts_its_outputs_and_the_crops_for_another_model():
    add_network(side=224)
    init(second_model="kinds", second_preset="imagenet", device="cpu")
    settings, outputs, _ = loaded()
    assert sizes.bytes_per_image(settings, ["second.logits"], outputs) == 300 * 3 * 4
    (model,) = (each for each in stored.models([MODELS]) if each.name == "detect")
    with_it = shared_memory._need(model, 0, ServerFlags())
    shutil.rmtree(MODELS)
    plain = stored.StoredModel(init(device="cpu"), pbtxt.read(MODELS / "detect"))
    assert with_it - shared_memory._need(plain, 0, ServerFlags()) > 3 * 32 * 3 * 224 * 224 * 4
