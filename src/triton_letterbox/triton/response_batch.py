"""The responses of one call of `execute`, of which some may leave before the others."""

import logging
from collections.abc import Iterable, Sequence
from typing import Any

import triton_python_backend_utils as pb_utils

from triton_letterbox.triton.responses import error_response

log = logging.getLogger(__name__)


class ResponseBatch:
    """Sees to it that each request gets exactly one response, whatever happens to the batch.

    Requests are known by their positions in Triton's list.

    Attributes:
        open: the requests whose responses may still change, being neither sent nor refused.
    """

    def __init__(self, requests: Sequence[Any]) -> None:
        self._requests = requests
        self._unsent: dict[int, Any] = dict.fromkeys(range(len(requests)))
        self.open = set(self._unsent)

    def put(self, index: int, response: Any) -> None:
        """Give an open request its response, in place of any earlier one."""
        self._unsent[index] = response

    def refuse(self, indices: Iterable[int], message: str, code: str) -> None:
        """Give these requests an error for good. `code` names one of TritonError's codes."""
        for index in [*indices]:
            self._unsent[index] = error_response(message, code)
            self.open.discard(index)

    def send(self, indices: Iterable[int]) -> None:
        """Send these requests' responses now. One that cannot be sent does not stop the others."""
        for index in [*indices]:
            self.open.discard(index)
            response = self._unsent.pop(index)
            try:
                sender = self._requests[index].get_response_sender()
                sender.send(response, flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
            except Exception:
                log.exception("a response could not be sent")

    def finish(self) -> list[Any] | None:
        """Return what `execute` must return, and send the responses that this leaves out."""
        if len(self._unsent) == len(self._requests):
            return [*self._unsent.values()]
        # Triton 24.10 loses its place in a list with gaps, if the outputs are on the GPU.
        self.send(self._unsent)
        return None
