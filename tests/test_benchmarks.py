"""The benchmark's files are what they claim to be, its clock is fair, and its parts run."""

import contextlib
import importlib.util
import io
import os
import subprocess
import sys
import time
from collections import Counter
from types import SimpleNamespace
from unittest import mock
from xml.etree import ElementTree

import cv2
import numpy as np
import pytest
from PIL import Image

from benchmarks import (
    crop_rivals,
    crops,
    endings,
    jobs,
    ours,
    png,
    sahi,
    second,
    stages,
    tiles,
    timing,
    traffic,
    trailers,
    workloads,
)
from benchmarks.library import in_a_new_process
from benchmarks.report import FAILED, Run, Table, add_row
from tests.support import emulation, encode, jpeg, onnx_models, scene
from tools import chart
from triton_letterbox.gpu import cuda

SMALL_CANVAS = {"width": 64, "height": 64}


def run_of(files, on_gpu=False, **more):
    return Run(files, batch=3, window_s=0.01, on_gpu=on_gpu, **more)


@pytest.mark.parametrize("kind", endings.ENDINGS)
def test_an_ending_changes_the_file_but_not_its_picture(kind):
    plain = jpeg()
    changed = endings.ENDINGS[kind](plain)
    assert changed != plain
    batch = ours.trials({kind: [plain, changed]}, run_of({}))[kind]
    np.testing.assert_array_equal(*batch.expected)


def test_pillow_follows_the_index_to_the_second_picture():
    file = endings.with_second_picture(jpeg(320, 200))
    picture = Image.open(io.BytesIO(file))
    assert sum(entry["Size"] for entry in picture.mpinfo[0xB002]) == len(file)
    picture.seek(1)
    assert np.asarray(picture).shape == (50, 80)


def test_a_motion_photo_gives_the_length_of_its_video():
    file = endings.with_video(jpeg())
    xmp = ElementTree.fromstring(Image.open(io.BytesIO(file)).info["xmp"])
    video = xmp.findall(".//{*}Item")[1]
    start = len(file) - int(video.get("{http://ns.google.com/photos/1.0/container/item/}Length"))
    assert (file[start - 2 : start], file[start + 4 : start + 8]) == (b"\xff\xd9", b"ftyp")
    assert b"\xff\xd9" in file[start:]


def test_only_the_chosen_workloads_are_built_and_mixed_has_its_shares(tmp_path):
    (tmp_path / "small.jpg").write_bytes(jpeg())
    cv2.imwrite(str(tmp_path / "camera.jpg"), np.zeros((1700, 2900, 3), np.uint8))
    built = workloads.build(tmp_path, ["mixed-coco", "coco"])
    assert [*built] == ["mixed-coco", "coco"] and built["coco"] == [jpeg()]
    pictures = [Image.open(io.BytesIO(file)) for file in built["mixed-coco"]]
    kinds = Counter("progressive" if "progressive" in p.info else p.format for p in pictures)
    assert kinds == {"JPEG": 22, "progressive": 5, "PNG": 3, "WEBP": 2}


@pytest.mark.parametrize("depth", [2, 4])
@pytest.mark.parametrize("in_bursts", [False, True])
def test_a_prefetch_queue_does_not_inflate_short_windows(depth, in_bursts):
    """On a simulated clock, a batch takes a second, and the queue is full at the start."""
    state = SimpleNamespace(now=0.0, ready=depth)

    def step():
        if not state.ready:
            state.ready = depth if in_bursts else 1
            state.now += state.ready
        state.ready -= 1
        state.now += 1e-3

    clock = SimpleNamespace(perf_counter=lambda: state.now)
    with (
        mock.patch.object(timing, "time", clock),
        mock.patch.object(timing, "_cpu_and_wall_seconds", side_effect=[(0, 0), (1, 1)]),
    ):
        speed = timing.measure(step, 1, [1e-4] * 3, 1e-4, prefetched=depth)
    assert speed.steps_per_second == pytest.approx(1, rel=0.01)


def test_busy_cores_include_a_child_process():
    program = "import sys\nfor line in sys.stdin: sum(range(10**6)); print(flush=True)"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as child:

        def step():
            child.stdin.write(b"\n")
            child.stdout.readline()

        start = time.process_time()
        speed = timing.measure(step, 1, [0.3], 0.01)
        assert speed.busy_cores * speed.seconds > time.process_time() - start


