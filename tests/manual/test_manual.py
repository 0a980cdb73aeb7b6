"""The manual's examples run, and its table of settings is the code's."""

import os
import re
import shlex
import subprocess
import sys
import tarfile
from dataclasses import fields
from pathlib import Path

import cv2
import pytest
from PIL import Image

from letterbox_client import Client
from tests.cli.test_run import write
from tests.cli.test_serve import serve
from tests.support import ROOT, assert_row, jpeg, onnx_models
from tests.support.served.harness import command, needs_perf_analyzer
from triton_letterbox.core.presets import PRESETS, Preset
from triton_letterbox.core.settings import DetectSettings, Settings, switch_of

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = [c for page in PAGES for c in re.findall(r"```python\n(.*?)```", page.read_text(), re.S)]


README_SHELL = "".join(re.findall(r"```sh\n(.*?)```", PAGES[0].read_text(), re.S))
README_LINES = README_SHELL.replace("\\\n", "").splitlines()
COMMANDS = [shlex.split(line, comments=True) for line in README_LINES]
OUR_COMMANDS = [
    # `doctor` inspects every Triton on the machine, and fails on those that other tests break.
    pytest.param(words[1:], marks=[pytest.mark.alone] * (words[1] == "doctor"))
    for words in COMMANDS
    if words[:1] == ["triton-letterbox"]
]


@pytest.fixture
def users_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path, {"photo.jpg": jpeg(), "photos/a.jpg": jpeg(), "shards/.keep": b""})
    with tarfile.open("shards/train-0.tar", "w") as shard:
        shard.add("photo.jpg")
    video = cv2.VideoWriter("clip.mp4", cv2.VideoWriter.fourcc(*"mp4v"), 25, (320, 200))
    video.write(cv2.imread("photo.jpg"))
    video.release()
    graph = onnx_models.Graph()  # It finds one object in any picture.
    graph.output("output0", graph.linear([[8, 8, 24, 40, 0.9, 0]] + [[0] * 6] * 299), [300, 6])
    graph.save(Path("yolo11n.onnx"), onnx_models.ultralytics_metadata(end2end=True))
    onnx_models.yolo(Path("yolo11n-cls.onnx"), "classify")


@pytest.mark.parametrize("words", OUR_COMMANDS, ids=str)
def test_the_readmes_commands(words, users_folder):
    if words[0] == "serve":
        with serve(*words[1:]) as (_, _, url), Client(url) as client:
            if words[1:]:
                assert len(client.detect([jpeg()]).boxes[0]) == 1
            else:
                assert_row(client([jpeg()]), 0, jpeg())
    else:
        done = command(*words)
        assert done.returncode == 0 and done.stdout, done.stdout + done.stderr


@needs_perf_analyzer
@pytest.mark.parametrize(("target", "picture"), [("demo", "contact-sheet"), ("perf", "perf/perf")])
def test_the_readmes_make_targets(target, picture, users_folder, tmp_path):
    """In this environment, and in the user's folder."""
    (words,) = (w for w in COMMANDS if w[:2] == ["make", target] and len(w) == 3)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    Path(".venv").symlink_to(sys.prefix)
    words += ["-f", ROOT / "Makefile", "GPU_EXTRA=", "PERF_FLAGS=--concurrency=2 --seconds=1"]
    words += ["--assume-old=.venv/installed", "--assume-old=.venv/installed-perf"]
    subprocess.run(words, env=os.environ | {"HOME": str(tmp_path)}, check=True)
    assert Image.open(f"demo/{picture}.png").width > 500


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_make_targets_exist(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        headings = re.findall("^#+ (.*)", target.read_text(errors="replace"), re.M)
        anchors = [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
        assert anchor in ["", *anchors], f"{file}#{anchor}"
    for name in re.findall(r"(?:^|`)make ([a-z-]+)", page.read_text(), re.M):
        assert f"\n{name}:" in (ROOT / "Makefile").read_text()


@pytest.mark.parametrize("code", EXAMPLES, ids=range(len(EXAMPLES)))
def test_python_examples(code, triton, users_folder):
    if "import torch" in code:
        pytest.importorskip("torch")  # tests/reference runs it
    names = {}
    if "second_labels" in code:
        with serve("yolo11n.onnx", "--second-model", "yolo11n-cls.onnx") as (_, _, url):
            exec(code.replace("grpc://localhost:8001", url), names)
        assert names["found"].second[0]["output0"].shape == (1, 3)
        return
    exec(code.replace("localhost:8001", f"127.0.0.1:{triton.address.grpc_port}"), names)
    if "found" in names:
        assert [len(boxes) for boxes in names["found"].boxes] == [1, 0]
        return
    if "pictures" in names:
        assert (names["crops"].images.shape, names["faces"].errors) == ((2, 3, 224, 224), [None])
        return
    shift = names["batch"].shift if "batch" in names else names["result"].as_numpy("shift")
    assert shift[0].tolist() == [0, 120]


@pytest.mark.parametrize("name", [setting.name for setting in fields(DetectSettings)])
def test_each_setting_is_listed_with_its_default(name):
    page = {"tile_size": "tiles", "second_model": "second-model"}.get(switch_of(name), "detect")
    page = "reference" if hasattr(Settings(), name) else page
    section = (ROOT / f"docs/{page}.md").read_text().split("\n## Settings\n")[1].split("\n## ")[0]
    (default,) = re.findall(rf"^\| [^|]*`{name}`[^|]* \| ([^|]*) \|", section, re.M)
    real = DetectSettings(detector="required").text(name)
    assert ("the preset's" if name in Preset._fields else real) in default


@pytest.mark.parametrize("name", PRESETS)
def test_the_table_of_presets_is_the_codes(name):
    lines = (ROOT / "docs/presets.md").read_text().splitlines()
    row = next(line for line in lines if re.match(rf"\| \[?`{name}`", line))
    columns = ("fit", "anchor", "rounding", "filter", "fill", "channel_order", "mean", "exif")
    listed = {k: v.strip() for k, v in zip(columns, row.split("|")[2:-1], strict=True) if v.strip()}
    listed["fit"], _, fraction = listed["fit"].partition(", of ")
    real = Settings(preset=name)
    imagenet = Settings(preset="imagenet", channel_order=real.channel_order)
    pair = listed["mean"].split(";") if ";" in listed["mean"] else (imagenet.mean, imagenet.std)
    listed["mean"], listed["std"] = pair
    listed["rescale_first"] = "`rescale_first`" in row
    assert Settings(preset=name, crop_fraction=fraction or 1, **listed) == real
