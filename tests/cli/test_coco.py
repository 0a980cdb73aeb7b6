"""`run --coco`, whose file pycocotools scores."""

import argparse
import json
import math
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from letterbox_client.datasets import WHOLE
from tests.client.datasets.web_server import web_server
from tests.client.datasets.writers import tar_bytes
from tests.support import encode, onnx_models
from tests.support.served.harness import command
from triton_letterbox.cli import coco

# No id is a class's number or in a file's name, and neither order is the model's or the folder's.
CATEGORIES = {"Blue": 3, "RED": 90, "yellow": 1, "green": 17}
IMAGES = {"1.png": 500, "2.png": 41, "more/1.png": 7, "more/猫.png": 2}
SIZE = 128, 96


@pytest.fixture(autouse=True)
def users_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def annotate(images, categories=CATEGORIES, objects=(), encoding="utf-8"):
    """Write truth.json from ids by name. An image may also be given as its entry."""
    entries = [
        each if isinstance(each, dict) else {"id": each, "file_name": name}
        for name, each in images.items()
    ]
    pairs = categories.items() if isinstance(categories, dict) else categories
    root = {
        "images": entries,
        "categories": [{"id": id, "name": name} for name, id in pairs],
        "annotations": [{"id": n, **each} for n, each in enumerate(objects, 1)],
    }
    Path("truth.json").write_text(json.dumps(root, ensure_ascii=False), encoding)


def draw_photos():
    """Write pictures with three rectangles each, and annotations from the same numbers."""
    objects, images = [], {}
    for number, (name, id) in enumerate(IMAGES.items()):
        pixels = np.zeros((*SIZE[::-1], 3), np.uint8)
        for channel, category in enumerate(("RED", "green", "Blue")):
            x, y, w, h = 4 + 40 * channel, 6 + 14 * number, 20 + 4 * number, 36 - 6 * channel
            pixels[y : y + h, x : x + w, channel] = 255
            points = np.insert(onnx_models.FACE * (w, h) + (x, y), 2, 2, axis=1)
            objects.append(
                {"image_id": id, "category_id": CATEGORIES[category], "iscrowd": 0}
                | {"bbox": [x, y, w, h], "area": w * h}
                | {"segmentation": [[x, y, x + w, y, x + w, y + h, x, y + h]]}
                | {"keypoints": points.ravel().tolist(), "num_keypoints": 5}
            )
        Path("photos", name).parent.mkdir(exist_ok=True)
        Path("photos", name).write_bytes(encode(pixels, "PNG"))
        images[name] = {"id": id, "file_name": name, "width": SIZE[0], "height": SIZE[1]}
    annotate(images, objects=objects)


def precision(kind, results="coco.json"):
    truth = COCO("truth.json")
    evaluation = COCOeval(truth, truth.loadRes(results), kind)
    evaluation.params.kpt_oks_sigmas = np.full(5, 0.025)
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return evaluation.stats[0]


def run(*more, input="photos", out="found", annotations="truth.json"):
    options = "--model", "model.onnx", "--coco", "coco.json", "--coco-annotations", annotations
    return command("run", input, "--out", out, *options, *more)


def written():
    return json.loads(Path("coco.json").read_text())


@pytest.mark.parametrize(
    ("task", "kinds"),
    [
        ("detect", ["bbox"]),
        ("segment", ["bbox", "segm"]),
        ("pose", ["bbox", "keypoints"]),
        ("obb", ["bbox", "segm"]),
    ],
)
def test_a_detector_that_is_right_scores_one(task, kinds):
    draw_photos()
    onnx_models.finder(Path("model.onnx"), task)
    ended = run()
    assert ended.returncode == 0, ended.stderr
    assert "--coco" not in ended.stderr
    assert len(written()) == 12
    assert [*map(precision, kinds)] == pytest.approx([1] * len(kinds))


