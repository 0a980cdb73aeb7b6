"""Reading Hugging Face and timm configs. tests/reference/ compares the tensors with theirs."""

import json

import pytest

from triton_letterbox.core import preprocessor
from triton_letterbox.core.geometry import Geometry
from triton_letterbox.core.preprocessor.values import fraction_for
from triton_letterbox.core.settings import Settings

IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
BIT = {"image_processor_type": "BitImageProcessor", "size": {"shortest_edge": 256}, **IMAGENET}
DETR = {"image_processor_type": "DetrImageProcessor", "format": "coco_detection"}
PADDED = {"size": {"max_height": 64, "max_width": 96}, "pad_size": {"height": 64, "width": 96}}
TIMM = {"input_size": [3, 160, 160], "crop_pct": 0.95, "test_input_size": [3, 288, 288]}


def saved(folder, config, name="preprocessor_config.json"):
    (folder / name).write_text(json.dumps(config))
    return folder / name


def parsed(path, **chosen):
    return Settings.parse({"preprocessor": path, **chosen})


def test_a_config_is_a_preset_with_a_canvas(tmp_path):
    expected = Settings(
        width=224,
        height=224,
        fit="crop",
        crop_fraction=0.875,
        anchor="centre_floor",
        rounding="truncate",
        filter="bicubic",
        pass_order="by_size",
        fill=0,
        mean=(123.675, 116.28, 103.53),
        std=(58.395, 57.12, 57.375),
        rescale_first=True,
        background=255,
    )
    assert parsed(saved(tmp_path, BIT)) == parsed(str(tmp_path)) == expected
    assert Settings(**preprocessor.read(tmp_path)) == expected


def test_explicit_settings_win_and_colours_keep_their_means(tmp_path):
    chosen = {"width": "448", "filter": "linear", "background": "none", "channel_order": "BGR"}
    settings = parsed(saved(tmp_path, BIT), fit=None, std="1,2,3", **chosen)
    assert (settings.width, settings.height, settings.fit) == (448, 224, "crop")
    assert (settings.filter, settings.background) == ("linear", None)
    assert (settings.mean, settings.std) == ((103.53, 116.28, 123.675), (1, 2, 3))
    assert parsed("none") == Settings()


@pytest.mark.parametrize(("width", "left"), [(257, -16), (259, -17), (260, -18)])
def test_the_crop_starts_at_the_floor(width, left, tmp_path):
    assert Geometry(parsed(saved(tmp_path, BIT))).place(width, 256).left == left


def test_every_crop_has_a_fraction_that_gives_back_its_size():
    for cropped in (51, 224, 518):
        for resized in range(cropped, 3 * cropped):
            assert int(cropped / fraction_for((cropped,) * 2, (resized,) * 2)) == resized


def test_a_config_without_a_class_goes_by_the_model_beside_it(tmp_path):
    file = saved(tmp_path, {"size": 224})
    with pytest.raises(ValueError, match=r"put the model's config\.json beside it"):
        parsed(file)
    for model_type, fit in ("vit", "stretch"), ("resnet", "crop"):
        saved(tmp_path, {"model_type": model_type}, "config.json")
        assert parsed(file).fit == fit


def test_the_other_files_of_a_folder(tmp_path):
    saved(tmp_path, {"model_type": "vit"}, "config.json")
    assert preprocessor.find(tmp_path) is None
    with pytest.raises(ValueError, match=r"has no preprocessor_config\.json"):
        parsed(tmp_path)
    saved(tmp_path, {"pretrained_cfg": TIMM}, "config.json")
    timm = parsed(tmp_path)
    assert (timm.width, timm.crop_fraction, timm.anchor, timm.exif) == (160, 0.95, "centre", False)
    saved(tmp_path, {"image_processor": BIT}, "processor_config.json")
    assert parsed(tmp_path).width == 224


