"""The commands with a user's own ONNX file, and with an export in the repository."""

import base64
import json
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import urllib3

from letterbox_client import Client
from tests.cli.test_run import lines
from tests.cli.test_serve import ANY_PORTS, serve
from tests.release.stored import V1
from tests.support import ROOT, encode, onnx_models
from tests.support.served.detectors import add_detector, with_rectangle
from tests.support.served.harness import command, serving
from triton_letterbox import cli
from triton_letterbox.core.errors import SetupError
from triton_letterbox.deploy import launch
from triton_letterbox.deploy.doctor import onnx_runtime
from triton_letterbox.gpu import cuda
from triton_letterbox.modelspec import pbtxt, stored, templates
from triton_letterbox.modelspec.flags import ServerFlags

AWKWARD = "my 'best' \"猫\" $(model).ONNX"
COLOURS = [encode(np.full((128, 128, 3), 255 * row, np.uint8), "PNG") for row in np.eye(3)]
BOXES = onnx_models.boxes((128, 128))


@pytest.fixture(autouse=True)
def users_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("photos").mkdir()
    for number, file in enumerate(COLOURS):
        Path(f"photos/{number}.png").write_bytes(file)


@pytest.fixture
def call(capsys):
    """Run a command that starts no server in this process, and return its status and stderr."""

    def call(*words):
        options = cli._options(words)
        try:
            return options.main(options), capsys.readouterr().err
        except (SetupError, ValueError) as error:
            return 2, str(error)

    return call


@pytest.fixture
def only_the_cpu_package(monkeypatch):
    """A machine with a GPU, and with the ONNX Runtime that cannot use it."""
    monkeypatch.setattr(cuda, "gpu_count", lambda: 1)
    monkeypatch.setattr("onnxruntime.get_available_providers", lambda: ["CPUExecutionProvider"])


def assert_finds_the_colours(url, names=("red", "green", "blue")):
    with Client(url) as client:
        found = client.detect(COLOURS)
    assert [list(each) for each in found.labels] == [[name] for name in names]
    np.testing.assert_allclose(np.concatenate(found.boxes), BOXES, atol=1e-3)
    return found


def parameters(model):
    return pbtxt.parameters(pbtxt.read(Path(model)))


def test_serve_takes_a_file_of_any_name_and_tritons_flags():
    onnx_models.yolo(Path(AWKWARD), nms=True, external_data="猫.data")
    with serve(AWKWARD, "--confidence=0.5", "--", "--exit-timeout-secs", "7") as (_, server, url):
        assert_finds_the_colours(url)
        assert server.cmdline()[-2:] == ["--exit-timeout-secs", "7"]


def test_tritons_flags_are_never_taken_for_the_model():
    options = cli._options(["serve", "--", "--log-verbose", "1"])
    assert (options.file, options.flags) == (None, ["--log-verbose", "1"])


def test_run_prints_what_it_inferred_and_takes_labels():
    onnx_models.yolo(Path("a.onnx"), dynamic=False, batch=2)
    Path("names.txt").write_text("rot\ngrün\nblau\n")
    options = "--model=a.onnx", "--labels=names.txt", "--classes=rot,grün", "--out=found"
    done = command("run", "photos", *options)
    assert done.returncode == 0 and "Canvas   64 x 64 (from its shapes)" in done.stderr
    assert [line["labels"] for line in lines(Path("found"))] == [["rot"], ["grün"], []]


def test_run_tells_where_a_model_goes(call):
    onnx_models.yolo(Path("a.onnx"))
    done = command("run", "photos", "a.onnx", "--out=found")
    assert done.returncode == 1 and "give it as --model FILE" in done.stderr
    status, said = call("run", "photos", "--model=absent.pt", "--out=found")
    assert status == 2 and "'absent.pt' is no ONNX file" in said


def test_scan_keeps_the_models_canvas_and_its_own_stdout():
    onnx_models.yolo(Path("a.onnx"), dynamic=False)
    done = command("scan", "photos", "--model=a.onnx", "--json")
    assert json.loads(done.stdout)["summary"]["good"] == 3


def test_init_writes_a_repository_that_needs_nothing_else(tmp_path, call):
    source = Path("export")
    onnx_models.detr(source / "onnx/model.onnx")
    (source / "preprocessor_config.json").write_text(
        '{"image_processor_type": "RTDetrImageProcessor", "size": [64, 64]}'
    )
    (source / "config.json").write_text(json.dumps({"id2label": onnx_models.NAMES}))
    for _ in range(2):
        assert call("init", "first", "--detector=export/onnx/model.onnx")[0] == 0
    shutil.rmtree(source)
    models = Path("first").rename(tmp_path / "modèles")
    count = pbtxt.read(models / "detect").instance_group[0].count
    assert (count, int(parameters(models / "detect")["gpu_memory_mb"]) / count) == (
        templates.ONNX_INSTANCES,
        1024,
    )
    with serving(models) as triton:
        assert_finds_the_colours(triton.address.url("grpc"))


