"""What an engine or a server counts while it works, and the most memory that it takes."""

import contextlib
import threading
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import psutil
import urllib3
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.report import Cell
from triton_letterbox import Detector, Letterbox
from triton_letterbox.core.settings import MB
from triton_letterbox.deploy.address import Address
from triton_letterbox.gpu import cuda
from triton_letterbox.pipeline.context_size import Nvml
from triton_letterbox.runtime.counters import Key

Drain = Callable[[], dict[Key, float]]  # returns what has been counted since its last call

# The labels that the sums leave out.
_OF_AN_INSTANCE = ("model", "version", "instance", "device", "pid")
_SAMPLE_EVERY_S = 0.005


def counters_of(owner: Detector | Letterbox) -> Drain:
    return (owner._pipeline if isinstance(owner, Detector) else owner)._engine.counters.drain


def metrics_at(address: Address) -> Drain:
    """Return the counters of a server, summed over its instances."""
    before: dict[Key, float] = {}

    def drain() -> dict[Key, float]:
        text = urllib3.request("GET", f"{address.url('metrics')}/metrics").data.decode()
        totals: defaultdict[Key, float] = defaultdict(float)
        for family in text_string_to_metric_families(text):
            if family.type == "counter" and family.name.startswith("letterbox_"):
                for sample in family.samples:
                    own = (v for k, v in sample.labels.items() if k not in _OF_AN_INSTANCE)
                    key = (family.name.removeprefix("letterbox_"), *own)
                    totals[key] += sample.value
        grown = {key: total - before.get(key, 0) for key, total in totals.items()}
        before.update(totals)
        return {key: amount for key, amount in grown.items() if amount}

    return drain


def per_image(counted: dict[Key, float], images: int) -> dict[str, Cell]:
    """Return a row of the counts for one image. A stage's time is the sum over all threads."""
    row: dict[str, Cell] = {}
    for (name, *labels), amount in sorted(counted.items()):
        if name == "stage_seconds":
            row[f"{labels[0]}, ms"] = f"{1000 * amount / images:.3f}"
        else:
            row[" ".join([name, *labels])] = amount / images
    return row


def _resident_bytes() -> int:
    total, process = 0, psutil.Process()
    for each in (process, *process.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            total += each.memory_info().rss
    return total


class Memory:
    """The growth in the GPU's memory, and in that of this process and its children."""

    def __init__(self, on_gpu: bool) -> None:
        self._gauges = {"GPU": Nvml(cuda.uuid_of(0)).used} if on_gpu else {}
        self._gauges["Host"] = _resident_bytes
        self._before = {name: gauge() for name, gauge in self._gauges.items()}

    def now_mb(self) -> dict[str, float]:
        return {name: (gauge() - self._before[name]) / MB for name, gauge in self._gauges.items()}

    def peak_mb(self, work: Callable[[], object]) -> dict[str, float]:
        """Call `work`, and return the highest of the readings that were taken meanwhile."""
        readings, finished = [self.now_mb()], threading.Event()
        with ThreadPoolExecutor(1) as pool:
            job = pool.submit(work)
            job.add_done_callback(lambda _: finished.set())
            while not finished.wait(_SAMPLE_EVERY_S):
                readings.append(self.now_mb())
            job.result()
        readings.append(self.now_mb())
        return {name: max(each[name] for each in readings) for name in self._gauges}
