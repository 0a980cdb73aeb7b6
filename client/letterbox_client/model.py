"""A served model, as its configuration describes it, and its reply for one file."""

from collections.abc import Sequence
from dataclasses import fields
from typing import Any, NamedTuple

from numpy.typing import NDArray

from letterbox_client.errors import ServerError
from triton_letterbox.core.errors import ImageError
from triton_letterbox.core.settings import DetectSettings, Settings, kind_for

PLAIN_VALUES = "`triton-letterbox init --preprocessor` writes them into config.pbtxt instead"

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

    @property
    def hides_pixels(self) -> bool:
        """Whether its geometry and colour settings are in a file that only the server can read."""
        return self.parameters.get("preprocessor", "none").strip().lower() != "none"

    def settings(self) -> Settings:
        """Return the model's settings, without those that only a newer server knows.

        If it `hides_pixels`, those of geometry and colour are not the model's.
        """
        kind = kind_for(self.parameters)
        known = self.parameters.keys() & {setting.name for setting in fields(kind)}
        if self.hides_pixels:
            known -= {"preprocessor", "stride"}
        try:
            return kind.parse({name: self.parameters[name] for name in known})
        except ValueError as error:
            raise ServerError(f"the model {self.name!r} needs a newer client: {error}") from None

    @property
    def format(self) -> str:
        """The setting `detector_format`, even if only a newer server knows its value."""
        text = self.parameters.get("detector_format", DetectSettings.detector_format)
        return text.strip().lower()

    def pixel_settings(self) -> Settings:
        """Return `settings`, or raise ServerError if the model `hides_pixels`."""
        if self.hides_pixels:
            raise ServerError(
                f"the canvas of the model {self.name!r} may vary, and its rules are in a "
                f"preprocessor file on the server: {PLAIN_VALUES}"
            )
        return self.settings()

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
            settings = self.pixel_settings()
            return settings.tensor_dims(settings.width, settings.height)
        return dims


class Reply(NamedTuple):
    """The outputs for one file by name, without the batch dimension, and its error if any."""

    arrays: dict[str, NDArray[Any]]
    error: ImageError | None
