"""`Detector`, with tiny ONNX files in ONNX Runtime, on each device."""

import logging
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest

from tests.support import encode, gpu_memory, half, jpeg, onnx_models
from triton_letterbox import Detector
from triton_letterbox.networks import gpu_session, onnx_file, session
from triton_letterbox.pipeline.engine import Engine

CANVAS = (64, 64)
EXPORTS = {
    "dynamic": {},
    "fp16": {"dtype": np.float16},
    "static": {"dynamic": False},
    "static for 5": {"dynamic": False, "batch": 5},
    "nms for 1": {"nms": True},
    "nms for 6": {"nms": True, "batch": 6},
    "end to end": {"end2end": True},
}
SETTINGS = {
    "usual": {},
    "sizes": {"detector_batch_sizes": "3,8"},
    "fused": {"fuse_convolutions": True},
}


def picture(number):
    """A frame with one object, whose class and score tell which number it was made for."""
    pixels = np.zeros((128, 128, 3), np.uint8)
    pixels[..., number % 3] = 100 + number % 150
    return pixels


def check(found, numbers):
    assert len(found) == len(numbers)
    for index, number in enumerate(numbers):
        if number is None:
            assert found.errors[index]
            assert found.boxes[index].shape == (0, 4)
            continue
        assert found.labels[index] == [onnx_models.NAMES[number % 3]]
        assert found.scores[index] == pytest.approx([(100 + number % 150) / 255], abs=1e-3)
        np.testing.assert_allclose(found.boxes[index], 2 * onnx_models.boxes()[[number % 3]])


def files_for(numbers):
    bad = half(jpeg()) + b"\xff\xd9"  # its header is good, so it fails only in a decoder
    return [bad if number is None else encode(picture(number), "PNG") for number in numbers]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return onnx_models.yolo(tmp_path_factory.mktemp("model") / "model.onnx")


@pytest.fixture(scope="module")
def detector(model, device):
    with Detector(model, device=device) as detector:
        yield detector


@pytest.mark.parametrize("export", EXPORTS)
def test_each_image_gets_its_own_result_in_a_batch_of_any_count(tmp_path, device, export):
    path = onnx_models.yolo(tmp_path / "model.onnx", **EXPORTS[export])
    with Detector(path, device=device) as detector:
        for count in 1, 2, 7, 19, 32, 45, 3:
            numbers = [None if n % 11 == 5 else count + n for n in range(count)]
            check(detector(files_for(numbers)), numbers)


@pytest.mark.parametrize("settings", SETTINGS)
def test_a_convolution_gives_the_same_under_any_way_to_run_it(tmp_path, device, settings):
    graph, rng = onnx_models.Graph(CANVAS), np.random.default_rng(0)
    weights, bias = rng.random((8, 3, 1, 1), np.float32), rng.random(8, np.float32)
    features = graph.node("Conv", "images", weights, bias)
    graph.output("features", graph.node("ReduceMean", features, axes=[2, 3], keepdims=0), [8])
    chosen = {"preset": "ultralytics", "detector_format": "raw", **SETTINGS[settings]}
    frames = [picture(number) for number in range(13)]
    with Detector(graph.save(tmp_path / "model.onnx"), device=device, **chosen) as detector:
        got = [each["features"] for each in detector(frames).outputs]
    expected = [weights[..., 0, 0] @ (frame[0, 0] / 255) + bias for frame in frames]
    np.testing.assert_allclose(got, expected, atol=2e-3)


def test_no_session_is_opened_or_resized_after_the_start(model, device, monkeypatch):
    with Detector(model, device=device) as detector:
        for opener in "on_cpu", "on_gpu":
            monkeypatch.delattr(session, opener)
        monkeypatch.delattr(gpu_session.GpuSession, "run")  # so only the graphs can answer
        for count in range(1, 33):
            check(detector([picture(n) for n in range(count)]), range(count))


def test_a_generator_may_refill_one_frame(detector):
    frame = picture(0)

    def video():
        for number in range(400):
            frame[...] = picture(number)
            yield frame

    check(detector(video()), range(400))


def test_calls_from_several_threads_keep_their_own_thresholds(detector):
    def call(caller):
        numbers = range(caller, caller + 40)
        for _ in range(5):
            check(detector(files_for(numbers), confidence=0.3 + caller / 1000), numbers)
            assert not any(map(len, detector(files_for(numbers), confidence=0.99).boxes))

    with ThreadPoolExecutor(6) as pool:
        assert len([*pool.map(call, range(6))]) == 6


