"""Named preprocessing conventions: each is only a set of values for general settings."""

from typing import NamedTuple

Colour = tuple[int, int, int]  # R, G and B
PerChannel = tuple[float, float, float]

_IMAGENET_MEAN, _IMAGENET_STD = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)
_BLACK = (0, 0, 0)


class Preset(NamedTuple):
    """The geometry and colour settings of one convention. The defaults are Ultralytics'.

    `mean` and `std` are in 0 to 255 units, and here in R, G, B order whatever the `channel_order`.
    """

    fit: str = "contain"
    crop_fraction: float = 1
    anchor: str = "centre"
    rounding: str = "even"
    enlarge: bool = True
    filter: str = "linear"
    pass_order: str = "across_first"
    fill: Colour = (114, 114, 114)
    channel_order: str = "rgb"
    mean: PerChannel = (0, 0, 0)
    std: PerChannel = (255, 255, 255)
    rescale_first: bool = False
    exif: bool = True


PRESETS = {
    "ultralytics": Preset(),
    "yolox": Preset(anchor="top_left", rounding="truncate", channel_order="bgr", std=(1, 1, 1)),
    "rtmdet": Preset(
        anchor="top_left",
        rounding="up",
        channel_order="bgr",
        mean=_IMAGENET_MEAN,
        std=_IMAGENET_STD,
    ),
    "rtdetr": Preset(fit="stretch", filter="antialias", fill=_BLACK, exif=False),
    "rfdetr": Preset(
        fit="stretch",
        filter="float_linear",
        fill=_BLACK,
        mean=_IMAGENET_MEAN,
        std=_IMAGENET_STD,
        rescale_first=True,
        exif=False,
    ),
    "scrfd": Preset(
        anchor="top_left",
        rounding="truncate_aspect",
        fill=_BLACK,
        mean=(127.5, 127.5, 127.5),
        std=(128, 128, 128),
    ),
    "imagenet": Preset(
        fit="crop",
        crop_fraction=0.875,
        rounding="truncate",
        filter="antialias",
        fill=_BLACK,
        mean=_IMAGENET_MEAN,
        std=_IMAGENET_STD,
        exif=False,
    ),
    "dali": Preset(rounding="up_float32", filter="triangle"),
}
