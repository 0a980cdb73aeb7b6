"""`layout` and `preprocessor` in a server, its client and the commands."""

import json

import numpy as np
import pytest
from PIL import Image

from letterbox_client import Client, ServerError
from tests.core.test_preprocessor import BIT, saved
from tests.support import emulation, encode, jpeg, on_host, onnx_models, scene
from tests.support.served.detectors import FP32, add_detect, add_detector
from tests.support.served.harness import add_model, command, serving
from tests.triton.test_canvases import PREVIEW
from tests.triton.test_faults import make_faulty, placed
from triton_letterbox import Detector, Letterbox
from triton_letterbox.core import colours
from triton_letterbox.core.settings import Settings
from triton_letterbox.deploy.doctor import models as doctor
from triton_letterbox.modelspec import overlay, pbtxt, repository, stored

FILES = [jpeg(300, 100), b"", encode(scene(400, 200), "PNG")]


def in_process(files, **chosen):
    with Letterbox(device="cpu", **chosen) as letterbox:
        return letterbox(files).images


def run(folder, url):
    """Return the line that `run` writes for the first file, and its messages."""
    (folder / "a.jpg").write_bytes(FILES[0])
    done = command("run", "a.jpg", "--out=out", "--url", url, cwd=folder)
    assert done.returncode == 0, done.stderr
    return json.loads((folder / "out/results.jsonl").read_text()), done.stderr


@pytest.mark.parametrize("kind", [pytest.param(None, id="cpu"), *emulation.EMULATED_AND_REAL])
def test_nhwc_from_the_server_to_a_preview(models, kind, tmp_path):
    chosen = {"preset": "rfdetr", "fit": "contain", "layout": "nhwc", "stride": 8}
    chosen |= {"width": 96, "height": 64}
    add_model(models, edits=[PREVIEW], **chosen, **placed(kind))
    make_faulty(models, kind)
    expected = in_process(FILES, **chosen)
    assert expected.shape == (3, 48, 96, 3)
    with serving(models, shares_memory=True) as triton:
        together, url = triton.infer(FILES, on_error="mark"), triton.address.url("grpc")
        for shared_memory in None, "system":
            with Client(url, shared_memory=shared_memory) as client:
                np.testing.assert_array_equal(on_host(client(FILES).images), expected)
                assert client([]).images.shape == (0, 64, 96, 3)
        line, _ = run(tmp_path, url)
    np.testing.assert_array_equal(together.images, expected)
    picture = colours.picture(Settings(**chosen), expected[0])
    np.testing.assert_allclose(together.preview[0], picture, atol=1)  # a tie may round either way
    np.testing.assert_array_equal(Image.open(tmp_path / "out" / line["preview"]), picture[8:40])


_LAST_PIXELS = """
import numpy as np
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        batches = (request.inputs()[0].as_numpy() for request in requests)
        corners = (np.ascontiguousarray(images[:, -1, -2:, :2]) for images in batches)
        return [pb_utils.InferenceResponse([pb_utils.Tensor("corners", x)]) for x in corners]
"""


def test_detect_takes_the_layout_from_its_detector(models):
    add_detector(models, form="unbatched", inputs={"images": (FP32, [64, 96, 3])})
    (models / "finder/1/model.py").write_text(_LAST_PIXELS)
    with pytest.raises(ValueError, match=r"\[64, 96, 3\], but with these settings it is .*\[3, 64"):
        add_detect(models, detector_format="raw", layout="nchw")
    add_detect(models, detector_format="raw", fit="stretch", device="cpu")
    with serving(models) as triton, Client(triton.address.url("grpc"), model="detect") as client:
        found = client.detect(FILES[::2])
    expected = in_process(FILES[::2], width=96, height=64, fit="stretch", layout="nhwc")
    np.testing.assert_array_equal([x["corners"] for x in found.outputs], expected[:, -1, -2:, :2])


def test_an_nhwc_onnx_file_with_a_preprocessor_in_process_and_served(models, tmp_path):
    path = onnx_models.classifier(tmp_path / "onnx/a.onnx", (224, 224), layout="nhwc")
    chosen = {"preprocessor": saved(tmp_path, BIT), "detector_format": "raw", "device": "cpu"}
    with Detector(path, **chosen) as detector:
        local = detector(FILES[::2])
    options = (f"--{name}={value}" for name, value in chosen.items())
    done = command("init", models, "--detector", path, *options)
    assert done.returncode == 0, done.stderr
    with serving(models) as triton, Client(triton.address.url("grpc"), model="detect") as client:
        served = client.detect(FILES[::2])
    means = in_process(FILES[::2], preprocessor=chosen["preprocessor"]).mean(axis=(2, 3))
    for found in local, served:
        np.testing.assert_allclose([x["logits"] for x in found.outputs], means, atol=1e-3)


def test_init_and_serve_write_a_preprocessor_as_plain_values(models, tmp_path):
    file = saved(tmp_path, BIT)
    expected = Settings.parse({"preprocessor": file, "layout": "nhwc"})
    done = command("init", models, "--preprocessor", file.name, "--layout=nhwc", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    repository.write(tmp_path / "plain", {})
    chosen = {"preprocessor": str(file), "layout": "nhwc"}
    overlay.write(tmp_path / "plain", chosen, tmp_path / "served")
    file.unlink()
    for model in stored.models([models, tmp_path / "served"]):
        assert model.settings() == expected
        assert pbtxt.tensors(model.config.output)["images"] == (FP32, [224, 224, 3])


def by_hand(models, name, **chosen):
    """A model whose config.pbtxt names a config in its version folder, and has no canvas."""
    line = 'parameters {{ key: "{}" value {{ string_value: "{}" }} }}'.format
    edits = [(line("width", 224), line("preprocessor", "own.json")), (line("height", 224), "")]
    add_model(models, name, edits, width=224, height=224, device="cpu", **chosen)
    return saved(models / name / "1", BIT, "own.json")


def test_a_canvas_that_is_left_beside_a_preprocessor_is_warned_of(models, caplog):
    line = 'parameters { key: "preprocessor" value { string_value: "." } }\nbackend:'
    add_model(models, edits=[("backend:", line)])
    saved(models / "letterbox/1", BIT)
    list(doctor.check(models))
    assert "replace the preprocessor's canvas of 224 x 224" in caplog.text


def test_a_preprocessor_in_config_pbtxt(models, tmp_path, monkeypatch):
    file = by_hand(models, "letterbox")
    by_hand(models, "strided", stride=14)
    assert not [finding for finding in doctor.check(models) if finding.level == "FAIL"]
    # The client must not take this for the server's file.
    (tmp_path / "own.json").write_text("not a config")
    monkeypatch.chdir(tmp_path)
    with serving(models) as triton, Client(url := triton.address.url("grpc")) as client:
        np.testing.assert_array_equal(client(FILES).images, in_process(FILES, preprocessor=file))
        line, messages = run(tmp_path, url)
        with (
            Client(url, model="strided") as strided,
            pytest.raises(ServerError, match="init --pre"),
        ):
            strided(FILES)
    assert np.load(tmp_path / "out" / line["tensor"]).shape == (3, 224, 224)
    assert line["preview"] is None and "no previews" in messages
