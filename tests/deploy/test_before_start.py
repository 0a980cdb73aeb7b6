"""What `serve` and the other commands refuse, or warn of, before they start Triton."""

import re
import shutil
import struct
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest

from tests.support import half, jpeg
from tests.support.served.detectors import add_detect, add_detector
from tests.support.served.harness import EXPLICIT_LOADING, add_model
from triton_letterbox import cli
from triton_letterbox.cli import serve
from triton_letterbox.core.errors import SetupError
from triton_letterbox.deploy import install, launch
from triton_letterbox.deploy.doctor import models as model_checks
from triton_letterbox.modelspec import repository

CACHE = "response_cache { enable: true }"
PHOTO = jpeg(64, 48)


def warm_up(data, dims=9, kind="UINT8", batch=1):
    tensor = f"data_type: TYPE_{kind} dims: {dims} {data}"
    inputs = f'inputs {{ key: "image_bytes" value {{ {tensor} }} }}'
    return f'model_warmup {{ name: "w" batch_size: {batch} {inputs} }}'


ZEROS, FROM_A_FILE = warm_up("zero_data: true"), 'input_data_file: "sample"'


def append(model, text, sample=None):
    with (model / "config.pbtxt").open("a") as config:
        config.write(f"\n{text}\n")
    if sample is not None:
        (model / "warmup").mkdir()
        (model / "warmup" / "sample").write_bytes(sample)


class Started(Exception):
    """The command has come as far as starting Triton."""


@pytest.fixture
def outcome(models, monkeypatch, capsys, caplog):
    """Run `serve` up to the start of Triton. Return "refused: ..." or "started: " and warnings."""

    def start(*_):
        raise Started

    monkeypatch.setattr(serve, "Server", start)
    monkeypatch.setattr(launch, "Server", start)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1 << 40))
    monkeypatch.setattr(cli.signal, "signal", lambda *_: None)

    def run(*arguments):
        caplog.clear()
        try:
            assert cli.main(["serve", "--model-repository", str(models), *arguments]) == 2
        except Started:
            return "started: " + "\n".join(caplog.messages)
        return f"refused: {capsys.readouterr().err}"

    return run


@pytest.mark.parametrize(
    ("text", "sample", "expected"),
    [
        (ZEROS, None, "refused: .* no image.* remove model_warmup"),
        (warm_up("random_data: true"), None, "refused: .* no image"),
        (warm_up("zero_data: true", batch=0), None, r"started: \Z"),  # Triton skips such a sample
        (warm_up(FROM_A_FILE, len(PHOTO)), PHOTO, r"started: \Z"),
        (warm_up(FROM_A_FILE, 9), b"some text", "refused: .* 'sample' .*unknown_format"),
        (warm_up(FROM_A_FILE, len(half(PHOTO))), PHOTO, "refused: .*truncated"),
        (warm_up(FROM_A_FILE, 99999), PHOTO, r"refused: .* its dims are \[99999\]"),
        (warm_up(FROM_A_FILE), None, "refused: .*No such file"),
        (warm_up(FROM_A_FILE, 1, "STRING"), PHOTO, "refused: .* start with the length"),
        (warm_up(FROM_A_FILE, 1, "STRING"), struct.pack("<I", len(PHOTO)) + PHOTO, "started"),
    ],
    ids=["zeros", "noise", "skipped", "image", "text", "cut", "short", "absent", "bare", "framed"],
)
def test_a_warm_up(models, outcome, text, sample, expected):
    add_model(models)
    append(models / "letterbox", text, sample)
    assert re.match(expected, outcome())
    has_failed = any(finding.level == "FAIL" for finding in model_checks.check(models))
    assert has_failed == expected.startswith("refused")


def test_a_warm_up_with_zeros_is_harmless_where_bad_images_are_marked(models, outcome):
    add_model(models)
    append(models / "letterbox", ZEROS)
    assert outcome("--on-error=mark") == "started: "


def test_a_warm_up_of_detect_needs_its_detector(models, outcome):
    add_detector(models)
    add_detect(models)
    append(models / "detect", warm_up(FROM_A_FILE, len(PHOTO)), PHOTO)
    assert re.match("started: detect: .* unless its detector has loaded first", outcome())
    shutil.rmtree(models / "finder")
    assert "detect: its detector 'finder' is not in the repository" in outcome()


@pytest.fixture
def ensemble(models):
    add_detector(models)
    return repository.write_ensemble(models, {"detector": "finder"})