def test_the_parts_of_shards_on_a_server_together_score_one():
    draw_photos()
    onnx_models.finder(Path("model.onnx"))
    members = [(name, Path("photos", name).read_bytes()) for name in IMAGES]
    results = []
    for number in range(2):
        Path(f"{number}.tar").write_bytes(tar_bytes(members[number::2]))
    with web_server(Path.cwd()) as web:
        for number in range(2):
            urls = {"input": f"{web.url}/{{0..1}}.tar?v=2", "annotations": f"{web.url}/truth.json"}
            ended = run("--shard", f"{number}/2", out=f"found/{number}", **urls)
            assert ended.returncode == 0, ended.stderr
            results += written()
            Path("coco.json").unlink()
    assert len(results) == 12
    assert precision("bbox", results) == pytest.approx(1)


def test_resuming_writes_the_file_that_other_annotations_had_prevented():
    onnx_models.finder(Path("model.onnx"))
    draw_photos()
    Path("photos/bad.png").write_bytes(b"not an image")
    Path("truth.json").rename("right.json")
    annotate({"other.png": 1})
    ended = run()
    assert (ended.returncode, Path("coco.json").exists()) == (2, False)
    assert "no image is in 'truth.json': it has 'other.png'" in ended.stderr
    Path("right.json").replace("truth.json")
    assert "Resuming after 5" in run("--resume").stderr
    assert precision("bbox") == pytest.approx(1)


def line(input, label="red", **more):
    found = {"boxes": [[1, 2, 4, 8]], "scores": [0.5], "classes": [0], "labels": [label]}
    return {"input": input, **found, "error": None, **more}


def export(**given):
    annotations = "truth.json" if Path("truth.json").exists() else None
    usual = {"inputs": ["photos"], "out": Path("found"), "shard": WHOLE, "detector": "model.onnx"}
    usual |= {"coco": "coco.json", "coco_annotations": annotations}
    return coco.export_for(argparse.Namespace(**usual | given))


def convert(*lines, **options):
    Path("results.jsonl").write_text("".join(json.dumps(each) + "\n" for each in lines))
    export(**options).write(Path("results.jsonl"))
    return written()


def image_ids(*inputs, **options):
    lines = (line(each) if isinstance(each, str) else each for each in inputs)
    return [each["image_id"] for each in convert(*lines, **options)]


def test_a_detection_has_a_corner_and_a_size_and_its_class_number():
    expected = {"image_id": 139, "category_id": 16, "score": 0.5, "bbox": [1, 2, 3, 6]}
    assert convert(line("photos/000000000139.jpg", classes=[16])) == [expected]


def test_an_oriented_box_is_a_polygon():
    (result,) = convert(line("1.jpg", oriented_boxes=[[10, 20, 10, 20, math.atan2(3, 4)]]))
    np.testing.assert_allclose(result["segmentation"], [[12, 9, 20, 15, 8, 31, 0, 25]], atol=1e-9)


def test_numbers_that_are_not_finite_never_reach_the_file(caplog):
    points = [[[1, 2, 0.25], [None, 2, 0.5]]]
    results = convert(line("1.jpg", keypoints=points), line("2.jpg", scores=[None]))
    assert [each["keypoints"] for each in results] == [[1, 2, 0.25, 0, 0, 0]]
    assert "is not finite: 1, such as '2.jpg'" in caplog.text


def test_no_detections_give_an_empty_list_and_a_warning(caplog):
    failed = {"input": "1.jpg", "boxes": None, "error": {"code": "empty"}}
    assert convert(failed, line("2.jpg", boxes=[], scores=[], classes=[], labels=[])) == []
    assert "pycocotools cannot load" in caplog.text


