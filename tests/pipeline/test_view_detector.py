"""`Detector` with tiles and a second model, on a tiny network that finds coloured rectangles."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import cv2
import numpy as np
import pytest

from tests.support import (
    bad_files,
    emulation,
    encode,
    half,
    jpeg,
    noise,
    onnx_models,
    references,
    upright,
)
from tests.support.scenes import BOXES, SIZE, stored_as, with_objects
from triton_letterbox import Detector
from triton_letterbox.core import warping
from triton_letterbox.networks import runtime
from triton_letterbox.pipeline.held import HeldPictures
from triton_letterbox.pipeline.stage import Stage

ECHO = {"second_preset": "rtdetr", "second_std": 1}


@pytest.fixture(params=["cpu", *emulation.EMULATED_AND_REAL])
def device(request):
    """An emulated GPU decodes, holds and renders, and leaves the networks to the CPU."""
    with contextlib.ExitStack() as stack:
        if request.param == "emulated":
            stack.enter_context(emulation.gpu("emulated"))
            stack.enter_context(mock.patch.object(runtime, "require_gpu_runtime"))
            on_the_cpu = lambda described, *_: runtime.CpuNetwork(described, 1)  # noqa: E731
            stack.enter_context(mock.patch.object(runtime, "GpuNetwork", on_the_cpu))
        yield "cpu" if request.param == "cpu" else "cuda"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("networks")
    for task in "detect", "pose", "obb", "segment":
        onnx_models.finder(folder / f"{task}.onnx", task)
    onnx_models.echo(folder / "echo.onnx")
    onnx_models.echo(folder / "face.onnx", (112, 112))
    onnx_models.yolo(folder / "classify.onnx", "classify", (32, 32))
    return folder


def by_class(found, index=0):
    return found.boxes[index][np.argsort(found.classes[index])]


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("format", ["PNG", "JPEG"])
def test_an_object_across_a_tiles_edge_comes_back_once_in_every_orientation(
    models, device, format, whole
):
    options = {"quality": 98, "subsampling": 0} if format == "JPEG" else {}
    # In the whole picture's view, a pixel of the canvas is over three of the source.
    pixels, tolerance = with_objects(), 4 if whole else 1
    files = [encode(stored_as(pixels, n), format, n, **options) for n in range(1, 9)]
    with Detector(
        models / "detect.onnx", device=device, tile_size=64, tile_overlap=0.4, tile_whole=whole
    ) as detector:
        found = detector(files)
    for index in range(8):
        np.testing.assert_array_equal(upright(stored_as(pixels, index + 1), index + 1), pixels)
        assert sorted(found.labels[index]) == ["blue", "green", "red"]
        np.testing.assert_allclose(by_class(found, index), BOXES, atol=tolerance)


@pytest.mark.parametrize("format", ["PNG", "JPEG"])
def test_it_is_within_a_pixel_at_the_default_settings(tmp_path, device, format):
    """On this canvas, the detector's own box in the whole picture is right to within a pixel."""
    options = {"quality": 98, "subsampling": 0} if format == "JPEG" else {}
    files = [encode(stored_as(with_objects(), n), format, n, **options) for n in range(1, 9)]
    path = onnx_models.finder(tmp_path / "finer.onnx", size=(128, 128))
    with Detector(path, device=device, tile_size=64) as detector:
        found = detector(files)
    for index in range(8):
        assert sorted(found.labels[index]) == ["blue", "green", "red"]
        np.testing.assert_allclose(by_class(found, index), BOXES, rtol=0, atol=1)


def test_tiles_find_an_object_that_the_letterbox_loses(models, device):
    pixels = np.zeros((640, 640, 3), np.uint8)
    pixels[300:303, 507:510, 1] = 255
    with Detector(models / "detect.onnx", device=device) as detector:
        assert detector([pixels]).labels == [[]]
    with Detector(models / "detect.onnx", device=device, tile_size=64) as detector:
        assert detector([pixels]).boxes[0].tolist() == [[507, 300, 510, 303]]