def test_a_call_chooses_among_the_detections(detector):
    colour = np.full((64, 64, 3), (255, 204, 102), np.uint8)
    assert detector([colour]).labels == [["red", "green", "blue"]]
    assert detector([colour], confidence=0.5).labels == [["red", "green"]]
    assert detector([colour], max_detections=1).labels == [["red"]]
    assert detector([colour], classes=["blue", 1]).labels == [["green", "blue"]]
    with pytest.raises(ValueError, match="confidence must be"):
        detector([colour], confidence=50)


def test_nothing_gives_nothing_and_a_wrong_type_names_its_index(detector):
    assert len(detector([])) == 0
    with pytest.raises(TypeError, match="image 70 must be"):
        detector([picture(0)] * 70 + ["photo.jpg"])
    check(detector([picture(4)]), [4])


def test_under_stride_each_image_has_its_own_canvas(tmp_path, device):
    graph = onnx_models.Graph(("width", "height"))
    graph.output("means", graph.means, [3])
    chosen = {"preset": "ultralytics", "width": 64, "height": 64, "detector_format": "raw"}
    wide, square = np.full((32, 64, 3), 255, np.uint8), np.full((64, 64, 3), 51, np.uint8)
    with Detector(graph.save(tmp_path / "m.onnx"), device=device, stride=32, **chosen) as detector:
        found = detector([wide, square, wide])
    np.testing.assert_allclose([each["means"][0] for each in found.outputs], [1, 0.2, 1], 1e-4)


def test_outputs_whose_shapes_depend_on_the_values(tmp_path, device):
    graph = onnx_models.Graph(CANVAS, batch=1)
    is_lit = graph.node("Greater", graph.node("Reshape", graph.means, np.array([3])), np.float32(0))
    graph.output("lit", graph.node("NonZero", is_lit), ["count"], np.int64)
    # Unequal parts make ONNX Runtime lend the GPU a host buffer, which it must get back at close.
    pair = graph.node("Concat", graph.means, graph.means, axis=1)
    graph.output("nine", graph.node("Concat", graph.means, pair, axis=1), [9])
    chosen = {"preset": "ultralytics", "detector_format": "raw", "device": device}
    frames = [np.full((8, 8, 3), colour, np.uint8) for colour in ((9, 0, 9), (0, 0, 0), (0, 9, 0))]
    with Detector(graph.save(tmp_path / "model.onnx"), **chosen) as detector:
        assert [each["lit"].tolist() for each in detector(frames).outputs] == [[0, 2], [], [1]]


def test_an_output_with_no_named_batch_from_a_network_for_one_image(tmp_path, device):
    graph = onnx_models.Graph(CANVAS, batch=1)
    graph.output("means", graph.means, [3])
    path = graph.save(tmp_path / "model.onnx")
    stored = onnx.load(path)
    stored.graph.output[0].type.tensor_type.shape.dim[0].dim_param = "unk__1"
    onnx.save(stored, path)
    with Detector(path, device=device, preset="ultralytics", detector_format="raw") as detector:
        found = detector([np.full((8, 8, 3), level, np.uint8) for level in (255, 51, 0)])
    np.testing.assert_allclose([each["means"].mean() for each in found.outputs], [1, 0.2, 0], 1e-4)


def test_an_input_that_only_the_cpu_reads_is_the_current_one(tmp_path, device):
    graph = onnx_models.Graph((640, 640), batch=1)
    del graph.nodes[:]
    graph.nodes.append(onnx.helper.make_node("DynamicQuantizeLinear", ["images"], [*"qsz"]))
    graph.output("step", graph.node("Reshape", "s", np.array([1, 1])), [1])
    chosen = {"preset": "ultralytics", "detector_format": "raw", "device": device}
    levels = np.arange(1, 41)
    with Detector(graph.save(tmp_path / "model.onnx"), **chosen) as detector:
        found = detector([np.full((8, 8, 3), level, np.uint8) for level in levels])
    np.testing.assert_allclose([each["step"][0] for each in found.outputs], levels / 255**2, 1e-4)


def test_a_mask_is_given_to_a_network_that_takes_one(tmp_path, device):
    graph = onnx_models.Graph(CANVAS, input="pixel_values")
    graph.input("pixel_mask", np.int64, ["batch", *CANVAS])
    mask = graph.node("Cast", "pixel_mask", to=1)
    shown = graph.node("ReduceMean", mask, axes=[1, 2], keepdims=0)
    graph.output("shown", graph.node("Reshape", shown, np.array([-1, 1])), [1])
    graph.output("means", graph.means, [3])
    chosen = {"preset": "yolox", "detector_format": "raw", "device": device}
    frames = [np.zeros((height, 64, 3), np.uint8) for height in (16, 64, 32)]
    with Detector(graph.save(tmp_path / "model.onnx"), **chosen) as detector:
        assert [each["shown"][0] for each in detector(frames).outputs] == [0.25, 1, 0.5]


