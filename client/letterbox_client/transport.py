"""Single calls to a server, over gRPC or HTTP.

`Grpc` and `Http` have the same methods, and both are safe to use from several threads.
"""

import http.client
import json
import queue
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import grpc
import tritonclient.grpc
import tritonclient.http
import urllib3
from numpy.typing import NDArray
from tritonclient.utils import InferenceServerException, triton_to_np_dtype

from letterbox_client.errors import (
    Missing,
    NotReady,
    Overloaded,
    Oversized,
    QueueFull,
    ServerError,
    TimedOut,
    Unavailable,
)
from letterbox_client.options import Options, Url
from triton_letterbox.core.selection import MARK_AND_SELECT, PER_REQUEST

_QUICK_CALL_S = 20  # to connect, and for every call but an inference
_CHANNEL = [
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    # gRPC's own waits between connections would grow to two minutes, and outlast our retries.
    ("grpc.initial_reconnect_backoff_ms", 200),
    ("grpc.max_reconnect_backoff_ms", 2000),
]
_UNREACHED = re.compile(r"failed to connect to all addresses; last error: \w+: (?:ipv\d:\S+ )?")
_OVERSIZED = re.compile(r"--http-max-input-size|message larger than max|http2 .*status: 413")
_QUEUE_FULL = re.compile("Exceeds maximum queue size|Request timeout expired|HTTP status 429")
_NO_ROOM = re.compile("Failed to increase the shared memory pool|/dev/shm has no room")
# What a server says while it starts or stops, or between the unload and the load of a model.
_NOT_READY = re.compile("Server not ready|Server exiting|has no available versions|not at ready")
_MISSING = re.compile(r"Request for unknown model|Unable to find .*shared memory region")
_WRONG_PORT = " (is this the port for {}, or one with TLS?)"
_TOO_LATE = str(grpc.StatusCode.DEADLINE_EXCEEDED)
_LENGTH = "Inference-Header-Content-Length"


class Request(NamedTuple):
    """One inference request, in a form that either transport can send."""

    model: str
    input_name: str
    rows: NDArray[Any]  # uint8, or objects for TYPE_STRING
    outputs: Mapping[str, tuple[str, int] | None]  # by name: its shared region's name and size
    parameters: Mapping[str, str]

    def arguments(self, api: Any) -> dict[str, Any]:
        """Return the keyword arguments of `infer` for `api`, tritonclient's grpc or http module."""
        datatype = "BYTES" if self.rows.dtype.hasobject else "UINT8"
        tensor = api.InferInput(self.input_name, list(self.rows.shape), datatype)
        tensor.set_data_from_numpy(self.rows)
        requested = [api.InferRequestedOutput(name) for name in self.outputs]
        for output, region in zip(requested, self.outputs.values(), strict=True):
            if region:
                output.set_shared_memory(*region)
        return {"inputs": [tensor], "outputs": requested, "parameters": dict(self.parameters)}


def _refusal(url: Url, reason: str, is_unavailable: bool) -> ServerError:
    if _OVERSIZED.search(reason):
        return Oversized(reason)
    if _QUEUE_FULL.search(reason):
        return QueueFull(f"{url}: {reason}")
    if f"not {MARK_AND_SELECT!r}" in reason:
        return ServerError(
            f"{url}: the server's triton-letterbox is too old for {', '.join(PER_REQUEST)} in a "
            "request: upgrade it, or change the model's settings"
        )
    if _NO_ROOM.search(reason):
        return Overloaded(f"{url}: {reason}")
    if _NOT_READY.search(reason):
        return NotReady(f"{url}: {reason}")
    if _MISSING.search(reason):
        return Missing(f"{url}: {reason}")
    return (Unavailable if is_unavailable else ServerError)(f"{url}: {reason}")


def describe_http_error(error: urllib3.exceptions.HTTPError) -> str:
    """Return a short reason for a urllib3 error, with a hint if the port may be wrong."""
    cause = error.__cause__ or error.args[-1]
    if type(cause) is http.client.BadStatusLine:
        return "the answer is not HTTP" + _WRONG_PORT.format("grpc://")
    return getattr(cause, "strerror", None) or str(cause)


def _limit_s(options: Options, is_inference: bool) -> float | None:
    return options.timeout_s if is_inference else min(options.timeout_s or 1e9, _QUICK_CALL_S)


