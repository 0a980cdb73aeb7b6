"""`run --resume`."""

import errno
import io
import os
import random
import shutil
import signal
import subprocess
import threading
import time
from pathlib import Path

import pytest
from PIL import Image

from letterbox_client.datasets import Part, StorageError, ahead
from tests.cli.jobs import contents, pictures, results, run, tar_of, write_set
from tests.cli.test_output import FULL
from tests.cli.test_run import lines
from tests.client.datasets.web_server import web_server
from tests.release.stored import V1
from tests.support import onnx_models
from tests.support.served.harness import COMMAND, command
from triton_letterbox.cli.job import ledger
from triton_letterbox.pipeline.engine import Engine

QUICK = "in", "--model=a.onnx", "--no-previews"
SMALL = "--width=16", "--height=16"
UNSHARE = ["unshare", "--map-root-user", "--mount"]


@pytest.fixture(autouse=True)
def users_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx_models.finder(Path("a.onnx"))


@pytest.fixture
def decoded(monkeypatch):
    """The files that the engine is given, but for its own trial picture."""
    files, plan = [], Engine.plan

    def noting(self, sources, *requests):
        files.extend(sources if requests else [])
        return plan(self, sources, *requests)

    monkeypatch.setattr(Engine, "plan", noting)
    return files


def finished(out="out"):
    path = Path(out, ledger.LINES)
    return path.read_bytes().count(b"\n") if path.exists() else 0


def stop_behind(count, out="out"):
    """Leave a finished job as if it had been killed behind so many lines."""
    path = Path(out, ledger.LINES)
    path.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[:count]))


def feed(pipe, data):
    threading.Thread(target=Path(pipe).write_bytes, args=[data], daemon=True).start()


@pytest.mark.parametrize(
    "options",
    [["--model=a.onnx", "--save-crops"], ["--model=a.onnx", "--no-previews"], SMALL],
    ids=["previews and crops", "lines alone", "tensors"],
)
def test_a_job_that_is_killed_at_random_moments_gives_the_unbroken_results(options):
    # The last input is a pipe, which keeps a job from ending before it is killed.
    total, chance, last = write_set("in", 500, 200), random.Random(str(options)), pictures(1)[0]
    os.mkfifo("pipe")
    words = "run", "in", "pipe", *options
    feed("pipe", last)
    assert command(*words, "--out=unbroken").returncode == 1
    moments = [0, *sorted(chance.sample(range(total - 400), 4))]
    signals = [signal.SIGKILL] * 4 + [signal.SIGTERM]
    chance.shuffle(signals)
    kept = {}
    for moment, number in zip(moments, signals, strict=True):
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with subprocess.Popen([*COMMAND, *words, "--out=out", "--resume"], **quiet) as job:
            while finished() < moment and job.poll() is None:
                time.sleep(0.002)
            time.sleep(chance.uniform(0, 0.02 if moment else 1))
            job.send_signal(number)
        assert job.returncode in (-number, 130)
        for name, data in contents("out", "[!.]*.??g").items():
            Image.open(io.BytesIO(data)).load()
            if int(Path(name).name[:6]) < finished():
                kept.setdefault(name, Path("out", name).stat().st_mtime_ns)
    assert 0 < finished() < total
    feed("pipe", last)
    done = command(*words, "--out=out", "--resume")
    bad = sum(bool(line["error"]) for line in lines(Path("unbroken")))
    assert done.returncode == 1 and done.stdout.startswith(f"{total + 1 - bad} done, {bad} bad")
    assert contents("out") == contents("unbroken")
    assert kept == {name: Path("out", name).stat().st_mtime_ns for name in kept}


@pytest.mark.parametrize("seed", range(3))
def test_only_what_has_no_whole_line_is_decoded(decoded, seed):
    total, chance = write_set("in", 30, 20), random.Random(seed)
    run(*QUICK, "--out=out")
    unbroken = contents("out")
    for name, filling in (ledger.LINES, b""), (ledger.LINES, b"\0"), (ledger.JOURNAL, b"\0"):
        data = unbroken[name]
        step = ledger.ENTRY.size if name == ledger.JOURNAL else 1
        end = chance.randrange(0, len(data), step)
        Path("out", name).write_bytes(data[:end] + filling * (len(data) - end))
        whole = end // step if name == ledger.JOURNAL else finished()
        decoded.clear()
        assert run(*QUICK, "--out=out", "--resume") == 1
        assert (len(decoded), contents("out")) == (total - whole, unbroken)