def test_a_wrong_format_is_an_error_at_the_start(model, device):
    with pytest.raises((RuntimeError, ValueError), match="detr"):
        Detector(model, device=device, detector_format="detr")


def test_closing_ends_its_threads_and_refuses_calls(model, device):
    before = set(threading.enumerate())
    with Detector(model, device=device) as detector:
        detector([picture(0)] * 100)
    detector.close()
    assert not {each.name for each in set(threading.enumerate()) - before} & {
        "network",
        "detector_0",
    }
    with pytest.raises(RuntimeError, match="this Detector is closed"):
        detector([picture(0)])


def test_a_thread_may_call_it_after_the_main_one_has_returned(model, device):
    program = f"""
import threading, numpy, triton_letterbox
detector = triton_letterbox.Detector({str(model)!r}, device={device!r})
def work():
    threading.main_thread().join()
    print(detector([numpy.full((8, 8, 3), (255, 0, 0), "uint8")] * 40).labels[-1])
threading.Thread(target=work).start()
"""
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (ended.stdout, ended.returncode) == ("['red']\n", 0), ended.stderr


@pytest.mark.gpu
def test_a_runtime_for_the_cpu_is_warned_of_or_refused(model, monkeypatch, caplog):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [session.CPU])
    with pytest.raises(RuntimeError, match="onnx-cu12 or onnx-cu13"):
        Detector(model, device="cuda")
    with caplog.at_level(logging.WARNING), Detector(model) as detector:
        check(detector(files_for(range(9))), range(9))
    assert "ONNX Runtime cannot use a GPU" in caplog.text


def test_a_session_that_falls_back_to_the_cpu_is_an_error(model, monkeypatch):
    opened = onnxruntime.InferenceSession
    monkeypatch.setattr(
        onnxruntime, "InferenceSession", lambda path, *_, **__: opened(path, None, [session.CPU])
    )
    with pytest.raises(RuntimeError, match=r"cannot use the GPU.*device=cpu"):
        session.on_gpu(onnx_file.read(model), {}, {})


@pytest.mark.gpu
def test_a_graph_that_gives_other_outputs_is_not_used(model, monkeypatch):
    monkeypatch.setattr(
        gpu_session.GpuSession, "replay", lambda self: self.outputs["output0"].fill(1)
    )
    with Detector(model, device="cuda") as detector:
        check(detector(files_for(range(9))), range(9))


@pytest.mark.gpu
def test_a_batch_that_finds_the_gpu_full_is_decoded_on_the_cpu(model, monkeypatch):
    import cupy

    submit = Engine.submit

    def without_room(engine, plan, outputs):
        if outputs.on_gpu:
            raise cupy.cuda.memory.OutOfMemoryError(1, 1)
        return submit(engine, plan, outputs)

    with Detector(model, device="cuda") as detector:
        monkeypatch.setattr(Engine, "submit", without_room)
        check(detector(files_for(range(100))), range(100))


@pytest.mark.gpu
def test_a_call_after_the_network_has_closed_at_exit_fails(model):
    program = f"""
import atexit
atexit.register(lambda: detector([numpy.zeros((8, 8, 3), "uint8")]))
import numpy, triton_letterbox
detector = triton_letterbox.Detector({str(model)!r}, device="cuda")
"""
    command = [sys.executable, "-c", program]
    assert "Error" in subprocess.run(command, capture_output=True, text=True, timeout=120).stderr


@pytest.mark.gpu
def test_one_can_open_while_another_works(model):
    done = threading.Event()

    def work():
        while not done.is_set():
            check(first(files_for(range(50))), range(50))

    with Detector(model, device="cuda") as first, ThreadPoolExecutor(1) as pool:
        job = pool.submit(work)
        try:
            for _ in range(3):
                with Detector(model, device="cuda") as second:
                    check(second(files_for(range(9))), range(9))
        finally:
            done.set()
        job.result()


@pytest.mark.gpu
def test_closing_gives_the_gpu_memory_back(tmp_path):
    path, used = onnx_models.yolo(tmp_path / "model.onnx", size=(640, 640)), []
    for _ in range(3):
        with Detector(path, device="cuda") as detector:
            detector([picture(0)] * 200)
        used.append(gpu_memory().used)
    assert used[2] - used[1] < 50 << 20
