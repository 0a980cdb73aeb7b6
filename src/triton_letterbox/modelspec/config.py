"""The model's tensors, and reading the configuration that Triton hands to the model."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from triton_letterbox.core import preprocessor
from triton_letterbox.core.result_tensors import SECOND
from triton_letterbox.core.settings import DetectSettings, Settings
from triton_letterbox.modelspec.flags import ServerFlags
from triton_letterbox.networks.interface import Tensors, fits
from triton_letterbox.networks.second import Second

log = logging.getLogger(__name__)

# Parameters that the Python backend itself reads.
_BACKEND_PARAMETERS = {"EXECUTION_ENV_PATH", "FORCE_CPU_ONLY_INPUT_TENSORS"}
_INPUT_KINDS = (("TYPE_UINT8", [-1]), ("TYPE_STRING", [1]))

# Triton's key is only the model's name and version, and the input's bytes.
NO_CACHE = (
    "a server's response cache would answer with other outputs than were asked for, hide a bad "
    "image, or keep results from before a reload: remove response_cache"
)
NO_WARM_UP = "remove model_warmup, since the model warms itself up"

DALI_INPUT = "orig_image_bytes"
DALI_OUTPUTS = ("letterboxed_image", "detector_input_letterboxed_image", "shift", "scale_ratio")
USUAL_OUTPUTS = ("images", "shift", "scale", "source_size", "status", "info")
# The outputs that hold pixels, and the kind of output buffer that fills each.
PICTURES = {
    "images": "images",
    "preview": "preview",
    "letterboxed_image": "bgr",
    "detector_input_letterboxed_image": "images",
}
# The outputs that hold batch metadata.
FACTS: Tensors = {
    "shift": ("TYPE_FP32", [2]),
    "scale": ("TYPE_FP32", [2]),
    "source_size": ("TYPE_INT32", [2]),
    "status": ("TYPE_INT32", [1]),
    "info": ("TYPE_STRING", [1]),
}
LABELS = "TYPE_STRING", [-1]
# The further results of some formats.
_KEYPOINTS = {"keypoints": ("TYPE_FP32", [-1, -1, -1])}
_BY_FORMAT: dict[str, Tensors] = {
    "yolo_segment": {"masks": ("TYPE_STRING", [-1])},
    "yolo_pose": _KEYPOINTS,
    "scrfd": _KEYPOINTS,
    "yolo_obb": {"oriented_boxes": ("TYPE_FP32", [-1, 5])},
}
_HAS_SECOND = {"has_second": ("TYPE_BOOL", [-1])}
_SECOND_CLASS = {"second_labels": LABELS, "second_scores": ("TYPE_FP32", [-1])}
# Some clients read outputs by position. So DALI's four keep its order, and the rest go by name.
_SORTS_AS = {
    "letterboxed_image": "",
    "detector_input_letterboxed_image": " ",
    "scale_ratio": "shift ",
}


def tensor_of(settings: Settings) -> tuple[str, list[int]]:
    """Return the data type and dims of a detector's tensor: [3, H, W], or by `layout` [H, W, 3].

    H and W are -1 under `stride`, where they depend on the images.
    """
    return f"TYPE_{settings.dtype.upper()}", settings.tensor_dims(*_canvas(settings))


def _canvas(settings: Settings) -> tuple[int, int]:
    return (-1, -1) if settings.stride else (settings.width, settings.height)


def _results(settings: DetectSettings) -> Tensors:
    """Return the outputs that hold detections. A -1 in first place is the largest `count`."""
    if settings.is_raw:
        return {}
    most, format = settings.max_detections, settings.detector_format
    boxes = {} if format == "classify" else {"boxes": ("TYPE_FP32", [most, 4])}
    return {
        **boxes,
        "scores": ("TYPE_FP32", [most]),
        "classes": ("TYPE_INT32", [most]),
        "labels": LABELS,
        **_BY_FORMAT.get(format, {}),
        "count": ("TYPE_INT32", [1]),
    }


def detect_outputs(settings: DetectSettings) -> Tensors:
    """Return the outputs that `init` declares for a detect model, besides a raw detector's own."""
    if settings.is_raw:
        return dict(FACTS)
    results = _results(settings)
    facts = ("source_size",) * ("masks" in results) + ("status", "info")
    return results | {name: FACTS[name] for name in facts}


