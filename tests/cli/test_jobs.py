"""`run` without a server, in parts, and with fewer files."""

import itertools
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from letterbox_client.datasets import Record, Stamp
from tests.cli.jobs import contents, pictures, results, run, write_set
from tests.cli.test_run import lines
from tests.client.datasets.writers import SETS
from tests.support import encode, jpeg, onnx_models, scene
from tests.support.served.harness import command, serving
from triton_letterbox import Detector, Letterbox
from triton_letterbox.cli.job import in_process, layouts

SMALL = "--width=16", "--height=16"


@pytest.fixture(autouse=True)
def users_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr("triton_letterbox.cli.calling.own_server")
    onnx_models.finder(Path("a.onnx"))


def test_every_kind_of_model_writes_what_its_server_would():
    write_set("in", 8, 2)
    onnx_models.yolo(Path("classes.onnx"), "classify", (32, 32))
    kinds = {"letterbox": ["--stride=4", *SMALL], "classify": ["--detector=classes.onnx"]}
    for task in "segment", "pose":
        kinds[task] = [f"--detector={onnx_models.finder(Path(f'{task}.onnx'), task)}"]
    kinds["obb"] = [f"--detector={onnx_models.yolo(Path('obb.onnx'), 'obb')}", "--confidence=0.01"]
    kinds["raw"] = ["--detector=a.onnx", "--detector-format=raw"]
    kinds["both"] = ["--detector=a.onnx", "--tile-size=32", "--second-model=classes.onnx"]
    for name, options in kinds.items():
        assert command("init", "models", f"--name={name}", "--device=cpu", *options).returncode == 0
        config = Path("models", name, "config.pbtxt")
        config.write_text(config.read_text().replace("count: 3", "count: 1"))
        shutil.rmtree(f"models/{name}_json", ignore_errors=True)
    with serving(Path("models").resolve()) as triton:
        for name, options in kinds.items():
            run("in", f"--model={name}", "--url", triton.address.url("grpc"), f"--out=there-{name}")
            run("in", *options, "--device=cpu", f"--out=here-{name}")
            here, there = results(f"here-{name}"), results(f"there-{name}")
            assert here == there and len(here) > 10, name


def test_the_lines_hold_exactly_what_detector_returns(device):
    files = pictures(70)
    for number, file in enumerate(files):
        Path(f"{number:02}.jpg").write_bytes(file)
    assert run("*.jpg", "--model=a.onnx", "--no-previews", f"--device={device}", "--out=out") == 1
    with Detector("a.onnx", device=device) as detector:
        found = detector(files)
    for row, line in enumerate(lines(Path("out"))):
        if error := found.errors[row]:
            assert line["error"] == {"code": error.code, "message": error.message}
        else:
            assert line["boxes"] == found.boxes[row].tolist() != []
            assert (line["labels"], line["preview"]) == (found.labels[row], None)
    assert row == 69 and {*results("out")} == {"results.jsonl"}


def test_under_stride_each_tensor_has_its_own_canvas(device):
    files = [encode(scene(*size), "PNG") for size in ((64, 16), (16, 64))]
    for number, file in enumerate(files):
        Path(f"{number}.png").write_bytes(file)
    run("*.png", "--width=64", "--height=64", "--stride=16", f"--device={device}", "--out=out")
    with Letterbox(width=64, height=64, stride=16, device="cpu") as letterbox:
        for file, line in zip(files, lines(Path("out")), strict=True):
            tensor = np.load(Path("out", line["tensor"]))
            np.testing.assert_array_equal(tensor, letterbox([file]).images[0])


@pytest.mark.parametrize(
    ("flags", "folders"),
    [
        (["--no-previews"], ["tensors"]),
        (["--no-tensors"], ["previews"]),
        (["--no-previews", "--no-tensors"], []),
    ],
)
def test_writing_less_changes_nothing_else(flags, folders):
    Path("a.jpg").write_bytes(jpeg())
    run("a.jpg", *SMALL, "--out=all")
    run("a.jpg", *SMALL, "--out=out", *flags)
    left_out = {key: None for key in ("tensor", "preview") if f"{key}s" not in folders}
    assert lines(Path("out")) == [lines(Path("all"))[0] | left_out]
    assert sorted(os.listdir("out")) == sorted([".resume", "results.jsonl", *folders])  # noqa: PTH208


def test_crops_and_a_second_models_classes_need_no_previews_or_tensors():
    Path("a.png").write_bytes(pictures(1)[0])
    second = f"--second-model={onnx_models.yolo(Path('c.onnx'), 'classify', (32, 32))}"
    words = "a.png", "--model=a.onnx", second, "--save-crops"
    run(*words, "--out=all")
    run(*words, "--out=out", "--no-previews", "--no-tensors")
    (line,) = lines(Path("out"))
    assert line == lines(Path("all"))[0] | {"preview": None, "second": None}
    assert line["second_labels"] and {*results("out")} == {"results.jsonl", *line["crops"]}
    assert contents("out/crops") == contents("all/crops")


def test_raw_outputs_cannot_be_left_out():
    Path("a.jpg").write_bytes(jpeg())
    with pytest.raises(ValueError, match="nothing but tensors"):
        run("a.jpg", "--model=a.onnx", "--detector-format=raw", "--no-tensors", "--out=out")


