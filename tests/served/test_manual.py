"""The manual's examples run, and its table of settings is the code's."""

import re
from dataclasses import fields

import pytest

from tests.support import ROOT, jpeg
from triton_letterbox.settings import Settings

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = [c for page in PAGES for c in re.findall(r"```python\n(.*?)```", page.read_text(), re.S)]


@pytest.mark.parametrize("code", EXAMPLES, ids=range(len(EXAMPLES)))
def test_python_examples(code, triton, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "photo.jpg").write_bytes(jpeg())
    names = {}
    exec(code.replace("localhost:8001", f"127.0.0.1:{triton.address.grpc_port}"), names)
    shift = names["batch"].shift if "batch" in names else names["result"].as_numpy("shift")
    assert shift[0].tolist() == [0, 120]


@pytest.mark.parametrize("name", [setting.name for setting in fields(Settings)])
def test_each_setting_is_listed_with_its_default(name):
    (default,) = re.findall(
        rf"^\| [^|]*`{name}`[^|]* \| ([^|]*) \|", (ROOT / "docs/reference.md").read_text(), re.M
    )
    assert Settings().text(name) in default
