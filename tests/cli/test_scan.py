"""The command `scan`, and `run` on shards."""

import json
import lzma
import re
import signal
import subprocess

import pytest

from tests import big_scan
from tests.cli.test_run import assert_line, lines, write
from tests.client.datasets.samples import TREE
from tests.client.datasets.web_server import web_server
from tests.client.datasets.writers import SETS, needs_writers, tar_bytes, tfrecord, webdataset
from tests.support import LOSSLESS, bad_files, encode, half, jpeg, lossless, scene
from tests.support.served.harness import COMMAND, command, wait_for
from tests.support.served.proxy import proxy
from triton_letterbox import Letterbox
from triton_letterbox.cli import main


@needs_writers
@pytest.mark.parametrize("suffix", SETS)
def test_exactly_the_planted_records_are_found(tmp_path, triton, suffix):
    big_scan.check(tmp_path / "set", suffix, 1600, "--url", triton.address.url("grpc"))


@needs_writers
def test_the_report_in_plain_text_and_json(tmp_path):
    samples = [("a", jpeg(300, 200)), ("\x1b[2J\n", b""), ("c", encode(scene(20, 600), "PNG"))]
    offsets = webdataset(tmp_path / "s.tar", [{"__key__": k, "jpg": x} for k, x in samples])
    write(tmp_path, {"cut.jpg": half(jpeg()), "notes.txt": b"text"})
    done, name = command("scan", ".", cwd=tmp_path), "\x1b[2J\n.jpg"
    first, *rest = done.stdout.splitlines()
    assert (done.returncode, first.startswith("cut.jpg: truncated: JPEG data ends")) == (1, True)
    assert rest[:-1] == [
        rf"s.tar, record 1 at byte {offsets[name]} (\x1b[2J\n.jpg): empty: the file has no bytes, "
        "or only zeros",
        "4 records: 2 good, 2 bad, 1 skipped as hidden or not images (1 .txt)",
        "Codes      truncated: 1, empty: 1",
        "Formats    JPEG: 1, PNG: 1",
        "Long side  up to 512: 1, up to 1024: 1",
        "Width      min: 20, mean: 160, max: 300",
        "Height     min: 200, mean: 400, max: 600",
    ]
    report = json.loads(command("scan", "--json", ".", cwd=tmp_path).stdout)
    places = [(r["file"], r["index"], r["offset"], r["name"], r["code"]) for r in report["bad"]]
    assert places == [
        ("cut.jpg", None, None, None, "truncated"),
        ("s.tar", 1, offsets[name], name, "empty"),
    ]
    summary = report["summary"]
    assert (summary["formats"], summary["complete"]) == ({"JPEG": 1, "PNG": 1}, True)
    assert summary["bytes"]["max"] == max(len(file) for _, file in samples)


@pytest.mark.parametrize("model", ["letterbox", "strings", "detect"])
def test_sharing_a_request_changes_no_error(tmp_path, triton, model):
    whole = [jpeg(), encode(scene(64, 48), "PPM"), *(lossless(k, scene(64, 48)) for k in LOSSLESS)]
    odd = [file[:-cut] for file in whole for cut in (1, 2, 13, 200)]
    odd += [*whole, half(jpeg()) + b"\xff\xd9", *(file for file, _ in bad_files().values())]
    files = [file for each in odd for file in (jpeg(900, 600), each)]
    write(tmp_path, {f"{n:03}.jpg": file for n, file in enumerate(files)})
    url = triton.address.url("grpc")
    report = json.loads(command("scan", tmp_path, "--json", "--url", url, "--model", model).stdout)
    with Letterbox(width=8, height=8) as alone:
        expected = [(n, e.code) for n, e in enumerate(alone(files).errors) if e]
    assert [(int(r["file"][-7:-4]), r["code"]) for r in report["bad"]] == expected


def test_requests_keep_to_the_limits_and_ask_for_no_tensor(tmp_path, triton):
    write(tmp_path, {f"{n}.jpg": jpeg(16, 16) for n in range(70)})
    with proxy(triton) as between:
        between.refuse = lambda body: 413 if b"[6," in body else None
        assert command("scan", tmp_path, "--url", between.url).returncode == 0
    sizes = [int(re.search(rb'"shape":\[(\d+),', call.body)[1]) for call in between.calls]
    assert sorted(sizes) == [*[1] * 6, 6, 32, 32]
    assert not any(b'"images"' in call.body for call in between.calls)