@pytest.mark.parametrize("option", ["--out=s3://bucket/out", "--model=gs://bucket/a.onnx"])
def test_only_the_inputs_can_be_urls(option):
    Path("a.jpg").write_bytes(jpeg())
    with pytest.raises(ValueError, match=r"must be a local .*, and not a URL"):
        run("a.jpg", "--out=out", option)
    assert sorted(path.name for path in Path().iterdir()) == ["a.jpg", "a.onnx"]


def test_a_part_never_replaces_anothers_coco_file():
    write_set("in", 2, 1)
    words = "in", "--model=a.onnx", "--no-previews", "--resume"
    run(*words, "--shard=0/2", "--out=a", "--coco=all.json")
    first = Path("all.json").read_bytes()
    with pytest.raises(ValueError, match="may be another part's"):
        run(*words, "--shard=1/2", "--out=b", "--coco=all.json")
    for name in ["part-01.json", "b/all.json"] * 2:
        run(*words, "--shard=1/2", "--out=b", f"--coco={name}")
    assert Path("all.json").read_bytes() == first != Path("part-01.json").read_bytes()


def test_an_option_for_a_server_is_warned_of(caplog):
    Path("a.jpg").write_bytes(jpeg())
    assert run("a.jpg", *SMALL, "--retries=0", "--in-flight=3", "--out=out") == 0
    assert "--in-flight and --retries cannot apply without --url" in caplog.text


@pytest.mark.parametrize("suffix", ["", ".mjpeg", *SETS])
def test_the_parts_together_equal_one_run(suffix):
    (folder := Path("in")).mkdir()
    shards = {folder / f"{n}{suffix}": pictures(9, seed=n) for n in range(3)}
    if suffix in SETS:
        SETS[suffix](shards)
    for number, (path, files) in enumerate({} if suffix in SETS else shards.items()):
        if suffix:
            path.write_bytes(b"".join(jpeg(seed=9 * number + n) for n in range(9)))
        for index, file in enumerate([] if suffix else files):
            Path(f"{path}-{index}.jpg").write_bytes(file)
    words = "in", "--model=a.onnx", "--no-previews", "--device=cpu"
    run(*words, "--out=whole")
    whole = sorted(Path("whole/results.jsonl").read_text().splitlines())
    assert len({*whole}) == 27
    for count in 2, 4:  # With 4 there are too few shards, so their records are divided.
        for number in range(count):
            run(*words, f"--shard={number}/{count}", f"--out={count}/{number}")
        parts = [text.decode().splitlines() for text in contents(str(count), "*.jsonl").values()]
        assert all(parts) and sorted(itertools.chain(*parts)) == whole


def test_a_part_without_records_is_an_empty_success(capsys):
    Path("a.jpg").write_bytes(jpeg())
    for flags in [], ["--resume"]:
        assert run("a.jpg", "--model=a.onnx", "--shard=1/2", "--out=out", *flags) == 0
        assert results("out") == {"results.jsonl": b""}
        assert capsys.readouterr().out.startswith("0 done, 0 bad")


def test_a_part_neither_replaces_another_nor_writes_among_its_inputs():
    write_set("in", 2, 1)
    run("in", *SMALL, "--shard=0/2", "--out=out")
    before = contents("out")
    with pytest.raises(ValueError, match="holds the results of --shard 0/2: give each part its"):
        run("in", *SMALL, "--shard=1/2", "--out=out")
    with pytest.raises(ValueError, match="--shard 0/2: 3 parts divide the inputs in another way"):
        run("in", *SMALL, "--shard=0/3", "--out=out")
    for given in "in", "**/*.jpg", "i*/*", "{in,out}", ".":
        with pytest.raises(ValueError, match="--out is inside the input"):
            run(given, *SMALL, "--shard=1/2", "--out=in/found/1")
    assert contents("out") == before and not Path("in/found").exists()
    for words in ["in/*.jpg"], ["**/*.tar"], ["in", "--no-previews"]:
        assert run(*words, *SMALL, "--shard=1/2", "--out=in/found/1") == 0


def test_every_part_that_shares_a_file_reports_its_failure_to_read_it():
    Path("a.tar").symlink_to("nowhere")
    for number in range(2):
        assert run("a.tar", *SMALL, f"--shard={number}/2", f"--out={number}") == 1
        assert [line["error"]["code"] for line in lines(Path(str(number)))] == ["unreadable"]


def test_a_slow_pipe_does_not_wait_for_a_full_batch(monkeypatch):
    monkeypatch.setattr(in_process, "_PIPE_WAIT_S", -1)
    piped, stored = Record(Path("a")), Record(Path("a"), stamp=Stamp(0, "1"))
    assert [len(batch) for batch in in_process._batches([piped] * 2 + [stored] * 3, 3)] == [1, 1, 3]


def test_large_files_make_smaller_batches(monkeypatch):
    monkeypatch.setattr(in_process, "_BATCH_BYTES", 100)
    records = [Record(Path("a"), data=bytes(size)) for size in (1, 1, 1, 60, 60, 500, 1)]
    assert [len(batch) for batch in in_process._batches(records, 3)] == [3, 2, 1, 1]


def test_arrays_are_written_as_json_reads_them_back():
    values = np.random.default_rng(0).integers(0, 1 << 32, (500, 4), np.uint32).view(np.float32)
    values[0] = np.nan, np.inf, -0.0, 1e-7
    with np.errstate(invalid="ignore"):
        expected = np.where(np.isfinite(values), values, None)
        assert json.loads(layouts._as_json(values.T)) == expected.T.tolist()
    assert layouts._as_json(np.empty((0, 4), np.float32)) == "[]"
    assert layouts._as_json(np.array([True, False])) == "[true, false]"
