import subprocess
import tarfile

import pytest

from letterbox_client import read_records
from tests.client.datasets.writers import needs_writers, webdataset
from tests.support import jpeg

pytestmark = needs_writers

A, B = jpeg(16, 16), jpeg(24, 16)
SAMPLES = [
    {"__key__": "v1.2/a", "json": b"{}", "left.jpg": A, "right.JPG": B},
    {"__key__": "b", "json": b"{}", "txt": b"a cat"},
    {"__key__": "c", "image": B, "mp4": bytes(3 << 20)},
]


def seen(path, **options):
    records = read_records(path, **options)
    return [(r.index, r.name, r.error.code if r.error else r.data) for r in records]


def test_a_samples_images_by_name_content_or_key(tmp_path):
    path = tmp_path / "a.tar"
    webdataset(path, SAMPLES)
    assert seen(path) == [
        (0, "v1.2/a.left.jpg", A),
        (0, "v1.2/a.right.JPG", B),
        (1, "b", "empty"),
        (2, "c.image", B),
    ]
    chosen = [(0, "v1.2/a.right.JPG", B), (1, "b", "empty"), (2, "c", "empty")]
    assert seen(path, key="right.jpg") == chosen


@pytest.mark.parametrize("format", ["gnu", "pax"])
def test_what_the_tar_command_writes(tmp_path, format):
    folder, names = tmp_path / "in", ["a\nb.jpg", "é" * 100 + ".jpg", "\udcff.jpg"]
    folder.mkdir()
    for name in *names, "._a.jpg", "LICENSE":
        (folder / name).write_bytes(A if name in names else b"text")
    (folder / "link.jpg").symlink_to("x" * 200)
    command = ["tar", "czf", "../a.tgz", f"--format={format}", "--sort=name", "."]
    subprocess.run(command, cwd=folder, check=True)
    with tarfile.open(tmp_path / "a.tgz") as tar:
        offsets = {member.name: member.offset for member in tar}
    found = [(r.name, r.offset, r.data) for r in read_records(tmp_path / "a.tgz")]
    assert found == [(f"./{name}", offsets[f"./{name}"], A) for name in names]


def test_a_cut_between_members_and_members_behind_the_end(tmp_path):
    path = tmp_path / "a.tar"
    offsets = webdataset(path, [{"__key__": "a", "jpg": A}, {"__key__": "b", "jpg": B}])
    whole = path.read_bytes()
    path.write_bytes(whole[: offsets["b.jpg"]])
    assert [record[2] for record in seen(path)] == [A, "truncated"]
    path.write_bytes(whole * 2)
    assert [record[2] for record in seen(path)] == [A, B, "corrupt", A, B]


@pytest.mark.parametrize(("into", "name"), [(0, "b.jpg"), (1024, None)], ids=["pax", "its own"])
def test_a_damaged_header_before_a_label_is_reported_once(tmp_path, into, name):
    path = tmp_path / "a.tar"
    offsets = webdataset(path, [{"__key__": key, "jpg": A, "json": b"{}"} for key in "abc"])
    data = bytearray(path.read_bytes())
    data[offsets["b.jpg"] + into] ^= 1
    path.write_bytes(data)
    assert seen(path) == [(0, "a.jpg", A), (1, name, "corrupt"), (2, "c.jpg", A)]