def second_outputs(second: Second) -> Tensors:
    """Return the outputs that a second model adds, each with a row for each detection."""
    own = {SECOND + n: (kind, [-1, *dims]) for n, (kind, dims) in second.outputs.items()}
    return own | _HAS_SECOND | (_SECOND_CLASS if second.is_classifier else {})


def is_of_second(name: str) -> bool:
    """Return whether the name of an output is one that a second model may add."""
    return name.startswith(SECOND) or name in _HAS_SECOND | _SECOND_CLASS


def outputs(settings: Settings) -> Tensors:
    """Return every output that may be declared, besides a raw detector's or second model's own."""
    if isinstance(settings, DetectSettings):
        second = _HAS_SECOND | _SECOND_CLASS if settings.second_model else {}
        return _results(settings) | second | FACTS
    tensor = tensor_of(settings)
    picture = "TYPE_UINT8", [*_canvas(settings)[::-1], 3]
    pictures = {name: tensor if kind == "images" else picture for name, kind in PICTURES.items()}
    ratio = {"scale_ratio": ("TYPE_FP32", [1])} if settings.keeps_aspect else {}
    return pictures | FACTS | ratio


def kinds_of(names: Iterable[str]) -> frozenset[str]:
    """Return the kinds of output buffer that are needed to fill the outputs of these names."""
    return frozenset(PICTURES[name] for name in names if name in PICTURES)


def settings_from(parameters: Mapping[str, Any], kind: type[Settings], folder: Path) -> Settings:
    """Parse a model's parameters as settings, ignoring those of the Python backend itself.

    `folder` is the model's version folder, where a relative path in `preprocessor` starts.
    """
    own = {k: v for k, v in parameters.items() if k not in _BACKEND_PARAMETERS}
    return kind.parse(preprocessor.expanded(own, folder))


def _check_outputs(declared: Tensors, settings: Settings) -> None:
    known = outputs(settings)
    for name, (data_type, dims) in declared.items():
        if name in known:
            real_type, real_dims = known[name]
            if name == "keypoints" and len(dims) == len(real_dims):
                real_dims = [-1, *dims[1:]]  # only the detector's answer tells the other two
            if data_type != real_type or not fits(dims, real_dims):
                raise ValueError(
                    f"output {name!r} is declared as {data_type} {dims}, but with these settings "
                    f"it is {real_type} {real_dims}"
                )
        elif name == "scale_ratio" and not settings.keeps_aspect:
            raise ValueError(
                f"fit={settings.fit} has no one 'scale_ratio': declare 'scale' instead"
            )
        elif isinstance(settings, DetectSettings) and not settings.is_raw and is_of_second(name):
            if not settings.second_model:
                raise ValueError(f"the output {name!r} needs the parameter second_model")
        elif not (isinstance(settings, DetectSettings) and settings.is_raw):
            raise ValueError(f"unknown output {name!r}; the outputs are {', '.join(known)}")
    if "masks" in declared.keys() & known.keys() and "source_size" not in declared:
        raise ValueError("the output 'masks' cannot be unpacked without 'source_size': declare it")


def check_second_outputs(declared: Tensors, second: Second) -> None:
    """Raise ValueError unless the `declared` outputs have some of a second model's, as they are."""
    real, who = second_outputs(second), second.spec.who
    listed = ", ".join(f"{name!r} as {kind} {dims}" for name, (kind, dims) in real.items())
    for name in filter(is_of_second, declared):
        (kind, dims), (real_kind, real_dims) = declared[name], real.get(name, ("", []))
        if len(dims) == len(real_dims):  # Only its answer tells a size that it leaves free.
            real_dims = [
                -1,
                *(a if a > 0 else b for a, b in zip(real_dims[1:], dims[1:], strict=True)),
            ]
        if kind != real_kind or not fits(dims, real_dims):
            raise ValueError(f"{who} gives no {name!r} of {kind} {dims}: declare {listed}")
    if "has_second" not in declared or len(declared.keys() & real.keys()) < 2:
        raise ValueError(f"the results of {who} need outputs in config.pbtxt: declare {listed}")


def marks_bad_images(config: Mapping[str, Any], settings: Settings) -> bool:
    """Return whether a request for all outputs succeeds even if its image is bad."""
    names = (output.get("name") for output in config.get("output", ()))
    return settings.on_error == "mark" and "status" in names