@pytest.mark.parametrize(
    ("inputs", "record", "id"),
    [
        (["./photos/"], line("photos/007.JPG"), 7),
        (["photos/7.jpg"], line("photos/7.jpg"), 7),
        (["photos/*.jpg"], line("photos/7.jpg"), 7),
        (["photos"], line("photos/cat.jpg"), "cat.jpg"),
        (["photos"], line("photos/a/7.jpg"), "a/7.jpg"),
        (["photos"], line("photos/\udcff.jpg"), "\udcff.jpg"),
        (["photos"], line("photos/20240101120000123.jpg"), "20240101120000123.jpg"),
        (["data/train", "data/val"], line("data/val/7.jpg"), "val/7.jpg"),
        (["s3://data/val/"], line("s3://data/val/7.jpg"), 7),
        (["a.tar"], line("a.tar", index=0, name="7.jpg"), 7),
        (["{a,b}.tar"], line("a.tar", index=0, name="7.jpg"), "a.tar/7.jpg"),
        (["a.tfrecord"], line("a.tfrecord", index=3, name=None), 3),
    ],
)
def test_without_annotations_an_id_is_the_path_below_the_inputs(inputs, record, id):
    assert image_ids(record, inputs=inputs) == [id]


def test_two_images_never_share_an_id_and_an_earlier_file_stays():
    assert image_ids("photos/7.jpg") == [7]
    with pytest.raises(ValueError, match=r"7\.jpg' and 'photos/07\.png' would both have .* 7"):
        image_ids("photos/7.jpg", "photos/07.png")
    assert len(written()) == 1
    annotate({"7.jpg": 1})
    with pytest.raises(ValueError, match="would both have the image id 1"):
        image_ids("train/7.jpg", "val/7.jpg")


@pytest.mark.parametrize(
    ("images", "record", "is_exact"),
    [
        ({"a.jpg": 9}, line("x/a.jpg"), True),
        ({".\\val\\a.jpg": 9, "train\\a.jpg": 1}, line("x/val/a.jpg"), True),
        ({"val/a.jpg": 9, "a.jpg": 1}, line("val/a.jpg"), True),
        ({"a.jpg": 9, "a.png": 1}, line("a.jpg"), True),
        ({"caf\u00e9.jpg": 9}, line("cafe\u0301.jpg"), True),
        ({"a b.jpg": 9}, line("https://example.com/a%20b.jpg?v=2"), True),
        ({"": {"id": 9, "coco_url": "http://example.com/val/a.jpg"}}, line("x/val/a.jpg"), True),
        ({"a.jpg": 9}, line("x.tar", index=0, name="./images/a.jpg"), True),
        ({"a.png": 9}, line("x.tar", index=0, name="a.jpg"), False),
        ({"a.jpg": 9}, line("x.tfrecord", index=0, name="a"), False),
        ({"C:\\me\\val\\a.jpg": 9, "C:\\me\\train\\a.jpg": 1}, line("val/a.jpg"), False),
        ({"val/a.jpg": 9, "val/a.png": 1}, line("photos/a.jpg"), False),
    ],
)
def test_an_image_is_found_by_the_end_of_its_path(images, record, is_exact, caplog):
    annotate(images)
    assert image_ids(record) == [9]
    assert ("other folders or another suffix" in caplog.text) != is_exact


def test_images_that_only_one_side_has_are_counted(caplog):
    annotate({"val/a.jpg": 9, "val/b.jpg": 1})
    assert image_ids("train/a.jpg", "train/b.jpg", "val/a.jpg") == [9]
    assert "--resume: 2, such as 'train/a.jpg', 'train/b.jpg'" in caplog.text
    assert "count as missed: 1, such as 'val/b.jpg'" in caplog.text


def test_an_image_that_could_be_several_is_an_error():
    annotate({"train/a.jpg": 1, "val/a.jpg": 2})
    with pytest.raises(ValueError, match=r"could be several .* 'train/a\.jpg', 'val/a\.jpg'"):
        image_ids("photos/a.jpg")


@pytest.mark.parametrize("more", [{}, {"masks": [{"size": [8, 6], "counts": "`1"}]}])
def test_a_picture_that_was_turned_gets_a_warning(more, caplog):
    annotate({"": {"id": 1, "file_name": "a.jpg", "width": 8, "height": 6}})
    assert image_ids(line("a.jpg", **more)) == [1]
    assert "--exif, which turns it: 1, such as 'a.jpg'" in caplog.text


