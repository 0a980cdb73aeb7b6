"""The model's series on Triton's metrics endpoint."""

import logging
import os
from collections import Counter
from collections.abc import Mapping
from typing import Any

import triton_python_backend_utils as pb_utils

from triton_letterbox.core.metadata import BatchMetadata
from triton_letterbox.decode.scheduler import CANCELLED
from triton_letterbox.runtime.counters import Counters, Key

log = logging.getLogger(__name__)

# Each metric's name, with its own labels and its meaning.
COUNTERS = {
    "images": (("format", "decoder"), "Images that were decoded"),
    "errors": (("code",), "Images that failed"),
    "fallbacks": (("decoder", "reason"), "Images that a decoder passed on"),
    "declined": (("decoder", "format", "cause"), "Images that their format's decoder did not take"),
    "views": (("kind",), "Tiles that the detector has seen, and crops that the second model has"),
    "held_pictures": (("memory",), "Pictures that were held for tiles or crops"),
    "worker_restarts": (("decoder",), "Worker processes that were replaced"),
    "stage_seconds": (("stage",), "Time that batches spent in each stage"),
}
GAUGES = {
    "decoders_alive": (("decoder",), "Worker processes that are running"),
    "outputs_on_gpu": ((), "1 if outputs are handed over in GPU memory"),
    "memory_bytes": (("kind",), "Use of gpu_memory_mb, and the last batch's of host_memory_mb"),
    "degraded": ((), "1 if the GPU is lost and the CPU serves"),
    "start_time_seconds": ((), "When the instance was loaded, as a Unix time"),
}


class Metrics:
    """One instance's series.

    Each update is a round trip to the server, so a series gets one for a batch, if it has changed.
    """

    def __init__(self, labels: Mapping[str, str]) -> None:
        # Triton crashes if two processes share a series and one of them deletes it, as in a reload.
        self._labels = {**labels, "pid": str(os.getpid())}
        self._series: dict[Key, Any] = {}
        self._shown: dict[Key, float] = {}
        family = pb_utils.MetricFamily
        try:
            self._families = {
                name: family(f"letterbox_{name}{suffix}", meaning, kind)
                for table, suffix, kind in (
                    (COUNTERS, "_total", family.COUNTER),
                    (GAUGES, "", family.GAUGE),
                )
                for name, (_, meaning) in table.items()
            }
        except pb_utils.TritonModelException as error:
            log.warning("there will be no metrics: %s", error)
            self._families = {}

    def _of(self, key: Key) -> Any:
        if key not in self._series:
            name, *values = key
            own = zip((COUNTERS | GAUGES)[name][0], values, strict=True)
            self._series[key] = self._families[name].Metric(labels={**self._labels, **dict(own)})
        return self._series[key]

    def count(self, counters: Counters, metadata: BatchMetadata | None) -> None:
        """Add what the engine has counted since the last call, and the images of one batch."""
        sums = counters.drain()
        if metadata:
            codes = [
                ("cancelled" if error is CANCELLED else error.code) if error else None
                for error in metadata.errors
            ]
            kinds = Counter(zip(codes, metadata.formats, metadata.decoders, strict=True))
            for (code, format, decoder), images in kinds.items():
                key: Key = ("errors", code) if code else ("images", str(format), str(decoder))
                sums[key] = sums.get(key, 0) + images
        for key, amount in sums.items() if self._families else ():
            self._of(key).increment(amount)

    def show(self, values: Mapping[Key, float]) -> None:
        """Set the gauges that have changed."""
        for key, value in values.items() if self._families else ():
            if self._shown.get(key) != value:
                self._of(key).set(value)
                self._shown[key] = value

    def close(self) -> None:
        self._series.clear()  # Triton wants them gone before their families
        self._families = {}
