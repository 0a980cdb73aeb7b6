"""The responses of one call of `execute`, of which some may leave before the others."""

import logging
from collections.abc import Iterable, Sequence
from typing import Any

import triton_python_backend_utils as pb_utils

from triton_letterbox.triton import regions
from triton_letterbox.triton.responses import error_response

log = logging.getLogger(__name__)

_NO_ROOM = f"out_of_memory: {regions.FOLDER} has no room for the response, and must be made larger"


def _store(response: Any) -> bool:
    """Copy a response's host tensors to this instance's region. Returns False if it is full.

    A response that finds no room while it is being sent cannot be replaced by an error. But a
    tensor stays where it was first copied to, and a call to a model that does not exist does that
    copying and no more.
    """
    if not (tensors := [tensor for tensor in response.output_tensors() if tensor.is_cpu()]):
        return True
    call = pb_utils.InferenceRequest(model_name="/", inputs=tensors, requested_output_names=[])
    try:
        reason = call.exec().error().message()
    except pb_utils.TritonModelException as error:
        reason = str(error)
    return regions.CANNOT_GROW not in reason


class ResponseBatch:
    """Sees to it that each request gets exactly one response, whatever happens to the batch.

    Requests are known by their positions in Triton's list.

    Attributes:
        open: the requests whose responses may still change, being neither sent nor refused.
        size: the bytes that all the responses will have together.
    """

    def __init__(self, requests: Sequence[Any]) -> None:
        self._requests = requests
        self._unsent: dict[int, Any] = dict.fromkeys(range(len(requests)))
        self._lost: set[int] = set()  # their senders failed, and take no second response
        self.open, self.size = set(self._unsent), 0

    def put(self, index: int, response: Any) -> None:
        """Give an open request its response, in place of any earlier one."""
        self._unsent[index] = response

    def refuse(self, indices: Iterable[int], message: str, code: str) -> None:
        """Give these requests an error for good. `code` names one of TritonError's codes."""
        for index in [*indices]:
            self._unsent[index] = error_response(message, code)
            self.open.discard(index)

    def refuse_cancelled(self) -> list[int]:
        """Refuse the open requests whose clients have cancelled them, and return those."""
        cancelled = [index for index in self.open if self._requests[index].is_cancelled()]
        self.refuse(cancelled, "the request was cancelled", "CANCELLED")
        return cancelled

    def send(self, indices: Iterable[int]) -> None:
        """Send these requests' responses now. One that cannot be sent does not stop the others."""
        has_room = regions.has_room_for(self.size)
        for index in [*indices]:
            self.open.discard(index)
            response = self._unsent.pop(index)
            try:
                if not (has_room or _store(response)):
                    response = error_response(_NO_ROOM, "UNAVAILABLE")
                sender = self._requests[index].get_response_sender()
                sender.send(response, flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
            except Exception:
                log.exception("a response could not be sent")
                self._lost.add(index)

    def finish(self) -> list[Any] | None:
        """Return what `execute` must return, and send the responses that this leaves out.

        Returning them all is quickest, but they then need room in the region at once. If one GPU
        tensor finds none, Triton sends the others as successes without having copied them.
        """
        if len(self._unsent) == len(self._requests) and regions.has_room_for(self.size):
            return [*self._unsent.values()]
        # Triton 24.10 loses its place in a list with gaps, if the outputs are on the GPU.
        self.send(self._unsent)
        if not self._lost:
            return None
        # A request that ends without a response hangs its client, and can crash the server. Triton
        # takes a second response as a fault of the model, and fails just the unanswered requests.
        second = error_response("the response could not be sent", "INTERNAL")
        return [second if index in self._lost else None for index in range(len(self._requests))]
