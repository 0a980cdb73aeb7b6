"""The manual's examples run, and its table of settings is the code's."""

import re
from dataclasses import fields

import pytest

from tests.support import ROOT, jpeg
from triton_letterbox.presets import PRESETS, Preset
from triton_letterbox.settings import DetectSettings, Settings

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = [c for page in PAGES for c in re.findall(r"```python\n(.*?)```", page.read_text(), re.S)]


@pytest.mark.parametrize("code", EXAMPLES, ids=range(len(EXAMPLES)))
def test_python_examples(code, triton, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "photo.jpg").write_bytes(jpeg())
    names = {}
    exec(code.replace("localhost:8001", f"127.0.0.1:{triton.address.grpc_port}"), names)
    if "found" in names:
        assert [len(boxes) for boxes in names["found"].boxes] == [1, 0]
        return
    shift = names["batch"].shift if "batch" in names else names["result"].as_numpy("shift")
    assert shift[0].tolist() == [0, 120]


@pytest.mark.parametrize("name", [setting.name for setting in fields(DetectSettings)])
def test_each_setting_is_listed_with_its_default(name):
    page = "reference" if hasattr(Settings(), name) else "detect"
    (default,) = re.findall(
        rf"^\| [^|]*`{name}`[^|]* \| ([^|]*) \|", (ROOT / f"docs/{page}.md").read_text(), re.M
    )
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
    assert Settings(preset=name, crop_fraction=fraction or 1, **listed) == real
