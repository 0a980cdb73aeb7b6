"""The models of one server, and their replies to one file at a time."""

import json
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields
from typing import Any, NamedTuple

from numpy.typing import NDArray

from letterbox_client.transport import ServerError, connect
from triton_letterbox.errors import STATUS, ImageError
from triton_letterbox.settings import Settings, kind_for

_IN_FLIGHT = 16
_CODES = {number: code for code, number in STATUS.items()}


class Model(NamedTuple):
    name: str
    input: dict[str, Any]
    outputs: dict[str, dict[str, Any]]
    parameters: dict[str, str]

    def settings(self) -> Settings:
        """Without those that only a newer server knows."""
        kind = kind_for(self.parameters)
        known = self.parameters.keys() & {setting.name for setting in fields(kind)}
        try:
            return kind.parse({name: self.parameters[name] for name in known})
        except ValueError as error:
            raise ServerError(f"the model {self.name!r} needs a newer client: {error}") from None

    def require(self, outputs: Sequence[str]) -> None:
        if missing := [name for name in (*outputs, "status") if name not in self.outputs]:
            raise ServerError(f"the model {self.name!r} lacks the outputs {', '.join(missing)}")


class Reply(NamedTuple):
    """The outputs for one file, without the batch dimension."""

    arrays: dict[str, NDArray[Any]]
    error: ImageError | None


class Connection:
    """Safe to call from several threads. Nothing is sent until the first call."""

    def __init__(self, url: str) -> None:
        self._transport = connect(url, _IN_FLIGHT)
        self._pool = ThreadPoolExecutor(_IN_FLIGHT, thread_name_prefix="letterbox-client")
        self._models: dict[str, Model] = {}

    def model(self, name: str) -> Model:
        if name not in self._models:
            config = self._transport.config(name)
            self._models[name] = Model(
                name,
                config["input"][0],
                {output["name"]: output for output in config.get("output", [])},
                {k: v.get("string_value", "") for k, v in config.get("parameters", {}).items()},
            )
        return self._models[name]

    def ask(
        self, model: Model, files: Sequence[memoryview], outputs: Sequence[str]
    ) -> Iterator[Reply]:
        """Each file is a request of its own. All are queued at once, and reply in order."""
        model.require(outputs)
        wanted = [*outputs, "status", *({"info"} & model.outputs.keys())]

        def ask_one(file: memoryview) -> Reply:
            result = self._transport.infer(model.name, model.input, file, wanted)
            return Reply({name: result.as_numpy(name)[0] for name in outputs}, _error(result))

        return self._pool.map(ask_one, files)

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        self._transport.close()


def _error(result: Any) -> ImageError | None:
    status = int(result.as_numpy("status")[0, 0])
    if status == 0:
        return None
    info = result.as_numpy("info")
    if info is None:
        return ImageError(_CODES[status], "the model does not declare the output 'info'")
    facts = json.loads(info[0, 0])
    return ImageError(facts["code"], facts["message"])
