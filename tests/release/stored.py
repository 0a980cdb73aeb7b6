"""The model repositories that the first release wrote, and copies of them to serve."""

import shutil
from pathlib import Path

from tests.support.served.detectors import add_detector

V1 = Path(__file__).with_name("v1")
REPOSITORIES = ("plain", "dali", "detector", "ensemble")


def copy_repository(name, models):
    """Copy one unchanged, and put the rectangle finder beside the models that call it."""
    shutil.copytree(V1 / name, models)
    if name in ("detector", "ensemble"):
        add_detector(models)
    return models


def copy_model(model, folder, edits=(), outputs=(), **settings):
    """Copy one model, and edit its config.pbtxt as a user might.

    It gets one instance and the decoder `cpu`, so that it behaves alike on every machine.
    """
    config = shutil.copytree(V1 / model, folder) / "config.pbtxt"
    text = config.read_text()
    for old, new in [("count: 2 kind: KIND_AUTO", "count: 1 kind: KIND_CPU"), *edits]:
        assert old in text
        text = text.replace(old, new)
    for name, data_type, dims in outputs:
        text += f'output {{ name: "{name}" data_type: TYPE_{data_type} dims: {dims} }}\n'
    for name, value in {"decoders": "cpu", **settings}.items():
        text += f'parameters {{ key: "{name}" value {{ string_value: "{value}" }} }}\n'
    config.write_text(text)
