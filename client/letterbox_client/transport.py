"""One request to a model, over gRPC or HTTP. Both are safe to use from several threads."""

import json
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import quote, urlsplit

import numpy as np
import tritonclient.grpc
import tritonclient.http
import urllib3
from numpy.typing import NDArray
from tritonclient.utils import InferenceServerException

_PARAMETERS = {"on_error": "mark"}


class ServerError(RuntimeError):
    """The server cannot be reached, or it refused a request for another reason than a bad image."""


def _message(
    api: Any, declared: Mapping[str, Any], file: memoryview, outputs: Sequence[str]
) -> Any:
    """The keyword arguments that send one file as the model's declared input."""
    array: NDArray[Any]
    if declared["data_type"] == "TYPE_STRING":
        array, datatype = np.array([[file.tobytes()]], object), "BYTES"
    else:
        array, datatype = np.frombuffer(file, np.uint8)[None], "UINT8"
    tensor = api.InferInput(declared["name"], list(array.shape), datatype)
    tensor.set_data_from_numpy(array)
    requested = [api.InferRequestedOutput(name) for name in outputs]
    return {"inputs": [tensor], "outputs": requested, "parameters": _PARAMETERS}


class Grpc:
    def __init__(self, address: str) -> None:
        self._url = f"grpc://{address}"
        self._client = tritonclient.grpc.InferenceServerClient(address)

    def _call(self, method: Any, model: str, **arguments: Any) -> Any:
        try:
            return method(model, **arguments)
        except InferenceServerException as error:
            raise ServerError(f"{self._url}: {error.message()}") from None

    def config(self, model: str) -> Any:
        return self._call(self._client.get_model_config, model, as_json=True)["config"]

    def infer(
        self, model: str, declared: Mapping[str, Any], file: memoryview, outputs: Sequence[str]
    ) -> Any:
        return self._call(
            self._client.infer, model, **_message(tritonclient.grpc, declared, file, outputs)
        )

    def close(self) -> None:
        self._client.close()


class Http:
    """tritonclient's wire format over urllib3, since its own connections belong to one thread."""

    def __init__(self, address: str, connections: int) -> None:
        self._url = f"http://{address}"
        timeout = urllib3.Timeout(connect=20, read=None)
        self._pool = urllib3.connection_from_url(
            self._url, maxsize=connections, block=True, timeout=timeout
        )

    def _call(self, method: str, model: str, action: str, **arguments: Any) -> Any:
        url = f"/v2/models/{quote(model, safe='')}/{action}"
        # Once more on a fresh connection, in case the server had closed an idle one.
        retries = urllib3.Retry(total=1, allowed_methods=None)
        try:
            response = self._pool.request(method, url, retries=retries, **arguments)
        except urllib3.exceptions.MaxRetryError as error:
            cause = error.reason and (error.reason.__cause__ or error.reason)
            raise ServerError(f"{self._url}: {cause}") from None
        except urllib3.exceptions.HTTPError as error:
            raise ServerError(f"{self._url}: {error}") from None
        if response.status != 200:
            try:
                reason = json.loads(response.data)["error"]
            except (ValueError, KeyError, TypeError):
                reason = f"HTTP status {response.status}"
            raise ServerError(f"{self._url}: {reason}")
        return response

    def config(self, model: str) -> Any:
        try:
            return self._call("GET", model, "config").json()
        except ValueError:
            raise ServerError(f"{self._url}: the answer is not Triton's") from None

    def infer(
        self, model: str, declared: Mapping[str, Any], file: memoryview, outputs: Sequence[str]
    ) -> Any:
        codec = tritonclient.http.InferenceServerClient
        body, json_bytes = codec.generate_request_body(
            **_message(tritonclient.http, declared, file, outputs)
        )
        length = "Inference-Header-Content-Length"
        response = self._call(
            "POST", model, "infer", body=body, headers={length: str(json_bytes or len(body))}
        )
        return codec.parse_response_body(response.data, header_length=int(response.headers[length]))

    def close(self) -> None:
        self._pool.close()


def connect(url: str, connections: int) -> Grpc | Http:
    parts = urlsplit(url)
    if parts.scheme not in ("grpc", "http") or not parts.hostname or parts.path.strip("/"):
        raise ValueError(f"the URL must be grpc://HOST:PORT or http://HOST:PORT, not {url!r}")
    default_port = 8001 if parts.scheme == "grpc" else 8000
    address = parts.netloc if parts.port else f"{parts.netloc}:{default_port}"
    return Grpc(address) if parts.scheme == "grpc" else Http(address, connections)