def test_the_check_finds_the_smallest_difference():
    trial = ours.trials({"one": [jpeg()]}, run_of({}))["one"]
    with ours.opened(on_gpu=False) as letterbox:
        assert ours.check(letterbox, trial) == "cpu"
        trial.expected[0][0, 0, 0] = np.nextafter(trial.expected[0][0, 0, 0], np.float32(2))
        with pytest.raises(RuntimeError, match="image 0"):
            ours.check(letterbox, trial)


@contextlib.contextmanager
def gpu_with_events(kind):
    """On the emulated GPU, every launch and copy then takes a millisecond."""
    with emulation.gpu(kind):
        if kind == "emulated":
            runtime = cuda.load_cupy().cuda
            runtime.Event = lambda: SimpleNamespace(record=id, synchronize=lambda: None)
            runtime.get_elapsed_time = lambda start, end: 1.0
            runtime.get_current_stream().wait_event = id
        yield


@pytest.mark.slow
@pytest.mark.parametrize("kind", emulation.EMULATED_AND_REAL)
class TestParts:
    @pytest.fixture(autouse=True)
    def small_canvas(self, kind):
        opened = ours.opened
        with (
            gpu_with_events(kind),
            mock.patch.object(
                ours, "opened", lambda on_gpu, **s: opened(on_gpu, **s, **SMALL_CANVAS)
            ),
        ):
            yield

    def test_traffic_of_our_side_alone(self):
        files = {"mixed-coco": [jpeg(), jpeg(seed=1), encode(scene(40, 30), "WEBP")]}
        cores = os.sched_getaffinity(0)
        (table,) = traffic.against_dali(run_of(files, True, cores=(1,), with_dali=False))
        row = table.rows["mixed-coco, 1 cores"]
        assert row["Ours"] > 0 and row["Our decoders"] == "2 cuda_jpeg, 1 cpu"
        assert os.sched_getaffinity(0) == cores

    def test_trailers(self):
        files = {source: [jpeg()] for source in workloads.TRAILER_SOURCES}
        for name in workloads.TRAILERS:
            files[name] = [endings.ENDINGS[workloads.kind_and_source(name)[0]](jpeg())]
        (table,) = trailers.beside_plain_files(run_of(files, True))
        assert table.rows.keys() == files.keys()
        assert table.rows["12mp"]["Times the plain file"] == 1

    def test_png(self):
        file = encode(scene(40, 30), "PNG")
        with (
            mock.patch.object(png, "_pictures", lambda run: {"photograph": [file]}),
            mock.patch.object(png, "SLOW_PNGS", {"cut": lambda: file[:-40]}),
        ):
            batches, alone = png.beside_the_cpu(run_of({}, True))
        assert batches.rows["photograph"]["Speed-up"] > 0
        assert [*alone.rows] == ["photograph", "noise of 64 x 64", "cut"]
        assert alone.rows["cut"]["Decoder"].endswith("as truncated")

    def test_stages_account_for_every_kernel_of_baseline_jpeg(self):
        with mock.patch.object(stages, "_PROBE_BYTES", 1 << 20):
            kernels, limits = stages.by_stage(run_of({"coco": [jpeg()]}, True))
        total = kernels.rows["all kernels"]["coco"]
        assert total > 0
        assert sum(limits.rows[stage]["coco"] for stage in stages.STAGES) == pytest.approx(total)


def test_a_row_that_fails_costs_only_itself(capsys):
    rows = {}
    add_row(rows, "rival", lambda: 1 / 0)
    add_row(rows, "ours", lambda: {"Images/s": 5})
    assert rows == {"rival": {FAILED: "ZeroDivisionError"}, "ours": {"Images/s": 5}}
    assert "ours: Images/s: 5.00" in capsys.readouterr().err