def test_a_finished_job_loads_no_network_and_keeps_its_status(monkeypatch, capsys):
    write_set("in", 9, 2)
    run(*QUICK, "--out=out")
    unbroken, totals = contents("out"), capsys.readouterr().out
    monkeypatch.delattr(Engine, "__init__")
    assert run(*QUICK, "--out=out", "--resume") == 1
    assert (contents("out"), capsys.readouterr().out) == (unbroken, totals)


def test_finished_files_are_read_again_only_if_they_were_touched(monkeypatch):
    write_set("in", 6, 5)
    run(*QUICK, "--out=out")
    unbroken, opened, read = contents("out"), [], Part.read
    monkeypatch.setattr(
        Part, "read", lambda self, f, **how: opened.append(f.name) or read(self, f, **how)
    )
    stop_behind(11)
    os.utime("in/b.tar")
    run(*QUICK, "--out=out", "--resume")
    assert sorted(opened) == ["b.tar", "d.tar", "e0002.jpg", "e0005.jpg"]
    assert results("out")[ledger.LINES] == unbroken[ledger.LINES]


def test_another_spelling_other_resources_and_a_moved_model_are_the_same_job():
    write_set("in", 6, 5)
    run(*QUICK, "--device=cpu", "--out=out")
    unbroken = results("out")
    stop_behind(4)
    Path("a.onnx").rename("b.onnx")
    resources = (
        "--gpu-memory-mb=99",
        "--host-memory-mb=512",
        "--decoder-threads=1",
        "--confidence=.25",
    )
    run(
        "./in/",
        "--model=b.onnx",
        "--no-previews",
        "--device=cpu",
        *resources,
        "--out=out",
        "--resume",
    )
    assert results("out") == unbroken


def test_a_file_that_could_not_be_read_keeps_its_line_until_that_is_deleted(caplog):
    write_set("in", 6, 2)
    Path("in/a0001.jpg").symlink_to("../late.jpg")
    run(*QUICK, "--out=out")
    unbroken = contents("out")
    Path("late.jpg").write_bytes(pictures(1)[0])
    for count in 2, 5:
        stop_behind(count)
        caplog.clear()
        run(*QUICK, "--out=out", "--resume")
        assert contents("out") == unbroken
        assert "The first is 'in/a0001.jpg': delete line 2 of results.jsonl" in caplog.text
    stop_behind(1)
    assert run(*QUICK, "--out=out", "--resume") == 0


@pytest.mark.parametrize("loss", ["folder", "mount"])
def test_a_lost_disk_stops_the_job_and_makes_no_bad_image(monkeypatch, loss):
    write_set("in", 6, 2)
    run(*QUICK, "--out=unbroken")
    real_open = os.open

    def losing(path, *arguments):
        if Path(path).name == "d.tar":
            if loss == "mount":
                raise OSError(errno.ESTALE, "Stale file handle", str(path))
            Path("in").rename("away")
        return real_open(path, *arguments)

    with monkeypatch.context() as patch, pytest.raises(StorageError, match="'in"):
        patch.setattr(ahead, "_LOCAL_THREADS", 1)
        patch.setattr(os, "open", losing)
        run(*QUICK, "--out=out")
    assert lines(Path("out")) == lines(Path("unbroken"))[:6]
    if loss == "folder":
        Path("away").rename("in")
    run(*QUICK, "--out=out", "--resume")
    assert contents("out") == contents("unbroken")


def test_a_web_folder_and_a_url_that_is_given_twice():
    write_set("in", 6, 2)
    with web_server(Path("in").resolve()) as web:
        words = f"{web.url}/b.tar", f"{web.url}/b.tar", f"{web.url}/", *QUICK[1:], "--out=out"
        run(*words)
        unbroken = contents("out")
        stop_behind(13)
        web.requests.clear()
        run(*words, "--resume")
    assert contents("out") == unbroken and finished() == 14
    assert not [each for each in web.requests if each.method == "HEAD" and "jpg" in each.name]


