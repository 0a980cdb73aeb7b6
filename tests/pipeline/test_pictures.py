"""`Letterbox.decode`: each view equals the reference's preprocessing of its part of a picture."""

import contextlib
import hashlib
from unittest import mock

import cv2
import numpy as np
import pytest

from tests.support import (
    LOSSLESS,
    bad_files,
    emulation,
    encode,
    half,
    jpeg,
    jpeg_for_the_cpu,
    lossless,
    noise,
    on_host,
    opencv_decode,
    references,
    scene,
    upright,
)
from triton_letterbox import Letterbox, Pictures
from triton_letterbox.core import warping
from triton_letterbox.core.settings import FILTERS
from triton_letterbox.gpu.driver import Stream
from triton_letterbox.pipeline import holdings
from triton_letterbox.render import keeping

SMALL = {"width": 48, "height": 40, "dtype": "uint8"}
needs_opencv_4 = pytest.mark.skipif(cv2.__version__ >= "5", reason="OpenCV 5 warps to other bytes")


@pytest.fixture(
    params=[
        "cpu",
        *emulation.EMULATED_AND_REAL,
        pytest.param("emulated, spilled", marks=emulation.needs_compiler),
        pytest.param("real, spilled", marks=pytest.mark.gpu),
    ]
)
def device(request):
    """A "spilled" GPU decodes and renders, but has no room to hold a picture."""
    kind, _, is_spilled = request.param.partition(", ")
    with contextlib.ExitStack() as stack:
        if kind != "cpu":
            stack.enter_context(emulation.gpu(kind))
        if is_spilled:
            stack.enter_context(mock.patch.object(holdings, "_unrounded", lambda limit: 0))
            stack.enter_context(mock.patch.object(keeping, "_BAND_PIXELS", 1003))
        yield "cpu" if kind == "cpu" else "cuda"


def of_every_decoder():
    """Files in all 8 orientations for each of our decoders, and frames, with their pictures."""
    turns = range(1, 9)
    files = [encode(noise(131, 90, n), subsampling=n % 3, orientation=n) for n in turns]
    files += [encode(noise(77, 93, n), progressive=True, orientation=n) for n in turns]
    files += [encode(noise(67, 45, n), "PNG", orientation=n) for n in turns]
    files += [encode(noise(60, 70)[..., 0], format) for format in ("JPEG", "PNG", "BMP")]
    files += [encode(noise(131, 90), "WEBP"), encode(noise(50, 31), "PPM"), jpeg_for_the_cpu()]
    pairs = [(file, opencv_decode(file)) for file in files]
    stored = noise(59, 43)
    pairs += [(lossless("webp", stored, orientation=n), upright(stored, n)) for n in turns]
    frames = noise(64, 33), noise(64, 33)[::-1, 5:, ::-1], noise(2, 1)[:, :1]
    return pairs + [(frame, frame) for frame in frames]


def random_boxes(random, pixels, count):
    """The whole picture, its last pixel, and boxes with fractions that may overhang the picture."""
    height, width, _ = pixels.shape
    boxes = [(0, 0, width, height), (width - 0.5, height - 0.5, width + 9, height + 9)]
    for _ in range(count - 2):
        left, top = random.uniform(-0.2, 1, 2) * (width, height)
        across, down = random.uniform(1, 1.2 * np.array([width, height]))
        boxes.append((left, top, max(left, 0) + across, max(top, 0) + down))
    return np.array(boxes)


def slice_of(pixels, box):
    left, top, right, bottom = np.maximum(np.trunc(box), 0).astype(int)
    return np.ascontiguousarray(pixels[top:bottom, left:right])


def random_matrices(random, pixels, count):
    centre = np.array(pixels.shape[1::-1]) / 2
    linear = random.normal(size=(count, 2, 2)) * np.exp(random.normal(size=(count, 1, 1)))
    shift = random.uniform(0, 44, (count, 2)) - linear @ centre
    matrices = np.concatenate([linear, shift[..., None]], axis=2)
    matrices[0] = [[1, 0, -3.5], [0, 1, 2.015625]]  # its positions are ties when rounded
    return matrices


