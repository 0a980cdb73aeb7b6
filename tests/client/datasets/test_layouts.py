"""Tars of a data set's folders, whose labels and notes are not samples that lack an image."""

import random
import tracemalloc

import pytest

from letterbox_client import read_records
from tests.client.datasets.writers import tar_bytes
from tests.support import jpeg

IMAGE = jpeg(8, 8)


def write(path, names):
    path.write_bytes(tar_bytes([(n, IMAGE if n.endswith(".jpg") else b"0 0.5") for n in names]))
    return path


def seen(path, names, **options):
    return [(r.name, r.error and r.error.code) for r in read_records(write(path, names), **options)]


def each(pattern, count=3):
    return [pattern.format(f"{n:04}") for n in range(count)]


LAYOUTS = {
    "YOLO": [*each("images/{}.jpg"), *each("labels/{}.txt")],
    "YOLO with splits": [
        *("d/README.dataset.txt", "d/README.roboflow.txt", "d/data.yaml", "d/train/labels.cache"),
        *each("d/train/images/{}_jpg.rf.5e.jpg"),
        *each("d/train/labels/{}_jpg.rf.5e.txt"),
    ],
    "VOC": [*each("Annotations/{}.xml"), "ImageSets/Main/cat.txt", *each("JPEGImages/{}.jpg")],
    "COCO": ["annotations/instances_val2017.json", *each("val2017/{}.jpg")],
    "COCO beside the images": [*each("train/{}.jpg"), "train/_annotations.coco.json"],
    "KITTI": [*each("calib/{}.txt"), *each("image_2/{}.jpg"), *each("velodyne/{}.bin")],
    "flat with notes": ["README.md", "LICENSE.txt", *each("{}.jpg"), "coco8.yaml", "train.txt"],
    "Darknet": [*sorted(each("obj/{}.jpg") + each("obj/{}.txt")), "obj/classes.txt", "obj.names"],
    "Darknet by suffix": each("obj/{}.jpg") + each("obj/{}.txt"),
    "side files": [*sorted(each("i/{}.jpg") + each("i/{}.json")), "annotations/all.json"],
    "many": each("images/{}.jpg", 600) + each("labels/{}.txt", 600),
    "many in one folder": each("{}.jpg", 600) + each("{}.txt", 600),
}


@pytest.mark.parametrize("order", ["as listed", "reversed", "shuffled"])
@pytest.mark.parametrize("key", [None, "jpg"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_only_the_images_are_records(tmp_path, layout, key, order):
    names = LAYOUTS[layout][:: -1 if order == "reversed" else 1]
    if order == "shuffled":
        random.Random(0).shuffle(names)
    key = "rf.5e.jpg" if key and "splits" in layout else key
    expected = [(name, None) for name in names if name.endswith(".jpg")]
    assert seen(tmp_path / "a.tar", names, key=key) == expected


@pytest.mark.parametrize("count", [3, 600])
@pytest.mark.parametrize("lost", [0, 1, -1], ids=["first", "second", "last"])
@pytest.mark.parametrize("stem", ["{}", "train/{}", "{}/data", "license_plate_{}", "docs/{}/page"])
def test_a_sample_without_its_image_is_empty(tmp_path, count, lost, stem):
    stems = each(stem, count)
    names = [f"{stem}.{extension}" for stem in stems for extension in ("jpg", "json")]
    names.remove(f"{stems[lost]}.jpg")
    expected = [(f"{stem}.jpg", None) for stem in stems]
    expected[lost] = (stems[lost], "empty")
    assert seen(tmp_path / "a.tar", ["README.md", *names]) == expected


def test_a_label_in_place_of_an_image_is_empty(tmp_path):
    found = seen(tmp_path / "a.tar", ["a.jpg", "b.txt", "c.jpg"])
    assert found == [("a.jpg", None), ("b", "empty"), ("c.jpg", None)]


def test_a_long_run_of_samples_without_images_is_empty(tmp_path):
    found = seen(tmp_path / "a.tar", [*each("{}.cls", 700), "x.cls", "x.jpg"])
    assert found == [*((stem, "empty") for stem in each("{}", 700)), ("x.jpg", None)]


def test_a_tar_without_any_image_is_reported(tmp_path):
    found = seen(tmp_path / "a.tar", each("labels/{}.txt"))
    assert found == [(stem, "empty") for stem in each("labels/{}")]


def test_memory_is_bounded_however_many_labels_come_first(tmp_path):
    path = write(tmp_path / "a.tar", [*each("labels/" + "x" * 3000 + "{}.txt", 3000), "i/0.jpg"])
    tracemalloc.start()
    names = [record.name for record in read_records(path)]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (names, peak < 6 << 20) == (["i/0.jpg"], True)
