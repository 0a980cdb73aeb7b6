"""The one definition of every setting, for Python, config.pbtxt and the command line."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, TypeVar

import numpy as np

from triton_letterbox.core import parsers
from triton_letterbox.core.parsers import Parser, choice, flag, optional, per_channel, real, whole
from triton_letterbox.core.preprocessor import expanded
from triton_letterbox.core.presets import PRESETS, Colour, PerChannel, Preset

# Every decoder's name and classes, in the default order of preference. A decoder has a class for
# each kind of file that needs sub-batches of its own.
DECODERS: dict[str, tuple[str, ...]] = {
    "cuda_jpeg": (
        "triton_letterbox.decode.cuda_jpeg.decoder:CudaJpeg",
        "triton_letterbox.decode.cuda_jpeg.progressive.decoder:ProgressiveJpeg",
    ),
    "cuda_png": ("triton_letterbox.decode.cuda_png.decoder:CudaPng",),
    "nvimgcodec": ("triton_letterbox.decode.nvimgcodec.decoder:NvImageCodec",),
    "cpu": ("triton_letterbox.decode.cpu.decoder:CpuDecoder",),
}
DETECTOR_FORMATS = (  # each has a reader in postprocess/
    "yolo",
    "yolov5",
    "yolox",
    "detr",
    "detr_sigmoid",
    "rtdetr",
    "ultralytics_rtdetr",
    "yolo_segment",
    "yolo_pose",
    "yolo_obb",
    "classify",
    "efficient_nms",
    "mmdeploy",
    "scrfd",
)
_SELECTION_DEFAULTS = {"confidence": 0.25, "iou": 0.7, "max_detections": 300}
_FORMAT_DEFAULTS: dict[str, dict[str, float]] = {  # where a format differs from those
    "classify": {"confidence": 0, "max_detections": 5},
    "scrfd": {"confidence": 0.5, "iou": 0.4},
}
# The formats with masks, key points or oriented boxes, which two boxes cannot be merged with.
_WITH_SHAPES = ("yolo_segment", "yolo_pose", "yolo_obb", "scrfd")
_WITH_KEYPOINTS = ("yolo_pose", "scrfd")
# The geometry and colour settings that apply after decoding, and so may differ between the views of
# one picture. Each is also a setting of the second model, with `second_` before its name.
VIEW_SETTINGS = (
    *("preset", "preprocessor", "width", "height", "dtype", "layout"),
    *(name for name in Preset._fields if name != "exif"),
)
# What the user calls each setting that the second model has for itself, by the detector's name.
SECOND_SETTINGS = {
    "detector": "second_model",
    "detector_format": "second_format",
    "detector_batch_size": "second_batch_size",
    **{name: f"second_{name}" for name in ("labels", "score_activation", *VIEW_SETTINGS)},
}
# A warp's matrix takes the place of these settings.
NOT_OF_WARPS = ("fit", "crop_fraction", "anchor", "rounding", "enlarge", "pass_order", "stride")
_ACTIVATIONS = ("auto", "none", "softmax", "sigmoid")
DTYPES: dict[str, np.dtype[Any]] = {
    "fp32": np.dtype(np.float32),
    "fp16": np.dtype(np.float16),
    "uint8": np.dtype(np.uint8),
}
FILTERS = ("linear", "antialias", "triangle", "bicubic", "lanczos", "float_linear")
MOST_DECODERS_PER_GPU = 64
ON_ERROR = ("fail", "mark")
MB = 1 << 20

S = TypeVar("S", bound="Settings")


def _device(value: object) -> str:
    name = str(value).strip().lower()
    if not re.fullmatch(r"auto|cpu|cuda(:[0-9]+)?", name):
        raise ValueError("one of auto, cpu, cuda, cuda:N")
    return name


def _decoders(value: object) -> tuple[str, ...]:
    parts = value if isinstance(value, list | tuple) else str(value).split(",")
    names = tuple(str(part).strip().lower() for part in parts)
    if not names or len(set(names)) < len(names) or not set(names) <= set(DECODERS):
        raise ValueError(f"a comma-separated list, without repeats, of {', '.join(DECODERS)}")
    return names


def setting(default: object, parse: Parser[object], meaning: str) -> Any:
    """Declare a field of `Settings`, with its parser and its `meaning` for --help."""
    return field(default=default, metadata={"parse": parse, "meaning": meaning})


def _one_of(*choices: str) -> Any:
    return setting(None, choice(choices), f"{', '.join(choices[:-1])} or {choices[-1]}")


@dataclass(frozen=True)
class Settings:
    """The validated settings of the letterbox model and of `Letterbox`.

    Each value may be given as its own type or as text. A setting that `Preset` also has takes the
    preset's value if it is None. `parse` replaces `preprocessor` with the values that it stands
    for, so an instance never has one, and never reads a file.
    """

    preset: str = setting("ultralytics", choice(PRESETS), f"the rules of {', '.join(PRESETS)}")
    preprocessor: str | None = setting(
        None, optional(parsers.path), "a Hugging Face or timm config, or its folder, as the preset"
    )
    width: int = setting(640, whole(1, 16384), "width of the canvas")
    height: int = setting(640, whole(1, 16384), "height of the canvas")
    fit: str = _one_of("contain", "stretch", "crop", "squash")
    crop_fraction: float = setting(
        None, real(0.1, 1), "with fit=crop or squash, the part of a side that is kept"
    )
    anchor: str = _one_of("centre", "centre_floor", "top_left")
    rounding: str = _one_of("even", "up", "up_float32", "truncate", "truncate_aspect")
    enlarge: bool = setting(None, flag, "whether to enlarge small pictures")
    filter: str = _one_of(*FILTERS)
    pass_order: str = _one_of("across_first", "by_size")
    fill: Colour = setting(None, parsers.colour, "R,G,B of the padding")
    channel_order: str = _one_of("rgb", "bgr")
    mean: PerChannel = setting(
        None, per_channel(-65535, 65535), "to subtract, in 0 to 255 units and channel_order"
    )
    std: PerChannel = setting(None, per_channel(0.01, 65535), "to divide by, in the same way")
    rescale_first: bool = setting(
        None, flag, "whether to divide pixels, mean and std by 255 first, as PyTorch programs do"
    )
    exif: bool = setting(None, flag, "whether to turn pictures upright")
    stride: int | None = setting(
        None, optional(whole(1, 16384)), "pad only to a multiple of this, as far as the canvas"
    )
    background: Colour | None = setting(
        None, optional(parsers.colour), "R,G,B to lay transparent pictures over; none drops alpha"
    )
    dtype: str = setting("fp32", choice(DTYPES), "fp32, fp16, or uint8 (not normalised)")
    layout: str = setting("nchw", choice(("nchw", "nhwc")), "the tensor's axes: nchw or nhwc")
    output_memory: str = setting(
        "auto", choice(("auto", "gpu", "host")), "where Triton gets the tensors: auto, gpu or host"
    )
    device: str = setting("auto", _device, "auto, cpu, cuda or cuda:N")
    decoders: tuple[str, ...] = setting(
        tuple(DECODERS), _decoders, "decoders, in order of preference"
    )
    max_decoders_per_gpu: int = setting(
        4, whole(0, MOST_DECODERS_PER_GPU), "most nvImageCodec decoders alive on one GPU"
    )
    decoder_threads: int = setting(4, whole(1), "threads or worker processes of each decoder")
    gpu_memory_mb: int = setting(2048, whole(16), "the model's memory on each GPU")
    host_memory_mb: int = setting(4096, whole(16), "the model's memory for decoding on the CPU")
    decode_timeout_s: float = setting(
        30, real(0.001, 86400, "a number of seconds"), "time limit for one image in a worker"
    )
    max_pixels: int = setting(250_000_000, whole(1), "refuse images with more pixels")
    max_bytes: int = setting(256 << 20, whole(1), "refuse files with more bytes")
    on_error: str = setting(
        "fail", choice(ON_ERROR), "fail a bad image's request, or mark its slot"
    )

    def __post_init__(self) -> None:
        for each in fields(self):
            name, value = each.name, getattr(self, each.name)
            if value is None and name in Preset._fields:
                value = getattr(PRESETS[self.preset], name)
                if name in ("mean", "std") and self.channel_order == "bgr":
                    value = value[::-1]
            object.__setattr__(self, name, self.parse_one(name, value))
        if self.preprocessor:
            raise TypeError("only Settings.parse reads a preprocessor")
        if self.stride and (self.width % self.stride or self.height % self.stride):
            raise ValueError(
                f"width and height must be multiples of stride={self.stride}, not {self.width} "
                f"and {self.height}"
            )

    @classmethod
    def parse_one(cls, name: str, value: object) -> Any:
        """Parse the value of one setting. Raises ValueError, with what was expected."""
        return parsers.named(name, cls.__dataclass_fields__[name].metadata["parse"], value)

    @classmethod
    def parse(cls: type[S], values: Mapping[str, Any]) -> S:
        """Build settings from values by name.

        An unknown name or a bad value raises a ValueError that lists the choices.
        """
        names = [each.name for each in fields(cls)]
        for name in values:
            if name not in names and name in DetectSettings.__dataclass_fields__:
                raise ValueError(
                    f"{name} is a setting of the model that `init --detector` writes, and of "
                    "`Detector`: give an ONNX file too, as in `run --model FILE`"
                )
            if name not in names:
                raise ValueError(f"unknown setting {name!r}; the settings are {', '.join(names)}")
        return cls(**expanded(values))

    @property
    def device_kind(self) -> str:
        """The `device` without its index: auto, cpu or cuda."""
        return self.device.partition(":")[0]

    @property
    def device_index(self) -> int | None:
        """The N of `device=cuda:N`, or None if no GPU is named."""
        index = self.device.partition(":")[2]
        return int(index) if index else None

    @property
    def keeps_aspect(self) -> bool:
        """Whether `fit` scales both sides of a picture by one ratio."""
        return self.fit in ("contain", "crop")

    def tensor_dims(self, width: int, height: int) -> list[int]:
        """Return the shape of one image's tensor on a canvas of this size, by `layout`."""
        return [height, width, 3] if self.layout == "nhwc" else [3, height, width]

    def text(self, name: str) -> str:
        """Return one setting as it is written in config.pbtxt and on the command line."""
        return _text(getattr(self, name))