@pytest.mark.parametrize("preset", references.EXACT)
def test_crops_and_tiles_equal_the_reference_on_each_slice(device, preset):
    files, pictures = zip(*of_every_decoder(), strict=True)
    random, (reference, mean, std) = np.random.default_rng(0), references.EXACT[preset]
    boxes = [random_boxes(random, pixels, 5) for pixels in pictures]
    chosen = {"preset": preset, "width": 32, "height": 32}
    with (
        Letterbox(device=device, fill=7, fit="stretch") as letterbox,
        letterbox.decode(files) as held,
    ):
        crops, tiles = held.crops(boxes, **chosen), held.tiles((60, 50), 0.25, **chosen)
    starts = {131: [0, 45, 71], 90: [0, 38, 40]}  # of the first picture's tiles
    grid = [(x, y, x + 60, y + 50) for y in starts[90] for x in starts[131]]
    assert tiles.source_index.tolist().count(0) == len(grid)
    assert crops.source_index.tolist() == np.arange(len(files)).repeat(5).tolist()
    assert crops.errors + tiles.errors == [None] * (len(crops) + len(tiles))
    corners = np.rint([tiles.boxes_to_source(n, [0, 0, 32, 32]) for n in range(len(tiles))])
    for batch, rectangles in (crops, np.concatenate(boxes)), (tiles, [*grid, *corners[9:]]):
        if batch is tiles and preset != "rtdetr":  # only a stretched tile fills the whole canvas
            rectangles = grid
        images = on_host(batch.images)
        for row, box in enumerate(rectangles):
            pixels = pictures[batch.source_index[row]]
            canvas, shift, scale, _ = reference(encode(slice_of(pixels, box), "BMP"), 32, 32)
            np.testing.assert_array_equal(images[row], references.tensor(canvas, mean, std))
            assert tuple(batch.source_size[row]) == pixels.shape[1::-1]
            corner = batch.points_to_source(row, np.add(shift, scale), clip=False)
            np.testing.assert_allclose(corner, np.maximum(np.trunc(box[:2]), 0) + 1, atol=1e-3)


@pytest.mark.parametrize("filter", FILTERS)
def test_a_crop_equals_the_same_pixels_as_a_file_with_every_filter(device, filter):
    files, pictures = zip(*of_every_decoder(), strict=True)
    random = np.random.default_rng(1)
    boxes = [random_boxes(random, pixels, 4) for pixels in pictures]
    chosen = SMALL | {"filter": filter, "dtype": "fp16", "layout": "nhwc", "channel_order": "bgr"}
    with Letterbox(device=device) as letterbox, letterbox.decode(files) as held:
        batch = held.crops(boxes, **chosen)
    slices = [
        slice_of(pixels, box) for pixels, own in zip(pictures, boxes, strict=True) for box in own
    ]
    with Letterbox(device="cpu", **chosen) as letterbox:
        expected = letterbox([encode(each, "BMP") for each in slices])
    np.testing.assert_array_equal(on_host(batch.images), expected.images)
    np.testing.assert_array_equal(batch.scale, expected.scale)


@pytest.mark.gpu
def test_pictures_from_nvimgcodec_and_frames_on_the_gpu():
    import cupy

    stored = scene(150, 110)
    files = [jpeg(orientation=n) for n in range(1, 9)] + [lossless(n, stored) for n in LOSSLESS]
    files.append(cupy.asarray(stored)[:, ::-1])
    with Letterbox(device="cuda", decoders="nvimgcodec,cpu", **SMALL) as letterbox:
        expected = letterbox(files)
        for _ in range(2):
            with letterbox.decode(files) as held:
                batch = held.render()
            assert batch.errors == [None] * len(files)
            np.testing.assert_array_equal(batch.images.get(), expected.images.get())
        assert letterbox._engine.workers_alive()["nvimgcodec"] == 1


@pytest.mark.parametrize(
    "settings",
    [SMALL, {"stride": 32, "width": 128, "height": 128}, {"preset": "imagenet", **SMALL}],
    ids=str,
)
def test_render_returns_what_a_call_does(device, settings):
    damaged = half(jpeg(100, 130)) + b"\xff\xd9"  # its header is good, and sets the canvas
    files = [jpeg(200, 60), *(file for file, _ in bad_files().values()), damaged, noise(40000, 1)]
    with Letterbox(device=device, **settings) as letterbox, letterbox.decode(files) as held:
        expected, batch = letterbox(files), held.render()
        assert isinstance(held, Pictures) and len(held) == len(files)
        assert held.source_size[:-1].tolist() == expected.source_size[:-1].tolist()
        assert [*map(str, held.errors[:-1])] == [*map(str, expected.errors[:-1])]
    assert [*map(str, batch.errors)] == [*map(str, expected.errors)]
    for name in "images", "shift", "scale", "source_size", "source_index":
        np.testing.assert_array_equal(
            on_host(getattr(batch, name)), on_host(getattr(expected, name))
        )


