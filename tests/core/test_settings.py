import numpy as np
import pytest

from triton_letterbox import Letterbox
from triton_letterbox.core.settings import Settings
from triton_letterbox.decode.factory import usable_cores


def test_text_and_values_mean_the_same():
    text = {"width": " 320", "dtype": "FP16", "decoders": "cpu, nvimgcodec", "max_pixels": "1_000"}
    assert Settings.parse(text) == Settings(
        width=np.int64(320), dtype="fp16", decoders=["cpu", "nvimgcodec"], max_pixels=1000
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"widht": 3}, "unknown setting 'widht'; the settings are preset, preprocessor, width"),
        ({"dtype": "int8"}, "dtype must be one of fp32, fp16, uint8, not 'int8'"),
        ({"preset": None}, "preset must be one of ultralytics"),
        ({"width": 0}, "width must be a whole number from 1 to 16384, not 0"),
        ({"width": 640.5}, "width must be a whole number"),
        ({"height": True}, "height must be a whole number"),
        ({"max_bytes": "1MB"}, "max_bytes must be a whole number from 1 up"),
        ({"device": "gpu"}, "device must be one of auto, cpu, cuda, cuda:N"),
        ({"decoders": ""}, "decoders must be .* of cuda_jpeg, cuda_png, nvimgcodec, cpu"),
        ({"background": "1,2"}, "background must be none, #RRGGBB, or one grey level or R,G,B"),
        ({"background": (0, 0, 256)}, "background must be"),
        ({"decode_timeout_s": "nan"}, "decode_timeout_s must be a number of seconds"),
        ({"decode_timeout_s": 0}, "decode_timeout_s must be a number of seconds"),
        ({"gpu_memory_mb": "2GB"}, "gpu_memory_mb must be a whole number from 16 up"),
        ({"decoders": "cpu,cpu"}, "without repeats"),
        ({"fit": "cover"}, "fit must be one of contain, stretch, crop, squash, not 'cover'"),
        ({"enlarge": "maybe"}, "enlarge must be true or false"),
        ({"mean": "1,2"}, "mean must be one number or three"),
        ({"mean": "nan"}, "mean must be"),
        ({"std": (58, 0, 57)}, "std must be .* from 0.01"),
        ({"fill": 256}, "fill must be #RRGGBB"),
        ({"crop_fraction": 87.5}, "crop_fraction must be a number from 0.1 to 1"),
        ({"stride": 0}, "stride must be none, .*a whole number from 1"),
        ({"stride": 48}, "multiples of stride=48, not 640 and 640"),
        ({"confidence": 0.5}, "confidence is a setting of the model that `init --detector` writes"),
    ],
)
def test_a_bad_setting_names_the_choices(settings, message):
    with pytest.raises(ValueError, match=message):
        Letterbox(**settings)


@pytest.mark.parametrize(
    ("given", "colour"),
    [
        ("None", None),
        ("#FF8000", (255, 128, 0)),
        (" 255, 128,0", (255, 128, 0)),
        ("(255, 128, 0)", (255, 128, 0)),
        ([255, 128, 0], (255, 128, 0)),
        (114, (114, 114, 114)),
    ],
)
def test_background(given, colour):
    settings = Settings(background=given, decode_timeout_s="0.25")
    assert (settings.background, settings.decode_timeout_s) == (colour, 0.25)
    texts = {name: settings.text(name) for name in ("background", "decode_timeout_s")}
    assert Settings.parse(texts) == settings


def test_a_preset_is_overridden_one_setting_at_a_time():
    given = {"channel_order": "RGB", "anchor": "Center", "enlarge": "False", "std": np.ones(3)}
    settings = Settings(preset="rtmdet", **given)
    assert (settings.rounding, settings.anchor, settings.enlarge) == ("up", "centre", False)
    assert (settings.mean, settings.std) == ((123.675, 116.28, 103.53), (1, 1, 1))
    assert Settings(preset="rtmdet", mean="[1, -2.5, 3e0]").mean == (1, -2.5, 3)


def test_a_std_in_units_of_one_is_warned_of(caplog):
    with Letterbox(device="cpu", mean="0.485,0.456,0.406", std="0.229,0.224,0.225"):
        assert "0 to 255 units" in caplog.text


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