def test_the_comparison_with_opencv_finds_one_level_in_one_crop():
    job = crops.job_of(run_of({"1080p": [jpeg(seed=n) for n in range(3)]}))
    rival = crop_rivals.OpenCv(job, normalise_on_gpu=False)
    images = [[each.copy() for each in rival.tensors_of(n)] for n in range(3)]
    tensors = [np.concatenate(each) for each in zip(*images, strict=True)]
    assert crops.levels_off(job, tensors, rival) == (0, 0)
    tensors[1][-1, 2, 0, 0] += 1 / crop_rivals.STD[2]
    assert crops.levels_off(job, tensors, rival)[1] == pytest.approx(1, abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
class TestViews:
    """A large file has 3 x 2 tiles and the whole picture, and the huge one 5 x 4 and the whole."""

    @pytest.fixture
    def run(self, on_gpu, tmp_path):
        files = {
            tiles.LARGE: [jpeg(250, 150, seed=n) for n in range(2)],
            tiles.SMALL: [jpeg(90, 60)],
        }
        detector = onnx_models.yolo(tmp_path / "detector.onnx")
        with mock.patch.object(tiles, "HUGE_SIZE", (400, 300)):
            yield run_of(files, on_gpu, models=(detector,), settings={"tile_size": 100})

    @staticmethod
    def rows_of(tables):
        assert not [row for table in tables for row in table.rows.values() if FAILED in row]
        return [table.rows for table in tables]

    @pytest.mark.parametrize("part", [tiles.in_process, tiles.through_triton])
    def test_tiles_counts_the_views_that_the_engine_rendered(self, run, part):
        rates, latencies, counters, *_ = self.rows_of(part(run))
        row = rates["20 boxes"]
        assert row["Views/s"] == pytest.approx(7 * row["Images/s"])
        assert counters["20 boxes"]["views tile"] == 7
        assert row["Share of the network alone"] > 0 and row["Boxes in an image"] > 0
        assert len(latencies) == 4

    def test_huge(self, run):
        (rows,) = self.rows_of(tiles.of_a_huge_picture(run))
        assert [(row["Error"], row["views tile"]) for row in rows.values()] == [("none", 21)] * 2
        assert all(row["Host MB at most"] > 0 for row in rows.values())

    def test_second(self, run, tmp_path):
        classifier = onnx_models.classifier(tmp_path / "second.onnx")
        rates, counters = self.rows_of(
            second.beside_the_networks(run._replace(second_model=classifier))
        )
        row = rates[tiles.LARGE]
        assert row["Crops/s"] > 0
        assert row["Crops/s"] / row["Images/s"] == pytest.approx(
            counters[tiles.LARGE]["views crop"]
        )

    @pytest.mark.skipif(not importlib.util.find_spec("sahi"), reason="needs .venv-reference")
    def test_sahi_finds_as_many_boxes_as_we_do(self, run):
        (rows,) = self.rows_of(in_a_new_process(sahi.sliced_prediction, run))
        assert rows["SAHI, batch_size=48"]["Views/s"] > 0
        assert len({row["Boxes in an image"] for row in rows.values()}) == 1

    def test_crops(self, on_gpu):
        files = {"1080p": [jpeg(320, 180, seed=n) for n in range(2)]}
        rows = crops.beside_the_rivals(run_of(files, on_gpu))[0].rows
        if not importlib.util.find_spec("torchvision"):
            assert rows.pop("torchvision") == {FAILED: "ModuleNotFoundError"}
        assert rows.pop("Our tensors") == {"Mean levels off OpenCV": pytest.approx(0, abs=1e-4)}
        assert all(row["Times OpenCV's best"] > 0 for row in rows.values())


@pytest.mark.slow
def test_a_job_from_disk_to_disk(tmp_path):
    files, model = [jpeg(seed=n) for n in range(4)], onnx_models.yolo(tmp_path / "a.onnx")
    run = run_of({jobs.WORKLOAD: files}, False, models=(model,))._replace(files=1000)
    (table,) = jobs.from_disk_to_disk(run)
    assert [row[jobs.RATE] > 0 for row in table.rows.values()] == [True] * 4


def test_the_chart_draws_the_table_that_the_benchmark_prints():
    rows = {
        f"{name}, 14 cores": {"Ours": 2000 + n, "DALI": 50.5 + n, "Our decoders": "cpu"}
        for n, name in enumerate(workloads.TRAFFIC)
    }
    page = Table("Another", {"a": {"b": 1}}).markdown() + Table("Traffic", rows).markdown()
    panels = {axes.get_title(): axes for axes in chart.draw(chart.traffic_table(page)).axes}
    n = workloads.TRAFFIC.index("mixed-1080p")
    assert [bar.get_width() for bar in panels["Mixed, 1080p"].patches] == [50.5 + n, 2000 + n]
