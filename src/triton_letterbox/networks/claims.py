"""What a model's metadata or config says about it, and how that joins the user's own settings."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from triton_letterbox.core.selection import Names
from triton_letterbox.core.settings import DetectSettings
from triton_letterbox.networks.role import DETECTOR, Role

log = logging.getLogger(__name__)


def names_in(listed: Any) -> Names:
    """Return the names of classes from an exporter's list, or from its map by number."""
    pairs = enumerate(listed) if isinstance(listed, list) else listed.items()
    return {int(number): str(name) for number, name in pairs}


@dataclass(frozen=True)
class Claims:
    """What an exporter has recorded about a model.

    Attributes:
        source: where it is recorded, as words that follow "from".
        pixels: the preprocessing, as settings. A user's preset replaces all of them.
        settings: the canvas, the format, and any setting of that format.
        batch: the most images for which one call gives true results, or None for any number.
        stride: the number of which the canvas's sides must be multiples.
        unreadable: why no format but `raw` reads its outputs, if that is so.
        note: anything else that its user should be told.
    """

    source: str = ""
    pixels: Mapping[str, Any] = field(default_factory=dict)
    settings: Mapping[str, Any] = field(default_factory=dict)
    names: Names = field(default_factory=dict)
    batch: int | None = None
    stride: int = 1
    unreadable: str = ""
    note: str = ""

    def beneath(self, chosen: Mapping[str, Any]) -> dict[str, Any]:
        """Return the settings that apply where `chosen` is silent."""
        pixels = {} if "preset" in chosen or "preprocessor" in chosen else self.pixels
        if str(chosen.get("channel_order")).strip().lower() == "bgr":  # ours are in R, G, B order
            pixels = {k: v[::-1] if k in ("mean", "std") else v for k, v in pixels.items()}
        return {k: v for k, v in {**pixels, **self.settings}.items() if k not in chosen}

    def of_a_second_model(self, given: Mapping[str, Any]) -> "Claims":
        """Return the claims for a model that gets crops, which is a classifier or else `raw`."""
        is_classifier = "labels" in given or self.settings.get("detector_format") == "classify"
        format = given.get("detector_format", "classify" if is_classifier else "raw")
        names = self.names if format == "classify" else {}
        settings = {**self.settings, "detector_format": format}
        return replace(self, settings=settings, names=names, note="")

    def warn_of_labels(self, who: str, labels: Names, count: int | None = None) -> None:
        """Warn if a user's `labels` do not end with the model's last class, as they may be shifted.

        `count` is the number of its classes, for a model that has no names of its own.
        """
        count = max(self.names) + 1 if self.names else count
        if count and labels and max(labels) + 1 != count:
            log.warning(
                "%s has %d classes, but the labels are for %d: check that they are this model's, "
                "and whether class 0 is the background",
                who,
                count,
                max(labels) + 1,
            )

    def require_usable(self, who: str, chosen: Mapping[str, Any], role: Role = DETECTOR) -> None:
        """Raise ValueError if the completed settings `chosen` cannot work with the model `who`."""
        if self.unreadable and "detector_format" not in chosen:
            raise ValueError(
                f"{who} {self.unreadable}: give --detector-format raw to get its own outputs"
            )
        given, own = chosen.get("detector_format"), self.settings.get("detector_format")
        is_told = own and given and role is DETECTOR
        if is_told and DetectSettings.parse_one("detector_format", given) not in (own, "raw"):
            log.warning("%s is read as %s, though %s says %s", who, given, self.source, own)
        for side in "width", "height", "stride":
            size = str(chosen.get(side))
            if size.isdecimal() and int(size) % self.stride:
                raise ValueError(
                    f"{who} needs a {role.setting(side)} that is a multiple of {self.stride}, and "
                    f"not {size}"
                )
