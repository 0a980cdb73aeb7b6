"""Reading a model's config.pbtxt, and writing pieces of one."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from google.protobuf import text_encoding, text_format
from tritonclient.grpc import model_config_pb2

from triton_letterbox.core.errors import SetupError
from triton_letterbox.modelspec.config import Tensors


def read(model: Path) -> Any:
    path = model / "config.pbtxt"
    try:
        # The server may be newer than this schema, and it reports the real mistakes itself.
        return text_format.Parse(
            path.read_bytes(), model_config_pb2.ModelConfig(), allow_unknown_field=True
        )
    except (OSError, UnicodeError, text_format.ParseError) as error:
        raise SetupError(f"cannot read {str(path)!r}: {error}") from error


def parameters(model: Any) -> dict[str, str]:
    return {name: value.string_value for name, value in model.parameters.items()}


def tensors(declared: Iterable[Any]) -> Tensors:
    type_name = model_config_pb2.DataType.Name
    return {each.name: (type_name(each.data_type), list(each.dims)) for each in declared}


def quoted(text: str) -> str:
    return f'"{text_encoding.CEscape(text.encode(), as_utf8=False)}"'


def tensor_lines(declared: Tensors) -> str:
    return ",\n".join(
        f"  {{ name: {quoted(name)} data_type: {kind} dims: [ {', '.join(map(str, dims))} ] }}"
        for name, (kind, dims) in declared.items()
    )
