"""Motion JPEG is a record for each frame, and a photograph with more JPEGs in it is one."""

import gzip
import io
import itertools
import os
import threading
import tracemalloc

import pytest
from PIL import Image

from letterbox_client import read_records
from tests.client.datasets.writers import tar_bytes
from tests.support import encode, half, jpeg, scene

FRAMES = [jpeg(48, 32, seed=n) for n in range(5)]
A, B, C = FRAMES[:3]
SMALL = jpeg(16, 8)
any_name = pytest.mark.parametrize("name", ["a.mjpeg", "a.MJPG", "a.jpg", "nameless"])


def with_segment(file, marker, payload):
    return (
        file[:2]
        + bytes([0xFF, marker])
        + (len(payload) + 2).to_bytes(2, "big")
        + payload
        + file[2:]
    )


def with_thumbnail(file):
    return with_segment(file, 0xE1, b"Exif\0\0II*\0\x08\0\0\0\0\0\0\0\0\0" + SMALL)


def with_xmp(file, text):
    return with_segment(file, 0xE1, b"http://ns.adobe.com/xap/1.0/\0" + text)


def without_tables(file):
    return file[: file.index(b"\xff\xc4")] + file[file.index(b"\xff\xda") :]


def mpo(*files):
    first, *rest = (Image.open(io.BytesIO(file)) for file in files)
    return encode(first, "MPO", save_all=True, append_images=rest)


def part(frame):
    headers = b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n" % len(frame)
    return headers + frame + b"\r\n"


@pytest.fixture
def read(tmp_path):
    """Reads a folder that holds only this file."""

    def read(name, data, **options):
        (tmp_path / name).write_bytes(data)
        return [r.error.code if r.error else r.data for r in read_records(tmp_path, **options)]

    return read


KINDS = {
    "plain": FRAMES[:3],
    "two": FRAMES[:2],
    "thumbnails": [*map(with_thumbnail, FRAMES)],
    "no Huffman tables": [*map(without_tables, FRAMES)],
    "no end markers": [frame[:-2] for frame in FRAMES[:3]],
    "progressive": [jpeg(48, 32, seed=n, progressive=True) for n in range(3)],
    "restarts": [jpeg(48, 32, seed=n, restart_marker_blocks=1) for n in range(3)],
    "large": [jpeg(900, 700, seed=n, quality=98) for n in range(3)],
    "other sizes": [A, SMALL, jpeg(64, 64)],
    "shrinking": [jpeg(64 - 8 * n, 32) for n in range(5)],
}


@any_name
@pytest.mark.parametrize("kind", KINDS)
def test_each_frame_is_a_record(tmp_path, name, kind):
    frames = KINDS[kind]
    (tmp_path / name).write_bytes(b"".join(frames))
    offsets = itertools.accumulate(map(len, frames), initial=0)
    expected = [(n, at, frame) for n, (frame, at) in enumerate(zip(frames, offsets, strict=False))]
    assert [(r.index, r.offset, r.data) for r in read_records(tmp_path)] == expected


RESPONSE = b"HTTP/1.0 200 OK\r\nContent-Type: multipart/x-mixed-replace;boundary=frame\r\n\r\n"
WRAPPED = {
    "zeros": b"".join(frame.ljust(20_000, b"\0") for frame in FRAMES),
    "fill": b"\xff\xff\xff".join(FRAMES),
    "line breaks": b"\r\n".join(FRAMES) + b"\r\n",
    "multipart": b"".join(map(part, FRAMES)) + b"--frame--\r\n",
    "response": RESPONSE + b"".join(map(part, FRAMES)),
    "boundaries only": b"\r\n--b\r\n\r\n".join(FRAMES),
    "time stamps": b"\x01\x02\x03\x04\x05\x06\x07\x08".join(FRAMES),
}


@any_name
@pytest.mark.parametrize("kind", WRAPPED)
def test_what_lies_between_frames_is_skipped(read, name, kind):
    assert read(name, WRAPPED[kind]) == FRAMES


@any_name
@pytest.mark.parametrize("kept", [2, 3, 30, 500, -1])
def test_a_cut_last_frame(read, name, kept):
    frames = [*map(with_thumbnail, FRAMES[:3])]
    found = read(name, frames[0] + frames[1] + frames[2][:kept])
    assert found == [*frames[:2], "truncated"]