@pytest.mark.parametrize("task", ["segment", "pose", "obb"])
def test_masks_key_points_and_oriented_boxes_move_with_their_tiles(models, device, task):
    chosen = {"tile_size": 64, "tile_overlap": 0.5, "tile_whole": False}
    with Detector(models / f"{task}.onnx", device=device, **chosen) as detector:
        found = detector([with_objects(), b""])
    np.testing.assert_allclose(by_class(found), BOXES, atol=0.05)  # a GPU multiplies in TF32
    for row, number in enumerate(found.classes[0]):
        corner, sides = BOXES[number, :2], BOXES[number, 2:] - BOXES[number, :2]
        if task == "segment":
            np.testing.assert_array_equal(found.masks[0][row], with_objects()[..., number] > 153)
        elif task == "pose":
            np.testing.assert_allclose(
                found.keypoints[0][row], corner + onnx_models.FACE * sides, atol=0.05
            )
        else:
            np.testing.assert_allclose(
                found.oriented_boxes[0][row], [*corner + sides / 2, *sides, 0], atol=0.05
            )


def test_a_call_chooses_among_the_merged_boxes(models):
    with Detector(models / "detect.onnx", device="cpu", tile_size=64, tile_whole=False) as detector:
        every = detector([with_objects()])
        assert detector([with_objects()], classes="green").labels == [["green"]]
        assert detector([with_objects()], confidence=0.9).labels == [[]]
        best = detector([with_objects()], max_detections=1)
        with pytest.raises(ValueError, match="iou cannot apply"):
            detector([with_objects()], iou=0.1)
    np.testing.assert_array_equal(best.boxes[0], every.boxes[0][:1])


def test_bad_files_and_too_many_tiles_cost_only_themselves(models, device):
    bad = [*bad_files().values(), (half(jpeg(100, 100)) + b"\xff\xd9", "truncated")]
    bad.append((half(jpeg(900, 900)), "too_large"))  # which only its header can tell
    files = [each for file, _ in bad for each in (file, with_objects())] * 3
    chosen = {"tile_size": 64, "max_tiles": 40, "tile_whole": False, "tile_overlap": 0.4}
    with Detector(
        models / "detect.onnx", device=device, second_model=models / "echo.onnx", **chosen, **ECHO
    ) as detector:
        found = detector(iter(files))
        assert len(detector([])) == 0 and detector([b""]).errors[0].code == "empty"
    codes = [error and error.code for error in found.errors]
    assert codes[1::2] == [None] * 3 * len(bad)
    assert codes[::2] == [code for _, code in bad] * 3
    assert "needs 529 tiles of 64 x 64, and max_tiles is 40" in found.errors[-2].message
    for index in range(1, len(files), 2):
        np.testing.assert_array_equal(by_class(found, index), BOXES)
        assert found.second[index - 1]["pixels"].shape == (0, 3, 32, 32)
        assert found.second[index]["means"].argmax(axis=1).tolist() == found.classes[index].tolist()