def test_only_a_model_that_is_loaded_stops_the_start(models, ensemble, outcome):
    append(models / "letterbox", ZEROS)
    append(models / "finder", ZEROS)  # which suits a detector
    explicit = "--", EXPLICIT_LOADING
    said = outcome(*explicit, "--load-model=finder")
    assert re.fullmatch("started: letterbox, if it is loaded: .* no image.*", said)
    for name in "letterbox", "ensemble", "*":
        assert outcome(*explicit, "--load-model", name).startswith("refused")
    with pytest.raises(SetupError, match="no image"), launch.own_server(models, "ensemble", {}):
        pass


def test_an_ensembles_warm_up(ensemble, outcome):
    append(ensemble, ZEROS)
    assert re.match("refused: .*ensemble: .* remove model_warmup", outcome())


@pytest.mark.parametrize("name", ["letterbox", "ensemble", "outer", "finder"])
def test_a_cache_is_refused_wherever_it_holds_our_answers(models, ensemble, outcome, name):
    outer = shutil.copytree(ensemble, models / "outer") / "config.pbtxt"
    outer.write_text(outer.read_text().replace('"letterbox"', '"ensemble"'))
    append(models / name, CACHE)
    assert outcome() == "started: "
    refused = "started" if name == "finder" else f"refused: .*{name}: .* remove response_cache"
    for flag in "--cache-config=local,size=1048576", "--response-cache-byte-size=1048576":
        assert re.match(refused, outcome("--", flag))


def test_the_drain_follows_the_configuration_that_the_server_chooses(models, outcome, monkeypatch):
    add_detector(models)
    add_detect(models)
    (models / "detect/configs").mkdir()
    (models / "detect/config.pbtxt").rename(models / "detect/configs/live.pbtxt")
    start, flush = MagicMock(), MagicMock()
    server = start.return_value.__enter__.return_value
    server.process.wait.side_effect, server.process.returncode = KeyboardInterrupt, 0
    monkeypatch.setattr(serve, "Server", start)
    monkeypatch.setattr(serve.probe, "flush", flush)
    assert (
        cli.main(["serve", f"--model-repository={models}", "--", "--model-config-name=live"]) == 0
    )
    flush.assert_called_once()


def test_a_python_model_without_its_program(models, outcome):
    add_model(models)
    (models / "letterbox" / "2").mkdir()
    assert "letterbox: it has no file '2/model.py'" in outcome()
    append(models / "letterbox", "version_policy { specific { versions: 1 } }")
    assert outcome() == "started: "


def test_dockers_small_shared_memory(models, outcome, monkeypatch, caplog):
    add_model(models)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=64 << 20))
    assert re.match("started: /dev/shm has 64 MB free.* --shm-size=", outcome())
    assert any("--shm-size=" in finding.fix for finding in model_checks.check(models))
    caplog.clear()
    with pytest.raises(Started), launch.own_server(models, "letterbox", {}):
        pass
    assert "--shm-size=" in caplog.text


@pytest.mark.parametrize(
    ("arguments", "exposed"),
    [
        ("", None),
        ("--host=localhost", None),
        ("--host=::1", None),
        ("--host=127.0.0.2 -- --grpc-address=[::ffff:127.0.0.1]", None),
        ("--host=0.0.0.0", "'0.0.0.0'"),
        ("--host=::", "'::'"),
        ("--host=192.0.2.1", "'192.0.2.1'"),
        ("-- --http-address=0.0.0.0", "'0.0.0.0'"),
        ("-- --grpc-addr [::]", "'::'"),
        ("-- --metrics-address=0.0.0.0", "'0.0.0.0'"),
        ("-- --allow-sagemaker=ON", "'0.0.0.0'"),
        ("-- --allow-vertex-ai=1", "'0.0.0.0'"),
        ("-- --grpc-address=0.0.0.0 --allow-grpc=false", None),
        ("-- --http-address=0.0.0.0 --http-address=127.0.0.1", None),
    ],
)
def test_an_old_triton_beyond_loopback(models, outcome, monkeypatch, arguments, exposed):
    monkeypatch.setattr(install, "installed_server", lambda: None)
    add_model(models)
    expected = rf"this Triton \(24.10\) will listen on {exposed}\. .*CVE-2025-23310.*"
    assert re.fullmatch("started: " + expected * bool(exposed), outcome(*arguments.split()))


@pytest.mark.parametrize(
    ("release", "warns"), [("25.06", True), ("25.07", False), ("26.01", False), ("", True)]
)
def test_an_installed_triton_beyond_loopback(models, outcome, monkeypatch, release, warns):
    monkeypatch.setattr(install, "installed_server", lambda: "/opt/tritonserver/bin/tritonserver")
    monkeypatch.setenv("NVIDIA_TRITON_SERVER_VERSION", release)
    add_model(models)
    assert ("CVE" in outcome("--host=0.0.0.0")) == warns
