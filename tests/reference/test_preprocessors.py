"""Our tensors beside those of Transformers' Pillow processors, timm and PyTorch."""

import io
import json
from pathlib import Path

import numpy as np
import PIL
import pytest
from PIL import Image

from tests.pipeline.test_presets import ON_A_GPU, running
from tests.support import CORPUS, encode, jpeg, noise, on_host, scene
from triton_letterbox.core.preprocessor import processors

torch = pytest.importorskip("torch")
timm = pytest.importorskip("timm")
transformers = pytest.importorskip("transformers")
hub = pytest.importorskip("huggingface_hub")
functional = pytest.importorskip("torchvision.transforms.functional")

EVERYWHERE = ["cpu", *ON_A_GPU]
# A preprocessor follows Pillow 13, so beside an older one it is told that one's order.
ORDER = {} if int(PIL.__version__.split(".")[0]) >= 13 else {"pass_order": "across_first"}
IMAGENET = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]

SIZES = [(224, 224), (256, 256), (333, 500), (500, 333), (641, 480), (643, 480), (300, 1100)]
SIZES += [(17, 23), (1920, 1080)]
FEW = [encode(noise(*size)) for size in SIZES]
FEW += [encode(noise(401, 300), "PNG"), jpeg(500, 301, orientation=6)]
RANDOM_SIZES = np.random.default_rng(0).integers(20, 900, (30, 2)).tolist()
MANY = [*FEW, *(jpeg(*size) for size in RANDOM_SIZES), encode(scene(310, 470)[..., 0])]
MANY += [path.read_bytes() for path in sorted(CORPUS.glob("photos/*.jpg"))]


def opened(file):
    return Image.open(io.BytesIO(file))


def downloaded(name, *files):
    return [Path(hub.hf_hub_download(name, file)) for file in files][-1].parent


def ours(where, files, **chosen):
    with running(where, "cuda_jpeg,cpu", **ORDER, **chosen) as letterbox:
        batch = letterbox(files)
    assert not any(batch.errors)
    return on_host(batch.images)


def assert_equals_transformers(folder, files, where="cpu", told=None, **chosen):
    """The pictures are opened as Transformers' own pipelines open them."""
    processor = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
    images = ours(where, files, preprocessor=folder, **chosen)
    for image, file in zip(images, files, strict=True):
        picture = transformers.image_utils.load_image(opened(file))
        expected = processor(picture, return_tensors="np", **(told or {}))["pixel_values"][0]
        np.testing.assert_array_equal(image, expected)


def assert_equals_timm(folder, files, where="cpu"):
    config, _, _ = timm.models._hub.load_model_config_from_path(folder)
    transform = timm.data.create_transform(**timm.data.resolve_data_config(pretrained_cfg=config))
    for image, file in zip(ours(where, files, preprocessor=folder), files, strict=True):
        np.testing.assert_array_equal(image, transform(opened(file).convert("RGB")).numpy())


@pytest.mark.parametrize("where", EVERYWHERE)
@pytest.mark.parametrize(
    "name", ["facebook/dinov2-small", "microsoft/resnet-50", "google/vit-base-patch16-224"]
)
def test_models_of_transformers(name, where):
    folder = downloaded(name, "config.json", "preprocessor_config.json")
    assert_equals_transformers(folder, MANY, where)


@pytest.mark.parametrize("where", EVERYWHERE)
def test_a_model_of_timm(where):
    assert_equals_timm(downloaded("timm/resnet18.a1_in1k", "config.json"), MANY, where)


def test_detr_on_a_given_canvas_is_its_processor_with_that_size():
    folder = downloaded("facebook/detr-resnet-50", "config.json", "preprocessor_config.json")
    canvas = {"width": 416, "height": 320}
    assert_equals_transformers(folder, FEW, told={"size": canvas}, **canvas)


def test_alpha_is_laid_over_white_where_the_config_converts_to_rgb():
    folder = downloaded("facebook/dinov2-small", "config.json", "preprocessor_config.json")
    file = encode(np.dstack([noise(300, 256), noise(300, 256, 1)[..., 0]]), "PNG")
    processor = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
    expected = processor(opened(file), return_tensors="np")["pixel_values"]
    np.testing.assert_array_equal(ours("cpu", [file], preprocessor=folder), expected)


def saved(folder, name, config):
    (folder / name).write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("name", processors.DEFAULTS)
def test_each_class_with_its_defaults(name, tmp_path):
    saved(tmp_path, "preprocessor_config.json", {"image_processor_type": f"{name}ImageProcessor"})
    canvas = {"width": 96, "height": 64} if "max_size" in processors.DEFAULTS[name] else {}
    assert_equals_transformers(tmp_path, FEW[2:7], told=canvas and {"size": canvas}, **canvas)


