"""The one definition of every setting, for Python, config.pbtxt and the command line."""

import numbers
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from triton_letterbox.presets import DTYPES, PRESETS

DECODERS = ("cuda_jpeg", "nvimgcodec", "cpu")
MOST_DECODERS_PER_GPU = 64
ON_ERROR = ("fail", "mark")
MB = 1 << 20

Colour = tuple[int, int, int]  # R, G and B


def _choice(choices: Collection[str]) -> Callable[[object], str]:
    def parse(value: object) -> str:
        if not isinstance(value, str) or value.strip().lower() not in choices:
            raise ValueError(f"one of {', '.join(choices)}")
        return value.strip().lower()

    return parse


def _whole(least: int, most: int | None = None) -> Callable[[object], int]:
    def parse(value: object) -> int:
        if isinstance(value, str) and re.fullmatch(r"\s*[0-9]+(_[0-9]+)*\s*", value):
            value = int(value)
        if isinstance(value, numbers.Integral) and not isinstance(value, bool):
            number = int(value)
            if number >= least and (most is None or number <= most):
                return number
        raise ValueError(f"a whole number from {least} " + ("up" if most is None else f"to {most}"))

    return parse


def _seconds(value: object) -> float:
    if isinstance(value, str) and re.fullmatch(r"\s*([0-9]+\.?[0-9]*|\.[0-9]+)\s*", value):
        value = float(value)
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        seconds = float(value)
        if 0.001 <= seconds <= 86400:
            return seconds
    raise ValueError("a number of seconds from 0.001 to 86400")


def _colour(value: object) -> Colour | None:
    if value is None or (isinstance(value, str) and value.strip().lower() == "none"):
        return None
    try:
        if isinstance(value, str) and re.fullmatch(r"\s*#[0-9a-fA-F]{6}\s*", value):
            parts: list[object] = list(bytes.fromhex(value.strip()[1:]))
        elif isinstance(value, list | tuple):
            parts = list(value)
        else:
            parts = list(str(value).strip().strip("()[]").split(","))
        red, green, blue = map(_whole(0, 255), parts * 3 if len(parts) == 1 else parts)
    except ValueError:
        raise ValueError("none, #RRGGBB, or one grey level or R,G,B from 0 to 255") from None
    return red, green, blue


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


def _setting(default: object, parse: Callable[[object], object], meaning: str) -> Any:
    return field(default=default, metadata={"parse": parse, "meaning": meaning})


@dataclass(frozen=True)
class Settings:
    """Checked settings. Each value may be given as its own type or as text."""

    preset: str = _setting("ultralytics", _choice(PRESETS), "the detector's preprocessing rules")
    width: int = _setting(640, _whole(1, 16384), "width of the canvas")
    height: int = _setting(640, _whole(1, 16384), "height of the canvas")
    background: tuple[int, int, int] | None = _setting(
        None, _colour, "R,G,B to lay transparent pictures over; none drops alpha"
    )
    dtype: str = _setting("fp32", _choice(DTYPES), "fp32, fp16, or uint8 (not normalised)")
    output_memory: str = _setting(
        "auto", _choice(("auto", "gpu", "host")), "where Triton gets the tensors: auto, gpu or host"
    )
    device: str = _setting("auto", _device, "auto, cpu, cuda or cuda:N")
    decoders: tuple[str, ...] = _setting(DECODERS, _decoders, "decoders, in order of preference")
    max_decoders_per_gpu: int = _setting(
        4, _whole(0, MOST_DECODERS_PER_GPU), "most nvImageCodec decoders alive on one GPU"
    )
    decoder_threads: int = _setting(4, _whole(1), "threads or worker processes of each decoder")
    gpu_memory_mb: int = _setting(2048, _whole(16), "the model's memory on each GPU")
    host_memory_mb: int = _setting(4096, _whole(16), "the model's memory for decoding on the CPU")
    decode_timeout_s: float = _setting(30, _seconds, "time limit for one image in a worker")
    max_pixels: int = _setting(250_000_000, _whole(1), "refuse images with more pixels")
    max_bytes: int = _setting(256 << 20, _whole(1), "refuse files with more bytes")
    on_error: str = _setting(
        "fail", _choice(ON_ERROR), "fail a bad image's request, or mark its slot"
    )

    def __post_init__(self) -> None:
        for setting in fields(self):
            value = getattr(self, setting.name)
            try:
                object.__setattr__(self, setting.name, setting.metadata["parse"](value))
            except ValueError as expected:
                raise ValueError(f"{setting.name} must be {expected}, not {value!r}") from None

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> "Settings":
        """Settings by name. An unknown name or a bad value raises ValueError with the choices."""
        names = [setting.name for setting in fields(cls)]
        for name in values:
            if name not in names:
                raise ValueError(f"unknown setting {name!r}; the settings are {', '.join(names)}")
        return cls(**values)

    @property
    def device_kind(self) -> str:
        """auto, cpu or cuda."""
        return self.device.partition(":")[0]

    @property
    def device_index(self) -> int | None:
        """The N of cuda:N."""
        index = self.device.partition(":")[2]
        return int(index) if index else None

    def text(self, name: str) -> str:
        """One setting as it is written in config.pbtxt and on the command line."""
        value = getattr(self, name)
        if isinstance(value, tuple):
            return ",".join(map(str, value))
        if isinstance(value, float):
            return str(value).removesuffix(".0")
        return "none" if value is None else str(value)
