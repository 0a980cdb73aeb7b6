import numpy as np
import pytest

from triton_letterbox import Letterbox
from triton_letterbox.decoders.lineup import usable_cores
from triton_letterbox.settings import Settings


def test_text_and_values_mean_the_same():
    text = {"width": " 320", "dtype": "FP16", "decoders": "cpu, nvimgcodec", "max_pixels": "1_000"}
    assert Settings.parse(text) == Settings(
        width=np.int64(320), dtype="fp16", decoders=["cpu", "nvimgcodec"], max_pixels=1000
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"widht": 3}, "unknown setting 'widht'; the settings are preset, width, height"),
        ({"dtype": "int8"}, "dtype must be one of fp32, fp16, uint8, not 'int8'"),
        ({"preset": None}, "preset must be one of ultralytics"),
        ({"width": 0}, "width must be a whole number from 1 to 16384, not 0"),
        ({"width": 640.5}, "width must be a whole number"),
        ({"height": True}, "height must be a whole number"),
        ({"max_bytes": "1MB"}, "max_bytes must be a whole number from 1 up"),
        ({"device": "gpu"}, "device must be one of auto, cpu, cuda, cuda:N"),
        ({"decoders": ""}, "decoders must be .* of cuda_jpeg, nvimgcodec, cpu"),
        ({"decoders": "cpu,cpu"}, "without repeats"),
    ],
)
def test_a_bad_setting_names_the_choices(settings, message):
    with pytest.raises(ValueError, match=message):
        Letterbox(**settings)


def test_128_threads_are_cut_with_a_warning(device, caplog):
    with Letterbox(device=device, decoder_threads=128):
        assert f"decoder_threads=128 is cut to {min(16, usable_cores())}" in caplog.text


def test_the_defaults_warn_of_nothing(device, caplog):
    with Letterbox(device=device):
        assert not caplog.records


def test_decoders_that_cannot_run_are_refused():
    with pytest.raises(RuntimeError, match=r"needs a GPU.*add cpu"):
        Letterbox(device="cpu", decoders="nvimgcodec")


def test_a_missing_gpu_is_refused():
    with pytest.raises(RuntimeError, match="there is no GPU 99"):
        Letterbox(device="cuda:99")
