"""The repositories that the first release's `init` wrote serve unchanged."""

import hashlib

import numpy as np
import pytest
from PIL import Image
from tritonclient.utils import InferenceServerException

from letterbox_client import Client
from tests.cli.test_serve import content
from tests.release.stored import REPOSITORIES, V1, copy_repository
from tests.support import (
    assert_failed_row,
    assert_row,
    encode,
    jpeg,
    opencv_decode,
    scene,
    ultralytics,
)
from tests.support.served.detectors import with_rectangle
from tests.support.served.harness import APIS, command, serving

BAD = b"not an image"
RECTANGLES = [[200, 100, 600, 500], [20, 40, 100, 200]]
WITH_RECTANGLES = [
    with_rectangle((1280, 800), RECTANGLES[0], orientation=6)[0],
    with_rectangle((160, 320), RECTANGLES[1], format="PNG")[0],
]
# These are the class and the score that the rectangle finder gives to its box.
CLASS, SCORE = 2, np.float32(0.9)


def assert_tensors(result, rows, in_order=True, **expected):
    """The order counts too, since some clients read outputs by position."""
    response = result.get_response()
    if not isinstance(response, dict):
        response = result.get_response(as_json=True)
    found = [(o["name"], (o["datatype"], [*map(int, o["shape"])])) for o in response["outputs"]]
    wanted = [(name, (kind, [rows, *dims])) for name, (kind, dims) in expected.items()]
    assert found == wanted if in_order else dict(found) == dict(wanted)


def assert_a_bad_image_fails_its_request(triton, **named):
    with pytest.raises(InferenceServerException, match="image 1: unknown_format: ") as caught:
        triton.call([WITH_RECTANGLES[0], BAD], **named)
    assert caught.value.status() == "StatusCode.INVALID_ARGUMENT"


def test_the_files_are_still_those_that_the_release_wrote():
    """A formatter, or a renaming across the whole tree, must not bring them up to date."""
    paths = (path for name in (*REPOSITORIES, "run") for path in (V1 / name).rglob("*"))
    files = (path for path in paths if path.is_file() and path.suffix != ".pyc")
    sums = [f"{hashlib.sha256(f.read_bytes()).hexdigest()}  {f.relative_to(V1)}" for f in files]
    assert sorted(sums) == sorted((V1 / "SHA256SUMS").read_text().splitlines())


def test_plain(models):
    files = [jpeg(1280, 721, orientation=6), BAD, encode(scene(97, 61), "PNG")]
    with serving(copy_repository("plain", models)) as triton:
        for scheme in APIS:
            assert_tensors(
                triton.call(files, scheme, on_error="mark"),
                rows=3,
                images=("FP32", [3, 640, 640]),
                info=("BYTES", [1]),
                scale=("FP32", [2]),
                shift=("FP32", [2]),
                source_size=("INT32", [2]),
                status=("INT32", [1]),
            )
        marked = triton.infer(files, on_error="mark")
        assert_a_bad_image_fails_its_request(triton)
        with Client(triton.address.url("grpc")) as client:
            called = client(files)
    assert marked.status.tolist() == [[0], [2], [0]]
    assert [info["format"] for info in marked.info] == ["JPEG", None, "PNG"]
    for batch in marked, called:
        assert_row(batch, 0, files[0])
        assert_failed_row(batch, 1, "unknown_format")
        assert_row(batch, 2, files[2])


