"""The DALI pipeline's tensors, and a canvas for each request under `stride`."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tritonclient.grpc
from PIL import Image
from tritonclient.utils import InferenceServerException

from letterbox_client import Client
from tests.support import (
    assert_failed_row,
    assert_row,
    emulation,
    encode,
    jpeg,
    on_host,
    references,
    scene,
)
from tests.support.served.harness import EXPLICIT_LOADING, add_model, command, rows, serving
from tests.triton.test_faults import WAITS_FOR_THREE, make_faulty, placed
from triton_letterbox import Letterbox

RATIO = ('{ name: "shift"', '{ name: "scale_ratio" data_type: TYPE_FP32 dims: 1 }, { name: "shift"')
PREVIEW = (
    '{ name: "shift"',
    '{ name: "preview" data_type: TYPE_UINT8 dims: [ -1, -1, 3 ] }, { name: "shift"',
)


def test_a_client_of_the_dali_pipeline_works_unchanged(models):
    assert command("init", models, "--preset=dali", "--name=dali_letterbox").returncode == 0
    files = [jpeg(1920, 1080), jpeg(1080, 1920), jpeg(1280, 721), encode(scene(50, 80), "PNG")]
    tensor = tritonclient.grpc.InferInput("orig_image_bytes", rows(files).shape, "UINT8")
    tensor.set_data_from_numpy(rows(files))
    with serving(models) as triton, triton.client() as client:
        declared = client.get_model_metadata("dali_letterbox").outputs
        result = client.infer("dali_letterbox", [tensor])
    expected = [
        ("letterboxed_image", "UINT8", [640, 640, 3]),
        ("detector_input_letterboxed_image", "FP32", [3, 640, 640]),
        ("shift", "FP32", [2]),
        ("scale_ratio", "FP32", [1]),
    ]
    for outputs in declared, result.get_response().outputs:
        assert [(each.name, each.datatype, each.shape[1:]) for each in outputs] == expected
    bgr, images, shift, ratio = (result.as_numpy(name) for name, *_ in expected)
    assert shift.tolist() == [[0, 140], [140, 0], [0, 139], [120, 0]]
    np.testing.assert_array_equal(ratio[:, 0], np.float32(640) / np.float32([1920, 1920, 1280, 80]))
    with Letterbox(device="cpu", preset="dali") as letterbox:
        np.testing.assert_array_equal(images, letterbox(files).images)
    np.testing.assert_array_equal(bgr[..., ::-1].transpose(0, 3, 1, 2) / np.float32(255), images)


def test_scale_ratio_needs_a_preset_with_one_scale(models):
    add_model(models, "yolox", [RATIO], preset="yolox")
    add_model(models, "rtdetr", [RATIO], preset="rtdetr")
    tensor = tritonclient.grpc.InferInput("image_bytes", (2, len(jpeg())), "UINT8")
    tensor.set_data_from_numpy(rows([jpeg(), b""]))
    with serving(models, EXPLICIT_LOADING, "--load-model=yolox") as triton:
        with triton.client() as client:
            result = client.infer("yolox", [tensor], parameters={"on_error": "mark"})
        with pytest.raises(InferenceServerException, match="fit=stretch has no one 'scale_ratio'"):
            triton.load("rtdetr")
    assert result.as_numpy("scale_ratio").tolist() == [[2], [1]]


@pytest.mark.parametrize("kind", [pytest.param(None, id="cpu"), *emulation.EMULATED_AND_REAL])
@pytest.mark.parametrize("gpu_memory_mb", [2048, 24], ids=["whole", "in slices"])
def test_each_request_of_a_batch_has_its_own_canvas(models, kind, gpu_memory_mb):
    waits = WAITS_FOR_THREE[0], WAITS_FOR_THREE[1].replace("size: 3", "size: 6")
    add_model(
        models, edits=[waits, PREVIEW], stride=32, gpu_memory_mb=gpu_memory_mb, **placed(kind)
    )
    make_faulty(models, kind)
    requests = {
        (384, 640): [jpeg(1920, 1080)],
        (640, 224): [jpeg(100, 300), b"", encode(scene(70, 300), "PNG")],
        (640, 640): [jpeg(640, 100), jpeg(100, 640)],
    }
    with serving(models) as triton, ThreadPoolExecutor(3) as pool:
        batches = [*pool.map(lambda files: triton.infer(files, on_error="mark"), requests.values())]
    for (size, files), batch in zip(requests.items(), batches, strict=True):
        assert batch.images.shape == (len(files), 3, *size)
        np.testing.assert_array_equal(
            batch.preview.transpose(0, 3, 1, 2) / np.float32(255), batch.images
        )
        for row, file in enumerate(files):
            assert_row(batch, row, file) if file else assert_failed_row(batch, row, "empty")


def test_the_client_gives_a_call_one_canvas_and_run_gives_each_file_its_own(models, tmp_path):
    chosen = {"preset": "rtmdet", "anchor": "centre", "stride": 32, "fill": "1,2,3"}
    add_model(models, **chosen)
    files = [jpeg(1920, 1080), b"", jpeg(640, 427), jpeg(900, 100)]
    for name, file in enumerate(files[::2]):
        (tmp_path / f"{name}.jpg").write_bytes(file)
    with serving(models) as triton, Client(url := triton.address.url("grpc")) as client:
        served = client(files)
        assert client([]).images.shape == (0, 3, 640, 640)
        done = command("run", "0.jpg", "1.jpg", "--out=out", "--url", url, cwd=tmp_path)
    with Letterbox(**chosen) as letterbox:
        local = letterbox(files)
    for name in ("images", "shift", "scale", "source_size"):
        np.testing.assert_array_equal(getattr(served, name), on_host(getattr(local, name)))
    assert done.returncode == 0, done.stderr
    first, second = map(json.loads, (tmp_path / "out/results.jsonl").read_text().splitlines())
    assert np.load(tmp_path / "out" / second["tensor"]).shape == (3, 448, 640)
    preview = np.asarray(Image.open(tmp_path / "out" / first["preview"]))
    assert (preview.shape, preview[0, 0].tolist()) == ((384, 640, 3), [1, 2, 3])
    np.testing.assert_array_equal(preview[12:372], references.ultralytics(files[0], 640, 360)[0])


def test_run_serves_the_dali_preset_by_itself(tmp_path):
    (tmp_path / "a.jpg").write_bytes(jpeg(1280, 721))
    done = command("run", "a.jpg", "--out=out", "--preset=dali", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert json.loads((tmp_path / "out/results.jsonl").read_text())["shift"] == [0, 139]