def test_the_class_of_each_model_type():
    names = transformers.models.auto.image_processing_auto.IMAGE_PROCESSOR_MAPPING_NAMES
    assert {kind: names[kind]["pil"] for kind in processors.BY_MODEL_TYPE} == {
        kind: f"{name}ImageProcessorPil" for kind, name in processors.BY_MODEL_TYPE.items()
    }


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("ViT", {"size": {"height": 64, "width": 96}, "resample": 1, "do_rescale": False}),
        ("ViT", {"size": [64, 96], "do_normalize": False, "image_mean": None}),
        ("CLIP", {"size": 235, "crop_size": 224}),
        ("Bit", {"size": {"shortest_edge": 73}, "crop_size": {"height": 51, "width": 51}}),
        ("DeiT", {"size": 101, "crop_size": 64}),
        ("ConvNext", {"size": 96, "crop_pct": 0.9}),
        ("ViT", {"size": 64, "do_normalize": None, "do_rescale": None}),
        ("DeiT", {"size": 64, "do_center_crop": None}),
        ("CLIP", {"default_to_square": True, "crop_size": 48}),
        ("RTDetr", {"size": [64, 64], "do_center_crop": True, "crop_size": 48}),
        ("Yolos", {"size": [64, 64], "do_center_crop": True, "crop_size": 48}),
        ("Beit", {"size": 48, "do_pad": True, "pad_size": 64}),
        (
            "RTDetr",
            {
                "size": {"max_height": 64, "max_width": 96},
                "do_pad": True,
                "pad_size": {"height": 64, "width": 96},
            },
        ),
    ],
    ids=str,
)
def test_other_keys(name, config, tmp_path):
    config = config | {"image_processor_type": f"{name}ImageProcessor"}
    assert_equals_transformers(saved(tmp_path, "preprocessor_config.json", config), FEW)


@pytest.mark.parametrize(
    "config",
    [
        {"input_size": [3, 64, 96], "crop_mode": "squash", "crop_pct": 0.9},
        {"input_size": [3, 64, 64], "crop_mode": "squash", "crop_pct": 1.0, "mean": [0.5] * 3},
        {"input_size": [3, 99, 99], "interpolation": "bilinear"},
        {"input_size": [3, 64, 64], "interpolation": "lanczos", "crop_pct": 1.0},
    ],
    ids=str,
)
def test_other_keys_of_timm(config, tmp_path):
    root = {"architecture": "resnet18", "pretrained_cfg": config}
    assert_equals_timm(saved(tmp_path, "config.json", root), FEW)


@pytest.mark.parametrize(
    "arguments",
    [
        {"img_size": 96},
        {"img_size": [64, 96]},
        {"img_size": 96, "dynamic_img_size": True},
        {"img_size": 96, "strict_img_size": False},
    ],
    ids=str,
)
def test_the_arguments_of_a_timm_model(arguments, tmp_path):
    config = {"input_size": [3, 48, 48], "fixed_input_size": True, "crop_mode": "squash"}
    root = {"architecture": "vit_tiny_patch16_224", "model_args": arguments}
    assert_equals_timm(saved(tmp_path, "config.json", root | {"pretrained_cfg": config}), FEW[:3])


def test_imagenet_with_rescale_first_has_torchvisions_floats():
    images = ours("cpu", FEW[:6], preset="imagenet", width=224, height=224, rescale_first=True)
    for image, file in zip(images, FEW, strict=False):
        cropped = functional.center_crop(functional.resize(opened(file), 256), 224)
        expected = functional.normalize(functional.to_tensor(cropped), *IMAGENET)
        np.testing.assert_array_equal(image, expected.numpy())


@pytest.mark.parametrize("where", EVERYWHERE)
@pytest.mark.parametrize(("threads", "bound"), [(1, 2e-6), (2, 1e-4)])
def test_rfdetr_is_pytorchs_resize_of_floats(where, threads, bound):
    """With several threads PyTorch has another kernel, which rounds a source position twice."""
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        images = ours(where, MANY, preset="rfdetr", width=384, height=384)
        for image, file in zip(images, MANY, strict=True):
            floats = functional.to_tensor(opened(file).convert("RGB"))
            resized = functional.resize(floats, [384, 384], antialias=False)
            expected = functional.normalize(resized, *IMAGENET)
            np.testing.assert_allclose(image, expected.numpy(), rtol=0, atol=bound)
    finally:
        torch.set_num_threads(before)
