"""The image processors of Transformers whose steps we know, and what each does by default.

A config holds only numbers and switches. The steps are in its class's code, so a class that is not
listed here cannot be followed.
"""

from typing import Any

_IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
_SHORT_SIDE = {"default_to_square": False}  # a bare number in `size` is then the short side

# Every key that any of these classes reads for the pixels.
COMMON: dict[str, Any] = {
    "do_convert_rgb": False,
    "do_resize": True,
    "size": {"height": 224, "width": 224},
    "default_to_square": True,
    "resample": 2,
    "do_center_crop": False,
    "crop_size": 224,
    "do_rescale": True,
    "rescale_factor": 1 / 255,
    "do_normalize": True,
    "image_mean": 0.5,
    "image_std": 0.5,
    "do_pad": False,
    "pad_size": None,
}
_CLIP = _SHORT_SIDE | {
    "do_convert_rgb": True,
    "size": {"shortest_edge": 224},
    "resample": 3,
    "do_center_crop": True,
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
_MOBILENET = _SHORT_SIDE | {"size": {"shortest_edge": 256}, "do_center_crop": True}
_DETR = _SHORT_SIDE | _IMAGENET | {"size": 800, "max_size": 1333, "do_pad": True}

# By the class's name without "ImageProcessor": its differences from COMMON.
DEFAULTS: dict[str, dict[str, Any]] = {
    "Beit": {"resample": 3},
    "Bit": _CLIP,
    "CLIP": _CLIP,
    "ConditionalDetr": _DETR,
    "ConvNext": _SHORT_SIDE | {"size": {"shortest_edge": 384}, "resample": 3, "crop_pct": 0.875},
    "DeformableDetr": _DETR,
    "DeiT": {"size": [256, 256], "resample": 3, "do_center_crop": True},
    "Detr": _DETR,
    "MobileNetV1": _MOBILENET,
    "MobileNetV2": _MOBILENET,
    "RTDetr": _SHORT_SIDE | _IMAGENET | {"size": [640, 640], "do_normalize": False},
    "Siglip": _SHORT_SIDE | {"resample": 3, "do_convert_rgb": True},
    "ViT": {},
    "Yolos": _DETR,
}

# The keys of COMMON that a class's own code passes over, whatever its config says.
UNREAD: dict[str, set[str]] = {
    "Beit": {"do_pad"},
    "ConvNext": {"do_pad"},
    "MobileNetV2": {"do_pad"},
    "RTDetr": {"do_center_crop"},
} | {name: {"do_center_crop", "default_to_square"} for name in DEFAULTS if DEFAULTS[name] is _DETR}

# The class for the `model_type` in a model's config.json, where the processor's config names none.
BY_MODEL_TYPE = {
    "beit": "Beit",
    "bit": "Bit",
    "clip": "CLIP",
    "conditional_detr": "ConditionalDetr",
    "convnext": "ConvNext",
    "convnextv2": "ConvNext",
    "cvt": "ConvNext",
    "deformable_detr": "DeformableDetr",
    "deit": "DeiT",
    "detr": "Detr",
    "dinov2": "Bit",
    "mobilenet_v1": "MobileNetV1",
    "mobilenet_v2": "MobileNetV2",
    "regnet": "ConvNext",
    "resnet": "ConvNext",
    "rt_detr": "RTDetr",
    "siglip": "Siglip",
    "swin": "ViT",
    "swinv2": "ViT",
    "table-transformer": "Detr",
    "vit": "ViT",
    "yolos": "Yolos",
}

# Keys that name the class, or are about annotations or how the work is done.
WITHOUT_EFFECT = frozenset(
    {
        "device",
        "disable_grouping",
        "do_convert_annotations",
        "do_reduce_labels",
        "feature_extractor_type",
        "format",
        "image_processor_type",
        "image_seq_length",
        "processor_class",
        "reduce_labels",
        "return_segmentation_masks",
        "return_tensors",
        "transformers_version",
    }
)