def _of_second(name: str) -> Any:
    """Declare the second model's own value of a setting. None leaves it to the model."""
    parse = Settings.__dataclass_fields__[name].metadata["parse"]
    return setting(None, optional(parse), f"the second model's {name}")


@dataclass(frozen=True)
class DetectSettings(Settings):
    """The settings of the model `detect`, which adds a detector to the letterbox."""

    detector: str = setting(
        None, parsers.detector, "the model that gets the tensor: its name, or an ONNX file"
    )
    detector_format: str = setting(
        "yolo",
        choice([*DETECTOR_FORMATS, "raw"]),
        f"its outputs: {', '.join(DETECTOR_FORMATS)} or raw",
    )
    detector_input: str | None = setting(
        None, optional(parsers.tensor_name), "its input, if its config.pbtxt does not say"
    )
    detector_batch_size: int | None = setting(
        None, optional(whole(1)), "the most images that it takes, if its config.pbtxt does not say"
    )
    detector_batch_sizes: tuple[int, ...] | None = setting(
        None, optional(parsers.batch_sizes), "pad each batch for it to the next of these sizes"
    )
    fuse_convolutions: bool = setting(
        False, flag, "for an ONNX file on a GPU: compile faster kernels, in a much longer start"
    )
    confidence: float = setting(
        None, real(0, 1), "keep boxes whose score is above this; 0.25 for most formats"
    )
    iou: float = setting(
        None, real(0, 1), "for NMS: drop a box that overlaps a better one by more; 0.7 for most"
    )
    max_detections: int = setting(
        None, whole(1, 100_000), "the most boxes for an image; 300, or 5 classes for classify"
    )
    classes: str | None = setting(
        None, optional(parsers.classes), "the classes to keep, by number or name; none keeps all"
    )
    agnostic_nms: bool = setting(False, flag, "whether NMS compares boxes across classes")
    labels: str | None = setting(
        None, optional(parsers.path), "a file of class names: one to a line, CSV, JSON or YAML"
    )
    keypoint_shape: tuple[int, int] | None = setting(
        None, optional(parsers.keypoint_shape), "for yolo_pose: points and values, such as 17,3"
    )
    score_activation: str = setting(
        "auto",
        choice(_ACTIVATIONS),
        "for classify: what turns its outputs into scores: auto, none, softmax or sigmoid",
    )
    tile_size: tuple[int, int] | None = setting(
        None, optional(parsers.tile_size), "detect on tiles of N or WxH source pixels, and merge"
    )
    tile_overlap: float = setting(
        0.2, parsers.tile_overlap, "the part of a tile that the next one shares"
    )
    tile_whole: bool = setting(True, flag, "with tiles, whether to detect on the whole picture too")
    tile_merge: str = setting(
        None,
        choice(("greedy_nmm", "nms")),
        "how to merge the tiles' boxes: greedy_nmm, or nms, the default with more than boxes",
    )
    tile_merge_threshold: float = setting(
        0.5, real(0, 1), "merge two boxes that share at least this part of the smaller one"
    )
    max_tiles: int = setting(1024, whole(1, 1_000_000), "refuse images that need more tiles")
    second_model: str | None = setting(
        None,
        optional(parsers.detector),
        "the model that gets a crop of each detection: its name, or an ONNX file",
    )
    second_crop: str = setting(
        "box", choice(("box", "face")), "its crops: box, or face to align five key points"
    )
    second_classes: str | None = setting(
        None, optional(parsers.classes), "the detector's classes that get a crop; none is all"
    )
    second_labels: str | None = setting(
        None, optional(parsers.path), "a file of the second model's class names"
    )
    second_format: str | None = setting(
        None,
        optional(choice(("classify", "raw"))),
        "classify to get its best class too, or raw; by default the model or its labels tell",
    )
    second_score_activation: str = setting(
        "auto", choice(_ACTIVATIONS), "the second model's score_activation"
    )
    second_batch_size: int | None = setting(
        None, optional(whole(1)), "the most crops that it takes, if the model does not say"
    )
    second_preset: str | None = _of_second("preset")
    second_preprocessor: str | None = _of_second("preprocessor")
    second_width: int | None = _of_second("width")
    second_height: int | None = _of_second("height")
    second_fit: str | None = _of_second("fit")
    second_crop_fraction: float | None = _of_second("crop_fraction")
    second_anchor: str | None = _of_second("anchor")
    second_rounding: str | None = _of_second("rounding")
    second_enlarge: bool | None = _of_second("enlarge")
    second_filter: str | None = _of_second("filter")
    second_pass_order: str | None = _of_second("pass_order")
    second_fill: Colour | None = _of_second("fill")
    second_channel_order: str | None = _of_second("channel_order")
    second_mean: PerChannel | None = _of_second("mean")
    second_std: PerChannel | None = _of_second("std")
    second_rescale_first: bool | None = _of_second("rescale_first")
    second_dtype: str | None = _of_second("dtype")
    second_layout: str | None = _of_second("layout")

    def __post_init__(self) -> None:
        format = self.parse_one("detector_format", self.detector_format)
        if self.tile_merge is None:
            object.__setattr__(
                self, "tile_merge", "nms" if format in _WITH_SHAPES else "greedy_nmm"
            )
        for name, default in (_SELECTION_DEFAULTS | _FORMAT_DEFAULTS.get(format, {})).items():
            if getattr(self, name) is None:
                object.__setattr__(self, name, default)
        super().__post_init__()
        self._require_boxes()

    def _require_boxes(self) -> None:
        """Raise ValueError if the format does not give what the tiles or the second model need."""
        format = self.detector_format
        for name in "tile_size", "second_model":
            if getattr(self, name) and format in ("classify", "raw"):
                raise ValueError(f"{name} needs boxes, and the format {format} gives none")
        if self.tile_size and self.tile_merge != "nms" and format in _WITH_SHAPES:
            raise ValueError(
                f"tile_merge={self.tile_merge} joins boxes alone, and the format {format} gives "
                "more: give tile_merge=nms"
            )
        if self.second_model and self.second_crop == "face":
            points = self.keypoint_shape if format == "yolo_pose" else None
            if format not in _WITH_KEYPOINTS or (points and points[0] != 5):
                raise ValueError(
                    "second_crop=face needs five key points, from the format scrfd or from "
                    "yolo_pose with a keypoint_shape of 5,2 or 5,3"
                )

    @property
    def holds_pictures(self) -> bool:
        """Whether each picture has more views than its letterbox, and so is kept once decoded."""
        return bool(self.tile_size or self.second_model)

    @property
    def is_raw(self) -> bool:
        """Whether the model returns the detector's own outputs instead of boxes."""
        return self.detector_format == "raw"


def kind_for(names: Collection[str]) -> type[Settings]:
    """Return the settings class for a model whose parameters have these names."""
    return DetectSettings if "detector" in names else Settings


def switch_of(name: str) -> str | None:
    """Return the setting that turns on the feature to which the setting `name` belongs, if any."""
    if name.startswith("second_"):
        return "second_model"
    return "tile_size" if name.startswith("tile_") or name == "max_tiles" else None


def without_effect(given: Collection[str], settings: DetectSettings) -> list[str]:
    """Return a warning for those of the `given` settings whose feature is off in `settings`."""
    idle: dict[str, list[str]] = {}
    for name in given:
        switch = switch_of(name)
        if (
            switch
            and not getattr(settings, switch)
            and getattr(settings, name) not in (None, "auto")
        ):
            idle.setdefault(switch, []).append(name)
    return [f"{' and '.join(names)} cannot apply without {n}" for n, names in idle.items()]


def _text(value: object) -> str:
    if isinstance(value, tuple):
        return ",".join(map(_text, value))
    if isinstance(value, float):
        return str(value).removesuffix(".0")
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)