def check_warm_up(config: Mapping[str, Any], settings: Settings) -> None:
    """Raise ValueError if a configuration's JSON form has a warm-up with made-up data that fails.

    When a warm-up sample gets an error, Triton 2.51 sometimes ends with a segmentation fault.
    """
    samples = (sample for sample in config.get("model_warmup", ()) if sample.get("batch_size"))
    tensors = (tensor for sample in samples for tensor in sample.get("inputs", {}).values())
    is_made_up = any(tensor.keys() & {"zero_data", "random_data"} for tensor in tensors)
    if is_made_up and not marks_bad_images(config, settings):
        raise ValueError(
            "a warm-up sample is no image, which fails the load and can crash the server: "
            + NO_WARM_UP
        )


def _check_cache(config: Mapping[str, Any]) -> None:
    """Raise ValueError if responses may be cached. A server without a cache ignores the setting."""
    if config.get("response_cache", {}).get("enable"):
        server = ServerFlags.of_parent()
        if server is None or server.has_cache:
            raise ValueError(NO_CACHE)


def _warn_of_the_queue(config: Mapping[str, Any], instances: int) -> None:
    batching = config.get("dynamic_batching", {})
    is_limited = batching.get("default_queue_policy", {}).get("max_queue_size")
    if is_limited and (instances == 1 or batching.get("max_queue_delay_microseconds")):
        log.warning(
            "with a limit on the queue, Triton leaves instances idle unless there are two or more, "
            "and no max_queue_delay_microseconds"
        )


def _warn_of_the_canvas(parameters: Mapping[str, str], settings: Settings, folder: Path) -> None:
    """Warn if a preprocessor's canvas is overridden, as by the lines that `init` always writes."""
    if path := Settings.parse_one("preprocessor", parameters.get("preprocessor")):
        own = preprocessor.read(folder / path, parameters)
        if "width" in own and (own["width"], own["height"]) != (settings.width, settings.height):
            log.warning(
                "the parameters width and height replace the preprocessor's canvas of %d x %d",
                own["width"],
                own["height"],
            )


@dataclass(frozen=True)
class ModelConfig:
    """The validated configuration of a letterbox or detect model."""

    settings: Settings
    input_name: str
    outputs: Tensors  # in the order of a response
    max_batch_size: int
    placements: tuple[int | None, ...]  # each instance's GPU, or None for the CPU

    @classmethod
    def parse(cls, config: Mapping[str, Any], kind: type[Settings], folder: Path) -> "ModelConfig":
        """Parse the JSON form of a model's configuration, with settings of the class `kind`.

        `folder` is the model's version folder.

        Raises ValueError, with the fix, for a configuration that does not describe this model.
        Triton does not check a response against the configuration, so nothing else would notice.
        """
        parameters = config.get("parameters", {})
        texts = {name: value.get("string_value", "") for name, value in parameters.items()}
        settings = settings_from(texts, kind, folder)
        _warn_of_the_canvas(texts, settings, folder)
        if config["max_batch_size"] < 1:
            raise ValueError("max_batch_size must be at least 1")
        if config.get("model_transaction_policy", {}).get("decoupled"):
            raise ValueError("the model cannot be decoupled: remove model_transaction_policy")
        _check_cache(config)
        check_warm_up(config, settings)
        inputs = config["input"]
        if len(inputs) != 1 or (inputs[0]["data_type"], inputs[0]["dims"]) not in _INPUT_KINDS:
            raise ValueError("declare exactly one input: TYPE_UINT8 [-1], or TYPE_STRING [1]")
        if inputs[0]["data_type"] == "TYPE_UINT8" and not inputs[0].get("allow_ragged_batch"):
            log.warning("the input lacks allow_ragged_batch, so each request runs alone")
        in_order = sorted(config["output"], key=lambda o: _SORTS_AS.get(o["name"], o["name"]))
        declared = {output["name"]: (output["data_type"], output["dims"]) for output in in_order}
        _check_outputs(declared, settings)
        placements = tuple(
            gpu
            for group in config["instance_group"]
            for gpu in (group["gpus"] if group["kind"] == "KIND_GPU" else [None]) * group["count"]
        )
        _warn_of_the_queue(config, len(placements))
        return cls(settings, inputs[0]["name"], declared, config["max_batch_size"], placements)
