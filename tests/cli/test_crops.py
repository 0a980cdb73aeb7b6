"""`run --save-crops`."""

import json
from contextlib import closing

import numpy as np
import pytest
from PIL import Image

from letterbox_client import Record
from letterbox_client.model import Model
from tests.cli.test_run import lines, write
from tests.support import decoded, encode, noise, onnx_models, opencv_decode
from tests.support.served.harness import command
from triton_letterbox.cli.job.labels import Labels
from triton_letterbox.cli.job.layouts import Wanted, layout_for
from triton_letterbox.cli.job.ledger import Finished, Ledger
from triton_letterbox.cli.job.model import JobModel, Outcome
from triton_letterbox.cli.job.writer import Writer
from triton_letterbox.core.results import Found

PIXELS = noise(90, 60)
BOX = [10.9, 5.2, 50.7, 40.99]


def saved(out, files, boxes, labels=None, name="a", **parameters):
    """Write the folder as if a server had found these boxes in each file, and return its lines."""
    classes = np.arange(len(boxes), dtype=np.int32)
    labels = labels or ["thing"] * len(boxes)
    found = Found(np.float32(boxes).reshape(-1, 4), np.ones(len(boxes), "f4"), classes, labels)
    served = Model("detect", {}, {}, {"detector": "any", **parameters}, 1, 1 << 28)
    known = served.name, served.settings(), served.hides_pixels, served.format
    model = JobModel(*known, (), {}, served.max_bytes, {}, None)
    layout = layout_for(model, Wanted(crops=True), Labels(None), threads=2)
    out.mkdir(exist_ok=True)
    with closing(Ledger(out, {}, Finished())) as ledger:
        outcomes = [Outcome(Record(out / name, data=file), None, found) for file in files]
        Writer(out, layout, ledger, 2, print).write([outcomes])
    return lines(out)


def assert_crop(path, expected):
    np.testing.assert_array_equal(np.asarray(Image.open(path)), expected)


@pytest.mark.parametrize("exif", [True, False])
def test_a_crop_is_in_the_frame_of_the_boxes(tmp_path, exif):
    files = [encode(PIXELS, "JPEG", orientation) for orientation in range(1, 9)]
    for file, line in zip(files, saved(tmp_path, files, [BOX], exif=str(exif)), strict=True):
        picture = opencv_decode(file if exif else files[0])
        assert_crop(tmp_path / line["crops"][0], picture[5:40, 10:50])


def test_every_format_has_crops(tmp_path):
    formats = "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "JPEG2000", "AVIF"
    files = [encode(PIXELS, format) for format in formats]
    for file, line in zip(files, saved(tmp_path, files, [BOX]), strict=True):
        assert_crop(tmp_path / line["crops"][0], decoded(file)[5:40, 10:50])


def test_a_picture_that_is_too_long_for_a_preview_has_whole_crops(tmp_path):
    pixels = noise(20_000, 30)
    (line,) = saved(tmp_path, [encode(pixels, "PNG")], [[19_900, 3, 19_990, 25]])
    assert Image.open(tmp_path / line["preview"]).width == 16384
    assert_crop(tmp_path / line["crops"][0], pixels[3:25, 19_900:19_990])


def test_boxes_are_clipped_and_an_empty_one_has_no_crop(tmp_path):
    boxes = [[3.1, 4, 3.9, 9], [-5, -5, 900, 7], [20, 9, 10, 30], [90, 0, 95, 9], [0, 59, 1, 60]]
    (line,) = saved(tmp_path, [encode(PIXELS, "PNG")], boxes)
    assert [crop is not None for crop in line["crops"]] == [False, True, False, False, True]
    assert_crop(tmp_path / line["crops"][1], PIXELS[:7])
    assert_crop(tmp_path / line["crops"][4], PIXELS[59:, :1])


def test_a_picture_without_detections_has_an_empty_list(tmp_path):
    assert saved(tmp_path, [encode(PIXELS)], [])[0]["crops"] == []