def halved_as_dali_does(pixels):
    """DALI's filter is Pillow's bilinear one, with the pixels at the edges repeated."""
    height, width, _ = pixels.shape
    padded = Image.fromarray(np.pad(pixels, ((2, 2), (2, 2), (0, 0)), "edge"))
    box = (2, 2, width + 2, height + 2)
    return np.asarray(padded.resize((width // 2, height // 2), Image.BILINEAR, box))


def test_dali(models):
    files = [jpeg(1280, 800), encode(scene(600, 1280), "PNG")]
    shifts = [[0, 120], [170, 0]]
    with serving(copy_repository("dali", models)) as triton:
        results = [triton.call(files, scheme, name="orig_image_bytes") for scheme in APIS]
        assert_a_bad_image_fails_its_request(triton, name="orig_image_bytes")
    for result in results:
        assert_tensors(
            result,
            rows=2,
            letterboxed_image=("UINT8", [640, 640, 3]),
            detector_input_letterboxed_image=("FP32", [3, 640, 640]),
            shift=("FP32", [2]),
            scale_ratio=("FP32", [1]),
        )
        assert result.as_numpy("shift").tolist() == shifts
        assert result.as_numpy("scale_ratio").tolist() == [[0.5], [0.5]]
        rgb = result.as_numpy("letterboxed_image")[..., ::-1]
        for picture, file, (left, top) in zip(rgb, files, shifts, strict=True):
            margins = (top, top), (left, left), (0, 0)
            wanted = np.pad(halved_as_dali_does(opencv_decode(file)), margins, constant_values=114)
            assert np.abs(picture.astype(int) - wanted).max() <= 1
        np.testing.assert_array_equal(
            result.as_numpy("detector_input_letterboxed_image"),
            rgb.transpose(0, 3, 1, 2).astype(np.float32) / 255,
        )


def test_detector(models):
    files = [*WITH_RECTANGLES, BAD]
    with serving(copy_repository("detector", models)) as triton:
        results = [triton.call(files, scheme, "detect", on_error="mark") for scheme in APIS]
        assert_a_bad_image_fails_its_request(triton, model="detect")
        with Client(triton.address.url("grpc")) as client:
            found = client.detect(files)
    for result in results:
        assert_tensors(
            result,
            rows=3,
            boxes=("FP32", [300, 4]),
            classes=("INT32", [300]),
            count=("INT32", [1]),
            info=("BYTES", [1]),
            scores=("FP32", [300]),
            status=("INT32", [1]),
        )
        assert result.as_numpy("count").tolist() == [[1], [1], [0]]
        assert result.as_numpy("status").tolist() == [[0], [0], [2]]
        for name, best in ("boxes", RECTANGLES), ("scores", SCORE), ("classes", CLASS):
            wanted = np.zeros_like(result.as_numpy(name))
            wanted[:2, 0] = best
            np.testing.assert_allclose(result.as_numpy(name), wanted, atol=1e-3)
    np.testing.assert_allclose(np.concatenate(found.boxes), RECTANGLES, atol=1e-3)
    assert [error and error.code for error in found.errors] == [None, None, "unknown_format"]


def test_ensemble(models):
    with serving(copy_repository("ensemble", models)) as triton:
        results = [triton.call(WITH_RECTANGLES, scheme, "ensemble") for scheme in APIS]
        assert_a_bad_image_fails_its_request(triton, model="ensemble")
    for result in results:
        assert_tensors(
            result,
            rows=2,
            in_order=False,  # Triton itself chooses the order of an ensemble's outputs.
            output0=("FP32", [8, 8400]),
            shift=("FP32", [2]),
            scale=("FP32", [2]),
            source_size=("INT32", [2]),
        )
        for row, (file, rectangle) in enumerate(zip(WITH_RECTANGLES, RECTANGLES, strict=True)):
            _, shift, scale, size = ultralytics(opencv_decode(file))
            for name, wanted in ("shift", shift), ("scale", scale), ("source_size", size):
                assert tuple(result.as_numpy(name)[row]) == wanted
            first, last = np.reshape(rectangle, (2, 2)) * scale + shift
            anchors = result.as_numpy("output0")[row]
            best = anchors[:, anchors[4 + CLASS].argmax()]
            assert best.tolist() == [*(first + last) / 2, *(last - first), 0, 0, SCORE, 0]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("plain", []),
        ("dali", ["--preset=dali"]),
        ("detector", ["--detector=finder"]),
        ("ensemble", ["--detector=finder", "--ensemble"]),
    ],
)
def test_init_may_be_run_again_on_its_repository(models, name, options):
    before = content(copy_repository(name, models))
    assert (command("init", models, *options).returncode, content(models)) == (0, before)
