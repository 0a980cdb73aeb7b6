"""A tar that has lost bytes is reported wherever that shows, and a whole one never is."""

import gzip
import io
import random
import tarfile

import pytest

from letterbox_client import read_records
from tests.client.datasets.writers import tar_bytes
from tests.support import encode, jpeg, scene

FORMATS = {"ustar": tarfile.USTAR_FORMAT, "gnu": tarfile.GNU_FORMAT, "pax": tarfile.PAX_FORMAT}
each_format = pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
IMAGES = [jpeg(24 + n % 7 * 6, 24 + n % 5 * 4, seed=n) for n in range(30)]
A, B = IMAGES[:2]


@pytest.fixture
def read(tmp_path):
    def read(data, **options):
        (tmp_path / "a.tar").write_bytes(data)
        records = read_records(tmp_path / "a.tar", **options)
        return [(r.name, r.error.code if r.error else r.data) for r in records]

    return read


def without(data, start, count):
    return data[:start] + data[start + count :]


def shows_a_loss(data):
    """Whether tarfile finds a member with a header inside it, or with bytes in its padding."""
    with tarfile.open(fileobj=io.BytesIO(data)) as tar:
        spans = [(m.offset_data, m.offset_data + m.size) for m in tar]
    return any(b"ustar" in data[a:b] or any(data[b : b + -b % 512]) for a, b in spans)


@each_format
@pytest.mark.parametrize("has_labels", [False, True], ids=["images", "with labels"])
@pytest.mark.parametrize(
    ("lost", "alignment"), [(4096, 512), (4096, 1), (1024, 1), (8192, 512), (10240, 1), (1000, 1)]
)
def test_sweep_of_losses(read, format, has_labels, lost, alignment):
    rng = random.Random(lost + alignment)
    for _ in range(60):
        members = []
        for n, image in enumerate(rng.sample(IMAGES, 16)):
            members += [(f"{n}.cls", b"3")] * has_labels + [(f"{n}.jpg", image)]
        whole = tar_bytes(members, format)
        start = rng.randrange(2048, len(whole.rstrip(b"\0")) - lost) // alignment * alignment
        damaged = without(whole, start, lost)
        if all(isinstance(content, bytes) for _, content in read(damaged)):
            assert lost % 512 == 0 and not shows_a_loss(damaged), start


@pytest.mark.parametrize("size", [4096, 3 << 20], ids=["small", "large"])
@pytest.mark.parametrize("name", ["b.jpg", "b.npy"])
@pytest.mark.parametrize("following", [[("d.jpg", B)], []], ids=["in the middle", "at the end"])
def test_members_that_moved_up_into_another_are_still_read(read, size, name, following):
    whole = tar_bytes([(name, b"x" * size), ("c.jpg", A.ljust(1536, b"x")), *following])
    found = read(without(whole, 1024, 2048))
    assert found == [(name, "corrupt"), ("c.jpg", A.ljust(1536, b"x")), *following]


def test_bytes_in_the_padding(read):
    whole = tar_bytes([("a.jpg", b"a" * 600), ("b.jpg", b"b" * 900), ("c.jpg", A)])
    assert read(without(whole, 700, 1536)) == [("a.jpg", "corrupt"), ("c.jpg", A)]


def test_a_loss_in_the_last_member(read):
    bmp = encode(scene(64, 48), "BMP")
    assert read(without(tar_bytes([("a.bmp", bmp)]), 2000, 300))[-1] == (None, "corrupt")


@pytest.mark.parametrize(
    ("format", "names"),
    [
        (tarfile.PAX_FORMAT, "ab"),
        (tarfile.GNU_FORMAT, ["a" * 120, "b" * 120]),
        (tarfile.GNU_FORMAT, ["a" * 120, "b"]),
    ],
    ids=["pax", "two long names", "one long name"],
)
def test_an_extended_header_without_its_member(read, format, names):
    whole = tar_bytes([(f"{names[0]}.jpg", b"x" * 512), (f"{names[1]}.jpg", B)], format)
    assert read(without(whole, 1024, 1024)) == [(None, "corrupt"), (f"{names[1]}.jpg", B)]


@each_format
@pytest.mark.parametrize("place", [0, 1, 2], ids=["first", "middle", "last"])
def test_a_member_that_is_or_holds_a_tar_is_no_loss(read, format, place):
    inner = tar_bytes([(f"{n}.jpg", image) for n, image in enumerate(IMAGES[:5])], format)
    short = inner[: -(-len(inner.rstrip(b"\0")) // 512) * 512]
    large = tar_bytes([(f"{n}.bin", b"x" * 300_000) for n in range(5)], format)
    for name, content in [
        ("b.tar", inner),
        ("b.tar", short),
        ("b.tar.aa", inner[:3072]),
        ("b.tar", tar_bytes([("c.tar", inner)], format)),
        ("b.bin", inner),
        ("b.bin", short + bytes(1024)),
        ("b.bin", large),
        ("b.tgz", gzip.compress(inner, 0)),
        ("b.jpeg", A + inner),
    ]:
        members = [("b.jpg", B), ("b.png", A)]
        members.insert(place, (name, content))
        images = [member for member in members if member[0].endswith("g")]
        assert read(tar_bytes(members, format)) == images, name
    members = [("b.jpg", B), ("b.tar", inner)]
    assert read(tar_bytes(members, format), key="tar") == members[1:]


@each_format
def test_images_that_end_in_zeros_are_no_loss(read, format):
    members = [(f"{n}.jpg", A + bytes(count)) for n, count in enumerate((0, 1, 511, 512, 5000))]
    assert read(tar_bytes(members, format)) == members