@needs_opencv_4
def test_warps_equal_opencv_4(device):
    files, pictures = zip(*of_every_decoder(), strict=True)
    random = np.random.default_rng(2)
    matrices = [random_matrices(random, pixels, 6) for pixels in pictures]
    with (
        Letterbox(device=device, preset="rfdetr", exif=True) as letterbox,
        letterbox.decode(files) as held,
    ):
        batch = held.warps(matrices, fill=(9, 200, 31), layout="nhwc", **SMALL)
    images = on_host(batch.images)
    for row, matrix in enumerate(np.concatenate(matrices)):
        pixels = np.ascontiguousarray(pictures[batch.source_index[row]])
        expected = cv2.warpAffine(pixels, matrix, (48, 40), borderValue=(9, 200, 31))
        np.testing.assert_array_equal(images[row], expected)


def test_the_bytes_of_views_do_not_depend_on_the_version_of_opencv(device):
    """The digest is that of OpenCV 4.11's own `warpAffine` and `resize`."""
    pixels = (np.arange(90 * 131 * 3) ** 2 % 251).astype(np.uint8).reshape(90, 131, 3)
    matrices = [[[0.83, -0.41, 3.3], [0.37, 0.91, -30.7]], [[-2.5, 0.1, 200], [0.3, 3.1, -99]]]
    with Letterbox(device=device, layout="nhwc", fit="stretch", **SMALL) as letterbox:
        held = letterbox.decode([pixels])
        views = held.warps([matrices], fill=0), held.crops([[[7, 9, 120, 31]]])
    made = b"".join(on_host(batch.images).tobytes() for batch in views)
    assert hashlib.sha256(made).hexdigest()[:16] == "3fd1b12932e6588b"


def test_a_warp_maps_its_points_and_boxes_back():
    turned, plain = [[0, 2, -10], [-2, 0, 100]], [[2, 0, -10], [0, 3, 5]]
    with Letterbox(device="cpu", **SMALL) as letterbox:
        batch = letterbox.decode([noise(80, 60)]).warps([[turned, plain]])
    assert batch.points_to_source(0, [[30, 20, 0.5]]).tolist() == [[40, 20, 0.5]]
    assert batch.points_to_source(0, [-30, 0]).tolist() == [50, 0]
    assert batch.points_to_source(0, [-30, 0], clip=False).tolist() == [50, -10]
    assert batch.boxes_to_source(0, [[10, 20, 30, 40]]).tolist() == [[30, 10, 40, 20]]
    each = batch.boxes_to_source(np.array([0, 1]), [[10, 20, 30, 41]] * 2)
    assert each.tolist() == [[29.5, 10, 40, 20], [10, 5, 20, 12]]
    assert np.isnan(batch.scale[0]).all()
    assert (batch.shift[1].tolist(), batch.scale[1].tolist()) == ([-10, 5], [2, 3])


@pytest.mark.parametrize(("side", "scale", "shift"), [(112, 1, 0), (224, 2, 0), (256, 2, 16)])
def test_a_face_is_aligned_by_least_squares(side, scale, shift):
    template = [
        [38.2946, 51.6963],
        [73.5318, 51.5014],
        [56.0252, 71.7366],
        [41.5493, 92.3655],
        [70.7299, 92.2041],
    ]
    wanted = np.array(template) * scale + [shift, 0]
    faces = np.random.default_rng(0).uniform(0, 500, (20, 5, 2))
    for points, matrix in zip(faces, warping.face_matrices(faces, side), strict=True):
        terms = [row for x, y in points for row in ([x, -y, 1, 0], [y, x, 0, 1])]
        a, b, across, down = np.linalg.lstsq(terms, wanted.ravel(), rcond=None)[0]
        np.testing.assert_allclose(matrix, [[a, -b, across], [b, a, down]], atol=1e-4)