def test_what_was_found_stands_if_the_server_fails(tmp_path, triton):
    write(tmp_path, {"a.bmp": b"BM", "b.jpg": jpeg()})
    with proxy(triton) as between:
        between.refuse = lambda body: 500 if len(body) > 1000 else None
        done = command("scan", tmp_path, "--json", "--url", between.url)
    report = json.loads(done.stdout)
    assert (done.returncode, len(report["bad"]), report["summary"]["complete"]) == (2, 1, False)
    assert done.stderr.splitlines()[-1] == f"triton-letterbox: {between.url}: HTTP status 500"


@needs_writers
def test_run_on_shards(tmp_path, triton):
    files = [jpeg(), b"", jpeg(seed=1)]
    offsets = tfrecord(tmp_path / "a.tfrecord", [{"x": x, "image": b"?"} for x in files])
    url = triton.address.url("http")
    done = command("run", "*.tfrecord", "--key=x", "--out=out", "--url", url, cwd=tmp_path)
    assert f"a.tfrecord, record 1 at byte {offsets[1]}: empty" in done.stderr
    results = lines(tmp_path / "out")
    places = [(line["input"], line["index"], line["offset"]) for line in results]
    assert places == [("a.tfrecord", n, at) for n, at in enumerate(offsets)]
    assert_line(tmp_path / "out", results[2], files[2])


def test_tars_of_folders_under_xz_and_motion_jpeg(tmp_path, triton):
    files = [jpeg(48, 32, seed=n) for n in range(3)]
    members = [(f"images/{n}.jpg", file) for n, file in enumerate(files)]
    members += [(f"labels/{n}.txt", b"0 0.5 0.5 1 1") for n in range(3)]
    shards = {"a.tar.xz": lzma.compress(tar_bytes(members)), "b.mjpeg": b"".join(files)}
    write(tmp_path / "in", {**shards, "c.jpg": b"".join(files)})
    url = triton.address.url("grpc")
    done = command("scan", "in", "--url", url, cwd=tmp_path)
    assert (done.returncode, done.stdout.splitlines()[0]) == (0, "9 records: 9 good, 0 bad")
    done = command("run", "in/c.jpg", "--out=out", "--url", url, cwd=tmp_path)
    assert "Images: 3 in" in done.stderr
    for line, file in zip(lines(tmp_path / "out"), files, strict=True):
        assert_line(tmp_path / "out", line, file)


def complaints(stderr):
    return [line for line in stderr.splitlines() if not line.startswith("Images: ")]


def test_the_parts_of_a_scan_over_http(tmp_path, triton):
    write(tmp_path, TREE)

    def report(*arguments):
        done = command("scan", *arguments, "--json", "--url", triton.address.url("grpc"))
        found = json.loads(done.stdout)
        assert (done.returncode, complaints(done.stderr)) == (bool(found["bad"]), [])
        bad = [(each["index"], each["offset"], each["code"]) for each in found["bad"]]
        return found["summary"]["records"], bad

    with web_server(tmp_path) as web:
        count, bad = report(tmp_path / "shards/damaged-s.tar")
        parts = [report(f"{web.url}/shards/damaged-s.tar", f"--shard={n}/2") for n in range(2)]
        assert report(f"{web.url}/a.jpg", "--shard=1/2") == (0, [])
    assert bad
    assert (parts[0][0] + parts[1][0], sorted(parts[0][1] + parts[1][1])) == (count, bad)


@pytest.mark.parametrize(
    ("part", "reason"),
    [("4/4", "give 0/4 to 3/4, not 4/4"), ("1/0", "at least 1"), ("3", "K/N"), ("-1/4", "K/N")],
)
def test_a_part_that_does_not_exist(part, reason, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["scan", ".", f"--shard={part}"])
    assert reason in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize("fault", [403, "stall"])
def test_a_failing_store_or_a_signal_ends_a_scan(tmp_path, triton, fault):
    write(tmp_path, TREE)
    with web_server(tmp_path) as web:
        web.fault = lambda request: fault if request.method == "GET" else None
        arguments = "scan", f"{web.url}/shards/s.tar", "--url", triton.address.url("grpc")
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen([*COMMAND, *arguments], **pipes) as scan:
            if fault == "stall":
                wait_for(lambda: len(web.requests) > 1)
                scan.send_signal(signal.SIGTERM)
            out, errors = scan.communicate()
    assert re.match(r"Stopped after \d+ records?: \d+ good, 0 bad", out)
    refusal = f"triton-letterbox: cannot read {arguments[1]}: HTTP status 403 Forbidden"
    expected = (2, [refusal]) if fault == 403 else (130, [])
    assert (scan.returncode, complaints(errors)) == expected
