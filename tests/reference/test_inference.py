"""What is inferred from real exports of Ultralytics and timm, with no option given."""

import pytest

pytest.importorskip("ultralytics")

import numpy as np
import onnx

from tests.reference.exports import export, photographs
from triton_letterbox import Detector
from triton_letterbox.networks import preflight
from triton_letterbox.networks.inference import describe


@pytest.mark.parametrize(("model", "format"), [("yolo11n", "yolo"), ("yolo11n-obb", "yolo_obb")])
def test_the_limit_of_an_nms_export_is_found_with_and_without_metadata(tmp_path, model, format):
    path = export(model, nms=True, dynamic=True, batch=2)
    described = describe(path, {})
    preflight.require_runnable(described)
    assert (described.settings.detector_format, described.spec.batch) == (format, 2)
    stripped = onnx.load(path)
    del stripped.metadata_props[:]
    onnx.save(stripped, tmp_path / "bare.onnx")
    assert describe(tmp_path / "bare.onnx", described.chosen).spec.batch in (1, 2)


def test_a_dynamic_export_without_nms_takes_any_batch():
    described = describe(export("yolo11n", dynamic=True), {})
    preflight.require_runnable(described)
    assert (described.spec.batch, described.settings.width, len(described.names)) == (None, 160, 80)


def test_a_timm_export_with_its_config_gives_timms_classes(tmp_path):
    timm, torch = pytest.importorskip("timm"), pytest.importorskip("torch")
    from PIL import Image

    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    timm.models._hub.save_config_for_hf(model, tmp_path / "config.json")
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    tensors = torch.stack([transform(Image.open(path)) for path in photographs()])
    torch.onnx.export(model, (tensors[:1],), str(tmp_path / "resnet18.onnx"), dynamo=False)
    with Detector(tmp_path / "resnet18.onnx", device="cpu") as detector, torch.no_grad():
        found = detector([path.read_bytes() for path in photographs()])
        scores, classes = model(tensors).softmax(1).topk(5)
    np.testing.assert_array_equal(found.classes, classes)
    np.testing.assert_allclose(found.scores, scores, atol=1e-5)