BAD_BOXES = {
    "covers no whole pixel": [5.1, 5, 5.9, 20],
    "is inverted": [30, 5, 10, 20],
    "lies outside the picture of 80 x 60": [80, 0, 1e30, 20],
    "lies outside": [-30, -30, -2, 20],
    "not a finite number": [0, 0, np.nan, 20],
    "finite": [0, 0, np.inf, 20],
}
BAD_MATRICES = {
    "is singular": [[1, 2, 0], [2, 4, 0]],
    "singular": np.float32([[0.1, 0.3, 0], [0.3, 0.9, 0]]),
    "[[0, 0, 0], [0, 0, 0]]": np.zeros((2, 3)),
    "not a finite number": [[1, 0, np.nan], [0, 1, 0]],
    "finite": [[np.inf, 0, 0], [0, 1, 0]],
}


@pytest.mark.parametrize(
    ("method", "good", "bad"),
    [("crops", [3, 4, 50, 40], BAD_BOXES), ("warps", np.eye(2, 3), BAD_MATRICES)],
)
def test_a_bad_view_costs_only_itself(device, method, good, bad):
    files = [jpeg(80, 60), b"", jpeg(80, 60), half(jpeg()) + b"\xff\xd9"]
    with Letterbox(device=device, **SMALL) as letterbox, letterbox.decode(files) as held:
        batch = getattr(held, method)([[good, *bad.values(), good], [good] * 2, [], [good]])
        alone = getattr(held, method)([[good], [], [], []])
    images, last = on_host(batch.images), len(bad) + 1
    assert batch.source_index.tolist() == [0] * (last + 1) + [1, 1, 3]
    for row, words in enumerate(bad, start=1):
        assert batch.errors[row].code == "empty" and words in batch.errors[row].message
    assert batch.errors[last + 1 :] == [held.errors[1], held.errors[1], held.errors[3]]
    for row, error in enumerate(batch.errors):
        assert (error is None) == (row in (0, last))
        np.testing.assert_array_equal(images[row], 114 if error else on_host(alone.images)[0])
        if error:
            facts = batch.shift[row], batch.scale[row], batch.source_size[row]
            assert np.concatenate(facts).tolist() == [0, 0, 1, 1, 0, 0]


def test_a_warp_that_is_far_from_the_picture_is_all_fill(device):
    far = [
        [[1, 0, 1e300], [0, 1, 0]],
        [[1e-150, 0, 0.5], [0, 1e-150, 0.5]],
        [[1, 0, 2.0**32], [0, 1, 0]],
    ]
    with Letterbox(device=device, **SMALL) as letterbox:
        batch = letterbox.decode([noise(80, 60)]).warps([far])
    assert (on_host(batch.images) == 114).all()


def test_an_array_of_rows_maps_a_box_for_each():
    with Letterbox(device="cpu", width=40, height=40) as letterbox:
        batch = letterbox.decode([noise(36, 20)]).tiles(20)
    boxes = batch.boxes_to_source(np.array([0, 1]), [[0, 0, 40, 40]] * 2)
    assert boxes.tolist() == [[0, 0, 20, 20], [16, 0, 36, 20]]


def test_a_failed_image_has_no_tiles_and_too_many_are_one_error():
    with Letterbox(device="cpu", **SMALL) as letterbox:
        held = letterbox.decode([b"", noise(100, 50), noise(30, 20)])
        assert held.tiles("40x50", 0).source_index.tolist() == [1, 1, 1, 2]
        batch = held.tiles(size=40, max_tiles=5)
    assert batch.source_index.tolist() == [1, 2]
    assert (
        str(batch.errors[0]) == "too_large: 100 x 50 needs 6 tiles of 40 x 40, and max_tiles is 5"
    )


def test_no_images_and_no_views(device):
    with Letterbox(device=device, **SMALL) as letterbox:
        none, one = letterbox.decode([]), letterbox.decode([jpeg()])
        for batch in none.render(), none.tiles(), none.warps([]), one.crops([[]]), one.warps([[]]):
            assert (batch.images.shape, batch.shift.shape) == ((0, 3, 40, 48), (0, 2))
        assert none.source_size.shape == (0, 2)


