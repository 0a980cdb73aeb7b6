"""Reading a model's config.pbtxt, and writing pieces of one."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from google.protobuf import text_encoding, text_format
from tritonclient.grpc import model_config_pb2

from triton_letterbox.core.errors import SetupError
from triton_letterbox.modelspec import text_layout
from triton_letterbox.modelspec.text_layout import Field, Message
from triton_letterbox.networks.interface import Tensors


class ConfigFile(NamedTuple):
    """A model's configuration file.

    Attributes:
        data: its bytes.
        layout: where its fields are in those.
        model: the ModelConfig message, without the `unknown` fields.
        unknown: the fields that tritonclient's schema lacks. Each is a mistake, or else it belongs
            to a newer Triton, so only the server can judge it.
    """

    path: Path
    data: bytes
    layout: Message
    model: Any
    unknown: list[Field]

    def describe(self, unknown: Field) -> str:
        """Return a sentence that names an unknown field and its place."""
        where = text_layout.position(self.data, unknown.start)
        return f"{str(self.path)!r} has the unknown field {unknown.name!r} at {where}"

    def key_of(self, entry: Message) -> str:
        """Return the key of an entry of `parameters`."""
        keys = (self.data[each.start : each.end] for each in entry.fields if each.name == "key")
        parsed = model_config_pb2.ModelConfig.ParametersEntry()
        return str(text_format.Merge(_text(b" ".join(keys)), parsed).key)


def _text(data: bytes) -> str:
    return data.decode(errors="replace")  # Triton takes any bytes in a comment


def _unknown_fields(layout: Message, descriptor: Any) -> Iterator[Field]:
    for each in layout.fields:
        known = descriptor.fields_by_name.get(each.name)
        if known is None:
            yield each
        elif known.message_type:
            for inner in each.messages:
                yield from _unknown_fields(inner, known.message_type)


def path_of(model: Path, config_name: str = "") -> Path:
    """Return the file that Triton reads for the folder `model`, under this --model-config-name."""
    named = Path(f"{model}/configs/{config_name}.pbtxt")
    return named if config_name and named.exists() else model / "config.pbtxt"


def load(model: Path, config_name: str = "") -> ConfigFile:
    """Read the configuration of the model in the folder `model`.

    Raises SetupError if the file cannot be read or parsed.
    """
    path, message = path_of(model, config_name), model_config_pb2.ModelConfig()
    try:
        data = path.read_bytes()
        layout, known = text_layout.parse(data), text_layout.Editor(data)
        unknown = list(_unknown_fields(layout, message.DESCRIPTOR))
        for each in unknown:  # protobuf's allow_unknown_field cannot skip `name [ { } ]`
            known.remove(each.start, each.end)
        text_format.Parse(_text(known.result()), message)
    except (OSError, ValueError, text_format.ParseError) as error:
        raise SetupError(f"cannot read {str(path)!r}: {error}") from error
    return ConfigFile(path, data, layout, message, unknown)


def read(model: Path, config_name: str = "") -> Any:
    """Return the ModelConfig message of the model in the folder `model`. Raises SetupError."""
    return load(model, config_name).model


def parameters(model: Any) -> dict[str, str]:
    """Return the parameters of a ModelConfig message as text, by name."""
    return {name: value.string_value for name, value in model.parameters.items()}


def type_name(data_type: int) -> str:
    """Return the name of a data type's number, such as TYPE_FP32."""
    is_known = data_type in model_config_pb2.DataType.values()
    return str(model_config_pb2.DataType.Name(data_type) if is_known else data_type)


def tensors(declared: Iterable[Any]) -> Tensors:
    """Return the data type and dims of a ModelConfig message's inputs or outputs, by name."""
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