@any_name
def test_a_cut_second_frame(read, name):
    assert read(name, A + B[:-100]) == read(name, A + B[:100]) == [A, "truncated"]


@pytest.mark.parametrize("kind", ["plain", "thumbnails"])
def test_a_frame_that_is_cut_anywhere_spares_its_neighbours(read, kind):
    first, second, *rest = KINDS[kind]
    for cut in range(4, len(second)):
        found = read("a.mjpeg", b"".join([first, second[:cut], *rest]))
        assert [found[0], *found[2:]] == [first, *rest], cut


def test_a_frame_that_lost_its_start_is_reported(read):
    assert read("a.mjpeg", A[700:] + B + C[-20:] + A) == ["corrupt", B, "corrupt", A]


PHOTOGRAPHS = {
    "thumbnail": with_thumbnail(A),
    "MPO": mpo(A, B),
    "MPO of five": mpo(*FRAMES),
    "gain map": mpo(A, SMALL),
    "gain map in XMP": with_xmp(A, b"<Container:Directory>") + with_xmp(B, b"hdrgm:Version"),
    "grey map": A + encode(scene(48, 32)[..., 0]),
    "preview": A + SMALL,
    "previews and a trailer": A + bytes(64) + SMALL + SMALL + b"trailer",
    "a second shot": A + b"\0\0\x30\x0a\x0a\0\0\0DualShot_1" + B + b"SEFT",
    "motion photo": with_xmp(A, b'GCamera:MotionPhoto="1"') + b"\0\0\0\x18ftypmp42" + B + C,
    "motion photo without XMP": A + b"\0\0\0\x18ftypqt  " + b"".join(FRAMES),
    "no end, then the next frame": A[:-2] + B,
    "cut, then the next frame": half(jpeg()) + B,
    "false markers": A + b"\x12\xff\xd8\xff\xe0\0" * 50,
}


@pytest.mark.parametrize("kind", PHOTOGRAPHS)
def test_a_photograph_stays_one_record(tmp_path, kind):
    (tmp_path / "a.jpg").write_bytes(PHOTOGRAPHS[kind])
    (tmp_path / "b.tar").write_bytes(tar_bytes([("a.jpg", PHOTOGRAPHS[kind])]))
    found = [(record.index, record.data) for record in read_records(tmp_path)]
    assert found == [(None, PHOTOGRAPHS[kind]), (0, PHOTOGRAPHS[kind])]


@any_name
def test_a_series_of_mpos_gives_the_first_picture_of_each(read, name):
    files = [mpo(A, B), mpo(B, C)]
    found = read(name, b"".join(files))
    assert len(found) == 2 and all(map(bytes.startswith, files, found))


@pytest.mark.parametrize("name", ["clip.mjpeg", "clip.jpg"])
def test_a_stream_inside_a_shard(tmp_path, name):
    (tmp_path / "a.tar").write_bytes(tar_bytes([(name, A + B), ("z.jpg", C)]))
    found = [(r.index, r.name, r.data) for r in read_records(tmp_path)]
    assert found == [(0, f"{name}[0]", A), (0, f"{name}[1]", B), (1, "z.jpg", C)]


def test_a_compressed_stream(read):
    assert read("a.mjpeg.gz", gzip.compress(A + B)) == [A, B]


def test_another_video_under_the_name_is_left_to_the_model(read):
    avi = b"RIFF\0\0\0\0AVI LIST" + A + B
    assert read("a.mjpg", avi) == [avi]


@any_name
def test_max_bytes_applies_to_each_frame(read, name):
    large, huge = jpeg(), A[:-2] + b"x" * (5 << 20) + A[-2:]
    found = read(name, A + B + large + huge + C, max_bytes=2000)
    assert found == [A, B, "too_large", "too_large", C]


def test_a_pipe_gives_frames_before_it_ends(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    has_a_frame = threading.Event()

    def write():
        with pipe.open("wb") as file:
            file.write(A * 2000)
            has_a_frame.wait()

    threading.Thread(target=write, daemon=True).start()
    records = read_records(pipe)
    assert next(records).data == A
    has_a_frame.set()
    assert sum(record.data == A for record in records) == 1999


def test_memory_does_not_follow_the_streams_size(tmp_path):
    (tmp_path / "a.mjpeg").write_bytes(jpeg(640, 480) * 600)
    tracemalloc.start()
    count = sum(not record.error for record in read_records(tmp_path))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (count, peak < 5 << 20) == (600, True)
