"""The model's tensors, and reading the configuration that Triton hands to the model."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from triton_letterbox.settings import Settings

log = logging.getLogger(__name__)

# Parameters that the Python backend itself reads.
_BACKEND_PARAMETERS = {"EXECUTION_ENV_PATH", "FORCE_CPU_ONLY_INPUT_TENSORS"}
_INPUT_KINDS = (("TYPE_UINT8", [-1]), ("TYPE_STRING", [1]))


def outputs(settings: Settings) -> dict[str, tuple[str, list[int]]]:
    """Type and dims of every output that a configuration may declare."""
    height, width = settings.height, settings.width
    return {
        "images": (f"TYPE_{settings.dtype.upper()}", [3, height, width]),
        "shift": ("TYPE_FP32", [2]),
        "scale": ("TYPE_FP32", [2]),
        "source_size": ("TYPE_INT32", [2]),
        "status": ("TYPE_INT32", [1]),
        "info": ("TYPE_STRING", [1]),
        "preview": ("TYPE_UINT8", [height, width, 3]),
    }


def settings_from(parameters: Mapping[str, str]) -> Settings:
    return Settings.parse({k: v for k, v in parameters.items() if k not in _BACKEND_PARAMETERS})


@dataclass(frozen=True)
class ModelConfig:
    settings: Settings
    input_name: str
    output_names: frozenset[str]
    max_batch_size: int
    placements: tuple[int | None, ...]  # each instance's GPU, or None for the CPU

    @classmethod
    def parse(cls, config: Mapping[str, Any]) -> "ModelConfig":
        """Raises ValueError, with the fix, for a configuration that does not describe this model.

        Triton does not check a response against the configuration, so nothing else would.
        """
        parameters = config.get("parameters", {})
        settings = settings_from({k: v.get("string_value", "") for k, v in parameters.items()})
        if config["max_batch_size"] < 1:
            raise ValueError("max_batch_size must be at least 1")
        if config.get("model_transaction_policy", {}).get("decoupled"):
            raise ValueError("the model cannot be decoupled: remove model_transaction_policy")
        inputs = config["input"]
        if len(inputs) != 1 or (inputs[0]["data_type"], inputs[0]["dims"]) not in _INPUT_KINDS:
            raise ValueError("declare exactly one input: TYPE_UINT8 [-1], or TYPE_STRING [1]")
        if inputs[0]["data_type"] == "TYPE_UINT8" and not inputs[0].get("allow_ragged_batch"):
            log.warning("the input lacks allow_ragged_batch, so each request runs alone")
        known = outputs(settings)
        for output in config["output"]:
            name = output["name"]
            if name not in known:
                raise ValueError(f"unknown output {name!r}; the outputs are {', '.join(known)}")
            data_type, dims = known[name]
            fits = len(output["dims"]) == len(dims) and all(
                declared in (real, -1) for declared, real in zip(output["dims"], dims, strict=True)
            )
            if output["data_type"] != data_type or not fits:
                raise ValueError(
                    f"output {name!r} is declared as {output['data_type']} {output['dims']}, but "
                    f"with these settings it is {data_type} {dims}"
                )
        placements = tuple(
            gpu
            for group in config["instance_group"]
            for gpu in (group["gpus"] if group["kind"] == "KIND_GPU" else [None]) * group["count"]
        )
        names = frozenset(output["name"] for output in config["output"])
        return cls(settings, inputs[0]["name"], names, config["max_batch_size"], placements)