def test_init_copies_external_data_and_keeps_a_stored_network(call):
    onnx_models.yolo(Path("a.onnx"), external_data="a.data")
    assert call("init", "models", "--detector=a.onnx")[0] == 0
    for name in "a.onnx", "a.data":
        copy = Path("models/detect/1", name)
        assert not copy.is_symlink() and copy.read_bytes() == Path(name).read_bytes()
    onnx_models.yolo(Path("a.onnx"), end2end=True)
    status, said = call("init", "models", "--detector=a.onnx")
    assert status == 2 and "a.onnx' exists with other content" in said


def test_a_model_whose_name_ends_in_onnx_is_still_a_model(call):
    add_detector(Path("models"), "x.onnx")
    onnx_models.yolo(Path("x.onnx"))
    assert call("init", "models", "--detector=x.onnx", "--name=x")[0] == 0
    assert [path.name for path in Path("models/x/1").iterdir()] == ["model.py"]
    Path("a.jpg").write_bytes(with_rectangle((200, 100), [20, 40, 60, 80])[0])
    done = command("run", "a.jpg", "--model=x", "--model-repository=models", "--out=o")
    assert done.returncode == 0 and Path("models/x.onnx/1/calls.jsonl").exists()


def test_options_put_another_network_and_names_into_a_stored_model(call):
    onnx_models.yolo(Path("a.onnx"), "classify", (32, 32))
    assert call("init", "models", "--detector=a.onnx", "--max-pixels=1000000")[0] == 0
    before = Path("models/detect/config.pbtxt").read_text()
    onnx_models.yolo(Path("new/a.onnx"), "pose", external_data="a.data")
    Path("names.txt").write_text("x\ny\nz\n")
    with serve(
        "--model-repository=models", "--detector=new/a.onnx", "--labels=names.txt"
    ) as started:
        found = assert_finds_the_colours(started[2], "xyz")
    assert found.keypoints[0].shape == (1, 2, 3)
    assert Path("models/detect/config.pbtxt").read_text() == before


@pytest.mark.parametrize(("stored_as", "served_as"), [("yolo", "raw"), ("raw", "yolo")])
def test_an_option_changes_a_stored_format_to_or_from_raw(tmp_path, call, stored_as, served_as):
    onnx_models.yolo(Path("a.onnx"))
    call("init", "models", "--detector=a.onnx", f"--detector-format={stored_as}")
    view = launch.models_to_serve(Path("models"), {"detector_format": served_as}, tmp_path / "view")
    with serving(view) as triton, urllib3.connection_from_url(triton.address.url("http")) as http:
        body = {"image": base64.b64encode(COLOURS[1]).decode()}
        answer = http.request("POST", "/v2/models/detect_json/generate", json=body).json()
    result = json.loads(answer["result"])
    if served_as == "raw":
        assert [row[1] for row in result["outputs"]["output0"][4:]] == [0, 1, 0]
    else:
        (found,) = result["detections"]
        assert found == {"label": "green", "class": 1, "score": 1, "box": BOXES[1].tolist()}


def test_a_config_that_is_edited_to_raw_must_declare_the_networks_outputs(call):
    onnx_models.yolo(Path("a.onnx"))
    call("init", "models", "--detector=a.onnx")
    config = Path("models/detect/config.pbtxt")
    config.write_text(config.read_text().replace('"yolo"', '"raw"'))
    done = command("run", "photos", "--model=detect", "--model-repository=models", "--out=found")
    assert done.returncode == 2 and "output0: declare those in place of boxes" in done.stderr


def test_labels_and_a_preprocessor_are_found_from_the_shells_folder(tmp_path, call):
    onnx_models.yolo(Path("a.onnx"))
    call("init", "models", "--detector=a.onnx")
    Path("names.txt").write_text("x\ny\nz\n")
    Path("config.json").write_text('{"pretrained_cfg": {"input_size": [3, 96, 96]}}')
    chosen = {"labels": "names.txt", "preprocessor": "config.json"}
    view = launch.models_to_serve(Path("models"), chosen, tmp_path / "view")
    settings = stored.models([view])[0].settings()
    assert (settings.width, settings.filter) == (96, "bicubic")
    names = json.loads((view / "detect/1" / settings.labels).read_text())["id2label"]
    assert [*names.values()] == ["x", "y", "z"]
    assert not Path("models/detect/1", settings.labels).exists()


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        (["serve", "absent.onnx", *ANY_PORTS], "'absent.onnx' is not there"),
        (["serve", "best.pt", *ANY_PORTS], "export it to ONNX"),
        (["serve", "bare.onnx", *ANY_PORTS], "give --preset"),
        (["serve", "bare.onnx", "--detector=x"], "either MODEL.onnx or --detector"),
        (["run", "photos", "--out=found", "--model=best.pt"], "export it to ONNX"),
        (
            ["run", "photos", "--out=found", "--model=./bare.onnx", "--url=grpc://127.0.0.1:1"],
            "name of a model there",
        ),
        (["init", "models", "--detector=best.pt"], "export it to ONNX"),
        (["init", "models", "--detector=bare.onnx", "--ensemble"], "leave out --ensemble"),
    ],
)
def test_a_mistake_is_told_before_any_server_starts(call, monkeypatch, words, reason):
    monkeypatch.delattr("triton_letterbox.deploy.install.server_command")
    Path("best.pt").write_bytes(b"PK\x03\x04")
    onnx_models.classifier(Path("bare.onnx"))
    status, said = call(*words)
    assert status == 2 and reason in said and not Path("models").exists()