def test_odd_names_stay_inside_the_folder_and_apart(tmp_path):
    out, labels = tmp_path / "out", ["..", "../../up", "a/b", "a_b", "", "a\0\nb", "𠀀" * 300]
    both = saved(out, [encode(PIXELS)] * 2, [BOX] * len(labels), labels, name="𠀀" * 60)
    listed = [out / crop for line in both for crop in line["crops"]]
    assert sorted(listed) == sorted(out.glob("crops/*/*")) == sorted(tmp_path.rglob("*.png"))
    assert len(list(out.glob("crops/*"))) == len(labels)


def test_a_crop_that_cannot_be_saved_costs_only_itself(tmp_path, caplog):
    write(tmp_path, {"crops/0-thing": b"a file where the class's folder would be"})
    (line,) = saved(tmp_path, [encode(PIXELS)], [BOX, BOX])
    assert line["crops"] == [None, "crops/1-thing/000000-a.1.png"]
    assert "crop 0 is not saved" in caplog.text


def test_a_picture_that_does_not_decode_here_keeps_its_line(tmp_path, caplog):
    bad, good = saved(tmp_path, [b"not an image", encode(PIXELS)], [BOX])
    assert (bad["crops"], len(bad["boxes"]), bool(good["crops"][0])) == ([None], 1, True)
    assert "gets no crops" in caplog.text


def test_a_full_disk_ends_the_run(tmp_path):
    (tmp_path / "crops/0-thing").mkdir(parents=True)
    (tmp_path / "crops/0-thing/000000-a.0.png").symlink_to("/dev/full")
    with pytest.raises(OSError, match=r"No space left.*000000-a\.0\.png"):
        saved(tmp_path, [encode(PIXELS)], [BOX])


@pytest.mark.parametrize(
    ("parameters", "reason"),
    [
        ({"detector_format": "classify"}, "gives none, since its format is classify"),
        ({"detector_format": "raw"}, "gives none, since its format is raw"),
        ({"preprocessor": "config.json"}, "in a preprocessor file on the server"),
    ],
)
def test_a_model_that_cannot_have_crops_is_refused(tmp_path, parameters, reason):
    with pytest.raises(ValueError, match=reason):
        saved(tmp_path, [], [], **parameters)
    assert not list(tmp_path.iterdir())


def test_with_an_onnx_file(tmp_path):
    pixels = noise(160, 160) // 4 + np.uint8([190, 0, 0])
    write(tmp_path, {"a.png": encode(pixels, "PNG"), "b.png": b"not an image"})
    onnx_models.yolo(tmp_path / "a.onnx", "obb")
    done = command("run", ".", "--model=a.onnx", "--save-crops", "--out=out", cwd=tmp_path)
    assert done.returncode == 1, done.stderr
    good, bad = lines(tmp_path / "out")
    assert (good["crops"], bad["crops"]) == (["crops/0-red/000000-a.png.0.png"], None)
    left, top, right, bottom = map(int, good["boxes"][0])
    assert_crop(tmp_path / "out" / good["crops"][0], pixels[top:bottom, left:right])


def test_with_a_url_a_rerun_skips_its_own_crops(tmp_path, triton):
    pixels = noise(90, 60) // 8
    pixels[10:40, 20:70, 1] = 255
    write(tmp_path, {"a.png": encode(pixels, "PNG")})
    words = "run", ".", "--out=out", "--save-crops", "--url", triton.address.url("http")
    for _ in range(2):
        assert command(*words, "--model=detect", cwd=tmp_path).returncode == 0
    line = json.loads((tmp_path / "out/results.jsonl").read_text())
    left, top, right, bottom = map(int, line["boxes"][0])
    assert_crop(tmp_path / "out" / line["crops"][0], pixels[top:bottom, left:right])
    refused = command(*words, cwd=tmp_path)
    assert refused.returncode == 2 and "--save-crops needs boxes" in refused.stderr