@pytest.mark.parametrize(
    ("method", "arguments", "settings", "message"),
    [
        (
            "crops",
            [[[[0, 0, 5, 5]]]],
            {},
            r"\[K, 4\] for each image \(2 in all\), but it has 1",
        ),
        ("crops", [np.zeros((2, 4))], {}, r"boxes\[0\] has shape \[4\]"),
        ("crops", [[[], np.zeros((3, 6))]], {}, r"boxes\[1\] has shape \[3, 6\]"),
        ("crops", [[[], [[0, 0, 5], [0]]]], {}, r"boxes\[1\] must be numbers \[K, 4\]"),
        ("crops", [[[], None]], {}, r"boxes\[1\] has shape \[\]"),
        ("crops", [[[], [[0, 0, 10**400, 5]]]], {}, r"boxes\[1\] must be numbers"),
        ("crops", [None], {}, "not None"),
        ("warps", [[[], np.zeros((1, 3, 3))]], {}, r"\[K, 2, 3\].*has shape \[1, 3, 3\]"),
        ("warps", [[[], []]], {"fit": "crop"}, "fit cannot apply to a warp"),
        ("warps", [[[], []]], {"filter": "bicubic"}, "always linear"),
        ("tiles", [0], {}, "size must be .*640x480"),
        ("tiles", [None], {}, "size must be"),
        ("tiles", [640, 20], {}, "overlap must be a number from 0 to 0.99, not 20"),
        ("render", [], {"exif": False}, "exif applies while decoding"),
        ("render", [], {"device": "cpu"}, "a view has no setting 'device'"),
        ("render", [], {"width": 0}, "width must be"),
        ("render", [], {"preset": ""}, "preset must be"),
    ],
)
def test_a_wrong_argument_is_a_clear_error(method, arguments, settings, message):
    with Letterbox(device="cpu") as letterbox, pytest.raises(ValueError, match=message):
        getattr(letterbox.decode([noise(9, 9)] * 2), method)(*arguments, **settings)


@pytest.mark.parametrize(
    ("own", "of_the_call", "same"),
    [
        ({"fill": 3, "stride": 8}, {"preset": "yolox"}, {"preset": "yolox"}),
        ({"fill": 3}, {"anchor": "top_left", "fit": None}, {"fill": 3, "anchor": "top_left"}),
        (
            {"preset": "rtmdet"},
            {"channel_order": "rgb"},
            {"preset": "rtmdet", "channel_order": "rgb"},
        ),
        ({"stride": 8}, {"stride": None, "preprocessor": None}, {}),
        ({"dtype": "fp16"}, {"preset": "scrfd"}, {"dtype": "fp16", "preset": "scrfd"}),
    ],
)
def test_the_settings_of_a_call_replace_those_of_the_letterbox(own, of_the_call, same):
    files, common = [noise(90, 30)], {"device": "cpu", "width": 48, "height": 40}
    with Letterbox(**common, **own) as letterbox, Letterbox(**common, **same) as expected:
        batch = letterbox.decode(files).render(**of_the_call)
        np.testing.assert_array_equal(batch.images, expected(files).images, strict=True)


def test_a_preprocessor_gives_its_canvas_to_a_call(tmp_path):
    config = '{"image_processor_type": "ViTImageProcessor", "size": {"height": 24, "width": 16}}'
    (tmp_path / "preprocessor_config.json").write_text(config)
    with (
        Letterbox(device="cpu") as letterbox,
        Letterbox(device="cpu", preprocessor=tmp_path) as same,
    ):
        batch = letterbox.decode([noise(90, 30)]).render(preprocessor=tmp_path)
        np.testing.assert_array_equal(batch.images, same([noise(90, 30)]).images, strict=True)


@pytest.mark.parametrize("kind", emulation.EMULATED_AND_REAL)
def test_one_launch_renders_any_number_of_views(kind):
    files, count = [jpeg(), encode(noise(50, 40), "PNG"), jpeg_for_the_cpu()], 700
    with emulation.gpu(kind), Letterbox(device="cuda", width=4, height=4) as letterbox:
        held = letterbox.decode(files)
        with mock.patch.object(
            Stream, "launch", autospec=True, side_effect=Stream.launch
        ) as launch:
            tiles = held.tiles(10, 0)
            crops = held.crops([[[1, 2, 30, 31]] * count] * 3, filter="bicubic")
            warps = held.warps([[np.eye(2, 3)] * count] * 3)
        assert [call.args[2][2] for call in launch.call_args_list] == [1300, 3 * count, 3 * count]
        for batch in crops, warps:
            images = batch.images.get().reshape(3, count, -1)
            assert (images == images[:, :1]).all() and images.std() > 0
        assert len(tiles) == 1300