def test_a_deleted_folder_of_results_is_warned_of(caplog):
    write_set("in", 2, 1)
    run("in", *SMALL, "--out=out")
    shutil.rmtree("out/tensors")
    run("in", *SMALL, "--out=out", "--resume")
    assert "tensors/ is gone" in caplog.text


def change_a_byte(path):
    data = bytearray(Path(path).read_bytes())
    data[min(600, len(data) - 1)] ^= 1
    Path(path).write_bytes(data)


def edit_the_lines():
    path = Path("out", ledger.LINES)
    path.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[1:]))


@pytest.mark.parametrize(
    ("change", "words", "reason"),
    [
        (None, [*QUICK, "--confidence=0.5"], r"confidence: 0\.25 then, 0\.5 now"),
        (None, [*QUICK, "--fill=0,0,0", "--iou=0.1"], "fill: 114,114,114 then, 0,0,0 now; iou"),
        (None, [*QUICK, "--tile-size=32"], "tile_size: none then, 32,32 now"),
        (None, [*QUICK, "--second-model=c.onnx"], "the second model: none then, sha256"),
        (None, [*QUICK, "--labels=names.txt"], "the classes' names: sha256"),
        (None, [*QUICK, "--key=png"], "--key: none then, 'png' now"),
        (None, [*QUICK, "--shard=0/2"], "--shard: 0/1 then, 0/2 now"),
        (None, QUICK[:2], "--no-previews: given then, absent now"),
        (None, ["in", "--no-previews"], "the model: an ONNX file then, letterbox now"),
        (None, ["in/b.tar", *QUICK[1:]], "input 1: 'in' then, 'in/b.tar' now"),
        (None, ["in", *QUICK], "input 2: none then, 'in' now"),
        (lambda: onnx_models.yolo(Path("a.onnx")), QUICK, "the weights: sha256:.* then, sha256"),
        (lambda: change_a_byte("in/a0000.jpg"), QUICK, "'in/a0000.jpg' has changed"),
        (lambda: change_a_byte("in/b.tar"), QUICK, "'in/b.tar' has changed"),
        (lambda: change_a_byte("in/d.tar"), QUICK, "'in/d.tar' has changed"),
        (
            lambda: Path("in/b.tar").write_bytes(tar_of(pictures(6, seed="b"))),
            QUICK,
            "'in/b.tar' has changed",
        ),
        (
            lambda: Path("in/a0003.jpg").unlink(),
            QUICK,
            "line 2 is of 'in/a0003.jpg', and 'in/b.tar' is in its place",
        ),
        (
            lambda: shutil.copy("in/a0000.jpg", "in/a0001.jpg"),
            QUICK,
            "line 2 is of 'in/a0003.jpg', and 'in/a0001.jpg' is in its place",
        ),
        (
            lambda: [path.unlink() for path in Path("in").glob("[de]*")],
            QUICK,
            "line 10 is of 'in/d.tar', and the inputs now end before it",
        ),
        (edit_the_lines, QUICK, "line 1 of results.jsonl is not as it was written"),
        (lambda: Path("out", ledger.JOURNAL).unlink(), QUICK, "has lost .resume/journal"),
        (lambda: Path("out", ledger.MANIFEST).write_text('{"format": 2}'), QUICK, "later version"),
    ],
)
def test_another_job_is_refused_with_what_differs(change, words, reason, stopped_job):
    shutil.copytree(stopped_job, ".", dirs_exist_ok=True)
    if change:
        change()
    before = contents("out")
    with pytest.raises(ValueError, match=f"'out' cannot be resumed.*{reason}"):
        run(*words, "--out=out", "--resume")
    assert contents("out") == before


@pytest.fixture(scope="module")
def stopped_job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stopped")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        write_set("in", 6, 5)
        onnx_models.finder(Path("a.onnx"))
        onnx_models.yolo(Path("c.onnx"), "classify", (32, 32))
        Path("names.txt").write_text("x\ny\nz\n")
        run(*QUICK, "--out=out")
        stop_behind(11)
    return folder


