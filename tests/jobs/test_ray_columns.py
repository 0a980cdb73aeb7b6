"""What `Detect` and `Preprocess` make of a batch. They are called as an actor calls them."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from benchmarks import ray_data
from tests.jobs.ray_cluster import as_on_this_device, plain_error, ray, rows_of
from tests.support import encode, jpeg, onnx_models, scenes
from triton_letterbox import Detector, Letterbox
from triton_letterbox.ray import Detect, Preprocess
from triton_letterbox.ray.batches import Rows
from triton_letterbox.ray.columns import ERROR, PLACE

FORMATS = ("numpy", "pyarrow", "pandas")
OBJECTS = encode(scenes.with_objects(), "PNG")
ONE_OBJECT = encode(scenes.with_objects()[:40], "PNG")
BLACK = encode(np.zeros((50, 70, 3), np.uint8))
BAD = [b"", b"no picture", jpeg()[:900]]
BATCHES = [[OBJECTS, BAD[1], ONE_OBJECT, BLACK], BAD, [BLACK] * 2, [OBJECTS] * 2, []]


def scrfd(path, widths):
    """Its first anchor's score is the mean of the red channel."""
    graph = onnx_models.Graph()
    for count in 128, 32, 8:
        for width in widths:
            slopes = np.zeros((3, count, width))
            slopes[0, 0, 0] = width == 1
            base = np.full((count, width), float(width > 1))
            graph.output(f"{count}x{width}", graph.linear(base, slopes), [count, width])
    return graph.save(path)


def second(folder, **settings):
    model = onnx_models.classifier(folder / "second.onnx")
    return {"second_model": model, "second_preset": "ultralytics", **settings}


FACES = {"preset": "ultralytics", "confidence": 0.15}
RAW = {"preset": "ultralytics", "detector_format": "raw"}
# For each case, the model and the settings, and a column that it must fill.
CASES = {
    "boxes": lambda p: (onnx_models.finder(p), {}, "boxes"),
    "masks": lambda p: (onnx_models.finder(p, "segment"), {}, "masks"),
    "key points": lambda p: (onnx_models.finder(p, "pose"), {}, "keypoints"),
    "oriented": lambda p: (onnx_models.finder(p, "obb"), {}, "oriented_boxes"),
    "classify": lambda p: (onnx_models.yolo(p, "classify"), {}, "labels"),
    "faces": lambda p: (scrfd(p, (1, 4, 10)), FACES, "keypoints"),
    "faces without points": lambda p: (scrfd(p, (1, 4)), FACES, "boxes"),
    "raw": lambda p: (onnx_models.echo(p), RAW, "outputs"),
    "raw in fp16": lambda p: (onnx_models.echo(p, dtype=np.float16), RAW, "outputs"),
    "raw of many shapes": lambda p: (
        onnx_models.echo(p, ("width", "height")),
        RAW | {"width": 32, "height": 32, "stride": 8},
        "outputs",
    ),
    "tiles": lambda p: (onnx_models.finder(p, "segment"), {"tile_size": 64}, "masks"),
    "tight limits": lambda p: (onnx_models.finder(p), {"max_pixels": 8000}, "boxes"),
    "second model": lambda p: (
        onnx_models.finder(p),
        second(p.parent, second_classes="red", second_format="classify"),
        "second_labels",
    ),
}


def in_format(table, format):
    return ray.data.block.BlockAccessor.for_block(table).to_batch_format(format)


def table_of(files):
    numbers = pa.array(range(len(files)), pa.int64())
    return pa.table({"number": numbers, "bytes": pa.array(files, pa.binary())})


def as_lists(value):
    """One of pandas' cells, with lists in place of its arrays."""
    if isinstance(value, dict):
        return {name: as_lists(each) for name, each in value.items()}
    if isinstance(value, np.ndarray):
        return [as_lists(each) for each in value]
    return value


@pytest.fixture(scope="module")
def detect(tmp_path_factory, device):
    detect = Detect(onnx_models.finder(tmp_path_factory.mktemp("model") / "a.onnx"), device=device)
    with detect._detector:
        yield detect


@pytest.mark.parametrize("case", CASES)
def test_every_batch_has_one_schema_and_the_results_of_detector(case, device, tmp_path):
    model, settings, filled = CASES[case](tmp_path / "model.onnx")
    detect, expected = Detect(model, device=device, **settings), []
    tables = [detect(table_of(files)) for files in BATCHES]
    with detect._detector, Detector(model, device=device, **settings) as detector:
        names = ["number", *rows_of(detector([OBJECTS, BLACK]))[0]]
        for files in BATCHES:
            rows = ({"number": n, **row} for n, row in enumerate(rows_of(detector(files))))
            expected += ({name: row[name] for name in names} for row in rows)
    assert any(row[filled] for row in expected)
    assert {table.schema for table in tables} == {tables[0].schema}
    (tmp_path / "out").mkdir()
    for number, table in enumerate(tables):
        table.validate(full=True)
        pq.write_table(table, tmp_path / "out" / f"{number}.parquet")
    assert pq.read_table(tmp_path / "out").to_pylist() == expected
    assert [*map(as_lists, pd.read_parquet(tmp_path / "out").to_dict("records"))] == expected


