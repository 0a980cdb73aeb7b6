"""The command `plan`. benchmarks/memory.py compares its figure with NVML's."""

import re

import pytest

from tests.support import HAS_GPU, alone_on_a_gpu, half, jpeg, onnx_models
from tests.support.served.harness import command
from triton_letterbox.deploy.server import safe_flags
from triton_letterbox.modelspec import repository


def totals(done):
    found = re.findall(r"^(\w+)[^\n]*: ([\d,]+) MB$", done.stdout, re.M)
    return {title: int(figure.replace(",", "")) for title, figure in found}


def line(done, name):
    return int(re.search(rf"([\d,]+)  {name}\n", done.stdout)[1].replace(",", ""))


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    (folder / "small.jpg").write_bytes(jpeg())
    (folder / "large.jpg").write_bytes(jpeg(2000, 1500))
    return folder


@alone_on_a_gpu
def test_without_images_it_plans_for_the_whole_budget():
    done = command("plan", "--gpu-memory-mb", 1000, "--host-memory-mb", 777)
    assert done.returncode == 0
    assert 990 <= line(done, "Outputs") + line(done, "Decoding") <= 1000
    assert line(done, "Pictures being decoded") == 777
    assert "2 nvImageCodec workers" in done.stdout
    assert ("as measured on this GPU" in done.stdout) == HAS_GPU


def test_the_largest_image_decides(photos):
    small, large, both = (
        command("plan", photos / name) for name in ("small.jpg", "large.jpg", ".")
    )
    assert line(small, "Decoding") < line(large, "Decoding") == line(both, "Decoding")
    assert line(large, "Decoding") > 2 * 32 * 2000 * 1500 * 1.5 / 2**20
    assert line(large, "Outputs") == 2 * 150
    assert "nvImageCodec" not in large.stdout


def test_it_names_the_flags_that_serve_sets(tmp_path, monkeypatch):
    repository.write(tmp_path, {"width": 800})
    monkeypatch.setattr("triton_letterbox.gpu.cuda.gpu_count", lambda: 1)
    assert " ".join(safe_flags(tmp_path)) in command("plan", "--width", 800).stdout


def test_on_the_cpu(photos):
    done = command("plan", photos, "--device", "cpu", "--instances", 1, "--max-batch-size", 4)
    assert list(totals(done)) == ["Host", "Shared"]


def test_bad_images_are_named_and_left_out(photos, tmp_path):
    (tmp_path / "empty.jpg").write_bytes(half(jpeg())[:100])
    done = command("plan", photos, tmp_path)
    assert done.returncode == 1
    assert "empty.jpg: truncated" in done.stderr
    assert "these 2 images" in done.stdout
    assert command("plan", tmp_path).returncode == 2


def test_shared_memory_counts_the_bytes_after_a_picture(tmp_path):
    (tmp_path / "motion.jpg").write_bytes(jpeg() + b"a video " * 2**20)
    assert totals(command("plan", tmp_path))["Shared"] > 2 * 32 * 8


def test_it_counts_the_network_of_an_onnx_file(tmp_path, photos):
    def network(*options, size=(640, 640)):
        path = onnx_models.yolo(tmp_path / "model.onnx", size=size, dtype="float16")
        done = command("plan", photos, "--model", path, *options)
        assert done.returncode == 0, done.stderr
        assert f"--cuda-memory-pool-byte-size=0:{64 << 20}" in done.stdout or "cpu" in options
        return line(done, r"The network, in \d instances \(estimated\)")

    one = network("--instances", 1)
    # The network's first step makes an FP32 copy of each of the 1 + 4 + 8 + 16 + 16 images.
    assert one > 45 * 3 * 640 * 640 * 4 / 2**20
    assert network("--instances", 2) == pytest.approx(2 * one, abs=1)
    assert network("--instances", 1, "--detector-batch-sizes", "1,4") < one
    assert network("--instances", 1, "--device", "cpu") < one / 2


def test_it_counts_tiles_and_names_an_image_that_needs_too_many(photos):
    done = command("plan", photos, "--tile-size", 640)
    assert "Tiles of 640 x 640: 1 to 12 for an image, and 13 in all" in done.stdout
    assert line(done, "Held pictures") >= 2 * 32 * 2000 * 1500 * 3 / 2**20
    done = command("plan", photos, "--tile-size", 640, "--max-tiles", 11)
    assert done.returncode == 1
    assert re.search(r"large.jpg: too_large: .* give --max-tiles 12", done.stderr)


def test_held_pictures_stay_within_the_budgets():
    done = command("plan", "--tile-size", 640, "--gpu-memory-mb", 1000, "--host-memory-mb", 800)
    assert 990 <= sum(line(done, name) for name in ("Outputs", "Decoding", "Held pictures")) <= 1000
    assert line(done, "Held pictures, when they are not on a GPU") == 400
    assert line(done, "Pictures being decoded") == 400


def test_the_budgets_that_it_advises_are_enough(photos):
    def plan(*options):
        return command("plan", photos, "--tile-size=640", "--width=32", "--height=32", *options)

    advice = re.search(
        r"1 image .* on the host.* (--\S+) (\d+):\n  .*large.jpg", plan("--gpu-memory-mb=36").stdout
    )
    assert "on the host" not in plan(*advice.groups()).stdout
    done = plan("--device=cpu", "--host-memory-mb=40")
    advice = re.search(r"large.jpg: out_of_memory: .* give (\S+) (\d+)\n", done.stderr)
    assert (done.returncode, plan("--device=cpu", *advice.groups()).returncode) == (1, 0)


@pytest.mark.parametrize("device", ["auto", "cpu"])
def test_it_counts_the_second_model(tmp_path, device):
    first = onnx_models.yolo(tmp_path / "a.onnx")
    second = onnx_models.yolo(tmp_path / "b.onnx", "classify", (224, 224))
    done = command("plan", "--model", first, "--second-model", second, "--device", device)
    assert line(done, "The second model's tensor.*") == 3 * 64  # as many crops as fit
    assert line(done, r"The second model, in 3 instances \(estimated\)") > 0