def test_a_class_is_found_by_its_name(caplog):
    categories = {"stop sign": 13, "potted plant": 64, "tv": 72, "A": 2, "a": 3, "B": 4}
    annotate({"a.jpg": 1}, categories)
    labels = ["Stop_Sign", "pottedplant", "tvmonitor", "A", "a", "B-", "B-"]
    found = {"boxes": [[1, 2, 4, 8]] * 7, "scores": [1] * 7, "classes": [0] * 7, "labels": labels}
    results = convert(line("a.jpg", **found))
    assert [each["category_id"] for each in results] == [13, 64, 72, 2, 3]
    assert "rename the category there and add --resume: 2, such as 'B-'" in caplog.text


@pytest.mark.parametrize("parent", ["red", "Red"])
def test_of_two_categories_of_one_name_only_one_may_have_objects(parent):
    objects = [{"image_id": 1, "category_id": id} for id in (0, 1)]
    annotate({"a.jpg": 1}, [(parent, 0), ("Red", 1)], objects[1:])
    assert convert(line("a.jpg"))[0]["category_id"] == 1
    annotate({"a.jpg": 1}, [(parent, 0), ("Red", 1)], objects)
    with pytest.raises(ValueError, match=r"'RED' could be any of .* \[0, 1\]"):
        export().check("yolo", {0: "RED"})


def test_classes_are_never_matched_by_their_numbers():
    annotate({"a.jpg": 1})
    with pytest.raises(ValueError, match="the classes begin 'cat': give --labels"):
        export().check("yolo", {0: "cat"})
    with pytest.raises(ValueError, match="have only numbers: give --labels"):
        export().check("yolo", {})
    export(detector=None).check("yolo", {})  # A server's names show only in its results.
    with pytest.raises(ValueError, match="have only numbers: give --labels"):
        convert(line("a.jpg", "1"))


@pytest.mark.parametrize("format", [None, "classify", "raw"])
def test_a_model_without_boxes_is_refused(format):
    with pytest.raises(ValueError, match="--coco needs boxes"):
        export().check(format, {})


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_annotations_may_be_saved_as_windows_does(encoding):
    annotate({"猫.jpg": 9}, encoding=encoding)
    assert image_ids("猫.jpg") == [9]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "Expecting value"),
        ("[]", "no list of 'images'"),
        ('{"images": [{"id": 1}]}', "no list of 'categories'"),
        ('{"images": [{"id": 1}], "categories": [{"id": 1}]}', "the id 1 has no file_name"),
        ('{"images": ["a.jpg"], "categories": [{"id": 1}]}', "'images' has no id"),
    ],
)
def test_other_json_is_not_taken_for_annotations(text, words):
    Path("truth.json").write_text(text)
    with pytest.raises(ValueError, match=f"cannot be read as COCO annotations: .*{words}"):
        export()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"coco": "truth.json", "coco_annotations": None}, "as --coco-annotations"),
        ({"coco": "truth.json/coco.json"}, "cannot be written: Not a directory"),
        ({"coco": "found"}, "must name a local file"),
        ({"coco": "s3://bucket/coco.json"}, "must name a local file"),
        ({"coco": "found/results.jsonl"}, "must not end in .jsonl"),
        ({"coco": None}, "only gives the ids for --coco"),
        ({"coco_annotations": "missing.json"}, "No such file"),
    ],
)
def test_wrong_files_are_refused_before_anything_is_written(options, words):
    annotate(IMAGES)
    with pytest.raises(ValueError, match=words):
        export(**options)
    assert [*Path().iterdir()] == [Path("truth.json")]


def test_memory_does_not_grow_with_the_lines():
    peaks = []
    for count in 1000, 10_000:
        Path("lines").write_text("".join(json.dumps(line(f"{n}.jpg")) + "\n" for n in range(count)))
        ready = export(coco="new/folder/coco.json")
        tracemalloc.start()
        ready.write(Path("lines"))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 200_000
