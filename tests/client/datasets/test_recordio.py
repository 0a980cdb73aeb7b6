import struct

import pytest

from letterbox_client import read_records
from tests.client.datasets.writers import needs_writers, recordios
from tests.support import jpeg

pytestmark = needs_writers

MAGIC = struct.pack("<I", 0xCED7230A)
A, B = jpeg(16, 16), jpeg(24, 16)
SPLIT = [
    MAGIC,
    MAGIC * 3,
    b"1234" + MAGIC + b"5",
    b"1" + MAGIC + b"234" + MAGIC,
    bytes(3 << 20) + MAGIC,
]
FACES = [(1, [0, 1], A), (2, [0, 1], b""), (3, [1, 1], B), (4, [1, 1], b"")]
HEAD, PEOPLE = [(0, [5, 7], b"")], [(5, [1, 3], b""), (6, [3, 5], b"")]
SHARDS = {
    "labels": [
        (7, 1.5, A),
        (8, [1], B),
        (20, list(range(300)), A),
        (21, None, B),
        (22, None, b"?"),
    ],
    "split": [(n, 0, data) for n, data in enumerate(SPLIT)],
    "head first": HEAD + FACES + PEOPLE,
    "head between": FACES + HEAD + PEOPLE,
    "head last": FACES + PEOPLE + HEAD,
    "one person": [(0, [5, 6], b""), *FACES, (5, [1, 5], b"")],
    "two labels": [(0, [2, 9], b""), (1, [1, 2], A), (2, [1, 4], b""), (3, [2, 3], b"")],
    "plain": [(100 + n, n, jpeg(16, 16, seed=n)) for n in range(8)],
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recordio")
    recordios({folder / f"{name}.rec": records for name, records in SHARDS.items()})
    return folder


@pytest.fixture
def plain(folder, tmp_path):
    for suffix in ".rec", ".idx":
        (tmp_path / f"a{suffix}").write_bytes((folder / f"plain{suffix}").read_bytes())
    return tmp_path / "a.rec"


def seen(path):
    return [(r.index, r.name, r.error.code if r.error else r.data) for r in read_records(path)]


def test_any_number_of_labels_or_no_header(folder):
    expected = [("7", A), ("8", B), ("20", A), ("21", B), ("22", "unknown_format")]
    assert [record[1:] for record in seen(folder / "labels.rec")] == expected


def test_split_records_are_joined(folder):
    assert (folder / "split.rec").read_bytes()[7] >> 5 == 1  # MXNet did split it
    assert [record.data for record in read_records(folder / "split.rec")] == SPLIT


def test_a_split_record_that_lacks_a_part(folder, tmp_path):
    data = (folder / "split.rec").read_bytes()
    (tmp_path / "a.rec").write_bytes(data[:32] + data[40:])
    assert [record[2] for record in seen(tmp_path / "a.rec")] == ["corrupt", *SPLIT[1:]]


@pytest.mark.parametrize("has_idx", [True, False])
@pytest.mark.parametrize("name", ["head first", "head between", "head last", "one person"])
def test_insightfaces_index_is_passed_over_but_not_its_empty_images(
    folder, tmp_path, name, has_idx
):
    path = folder / f"{name}.rec"
    if not has_idx:
        (tmp_path / path.name).symlink_to(path)
        path = tmp_path / path.name
    assert [record[1:] for record in seen(path)] == [(str(key), x) for key, _, x in FACES]


def test_empty_images_with_two_labels_are_no_index(folder):
    assert [record[2] for record in seen(folder / "two labels.rec")] == [b"", A, b"", b""]


def test_the_idx_names_each_record_in_a_damaged_stretch(plain):
    offsets, data = [r.offset for r in read_records(plain)], bytearray(plain.read_bytes())
    data[offsets[2] : offsets[5]] = bytes(offsets[5] - offsets[2])
    plain.write_bytes(data)
    records = list(read_records(plain))
    assert [(r.index, r.offset, r.name) for r in records] == [
        (n, at, str(100 + n)) for n, at in enumerate(offsets)
    ]
    assert [r.index for r in records if r.error] == [2, 3, 4]


def test_the_idx_shows_a_cut_between_records(plain):
    at = [record.offset for record in read_records(plain)][5]
    plain.write_bytes(plain.read_bytes()[:at])
    *_, last = read_records(plain)
    assert (last.index, last.offset, last.name, last.error.code) == (5, at, "105", "truncated")
    assert "lists 3 more records" in last.error.message


@pytest.mark.parametrize(
    ("edit", "warning"),
    [
        (lambda lines: ["\ufeff" + lines[0], "", *(f"{x}\r" for x in lines[1:])], ""),
        (lambda lines: lines[::3], ""),
        (lambda lines: lines[::-1], "line 2 is not in the order of the records"),
        (lambda lines: ["key\toffset", *lines], "line 1 is not a key and an offset"),
    ],
    ids=["from Windows", "a subset", "shuffled", "a title"],
)
def test_no_idx_hides_a_record(plain, edit, warning, caplog):
    before, idx = seen(plain), plain.with_suffix(".idx")
    idx.write_text("\n".join(edit(idx.read_text().splitlines())))
    assert seen(plain) == before
    assert warning in caplog.text and bool(warning) == bool(caplog.text)


def test_a_stale_idx(plain):
    plain.with_suffix(".idx").write_text("100\t0\n101\t64\n")
    (record,) = (record for record in read_records(plain) if record.error)
    assert (record.offset, record.name, record.error.code) == (64, "101", "corrupt")