@pytest.mark.parametrize("format", FORMATS)
def test_nulls_and_the_readers_errors_are_rows_with_an_error(detect, format):
    lost = {"code": "unreadable", "message": "a lost record"}
    rows = [
        {"input": "a.jpg", "bytes": OBJECTS},
        {"input": "b.tar", "index": 3, "offset": 5 << 40, "name": "x", "error": lost},
        {"input": "c.jpg"},
    ]
    table = pa.Table.from_pylist(rows, pa.schema({**PLACE, "bytes": pa.binary(), "error": ERROR}))
    whole = detect(in_format(table, format))
    null = {"code": "empty", "message": "the column 'bytes' is null"}
    assert whole["error"].to_pylist() == [None, lost, null]
    assert whole["labels"].to_pylist()[1:] == [[], []]
    assert sorted(whole["labels"][0].as_py()) == ["blue", "green", "red"]
    assert whole.select([*PLACE]) == table.select([*PLACE])
    alone = [detect(in_format(table.slice(row, 1), format)) for row in range(3)]
    assert {each.schema for each in alone} == {whole.schema}
    assert pa.concat_tables(alone).to_pylist() == as_on_this_device(whole.to_pylist())


@pytest.mark.parametrize("format", FORMATS)
def test_a_column_of_nothing_but_nulls_gives_errors(detect, format):
    found = detect(in_format(pa.table({"bytes": [None, None]}), format))
    assert [error["code"] for error in found["error"].to_pylist()] == ["empty"] * 2


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("columns", "kind", "message"),
    [
        ({"image": [BLACK]}, ValueError, r"no column 'bytes' among \['image'\].*column="),
        ({"bytes": ["a.jpg"]}, TypeError, "must hold the bytes of encoded files, not str"),
        ({"bytes": [BLACK], "labels": [1]}, ValueError, "own 'labels': call rename_columns"),
        ({"bytes": [BLACK], "error": [0.5]}, ValueError, "own 'error': call rename_columns"),
    ],
    ids=["no such column", "paths", "a result's name", "another error"],
)
def test_a_wrong_column_is_named(detect, format, columns, kind, message):
    with pytest.raises(kind, match=message):
        detect(in_format(pa.table(columns), format))


def test_arrows_bytes_are_not_copied():
    table = table_of([BLACK, OBJECTS, ONE_OBJECT]).slice(1)
    stored = np.frombuffer(table["bytes"].chunk(0).buffers()[2], np.uint8)
    files = Rows(table, "bytes", ()).files
    assert files == [OBJECTS, ONE_OBJECT]
    assert all(np.shares_memory(np.asarray(file), stored) for file in files)


def test_threads_get_their_own_rows(detect):
    tables = [table_of(files * 10) for files in BATCHES] * 3
    with ThreadPoolExecutor(4) as pool:
        assert [*pool.map(detect, tables)] == [*map(detect, tables)]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    "settings", [{}, {"dtype": "fp16", "layout": "nhwc"}, {"stride": 16, "dtype": "uint8"}], ids=str
)
def test_preprocess_gives_what_letterbox_gives_for_each_image_alone(settings, format, device):
    settings = settings | {"width": 96, "height": 64, "device": device}
    preprocess, schemas = Preprocess(column="images", **settings), set()
    with preprocess._letterbox, Letterbox(**settings) as letterbox:
        for files in filter(None, BATCHES):  # Ray gives no empty batch.
            given = table_of(files).rename_columns(["number", "images"])
            table = preprocess(in_format(given, format))
            schemas.add(str(table.schema))
            got = in_format(table, "numpy")
            assert got["number"].tolist() == [*range(len(files))]
            for row, file in enumerate(files):
                batch = letterbox([file])
                assert got["error"][row] == plain_error(batch.errors[0])
                for name in "images", "shift", "scale", "source_size":
                    expected = getattr(batch, name)[0]
                    expected = expected.get() if hasattr(expected, "get") else expected
                    np.testing.assert_array_equal(got[name][row], expected, strict=True)
    assert len(schemas) == 1


def test_the_benchmarks_rival_finds_the_same_boxes(tmp_path):
    model, wide = onnx_models.finder(tmp_path / "a.onnx"), scenes.with_objects()
    pictures = [wide, wide.swapaxes(0, 1), np.zeros((9, 9, 3), np.uint8)]
    canvases = ray_data.letterboxed({"image": pictures, "path": [*"abc"]}, 64, 64)
    rival = ray_data.OnCanvases(model, {"device": "cpu"})(canvases)
    with Detector(model, device="cpu") as detector:
        for boxes, expected in zip(rival["boxes"], detector(pictures).boxes, strict=True):
            np.testing.assert_allclose(np.reshape(boxes.as_py(), (-1, 4)), expected, atol=0.01)


def test_without_ray_the_import_says_what_to_install():
    program = "import sys; sys.modules['ray'] = None; import triton_letterbox.ray"
    ran = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "ImportError" in ran.stderr and "pip install '.[ray,onnx]'" in ran.stderr