@pytest.mark.parametrize("tiles", [{}, {"tile_size": 64}, {"stride": 32}], ids=str)
def test_the_second_model_gets_each_box_from_the_full_resolution_picture(models, device, tiles):
    pictures = [with_objects(seed)[: SIZE[1] - seed] for seed in range(14)] + [noise(50, 50) // 2]
    files = [
        encode(stored_as(each, 1 + n % 8), "PNG", 1 + n % 8) for n, each in enumerate(pictures)
    ]
    path = models / "detect.onnx"
    if "stride" in tiles:
        path = onnx_models.yolo(models / "free.onnx")
        tiles = tiles | {"confidence": 0.01}
    with Detector(path, device=device, **tiles) as detector:
        alone = detector(files)
    with Detector(
        path, device=device, second_model=models / "echo.onnx", **ECHO, **tiles
    ) as detector:
        found = detector(files)
    assert (alone.second, found.second_labels, found.second_scores) == (None, None, None)
    assert sum(map(len, found.boxes)) >= 42  # more than one batch of the second model
    for index, pixels in enumerate(pictures):
        np.testing.assert_array_equal(found.boxes[index], alone.boxes[index])
        assert found.has_second[index].tolist() == [True] * len(found.boxes[index])
        assert found.second[index].keys() == {"pixels", "means"}
        for box, got in zip(
            found.boxes[index].astype(int), found.second[index]["pixels"], strict=True
        ):
            crop = np.ascontiguousarray(pixels[box[1] : box[3], box[0] : box[2]])
            canvas = references.rtdetr(encode(crop, "BMP"), 32, 32)[0]
            np.testing.assert_array_equal(got, canvas.transpose(2, 0, 1))


def test_a_classifier_names_the_crops_of_the_chosen_classes(models, device):
    chosen = {"second_model": models / "classify.onnx", "second_classes": "red,blue"}
    with Detector(models / "detect.onnx", device=device, **chosen) as detector:
        found = detector([with_objects()])
    is_chosen = found.classes[0] != 1
    assert found.has_second[0].tolist() == is_chosen.tolist()
    assert found.second_labels[0] == [each * (each != "green") for each in found.labels[0]]
    np.testing.assert_array_equal(found.second_scores[0], found.second[0]["output0"].max(axis=1))
    assert (found.second_scores[0][is_chosen] > 0.9).all()
    assert not found.second[0]["output0"][~is_chosen].any()


@pytest.mark.skipif(cv2.__version__ >= "5", reason="OpenCV 5 warps to other bytes")
def test_faces_are_aligned_by_their_key_points(models, device):
    pixels, chosen = with_objects(), {"second_model": models / "face.onnx", "second_crop": "face"}
    with Detector(models / "pose.onnx", device=device, tile_size=128, **chosen) as detector:
        found = detector([pixels, noise(20, 20) // 2])
    matrices = warping.face_matrices(found.keypoints[0], 112)
    assert len(matrices) == 3 and found.second[1]["pixels"].shape == (0, 3, 112, 112)
    for matrix, got in zip(matrices, found.second[0]["pixels"], strict=True):
        face = cv2.warpAffine(pixels, matrix, (112, 112))
        np.testing.assert_array_equal(got, references.tensor(face, 127.5, 127.5))


@pytest.mark.parametrize("crop", ["box", "face"])
def test_key_points_pass_a_tiles_edge_and_for_a_face_the_pictures_too(models, crop):
    beyond = onnx_models.FACE * 3
    path, sides = (
        onnx_models.finder(models / "beyond.onnx", "pose", face=beyond),
        BOXES[:, 2:] - BOXES[:, :2],
    )
    chosen = {"second_model": models / "face.onnx", "second_crop": crop, **ECHO}
    with Detector(
        path, device="cpu", tile_size=64, tile_overlap=0.5, tile_whole=False, **chosen
    ) as detector:
        found = detector([with_objects()])
    points = (BOXES[:, None, :2] + beyond * sides[:, None])[found.classes[0]]
    np.testing.assert_allclose(
        found.keypoints[0], points if crop == "face" else points.clip(0, SIZE), atol=1e-3
    )


def test_a_box_without_a_whole_pixel_has_no_crop(models, device):
    chosen = {"second_model": models / "echo.onnx", "confidence": 0.1} | ECHO
    with Detector(onnx_models.yolo(models / "fixed.onnx"), device=device, **chosen) as detector:
        found = detector([np.full((2, 2, 3), (250, 200, 150), np.uint8)])
    # The boxes are (0.25, 0.5, 0.75, 1.25), (1, 0.5, 1.75, 1) and (0.75, 1.25, 1.5, 1.5).
    assert found.errors == [None] and found.has_second[0].tolist() == [False] * 3
    assert found.second[0]["means"].tolist() == [[0, 0, 0]] * 3


def test_an_output_whose_size_follows_the_crop_is_an_error(models):
    graph = onnx_models.Graph((32, 32))  # It keeps the channels that are dark in every crop.
    is_small = graph.node(
        "Less", graph.node("ReduceMax", graph.means, axes=[0], keepdims=0), np.float32(200)
    )
    graph.output("some", graph.node("Compress", graph.means, is_small, axis=1), ["some"])
    chosen = {"second_model": graph.save(models / "ragged.onnx"), **ECHO}
    with (
        Detector(models / "detect.onnx", device="cpu", **chosen) as detector,
        pytest.raises(RuntimeError, match=r"gave 'some' as \[0\] for a crop, and not as \[3\]"),
    ):
        detector([with_objects()])


def test_memory_does_not_grow_with_the_tiles(models, device):
    """Every batch of tiles is rendered into one of the same few rows."""
    with (
        Detector(models / "detect.onnx", device=device, tile_size=16, tile_overlap=0) as detector,
        mock.patch.object(
            HeldPictures, "render", autospec=True, side_effect=HeldPictures.render
        ) as render,
    ):
        detector([noise(480, 320) // 2])
        rows = [len(call.args[3].images) for call in render.call_args_list]
        assert sum(rows) == 601 and max(rows) <= 32
        engine = detector._pipeline._engine
        assert engine.gpu_budget.held == engine.host_budget.held == 0


def test_large_pictures_wait_for_room_and_are_not_refused(models, device):
    chosen = {"tile_size": 2000, "host_memory_mb": 32, "gpu_memory_mb": 34}
    files = [noise(2000, 1800) // 2] * 3 + [noise(2400, 2400)]
    with (
        Detector(models / "detect.onnx", device=device, **chosen) as detector,
        ThreadPoolExecutor(4) as pool,
    ):
        for found in pool.map(detector, [files] * 4):
            assert [error and error.code for error in found.errors] == [None] * 3 + [
                "out_of_memory"
            ]


@emulation.needs_compiler
@pytest.mark.parametrize("device", ["emulated"], indirect=True)
def test_threads_wait_for_the_gpus_room_and_a_lost_gpu_refuses_no_picture(models, device):
    chosen = {"tile_size": 900, "host_memory_mb": 16, "gpu_memory_mb": 50}
    files = [noise(900, 900) // 2] * 6
    with (
        Detector(models / "detect.onnx", device=device, **chosen) as detector,
        ThreadPoolExecutor(12) as pool,
    ):
        assert not any(any(found.errors) for found in pool.map(detector, [files] * 12))
        counted = detector._pipeline._engine.counters.drain()
        assert (counted["held_pictures", "gpu"], counted["held_pictures", "host"]) == (72, 0)
        emulation.lose_the_gpu()
        assert detector(files).errors == [None] * 6


def test_a_small_picture_passes_another_threads_large_ones(models):
    """Their tiles stand still in every thread of the pool until the small one has finished."""
    started, small_is_done, run = threading.Semaphore(0), threading.Event(), Stage.run

    def held_up(self, held, rows, read):
        if held.sizes[rows.views[0].image] != SIZE:
            started.release()
            assert small_is_done.wait(60)
        return run(self, held, rows, read)

    with (
        Detector(models / "detect.onnx", device="cpu", tile_size=64, tile_whole=False) as detector,
        mock.patch.object(Stage, "run", held_up),
        ThreadPoolExecutor(1) as pool,
    ):
        large = pool.submit(detector, [np.zeros((500, 500, 3), np.uint8)] * 9)
        for _ in range(3):
            assert started.acquire(timeout=60)
        try:
            file = bytearray(encode(with_objects(), "PNG"))
            assert len(detector([file]).boxes[0]) >= 3
            file.clear()  # which raises BufferError while anything has a view of it
        finally:
            small_is_done.set()
        assert large.result().labels == [[]] * 9
