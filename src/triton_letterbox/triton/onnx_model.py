"""Finding and checking the ONNX file that a `detect` model keeps in its version folder."""

import os
from collections.abc import Collection
from dataclasses import fields
from pathlib import Path

from triton_letterbox.core.presets import Preset
from triton_letterbox.core.settings import DetectSettings
from triton_letterbox.networks.inference import Described, describe


def own_network(settings: DetectSettings, given: Collection[str], folder: Path) -> Described | None:
    """Describe the ONNX file that `detector` names in `folder`, or return None if it names a model.

    `given` are the parameters that config.pbtxt has. Clients read the settings from there, so it
    raises ValueError if the file implies others.
    """
    path = folder / settings.detector
    if not path.is_file():
        if "/" in settings.detector:
            raise ValueError(f"the detector {str(path)!r} is not there")
        if (folder / os.fsdecode(settings.detector.encode())).is_file():
            raise ValueError(
                f"Triton's Python cannot open {settings.detector!r}: rename it in ASCII"
            )
        return None
    names = [each.name for each in fields(settings) if each.name not in ("detector", "labels")]
    if "preprocessor" in given:
        given = {*given, *Preset._fields, "preset", "width", "height"} - {"preprocessor"}
    chosen = {name: getattr(settings, name) for name in names if name in given}
    chosen["labels"] = settings.labels and folder / settings.labels
    described = describe(path, chosen, warns=False)
    implied = described.settings
    if others := [name for name in names if getattr(implied, name) != getattr(settings, name)]:
        raise ValueError(
            f"{settings.detector!r} needs parameters that config.pbtxt lacks, and that `init "
            f"--detector` writes: {', '.join(f'{name}={implied.text(name)}' for name in others)}"
        )
    return described


def require_outputs(described: Described, names: Collection[str]) -> None:
    """Raise ValueError unless the network has these outputs, which `raw` would fill with zeros."""
    own = described.file.outputs
    if unknown := sorted(name for name in names if name not in own):
        raise ValueError(
            f"the format raw returns the outputs of {described.spec.name!r}, which are "
            f"{', '.join(own)}: declare those in place of {', '.join(unknown)}"
        )