class Grpc:
    """The gRPC transport, through tritonclient. A failed call raises ServerError."""

    def __init__(self, url: Url, options: Options) -> None:
        self._url, self._options, credentials = url, options, None
        if options.tls_context(url):
            files = options.ca_cert, options.client_key or options.client_cert, options.client_cert
            pems = (file and Path(file).read_bytes() for file in files)
            credentials = grpc.ssl_channel_credentials(*pems)
        self._headers = {name.lower(): value for name, value in options.headers.items()} or None
        self._client = tritonclient.grpc.InferenceServerClient(
            url.address, creds=credentials, channel_args=_CHANNEL
        )

    def _call(self, name: str, *arguments: Any, **named: Any) -> Any:
        limit, method = _limit_s(self._options, name == "infer"), getattr(self._client, name)
        if name == "infer" and limit:
            method = self._infer_in_time
        try:
            return method(*arguments, **named, headers=self._headers, client_timeout=limit)
        except InferenceServerException as error:
            reason = _UNREACHED.sub("cannot reach the server: ", error.message())
            if error.status() == _TOO_LATE and limit:
                raise TimedOut(f"{self._url}: no answer in {limit:g} s") from None
            if re.search(r"cannot reach.*(Socket closed|http1.x|reset by peer)", reason):
                reason += _WRONG_PORT.format("http://")
            is_unavailable = error.status() == str(grpc.StatusCode.UNAVAILABLE)
            raise _refusal(self._url, reason, is_unavailable) from None

    def _infer_in_time(self, model: str, client_timeout: float, **named: Any) -> Any:
        """Run an inference under a time limit that also covers sending.

        gRPC's own deadline does not end a call while a server is not taking its bytes.
        """
        answers: queue.SimpleQueue[tuple[Any, Any]] = queue.SimpleQueue()
        self._client.async_infer(
            model,
            callback=lambda result, error: answers.put((result, error)),
            client_timeout=client_timeout,
            **named,
        )
        try:
            result, error = answers.get(timeout=client_timeout + 1)
        except queue.Empty:
            result, error = None, InferenceServerException("", _TOO_LATE)
        if error:
            raise error
        return result

    def config(self, model: str) -> Any:
        """Return a model's configuration in its JSON form."""
        return self._call("get_model_config", model, as_json=True)["config"]

    def infer(self, request: Request) -> Any:
        """Send the request, and return tritonclient's result."""
        return self._call("infer", request.model, **request.arguments(tritonclient.grpc))

    @staticmethod
    def layout(result: Any, output: str) -> tuple[list[int], Any]:
        """Return the shape and NumPy dtype of one output of a result."""
        tensor = result.get_output(output)
        return list(tensor.shape), triton_to_np_dtype(tensor.datatype)

    def register(self, kind: str, name: str, facts: Mapping[str, Any]) -> None:
        """Register a shared memory region of `kind` system or cuda, which `facts` describes."""
        self._call(f"register_{kind}_shared_memory", name, **facts)

    def unregister(self, kind: str, name: str) -> None:
        self._call(f"unregister_{kind}_shared_memory", name)

    def close(self) -> None:
        self._client.close()


class Http:
    """The HTTP transport. A failed call raises ServerError.

    It sends tritonclient's wire format over urllib3, since tritonclient's own connections belong to
    one thread.
    """

    def __init__(self, url: Url, options: Options) -> None:
        self._url, self._options, context = url, options, options.tls_context(url)
        self._pool = urllib3.connection_from_url(
            str(url),
            maxsize=options.in_flight + 1,  # one more, to fetch a configuration meanwhile
            block=True,
            retries=False,
            **({"ssl_context": context} if context else {}),
        )

    def _call(self, path: str, body: bytes | None = None, json_bytes: int | None = None) -> Any:
        is_inference = json_bytes is not None
        limit = _limit_s(self._options, is_inference)
        # urllib3 also sends the body under the time limit for connecting.
        timeout = urllib3.Timeout(connect=limit or _QUICK_CALL_S, read=limit)
        headers = {**self._options.headers, **({_LENGTH: str(json_bytes)} if is_inference else {})}
        method, errors = "GET" if body is None else "POST", urllib3.exceptions
        try:
            response = self._pool.urlopen(
                method, f"/v2/{path}", body, headers, redirect=False, timeout=timeout
            )
        except errors.HTTPError as error:
            cause = error.__cause__ or error.args[-1]
            was_sending = isinstance(error, errors.ProtocolError) and isinstance(
                cause, TimeoutError
            )
            if was_sending or isinstance(error, errors.ReadTimeoutError):
                raise TimedOut(f"{self._url}: no answer in {limit or _QUICK_CALL_S:g} s") from None
            reason = describe_http_error(error)
            kind = ServerError if "CERTIFICATE" in reason else Unavailable
            raise kind(f"{self._url}: cannot reach the server: {reason}") from None
        if response.status == 200:
            return response
        try:
            reason = str(json.loads(response.data)["error"])
        except (ValueError, KeyError, TypeError):
            reason = f"HTTP status {response.status}"
        if response.status == 413:
            raise Oversized(reason)
        raise _refusal(self._url, reason, response.status in (429, 502, 503, 504))

    def config(self, model: str) -> Any:
        """Return a model's configuration in its JSON form, or None if the answer is not JSON."""
        try:
            return self._call(f"models/{quote(model, safe='')}/config").json()
        except ValueError:
            return None

    def infer(self, request: Request) -> Any:
        """Send the request, and return tritonclient's result."""
        codec = tritonclient.http.InferenceServerClient
        body, json_bytes = codec.generate_request_body(**request.arguments(tritonclient.http))
        path = f"models/{quote(request.model, safe='')}/infer"
        response = self._call(path, body, json_bytes or len(body))
        try:
            length = int(response.headers[_LENGTH])
            return codec.parse_response_body(response.data, header_length=length)
        except (KeyError, ValueError):
            raise ServerError(f"{self._url}: the answer is not Triton's") from None

    @staticmethod
    def layout(result: Any, output: str) -> tuple[list[int], Any]:
        """Return the shape and NumPy dtype of one output of a result."""
        tensor = result.get_output(output)
        return tensor["shape"], triton_to_np_dtype(tensor["datatype"])

    def register(self, kind: str, name: str, facts: Mapping[str, Any]) -> None:
        """Register a shared memory region of `kind` system or cuda, which `facts` describes."""
        if kind == "cuda":
            facts = {**facts, "raw_handle": {"b64": facts["raw_handle"]}}
        self._call(f"{kind}sharedmemory/region/{name}/register", json.dumps(facts).encode())

    def unregister(self, kind: str, name: str) -> None:
        self._call(f"{kind}sharedmemory/region/{name}/unregister", b"")

    def close(self) -> None:
        self._pool.close()


Transport = Grpc | Http


def connect(url: Url, options: Options) -> Transport:
    """Return the transport for the URL's scheme. Nothing is sent yet."""
    return Grpc(url, options) if url.is_grpc else Http(url, options)
