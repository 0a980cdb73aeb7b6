import gzip
import re

import pytest

from letterbox_client import Record, read_records
from letterbox_client.datasets import Files
from tests.support import jpeg

NAMES = ["a/01.jpg", "a/02.jpg", "a/03.jpg", "a/b/no suffix", "[x].jpg", "{y,z}.jpg"]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in *NAMES, "a/.hidden.jpg", "a/.git/c.jpg":
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(jpeg(8, 8))
    (tmp_path / "a/notes.txt.gz").write_bytes(gzip.compress(b"text"))
    (tmp_path / "a/b/loop").symlink_to(".")


@pytest.mark.parametrize(
    ("inputs", "expected"),
    [
        (["a"], NAMES[:4]),
        (["a/*"], NAMES[:4]),
        (["a/0[13].jpg", "a/02.jpg"], [NAMES[0], NAMES[2], NAMES[1]]),
        (["a/{02..03}.jpg"], NAMES[1:3]),
        (["~/a/01.*"], ["~/a/01.jpg"]),
        (["[x].jpg", "{y,z}.jpg"], NAMES[4:]),
        (["a/.hidden.jpg", "a/notes.txt.gz"], ["a/.hidden.jpg", "a/notes.txt.gz"]),
    ],
)
def test_folders_and_patterns(inputs, expected, tmp_path):
    records = list(read_records(*inputs))
    assert [str(record.file).replace(str(tmp_path), "~") for record in records] == expected
    assert all(record.data == record.file.read_bytes() for record in records)


def test_links_that_lead_back(tmp_path):
    assert [str(record.file) for record in read_records("a/**")] == NAMES[:4]
    (tmp_path / "a/self.jpg").symlink_to("self.jpg")
    codes = [record.error and record.error.code for record in read_records("a/**/*.jpg")]
    assert codes == [None, None, None, "unreadable"]


def test_what_only_sounds_like_a_shard_and_a_commands_own_output(tmp_path):
    (tmp_path / "a/b/page-0001-of-0003").write_bytes(jpeg(8, 8))
    (tmp_path / "a/b/model_best.pth.tar").write_bytes(b"PK\3\4" * 200)
    found = [(record.file.name, record.error) for record in read_records("a/b")]
    assert found == [("no suffix", None), ("page-0001-of-0003", None)]
    assert [*map(str, Files(["a"], [tmp_path / NAMES[0], tmp_path / "a/b"]))] == NAMES[1:3]


@pytest.mark.parametrize(
    ("given", "reason"),
    [
        ("a/{01..04}.jpg", "there is no file or folder 'a/04.jpg'"),
        ("a/*.png", "there is no file or folder 'a/*.png'"),
        ("a/{", "there is no file or folder 'a/{'"),
        ("", "there is no file or folder ''"),
        ("a/*.gz", "found no images in 'a/*.gz'"),
    ],
)
def test_an_input_without_images_fails_at_once(given, reason):
    with pytest.raises(ValueError, match=re.escape(reason)):
        read_records(given)


def test_a_place_is_one_plain_line(tmp_path):
    record = Record(tmp_path.relative_to(tmp_path) / "a\x1b[2J.tar", 3, 512, "b\n\udcff.jpg")
    assert str(record) == r"a\x1b[2J.tar, record 3 at byte 512 (b\n\udcff.jpg)"