@pytest.mark.parametrize("package", ["onnx", "onnxruntime"])
def test_a_missing_extra_is_told_for_a_file_and_for_a_stored_model(call, monkeypatch, package):
    onnx_models.yolo(Path("a.onnx"))
    call("init", "models", "--detector=a.onnx")
    monkeypatch.setitem(sys.modules, package, None)
    for what in "a.onnx", "--model-repository=models":
        status, said = call("serve", what, *ANY_PORTS)
        assert status == 2 and "'.[server,onnx]'" in said


def test_a_gpu_that_the_runtime_cannot_use_is_never_passed_over(
    tmp_path, call, caplog, only_the_cpu_package
):
    chosen = {"detector": onnx_models.yolo(Path("a.onnx"))}
    models = launch.models_to_serve(None, chosen, tmp_path / "auto")
    assert "KIND_CPU" in (models / "detect/config.pbtxt").read_text()
    assert "the CPU is used: the installed ONNX Runtime cannot use a GPU" in caplog.text
    with pytest.raises(SetupError, match="cannot use a GPU"):
        launch.models_to_serve(None, chosen | {"device": "cuda"}, tmp_path / "cuda")
    for device in "auto", "cuda":
        call("init", f"stored-{device}", "--detector=a.onnx", f"--device={device}")
    caplog.clear()
    launch.check_before_start(Path("stored-auto"), ServerFlags())
    assert "cannot use a GPU" in caplog.text
    with pytest.raises(SetupError, match="cannot use a GPU"):
        launch.check_before_start(Path("stored-cuda"), ServerFlags())


@pytest.mark.parametrize(
    ("installed", "level", "fact"),
    [
        ([], "ok", "no ONNX Runtime"),
        (["onnxruntime"], "warn", "cannot use the GPU"),
        (["onnxruntime", "onnxruntime-gpu"], "warn", "overwritten each other"),
    ],
)
def test_doctor_on_onnx_runtime(monkeypatch, only_the_cpu_package, installed, level, fact):
    monkeypatch.setattr(onnx_runtime, "version_of", dict.fromkeys(installed, "1.30").get)
    (finding,) = onnx_runtime.check()
    assert finding.level == level and fact in finding.fact


def test_an_nms_export_in_the_layout_of_ultralytics_guide_loses_no_image(models, call):
    """Its config has only the metadata, and its batcher would join calls into batches of 4."""
    onnx_models.yolo(models / "finder/1/export.onnx", "pose", nms=True)
    shutil.copy(ROOT / "tests/support/served/onnx_backend.py", models / "finder/1/model.py")
    metadata = pbtxt.quoted(str(onnx_models.ultralytics_metadata("pose", nms=True)))
    (models / "finder/config.pbtxt").write_text(
        f'parameters {{ key: "metadata" value {{ string_value: {metadata} }} }}'
    )
    status, said = call("init", str(models), "--detector=finder")
    assert status == 0 and "at most 1 in a call, padded to 4" in said
    shutil.rmtree(models / "detect_json")
    # This model is the first release's, but leaves the task and the canvas to the metadata.
    config = shutil.copytree(V1 / "detector/detect", models / "old") / "config.pbtxt"
    left_out = '"width"', '"height"', '"detector_format"'
    kept = (line for line in config.open() if not any(key in line for key in left_out))
    config.write_text("".join(kept))

    with serving(models) as triton, ThreadPoolExecutor(6) as pool:
        found = assert_finds_the_colours(triton.address.url("grpc"))
        calls = [(model, row) for model in ("detect", "old") for row in range(3)] * 2
        results = list(pool.map(lambda c: triton.call([COLOURS[c[1]]], model=c[0]), calls))
    assert found.keypoints[2].shape == (1, 2, 3)
    for (_, row), result in zip(calls, results, strict=True):
        assert result.as_numpy("count").tolist() == [[1]]
        np.testing.assert_allclose(result.as_numpy("boxes")[0, 0], BOXES[row], atol=1e-3)
    assert {*(models / "finder/1/sizes.txt").read_text().split()} == {"4"}
