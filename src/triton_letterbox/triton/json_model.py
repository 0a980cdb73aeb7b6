"""The model that answers a detect model's callers in JSON. Imports only inside a Triton server.

Triton's /generate flattens every tensor, and drops the brackets around a lone value. So the answer
is one text, whose form does not depend on how many objects were found.
"""

import difflib
import json
import logging
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

from triton_letterbox import formats
from triton_letterbox.core import result_json, result_tensors
from triton_letterbox.core.errors import SERVER_FAULTS, ImageError, SetupError
from triton_letterbox.core.selection import PER_REQUEST
from triton_letterbox.modelspec import config, json_model
from triton_letterbox.modelspec.templates import USUAL_INPUT
from triton_letterbox.triton import regions, workarounds
from triton_letterbox.triton.logs import log_to_triton
from triton_letterbox.triton.responses import error_response
from triton_letterbox.triton.watchdog import EXIT_S, Watchdog

log = logging.getLogger(__name__)

# Triton has 32 threads for an instance's calls, and needs some of them to send its responses.
_AT_ONCE = 24
_MOST_WAITING = 256
_TRITONS_OWN = ("id",)  # /generate also makes a parameter of this key
_ABOUT_THE_IMAGE = re.compile(r"(?:^|: )image 0: ((\w+): .*)", re.DOTALL)
_ABOUT_A_PARAMETER = re.compile(rf"\b(?:{'|'.join(PER_REQUEST)}) (?:must|has|cannot) .*", re.DOTALL)


class _Refusal(Exception):
    """Its arguments are the message, and the name of one of TritonError's codes."""


class JsonModel:
    """Passes each image on to a detect model, and returns what that found as JSON.

    `execute` does not wait for the answers. So the requests meet again in the other model's dynamic
    batch, and a slow image holds up nobody else.
    """

    def initialize(self, args: dict[str, str]) -> None:
        log_to_triton(f"{args['model_name']}/{args['model_instance_name']}")
        regions.unlink_own_region()
        parameters = json.loads(args["model_config"]).get("parameters", {})
        texts = {name: value["string_value"] for name, value in parameters.items()}
        try:
            workarounds.check_numpy(pb_utils.Tensor)
            if "model" not in texts:
                raise SetupError("the parameter 'model' must name a detect model")
        except SetupError as error:
            raise pb_utils.TritonModelException(str(error)) from None
        self._model = texts["model"]
        self._places = threading.Semaphore(_AT_ONCE + _MOST_WAITING)
        self._pool = ThreadPoolExecutor(_AT_ONCE, "letterbox-json")
        self._watchdog = Watchdog()

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            sender = request.get_response_sender()
            if not self._places.acquire(blocking=False):
                _send(sender, error_response("Exceeds maximum queue size", "UNAVAILABLE"))
                continue
            image = pb_utils.get_input_tensor_by_name(request, json_model.INPUT).as_numpy().item()
            asked = image, request.parameters(), request.requested_output_names()
            self._pool.submit(self._serve, sender, *asked)

    def _serve(self, sender: Any, image: bytes, parameters: str, outputs: set[str]) -> None:
        try:
            passed_on, file = _passed_on(parameters), memoryview(image)
            # The other model would decode base64 too, but its time is dearer.
            is_text = not formats.sniff(file)
            result = self._result((is_text and formats.unwrap(file)) or file, passed_on)
            text = json.dumps(result, ensure_ascii=False).encode()
            if outputs == {json_model.TEXT_OUTPUT} or (is_text and len(outputs) > 1):
                tensor = pb_utils.Tensor(json_model.TEXT_OUTPUT, np.array([text], object))
            else:  # Triton puts these bytes behind its own JSON, where a text would have a length
                line = np.frombuffer(b"\n" + text + b"\n", np.uint8)
                tensor = pb_utils.Tensor(json_model.BYTES_OUTPUT, line)
            response = pb_utils.InferenceResponse([tensor])
        except _Refusal as refusal:
            response = error_response(*refusal.args)
        except pb_utils.TritonModelException as error:  # such as no room in /dev/shm
            response = error_response(*_refusal(str(error)).args)
        except (ValueError, ImageError) as error:
            response = error_response(str(error), "INVALID_ARG")
        except Exception:
            log.exception("a request failed")
            response = error_response("internal error: see the server's log", "INTERNAL")
        self._places.release()
        _send(sender, response)

    def _result(self, file: memoryview, parameters: dict[str, str]) -> dict[str, Any]:
        """Call the detect model, and return its answer as plain values. Raises _Refusal."""
        image = pb_utils.Tensor(USUAL_INPUT, np.frombuffer(file, np.uint8)[None])
        response = pb_utils.InferenceRequest(
            model_name=self._model,
            inputs=[image],
            requested_output_names=[],
            parameters=parameters | {"on_error": "fail"},
        ).exec()
        if response.has_error():
            raise _refusal(response.error().message())
        arrays = {tensor.name(): tensor.as_numpy()[0] for tensor in response.output_tensors()}
        if _are_detections(arrays):
            return {"detections": result_json.as_objects(result_tensors.found_in(arrays))}
        values = {name: result_json.plain(array) for name, array in arrays.items()}
        outputs = {name: values[name] for name in values if name not in config.FACTS}
        mapping = values.keys() & {"shift", "scale", "source_size"}
        return {"outputs": outputs} | {name: values[name] for name in sorted(mapping)}

    def finalize(self) -> None:
        signal.alarm(EXIT_S)
        self._pool.shutdown()
        self._watchdog.stop()


def _are_detections(arrays: dict[str, Any]) -> bool:
    """Return whether an answer is not of the format raw, which may change at any reload.

    A network's own outputs may have the names of ours, but come with `shift`, and hold no text.
    """
    has_names = "labels" in arrays and arrays["labels"].dtype.hasobject
    return {"scores", "classes", "count"} <= arrays.keys() and (has_names or "shift" not in arrays)


def _passed_on(parameters: str) -> dict[str, str]:
    """Return a request's parameters as text, since a call from a model can carry no float.

    Raises ValueError for a key that is mistyped. Forwarded headers look different, and are ignored.
    """
    given = json.loads(parameters or "{}")
    for name in sorted(given.keys() - {*PER_REQUEST, *_TRITONS_OWN}):
        is_like_ours = name.isidentifier() and name.islower()
        if is_like_ours or difflib.get_close_matches(name.lower(), PER_REQUEST, cutoff=0.8):
            keys = ", ".join((json_model.INPUT, *PER_REQUEST))
            raise ValueError(f"unknown key {name!r}; the keys are {keys}")
    return {name: str(given[name]) for name in PER_REQUEST if name in given}


def _refusal(message: str) -> _Refusal:
    """Return the detect model's error with its code, which a call from a model loses."""
    if about := _ABOUT_THE_IMAGE.search(message):
        return _Refusal(about[1], "UNAVAILABLE" if about[2] in SERVER_FAULTS else "INVALID_ARG")
    if about := _ABOUT_A_PARAMETER.search(message):
        return _Refusal(about[0], "INVALID_ARG")
    may_pass = workarounds.is_transient(message) or "out_of_memory" in message
    return _Refusal(message, "UNAVAILABLE" if may_pass else "INTERNAL")


def _send(sender: Any, response: Any) -> None:
    try:
        sender.send(response, flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
    except Exception:
        log.exception("a response could not be sent")
