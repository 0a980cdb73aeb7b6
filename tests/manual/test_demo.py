import subprocess
import sys

import pytest
from PIL import Image

from tests.cli.test_run import lines, write
from tests.support import ROOT, jpeg


@pytest.mark.parametrize(("arguments", "good"), [([], 7), (["--images=my photos"], 23)])
def test_the_demo_leaves_a_contact_sheet(tmp_path, arguments, good):
    write(tmp_path / "my photos", {f"{n}.jpg": jpeg(seed=n) for n in range(30)})
    subprocess.run(
        [sys.executable, ROOT / "examples/demo.py", *arguments], cwd=tmp_path, check=True
    )
    codes = [line["error"] and line["error"]["code"] for line in lines(tmp_path / "demo")]
    assert (codes.count(None), codes.count("truncated"), len(codes)) == (good, 1, good + 1)
    sheet = Image.open(tmp_path / "demo" / "contact-sheet.png")
    assert sheet.getpixel((100, 20)) == (114, 114, 114)  # the padding above the first picture
