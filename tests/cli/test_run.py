"""The command `run`."""

import json
import socket
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from tests.support import assert_row, encode, half, jpeg, normalised, scene
from tests.support.served.harness import command
from triton_letterbox.cli import calling
from triton_letterbox.modelspec import templates


def write(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


def lines(out):
    return [json.loads(line) for line in (out / "results.jsonl").read_text().splitlines()]


def assert_line(out, line, file):
    tensor = np.load(out / line["tensor"])
    geometry = {name: [line[name]] for name in ("shift", "scale", "source_size")}
    batch = SimpleNamespace(images=[tensor], errors=[line["error"]], **geometry)
    assert_row(batch, 0, file)
    preview = np.asarray(Image.open(out / line["preview"])).transpose(2, 0, 1)
    np.testing.assert_array_equal(normalised(preview, tensor.dtype), tensor)


def test_without_a_server(tmp_path):
    good = {"a/1.jpg": jpeg(), "a/1.png": encode(scene(50, 80), "PNG"), "b/1.jpg": jpeg(seed=1)}
    write(tmp_path / "in", {**good, "cut.jpg": half(jpeg()), "notes.txt": b"text"})
    done = command("run", "in", "--out", "out", "--width=96", "--dtype=fp16", cwd=tmp_path)
    assert done.returncode == 1
    assert done.stdout.startswith("3 done, 1 bad, 1 skipped")
    assert "4/4" in done.stderr
    assert "in/cut.jpg: truncated: JPEG data ends" in done.stderr
    *results, cut = lines(tmp_path / "out")
    for (name, file), line in zip(good.items(), results, strict=True):
        assert line["input"] == f"in/{name}"
        assert_line(tmp_path / "out", line, file)
    tensor = np.load(tmp_path / "out" / results[0]["tensor"])
    assert (tensor.shape, tensor.dtype) == ((3, 640, 96), np.float16)
    assert (cut.pop("input"), cut.pop("error")["code"]) == ("in/cut.jpg", "truncated")
    assert cut == dict.fromkeys(["tensor", "preview", "shift", "scale", "source_size"])


def test_odd_names_stay_inside_the_folder_and_a_rerun_skips_its_own_output(
    tmp_path, triton, scheme
):
    names = ["$(x) `y`.jpg", "-f.jpg", "a\nb.jpg", "no suffix", "é" * 120 + ".jpg", "\udcff.jpg"]
    files = {name: jpeg(seed=seed) for seed, name in enumerate(names)}
    write(tmp_path, files)
    out = tmp_path / "out"
    for _ in range(2):
        assert (
            command("run", tmp_path, "--out", out, "--url", triton.address.url(scheme)).returncode
            == 0
        )
    assert {path.name for path in tmp_path.iterdir()} == {*names, "out"}
    for line, name in zip(lines(out), sorted(names), strict=True):
        assert line["input"] == str(tmp_path / name)
        assert_line(out, line, files[name])


def test_bad_files_are_listed_as_plain_text(tmp_path, triton):
    write(tmp_path / "in", {"\x1b[2J.jpg": b"", "big.jpg": jpeg(), "small.jpg": jpeg(8, 8)})
    for name in ("link.jpg", ".hidden.jpg", "link.txt"):
        (tmp_path / "in" / name).symlink_to("nowhere")
    url = triton.address.url("grpc")
    done = command("run", "in", "--out=out", "--url", url, "--max-bytes=2000", cwd=tmp_path)
    assert done.returncode == 1
    assert "\\x1b[2J.jpg: empty" in done.stderr
    codes = [line["error"] and line["error"]["code"] for line in lines(tmp_path / "out")]
    assert codes == ["empty", "too_large", "unreadable", None]


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["missing.jpg"], "there is no file or folder 'missing.jpg'"),
        (["out"], "found no images in 'out'"),
        (["a.jpg", "--device=cuda:99"], "there is no GPU 99"),
        (["a.jpg", "--dtype=int8"], "dtype must be one of"),
        (["a.jpg", "--url={url}", "--width=9"], "leave out width"),
        (["a.jpg", "--url={url}"], "grpc://127.0.0.1"),
    ],
)
def test_a_mistake_is_one_line_and_keeps_earlier_results(tmp_path, arguments, reason):
    write(tmp_path, {"a.jpg": jpeg(), "out/results.jsonl": b"{}\n"})
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        url = f"grpc://127.0.0.1:{unanswered.getsockname()[1]}"
        done = command("run", *(a.format(url=url) for a in arguments), "--out=out", cwd=tmp_path)
    assert done.returncode == 2
    (line,) = done.stderr.splitlines()
    assert reason in line
    assert lines(tmp_path / "out") == [{}]


def test_any_failure_to_load_is_one_line(monkeypatch):
    monkeypatch.setattr(templates, "_MODEL_PY", "raise OSError('the GPU fell off the bus')")
    with (
        pytest.raises(RuntimeError, match=r"\ATriton did not start: the GPU fell off the bus\Z"),
        calling.own_server(None, "letterbox", {"device": "cpu"}),
    ):
        pass
