"""Reading a model's config.pbtxt, and writing pieces of one."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from google.protobuf import text_encoding, text_format
from tritonclient.grpc import model_config_pb2

from triton_letterbox.core.errors import SetupError
from triton_letterbox.modelspec.config import Tensors


def read(model: Path) -> Any:
    """Parse the config.pbtxt in the folder `model` into a ModelConfig message.

    Raises SetupError if the file cannot be read or parsed.
    """
    path = model / "config.pbtxt"
    try:
        # The server may be newer than this schema, and it reports the real mistakes itself.
        return text_format.Parse(
            path.read_bytes(), model_config_pb2.ModelConfig(), allow_unknown_field=True
        )
    except (OSError, UnicodeError, text_format.ParseError) as error:
        raise SetupError(f"cannot read {str(path)!r}: {error}") from error


def parameters(model: Any) -> dict[str, str]:
    """Return the parameters of a ModelConfig message as text, by name."""
    return {name: value.string_value for name, value in model.parameters.items()}


def tensors(declared: Iterable[Any]) -> Tensors:
    """Return the data type and dims of a ModelConfig message's inputs or outputs, by name."""
    type_name = model_config_pb2.DataType.Name
    return {each.name: (type_name(each.data_type), list(each.dims)) for each in declared}


def quoted(text: str) -> str:
    """Return `text` as a string literal of protobuf's text format."""
    return f'"{text_encoding.CEscape(text.encode(), as_utf8=False)}"'


def tensor_lines(declared: Tensors) -> str:
    """Return the entries of an `input` or `output` list in config.pbtxt, one to a line."""
    return ",\n".join(
        f"  {{ name: {quoted(name)} data_type: {kind} dims: [ {', '.join(map(str, dims))} ] }}"
        for name, (kind, dims) in declared.items()
    )