def test_a_size_that_varies_needs_a_canvas(tmp_path):
    file = saved(tmp_path, DETR)
    for chosen in {}, {"width": 800}:
        with pytest.raises(ValueError, match=r"1333.* a size of its own.*--width, --height"):
            parsed(file, **chosen)
    settings = parsed(file, width=800, height=600)
    assert (settings.fit, settings.filter, settings.mean[0]) == ("stretch", "antialias", 123.675)
    padded = parsed(file, width=800, height=600, fit="contain")
    assert (padded.anchor, padded.fill) == ("top_left", (124, 116, 104))
    assert parsed(saved(tmp_path, DETR | PADDED), fill=0).fit == "contain"


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (BIT | {"do_flip_channel_order": True}, "'do_flip_channel_order' may change the pixels"),
        (BIT | {"size_divisor": 32}, "'size_divisor' may change the pixels"),
        (BIT | {"auto_map": {"AutoImageProcessor": "own.Code"}}, "'auto_map' may change"),
        (BIT | {"crop_pct": 0.9}, "'crop_pct' may change"),
        (BIT | {"resample": 0}, r"resample must be 1 \(Lanczos\), .* not 0"),
        (BIT | {"do_normalize": "false"}, "do_normalize must be true or false"),
        (BIT | {"image_mean": [0.5, 0.5]}, "image_mean must be one number or three"),
        (BIT | {"size": {"longest_edge": 256}}, "size must be given by height and width, or"),
        (BIT | {"size": 0}, "size must be a whole number from 1"),
        (BIT | {"crop_size": 300}, "only one of the same shape and no larger"),
        (BIT | {"crop_size": [224, 200]}, "only one of the same shape and no larger"),
        (BIT | {"do_resize": False}, "from a size of null is not supported"),
        (BIT | {"do_center_crop": False}, "a size of its own"),
        (BIT | {"do_pad": True, "pad_size": 256}, "pad_size is not supported"),
        (DETR | PADDED, "give fill=124,116,104 to accept the nearest"),
        ({"image_processor_type": "DonutImageProcessor"}, "steps of 'DonutImageProcessor' are not"),
        ({"model_type": "vit"}, "it describes a model"),
        ({"pretrained_cfg": TIMM | {"crop_mode": "border"}}, "crop_mode must be"),
        ({"pretrained_cfg": TIMM | {"input_size": [3, 160, 96]}}, "with a square input_size"),
        ({"pretrained_cfg": TIMM | {"input_size": [1, 96, 96]}}, "input_size must be 3 channels"),
        ({"pretrained_cfg": TIMM | {"interpolation": "nearest"}}, "interpolation must be one of"),
        ({"pretrained_cfg": TIMM | {"crop_pct": 1.15}}, "crop_pct must be a number from 0.1 to 1"),
        ({"pretrained_cfg": TIMM, "model_args": {"in_chans": 1}}, "in_chans must be 3, not 1"),
        ({"pretrained_cfg": "resnet18"}, "pretrained_cfg must be a JSON object"),
        ([], "it must hold a JSON object"),
    ],
)
def test_what_cannot_be_followed_is_an_error(config, message, tmp_path):
    with pytest.raises(ValueError, match=f"preprocessor_config.json' cannot be used: .*{message}"):
        parsed(saved(tmp_path, config))


def test_keys_that_change_no_pixel_are_passed_over(tmp_path):
    idle = {"processor_class": "X", "_valid_processor_keys": [], "do_thumbnail": False, "x": None}
    assert parsed(saved(tmp_path, BIT | idle)) == parsed(saved(tmp_path, BIT))


def test_a_null_switches_a_step_off_as_in_transformers(tmp_path):
    nulls = dict.fromkeys(["do_normalize", "do_center_crop"])
    settings = parsed(saved(tmp_path, BIT | nulls | {"size": [64, 96]}))
    assert (settings.width, settings.fit) == (96, "stretch")
    assert (settings.mean, settings.std) == ((0, 0, 0), (255, 255, 255))


def test_a_key_that_the_class_does_not_read_has_no_effect(tmp_path):
    config = DETR | {"size": [64, 64], "do_center_crop": True, "crop_size": 48}
    assert parsed(saved(tmp_path, config)).width == 64


def test_the_size_that_a_timm_model_was_built_for(tmp_path):
    root = {"pretrained_cfg": TIMM | {"fixed_input_size": True}, "model_args": {"img_size": 96}}
    assert parsed(saved(tmp_path, root)).width == 96
    root["model_args"]["dynamic_img_size"] = True
    assert parsed(saved(tmp_path, root)).width == 160


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it(encoding, tmp_path):
    (tmp_path / "a.json").write_text(json.dumps(BIT, indent=2), encoding, newline="\r\n")
    assert parsed(tmp_path / "a.json") == parsed(saved(tmp_path, BIT))


@pytest.mark.parametrize(
    "data", [None, b"", b'{"size": 224,}', b"\x08\x09\xff", b"[" * 10**5], ids=range(5)
)
def test_a_file_that_is_no_config(data, tmp_path):
    if data is not None:
        (tmp_path / "a.json").write_bytes(data)
    with pytest.raises(ValueError, match="no such file" if data is None else "it is not JSON"):
        parsed(tmp_path / "a.json")
