import zlib

import pytest

from letterbox_client import read_records
from tests.client.datasets.writers import needs_writers, tfrecord
from tests.support import jpeg

pytestmark = needs_writers

A, B = jpeg(16, 16), jpeg(24, 16)


@pytest.mark.parametrize(
    ("features", "key", "expected"),
    [
        ({"image/encoded": A, "image/mask": B, "image/filename": b"a.jpg"}, None, [("a.jpg", A)]),
        ({"image/encoded": A, "image/mask": B}, "image/mask", [(None, B)]),
        ({"image/encoded": b"", "image/mask": B}, None, [(None, b"")]),
        ({"image": b"text", "file_name": b"\xff"}, None, [("\udcff", b"text")]),
        ({"Bild": A, "caption": b"a cat", "label": 3}, None, [(None, A)]),
        ({"frames": [A, b"", B]}, None, [("frames[0]", A), ("frames[1]", b""), ("frames[2]", B)]),
    ],
)
def test_which_feature_is_the_image(tmp_path, features, key, expected):
    tfrecord(tmp_path / "a", [features])
    assert [(r.name, r.data) for r in read_records(tmp_path / "a", key=key)] == expected


@pytest.mark.parametrize(
    ("features", "key", "error"),
    [
        ({"left": A, "right": B}, None, "unsupported: .* set key to one of 'left', 'right'"),
        ({"photo": A, "label": 3}, "label", "empty: .* no feature 'label'; .*: 'photo'"),
        ({"caption": b"a cat"}, None, "empty: the record has no image; .*: 'caption'"),
    ],
)
def test_a_record_without_one_image_lists_its_features(tmp_path, features, key, error):
    tfrecord(tmp_path / "a", [features, {key or "image": A}])
    first, second = read_records(tmp_path / "a", key=key)
    with pytest.raises(type(first.error), match=error):
        raise first.error
    assert second.data == A


def test_a_flipped_bit_fails_the_checksum(tmp_path):
    path = tmp_path / "train-00000-of-00001"
    offsets = tfrecord(path, [{"image": A}] * 3)
    data = bytearray(path.read_bytes())
    data[offsets[1] + 400] ^= 1
    path.write_bytes(data)
    errors = [str(record.error) for record in read_records(tmp_path)]
    assert errors == ["None", "corrupt: the checksum of the record's data is wrong", "None"]


def test_zlib_whole_and_cut(tmp_path):
    path, images = tmp_path / "a", [A, bytes(3 << 20), B]
    tfrecord(path, [{"image": image} for image in images])
    packed = zlib.compress(path.read_bytes())
    path.write_bytes(packed * 2)
    assert [record.data for record in read_records(path)] == images * 2
    path.write_bytes(packed[:-30])
    assert [r.error and r.error.code for r in read_records(path)] == [None, None, "truncated"]


def test_a_first_length_that_looks_like_gzip(tmp_path):
    sizes = range(0x8B1F - 40, 0x8B1F)
    size = next(
        n for n in sizes if tfrecord(tmp_path / "a", [{"image": bytes(n)}] * 2)[1] == 0x8B2F
    )
    assert (tmp_path / "a").read_bytes().startswith(b"\x1f\x8b")
    assert [len(record.data) for record in read_records(tmp_path / "a")] == [size] * 2
