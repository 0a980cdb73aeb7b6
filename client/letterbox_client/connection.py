"""A connection to one server, which sends streams of files to its models and retries failures."""

import functools
import itertools
import json
import math
import random
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple, TypeVar

import numpy as np

from letterbox_client import packing
from letterbox_client.errors import Missing, NotReady, Oversized, ServerError, Unavailable
from letterbox_client.model import Model, Reply
from letterbox_client.options import Options, Url
from letterbox_client.packing import Item, Payload
from letterbox_client.shared_memory import Regions
from letterbox_client.transport import Request, connect
from letterbox_client.window import Window
from triton_letterbox.core.errors import STATUS, ImageError
from triton_letterbox.core.selection import MARK_AND_SELECT

Result = TypeVar("Result")

_CODES: dict[int, Any] = {number: code for code, number in STATUS.items()}
# A server that has never answered is more likely a mistake in the URL than a restart.
_RETRIES_AT_FIRST, _RETRIES = 2, 7
_FIRST_WAIT_S, _LONGEST_WAIT_S = 0.25, 8
_CONFIG_AGE_S = 1.0  # after which it is fetched again, since the model may have been reloaded
_SHARED = "images"
_FAIL, _MARK = {"on_error": "fail"}, {"on_error": "mark"}


class _Question(NamedTuple):
    """What every request of one call has in common."""

    model: Model
    outputs: Sequence[str]
    parameters: Mapping[str, str]


