"""The responses of one call of `execute`, of which some may leave before the others."""

from collections.abc import Collection, Sequence
from itertools import accumulate, pairwise
from typing import Any

import triton_python_backend_utils as pb_utils

from triton_letterbox.core.geometry import Geometry
from triton_letterbox.core.metadata import Report
from triton_letterbox.modelspec.config import ModelConfig
from triton_letterbox.triton.responses import Order, Source, read_order, refusal, respond


def _send(request: Any, response: Any) -> None:
    flags = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL
    request.get_response_sender().send(response, flags=flags)


class Answers:
    """The orders make one batch.

    Attributes:
        files, counts: their files, and how many each order has.
        wanted: the outputs that any of them asks for.
    """

    def __init__(self, requests: Sequence[Any], config: ModelConfig, geometry: Geometry) -> None:
        self._requests, self._geometry = requests, geometry
        self._responses: list[Any] = [None] * len(requests)
        self._sent: set[int] = set()
        self._built_from: tuple[Source, Report] | None = None
        orders: dict[int, Order] = {}
        for index, request in enumerate(requests):
            try:
                orders[index] = read_order(request, config)
            except ValueError as error:
                self._responses[index] = refusal(str(error), "INVALID_ARG")
        self.counts = [len(order.files) for order in orders.values()]
        ends = accumulate(self.counts, initial=0)
        self._open = {
            index: (order, slice(*rows))
            for (index, order), rows in zip(orders.items(), pairwise(ends), strict=True)
        }
        self.files = [file for order in orders.values() for file in order.files]
        self.wanted = frozenset().union(*(order.outputs for order in orders.values()))

    def build(self, source: Source, report: Report) -> None:
        """The responses that have not left, unless they are from this very report already."""
        if self._built_from and self._built_from[0] is source and self._built_from[1] is report:
            return
        for index, (order, rows) in self._open.items():
            self._responses[index] = respond(order, rows, source, report, self._geometry)
        self._built_from = source, report

    def send_finished(self, source: Source, finished: Collection[int], report: Report) -> None:
        for index, (order, rows) in list(self._open.items()):
            if all(row in finished for row in range(rows.start, rows.stop)):
                response = respond(order, rows, source, report, self._geometry)
                del self._open[index]
                self._sent.add(index)
                _send(self._requests[index], response)

    def refuse(self, message: str, code: str) -> None:
        for index in self._open:
            self._responses[index] = refusal(message, code)

    def finish(self) -> list[Any] | None:
        """What `execute` returns."""
        if not self._sent:
            return self._responses
        # Triton 24.10 loses its place in a list with gaps, if the outputs are on the GPU.
        for index, response in enumerate(self._responses):
            if index not in self._sent:
                _send(self._requests[index], response)
        return None
