"""A served model, as its configuration describes it, and its reply for one file."""

from collections.abc import Sequence
from dataclasses import fields
from typing import Any, NamedTuple

from numpy.typing import NDArray

from letterbox_client.errors import ServerError
from triton_letterbox.core.errors import ImageError
from triton_letterbox.core.settings import Settings, kind_for

_DTYPES = {"TYPE_FP32": "f4", "TYPE_FP16": "f2", "TYPE_UINT8": "u1", "TYPE_INT32": "i4"}


class Model(NamedTuple):
    """A served model's name, tensors, parameters and limits, as its configuration gives them."""

    name: str
    input: dict[str, Any]
    outputs: dict[str, dict[str, Any]]
    parameters: dict[str, str]
    max_batch_size: int
    max_bytes: int

    @classmethod
    def parse(cls, name: str, config: dict[str, Any]) -> "Model":
        """Build the model from the JSON form of its configuration."""
        parameters = {k: v.get("string_value", "") for k, v in config.get("parameters", {}).items()}
        if "ensemble_scheduling" in config:
            max_bytes = 1 << 62  # an ensemble does not show its first step's limit
        else:
            max_bytes = Settings.parse(
                {k: v for k, v in parameters.items() if k == "max_bytes"}
            ).max_bytes
        outputs = {output["name"]: output for output in config.get("output", [])}
        max_batch_size = max(config.get("max_batch_size", 1), 1)
        return cls(name, config["input"][0], outputs, parameters, max_batch_size, max_bytes)

    def settings(self) -> Settings:
        """Return the model's settings, without those that only a newer server knows."""
        kind = kind_for(self.parameters)
        known = self.parameters.keys() & {setting.name for setting in fields(kind)}
        try:
            return kind.parse({name: self.parameters[name] for name in known})
        except ValueError as error:
            raise ServerError(f"the model {self.name!r} needs a newer client: {error}") from None

    def require(self, outputs: Sequence[str]) -> None:
        """Raise ServerError unless the model has these outputs and `status`."""
        if missing := [name for name in (*outputs, "status") if name not in self.outputs]:
            raise ServerError(f"the model {self.name!r} lacks the outputs {', '.join(missing)}")

    def dtype(self, output: str) -> str:
        """Return an output's NumPy dtype.

        Raises KeyError for a type that our tensors never have.
        """
        return _DTYPES[self.outputs[output]["data_type"]]

    def largest_shape(self, output: str) -> list[int]:
        """Return an output's shape for one image. Variable `images` count as the full canvas."""
        dims = [int(size) for size in self.outputs[output]["dims"]]
        if output == "images" and -1 in dims:
            settings = self.settings()
            return [3, settings.height, settings.width]
        return dims


class Reply(NamedTuple):
    """The outputs for one file by name, without the batch dimension, and its error if any."""

    arrays: dict[str, NDArray[Any]]
    error: ImageError | None