def test_other_external_weights_are_refused():
    write_set("in", 3, 1)
    onnx_models.yolo(Path("a.onnx"), external_data="a.data")
    run(*QUICK, "--out=out")
    data = Path("a.data").read_bytes()
    Path("a.data").write_bytes(data[:-4] + bytes([data[-4] ^ 1]) + data[-3:])
    with pytest.raises(ValueError, match="the weights: "):
        run(*QUICK, "--out=out", "--resume")


def test_a_folder_of_the_first_release_is_left_whole_and_has_todays_lines():
    shutil.copytree(V1 / "run", "old")
    before = contents("old")
    Path("a.ppm").write_bytes(b"P6\n4 2\n255\n" + bytes(range(24)))
    Path("b.jpg").touch()
    words = "a.ppm", "b.jpg", "--width=4", "--height=4"
    with pytest.raises(ValueError, match=r"has no \.resume/job\.json to tell its settings"):
        run(*words, "--out=old", "--resume")
    run(*words, "--out=new")
    assert contents("old") == before and results("new").keys() == before.keys()
    for name in ledger.LINES, "tensors/000000-a.ppm.npy":
        assert results("new")[name] == before[name]


def test_with_a_url(triton):
    write_set("in", 6, 5)
    words = "run", "in", "--model=detect", "--url", triton.address.url("grpc"), "--out=out"
    command(*words)
    unbroken = contents("out")
    stop_behind(5)
    refused = command(*words, "--resume", "--confidence=0.5")
    assert refused.returncode == 2 and "confidence: 0.25 then, 0.5 now" in refused.stderr
    assert "does not show its weights" in command(*words, "--resume").stderr
    assert contents("out") == unbroken


def test_with_a_repository_whose_weights_change():
    write_set("in", 6, 5)
    command("init", "models", "--detector=a.onnx")
    Path("names.txt").write_text("x\ny\nz\n")
    second = f"--second-model={onnx_models.yolo(Path('c.onnx'), 'classify', (32, 32))}"
    words = "in", "--model=detect", "--model-repository=models", "--no-previews", "--out=out"
    # On a GPU, the second model's outputs depend on the batches that the server happens to form.
    words += second, "--second-labels=names.txt", "--device=cpu"
    run(*words)
    unbroken = contents("out")
    stop_behind(5)
    run(*words, "--resume")
    assert contents("out") == unbroken
    onnx_models.yolo(Path("models/detect/1/a.onnx"))
    Path("names.txt").write_text("u\nv\nw\n")
    with pytest.raises(ValueError, match=r"--second-labels: sha256.*the files of 'detect': sha256"):
        run(*words, "--resume")


@pytest.mark.parametrize(
    ("options", "size", "name"),
    [(["in", *SMALL], "200k", "out/"), (QUICK, "24k", "out/results.jsonl")],
    ids=["files", "lines"],
)
def test_a_disk_that_fills_up_keeps_whole_results_to_go_on_from(options, size, name):
    total = write_set("in", 100, 50)
    Path("out").mkdir()
    mount = f"mount -t tmpfs -o size={size} tmpfs out"
    if subprocess.run(f"{' '.join(UNSHARE)} {mount}", shell=True).returncode:
        pytest.skip("needs the right to mount a tmpfs under `unshare`")
    script = f'{mount}; "$@"; status=$?; cp -r out kept; exit $status'
    words = [*UNSHARE, "sh", "-c", script, "sh", *COMMAND, "run", *options, "--out=out"]
    done = subprocess.run(words, capture_output=True, text=True)
    assert done.returncode == 2
    assert done.stderr.splitlines()[-1].startswith(FULL.split("{}")[0] + f"'{name}")
    first = f"{finished('kept'):06}-"  # No later image's file may take the blame.
    culprits = f"tensors/{first}", f"previews/{first}", ledger.LINES, ledger.JOURNAL
    assert any(f"'out/{each}" in done.stderr.splitlines()[-1] for each in culprits)
    named = {line.get(key) for line in lines(Path("kept")) for key in ("tensor", "preview")}
    assert 0 < finished("kept") < total and {*results("kept")} == named - {None} | {ledger.LINES}
    run(*options, "--out=kept", "--resume")
    run(*options, "--out=unbroken")
    assert contents("kept") == contents("unbroken")