class Connection:
    """A thread-safe connection to one Triton server. Nothing is sent until the first call."""

    def __init__(self, url: str, options: Options | None = None) -> None:
        self.url, self.options = Url.parse(url), options or Options()
        self._transport, kind = connect(self.url, self.options), self.options.shared_memory
        self._regions = Regions(kind, self._transport) if kind else None
        self._pool = ThreadPoolExecutor(self.options.in_flight, "letterbox-client")
        self._models: dict[str, tuple[Model, float]] = {}  # each with the time of its fetching
        self._window = Window(self.options.in_flight)
        self._closing = threading.Event()

    @property
    def arrays(self) -> Any:
        """The array module of the `images` output: CuPy with CUDA shared memory, or NumPy."""
        return self._regions.arrays if self._regions else np

    def _with_retries(self, call: Callable[[], Result], is_known: bool = True) -> Result:
        """Return `call()`, trying again with growing waits while the server is unavailable.

        `is_known` says that the server has had the model before, so that it may be back.
        """
        wait_s, has_answered, failures = _FIRST_WAIT_S, bool(self._models), 0
        while True:
            try:
                return call()
            except (Unavailable, Missing) as error:
                has_answered |= isinstance(error, NotReady)
                retries = self.options.retries
                if retries is None:
                    retries = _RETRIES if has_answered else _RETRIES_AT_FIRST
                if failures >= retries or (isinstance(error, Missing) and not is_known):
                    raise
                # The jitter keeps clients from coming back all at once.
                if self._closing.wait(wait_s * random.uniform(0.8, 1.2)):
                    raise
                wait_s, failures = min(2 * wait_s, _LONGEST_WAIT_S), failures + 1

    def model(self, name: str) -> Model:
        """Return the served model of this name, as it was at most a second ago."""
        if self._closing.is_set():
            raise RuntimeError("the client is closed")
        fetch = functools.partial(self._fetch, name, _CONFIG_AGE_S)
        return self._with_retries(fetch, is_known=name in self._models)

    def refreshed(self, model: Model, age_s: float = _CONFIG_AGE_S) -> Model:
        """Return a model as it was at most `age_s` seconds ago, or else as it was last seen."""
        with suppress(ServerError):
            if not self._closing.is_set():
                return self._fetch(model.name, age_s)
        return self._models.get(model.name, (model,))[0]

    def _fetch(self, name: str, age_s: float) -> Model:
        known = self._models.get(name)
        if known and time.monotonic() - known[1] < age_s:
            return known[0]
        config = self._transport.config(name)
        if not isinstance(config, dict) or not config.get("input"):
            raise ServerError(f"{self.url}: the answer is not Triton's, for a model of ours")
        model = Model.parse(name, config)
        self._models[name] = model, time.monotonic()
        return model

    def call(self, model: Model, file: bytes, outputs: Iterable[str]) -> Any:
        """Send one file and return tritonclient's result. A bad image raises ServerError."""
        rows = packing.rows([Payload(file, memoryview(file))], model.input["data_type"])
        request = Request(model.name, model.input["name"], rows, dict.fromkeys(outputs), _FAIL)
        return self._with_retries(functools.partial(self._transport.infer, request))

    def _send(self, question: _Question, group: list[Payload]) -> list[Reply]:
        """Send `group` as one request, and return a reply for each of its files."""
        model, outputs, parameters = question
        wanted: dict[str, Any] = dict.fromkeys([*outputs, "status", *{"info"} & {*model.outputs}])
        rows, arrays = packing.rows(group, model.input["data_type"]), {}
        with self._window.place(), ExitStack() as held:
            if self._regions and _SHARED in wanted:
                size = (
                    math.prod(model.largest_shape(_SHARED))
                    * np.dtype(model.dtype(_SHARED)).itemsize
                )
                region = held.enter_context(self._regions.lease(len(group) * size))
                wanted[_SHARED] = region.name, region.size
            request = Request(model.name, model.input["name"], rows, wanted, parameters)
            result = self._transport.infer(request)
            if missing := [name for name in wanted if result.get_output(name) is None]:
                raise ServerError(f"{self.url}: the answer lacks the output {missing[0]!r}")
            if wanted.get(_SHARED):  # as the answer says: the model may have been reloaded
                arrays[_SHARED] = region.read(*self._transport.layout(result, _SHARED))
        arrays |= {name: self._array(result, name) for name in wanted if name not in arrays}
        return [
            Reply(
                {name: arrays[name][row] for name in outputs}, payload.error or _error(arrays, row)
            )
            for row, payload in enumerate(group)
        ]

    def _array(self, result: Any, output: str) -> Any:
        """Return one output of a result. tritonclient may give an empty one as float64."""
        array = result.as_numpy(output)
        return array if array.size else np.empty(*self._transport.layout(result, output))

    def _answer(self, question: _Question, group: list[Payload]) -> list[Reply]:
        """Send `group` with retries, and return a reply for each of its files.

        If the server finds the request too large, each file is sent alone, and one that is still
        too large gets the error `too_large`.
        """
        try:
            return self._with_retries(functools.partial(self._send, question, group))
        except Oversized as limit:
            if len(group) > 1:
                return [self._answer(question, [payload])[0] for payload in group]
            if not (size := len(group[0].data)):
                raise ServerError(f"{self.url}: {limit}") from None
            reason = f"the file has {size:,} bytes, which the server refuses: {limit}"
            return self._answer(question, [group[0].refused(ImageError("too_large", reason))])

    def ask(
        self,
        model: Model,
        items: Iterable[Item],
        outputs: Sequence[str],
        together: bool = False,
        overrides: Mapping[str, str] | None = None,
    ) -> Iterator[tuple[Item, Reply]]:
        """Send the items to `model`, and yield each with its reply of `outputs`, in order.

        Items are read only a few requests ahead. Each is a request of its own, unless `together`
        lets small neighbours share one. `overrides` are from `selection.as_parameters`.
        """
        model.require(outputs)
        parameters = {**overrides, "on_error": MARK_AND_SELECT} if overrides else _MARK
        question = _Question(model, outputs, parameters)
        payloads = packing.payloads(
            items, model.max_bytes, lambda: self.refreshed(model, age_s=0).max_bytes
        )
        groups = packing.groups(payloads, model.max_batch_size if together else 1)
        window: deque[tuple[list[Payload], Future[list[Reply]]]] = deque()
        # More than are in flight, so that one slow image does not idle the other threads at once.
        most = 2 * self.options.in_flight
        try:
            for group in itertools.chain(groups, [None]):
                if group:
                    window.append((group, self._pool.submit(self._answer, question, group)))
                while window and (not group or len(window) >= most or window[0][1].done()):
                    sent, replies = window.popleft()
                    yield from zip(
                        (payload.item for payload in sent), replies.result(), strict=True
                    )
        finally:
            for _, replies in window:
                replies.cancel()

    def close(self) -> None:
        """Wait for the calls in flight, then release the connection and any shared memory.

        Cancelling a call instead can keep Triton from unloading a model.
        """
        self._closing.set()
        self._pool.shutdown(cancel_futures=True)
        if self._regions:
            self._regions.close()
        self._transport.close()


def _error(arrays: dict[str, Any], row: int) -> ImageError | None:
    status = int(arrays["status"][row, 0])
    if status == 0:
        return None
    if "info" not in arrays:
        return ImageError(_CODES[status], "the model does not declare the output 'info'")
    facts = json.loads(arrays["info"][row, 0])
    return ImageError(facts["code"], facts["message"])
