"""The files of the model that stands beside a detect model, and answers its callers in JSON."""

from pathlib import Path

from triton_letterbox.modelspec.pbtxt import quoted

SUFFIX = "_json"
INPUT, TEXT_OUTPUT, BYTES_OUTPUT = "image", "result", "result_bytes"
IMPORT = "from triton_letterbox.triton.json_model import JsonModel"

_MODEL_PY = f'''\
"""Answers callers in JSON. The model that does the work is named in ../config.pbtxt."""

{IMPORT}


class TritonPythonModel(JsonModel):
    pass
'''
_CONFIG = """\
backend: "python"

# Each request is passed on at once, and joins the dynamic batch of the model that is named below.
max_batch_size: 0

# One image, as base64 or as the file itself.
input [
  {{ name: "{input}" data_type: TYPE_STRING dims: [ 1 ] }}
]

# Both hold the same JSON. Base64 is answered with the first, and a file with the second.
output [
  {{ name: "{text}" data_type: TYPE_STRING dims: [ 1 ] }},
  {{ name: "{bytes}" data_type: TYPE_UINT8 dims: [ -1 ] }}
]

instance_group [ {{ count: 1 kind: KIND_CPU }} ]

parameters {{ key: "model" value {{ string_value: {model} }} }}
"""


def files_beside(detect: Path) -> dict[Path, str]:
    """Return the text of each file of the JSON model for the model in the folder `detect`."""
    folder = detect.with_name(detect.name + SUFFIX)
    text = _CONFIG.format(
        input=INPUT, text=TEXT_OUTPUT, bytes=BYTES_OUTPUT, model=quoted(detect.name)
    )
    return {folder / "config.pbtxt": text, folder / "1" / "model.py": _MODEL_PY}
