"""The `letterbox` model of Triton's Python backend. Imports only inside a Triton server."""

import dataclasses
import functools
import json
import logging
import os
import signal
import time
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import triton_python_backend_utils as pb_utils

from triton_letterbox.core.errors import SetupError
from triton_letterbox.core.metadata import BatchMetadata
from triton_letterbox.core.selection import Selection
from triton_letterbox.core.settings import Settings
from triton_letterbox.gpu import cuda
from triton_letterbox.modelspec import sizes
from triton_letterbox.modelspec.config import ModelConfig, kinds_of
from triton_letterbox.pipeline import memory_split
from triton_letterbox.pipeline.engine import Engine
from triton_letterbox.pipeline.submission import Submission
from triton_letterbox.pipeline.trial import sample_file
from triton_letterbox.render.uploads import kept_bytes
from triton_letterbox.runtime.counters import Key
from triton_letterbox.runtime.share import Share
from triton_letterbox.triton import allocator, regions, workarounds
from triton_letterbox.triton.logs import log_to_triton
from triton_letterbox.triton.metrics import Metrics
from triton_letterbox.triton.outputs import GpuOutputs, HostOutputs, Outputs
from triton_letterbox.triton.parameters import ParameterReader
from triton_letterbox.triton.request_batch import RequestBatch
from triton_letterbox.triton.response_batch import ResponseBatch
from triton_letterbox.triton.responses import build_response, kept_tensor
from triton_letterbox.triton.watchdog import EXIT_S, Watchdog

log = logging.getLogger(__name__)

PATIENCE_S = 0.05  # after this, finished requests are answered without the rest of their batch


class Call(NamedTuple):
    """One call of `execute`, while its batch is under way.

    Attributes:
        outputs: what the batch is rendered into.
        on_gpu: whether the GPU does the work, even if the outputs are in host memory.
    """

    batch: RequestBatch
    responses: ResponseBatch
    submission: Submission
    outputs: Outputs
    on_gpu: bool


class LetterboxModel:
    """Turns encoded files into a detector's input. A repository's model.py derives from it."""

    _SETTINGS = Settings

    def initialize(self, args: dict[str, str]) -> None:
        log_to_triton(f"{args['model_name']}/{args['model_instance_name']}")
        self._watchdog = Watchdog()
        try:
            self._start(args)
        except (SetupError, ValueError, MemoryError) as error:
            self._watchdog.stop()
            raise pb_utils.TritonModelException(str(error)) from None

    def _start(self, args: dict[str, str]) -> None:
        regions.unlink_own_region()
        workarounds.check_numpy(pb_utils.Tensor)
        allocator.keep_freed_memory()
        version = Path(args["model_repository"], args["model_version"])
        config = ModelConfig.parse(self._read_config(args), self._SETTINGS, version)
        self._config = config
        settings, declared = config.settings, self._configure(args)
        self._folder = Path(args["model_repository"])
        self._read_parameters = ParameterReader(settings.on_error, self._select)
        self._bytes_per_image = functools.lru_cache(
            functools.partial(sizes.bytes_per_image, settings, declared=config.outputs)
        )
        model = {"model": args["model_name"], "version": args["model_version"]}
        share = Share("/".join(model.values()), in_all=len(config.placements))
        device, rows = "cpu", 0
        if args["model_instance_kind"] == "GPU":
            gpu = cuda.Gpu(int(args["model_instance_device_id"]))
            # This is never undone, or CUDA calls outside the engine would make a context on GPU 0.
            gpu.cupy.cuda.runtime.setDevice(gpu.index)
            device, here = f"cuda:{gpu.index}", config.placements.count(gpu.index)
            rows = memory_split.output_rows(settings, here, config.max_batch_size, declared)
            outputs = memory_split.output_bytes(settings, rows, declared) + self._more_gpu_bytes()
            share = share._replace(on_this_gpu=here, output_bytes=outputs)
        placed = dataclasses.replace(settings, device=device)
        if settings.device not in ("auto", placed.device, placed.device_kind):
            log.warning("device=%s has no effect: instance_group decides", settings.device)
        # Every instance of every model is a child of the server, so they share its decoder slots.
        self._engine = Engine(placed, os.getppid(), share)
        self._host_outputs = HostOutputs(self._engine.style, declared)
        self._lends_gpu = rows > 0 and self._may_lend_gpu()
        self._kept_bytes = share.output_bytes + kept_bytes(settings) if rows else 0
        if rows:
            self._gpu_outputs = GpuOutputs(self._engine.style, declared, rows, self._lends_gpu)
        if 0 < rows < config.max_batch_size:
            log.warning(
                "gpu_memory_mb=%d has room for the outputs of %d images in this instance. Larger "
                "batches go through host memory, which is slower.",
                settings.gpu_memory_mb,
                rows,
            )
        self._warm_up(rows > 0, declared)
        instance = {"instance": args["model_instance_name"], "device": device}
        self._metrics = Metrics(model | instance)
        self._metrics.show({("start_time_seconds",): time.time()} | self._gauges())
        place = "GPU" if self._lends_gpu else "host"
        log.info("ready on %s, with outputs in %s memory", device, place)

    def _read_config(self, args: dict[str, str]) -> dict[str, Any]:
        """Return the JSON form of the model's configuration."""
        return dict(json.loads(args["model_config"]))

    def _configure(self, args: dict[str, str]) -> frozenset[str]:
        """Finish reading the configuration, and return the kinds of output to keep memory for."""
        return kinds_of(self._config.outputs)

    def _more_gpu_bytes(self) -> int:
        """Return the GPU memory that an instance keeps for tensors besides its outputs."""
        return 0

    def _select(self, overrides: Mapping[str, object]) -> Selection | None:
        """Return the selection for a request's parameters. Raises ValueError if there is none."""
        if not self._is_a_step:  # or they may be meant for a later step
            raise ValueError(
                f"{next(iter(overrides))} cannot apply: the model {self._folder.name!r} returns no "
                "detections"
            )
        return None

    @functools.cached_property
    def _is_a_step(self) -> bool:
        """Whether an ensemble in the same repository contains this model."""
        from triton_letterbox.modelspec import stored  # which loads gRPC, and is seldom needed

        ensembles = (
            each.config.ensemble_scheduling for each in stored.models([self._folder.parent])
        )
        return any(step.model_name == self._folder.name for each in ensembles for step in each.step)

    def _may_lend_gpu(self) -> bool:
        """Return whether it is safe, and wanted, to hand Triton tensors in GPU memory."""
        return workarounds.outputs_on_gpu(self._config.settings.output_memory)

    def _warm_up(self, on_gpu: bool, kinds: frozenset[str]) -> None:
        outputs = self._gpu_outputs if on_gpu else self._host_outputs
        plan = self._engine.plan([sample_file()])
        (error,) = self._engine.process(plan, outputs.buffers(1, kinds)).errors
        if error and error.code == "decoder_crashed":
            raise SetupError(error.message)
        self._engine.counters.drain()

    def is_ready(self) -> bool:
        """Return True, even after the GPU is lost, because the CPU then serves.

        Triton asks this from release 26.03 on. If it were False, no other Python model could call
        this one, and the whole server would count as not ready.
        """
        return True

    def execute(self, requests: list[Any]) -> list[Any] | None:
        """Answer the requests of one dynamic batch.

        Nothing is raised, because Triton would fail every request with our traceback, even those
        that have had their response.
        """
        responses, metadata = ResponseBatch(requests), None
        try:
            batch = RequestBatch(requests, self._config, self._read_parameters)
            responses.size = len(batch.files) * self._bytes_per_image(batch.wanted)
            for index, reason in batch.invalid.items():
                responses.refuse([index], reason, "INVALID_ARG")
            metadata = self._engine.with_fallback(functools.partial(self._serve, batch, responses))
        except MemoryError:
            log.exception("no memory for a batch")
            responses.refuse(responses.open, "out_of_memory: no room for the batch", "UNAVAILABLE")
        except Exception:
            log.exception("a batch failed")
            responses.refuse(responses.open, "internal error: see the server's log", "INTERNAL")
        try:
            self._metrics.count(self._engine.counters, metadata)
            self._metrics.show(self._gauges())
        except Exception:
            log.exception("the metrics could not be updated")
        return responses.finish()

    def _serve(self, batch: RequestBatch, responses: ResponseBatch, on_gpu: bool) -> BatchMetadata:
        """Decode and render the files of all the requests as one batch, and answer each request."""
        count, kinds = len(batch.files), self._kinds_for(batch)
        plan = self._engine.plan(batch.files, batch.counts)
        outputs: Outputs = self._host_outputs
        staging = None
        if on_gpu and count <= self._gpu_outputs.rows:
            outputs = self._gpu_outputs
        elif on_gpu:  # the batch is rendered in slices, and copied to the host
            staging = self._gpu_outputs.buffers(self._gpu_outputs.rows, kinds)
        with self._engine.submit(plan, outputs.buffers(count, kinds), staging) as submission:
            call = Call(batch, responses, submission, outputs, on_gpu)
            expected = self._respond_in_advance(call)
            finished = set(submission.collect(PATIENCE_S))
            while not submission.is_finished:
                # Asking costs 50 us a request, so only a slow batch does it. Triton itself drops
                # the requests that are cancelled in its queue.
                valid, cancelled = batch.valid, responses.refuse_cancelled()
                submission.cancel({row for n in cancelled for row in valid[n].row_numbers})
                ready = [
                    n for n in sorted(responses.open) if finished.issuperset(valid[n].row_numbers)
                ]
                if ready:
                    self._respond(call, ready)
                    responses.send(ready)
                finished.update(submission.collect(PATIENCE_S))
            if submission.metadata() is not expected:  # no responses were built, or they are stale
                self._respond(call, sorted(responses.open))
            return submission.metadata()

    def _kinds_for(self, batch: RequestBatch) -> frozenset[str]:
        """Return the kinds of output to render for these requests."""
        return kinds_of(batch.wanted)

    def _respond_in_advance(self, call: Call) -> BatchMetadata | None:
        """Build the responses while the GPU works, if they only point to the rows that it fills.

        Returns the metadata that they were built from. They hold if it stays the same.
        """
        expected = call.submission.metadata()
        if not call.outputs.lends_gpu_memory:
            return None
        self._respond(call, call.responses.open)
        return expected

    def _respond(self, call: Call, indices: Collection[int]) -> None:
        """Build the responses of these requests."""
        metadata, geometry = call.submission.metadata(), self._engine.geometry
        for index in indices:
            response = build_response(call.batch.valid[index], call.outputs, metadata, geometry)
            call.responses.put(index, response)

    def _gauges(self) -> dict[Key, float]:
        engine = self._engine
        return {
            **{("decoders_alive", name): count for name, count in engine.workers_alive().items()},
            ("outputs_on_gpu",): float(self._lends_gpu and not engine.degraded),
            ("memory_bytes", "gpu"): self._kept_bytes + engine.gpu_budget.claimed,
            ("memory_bytes", "host"): engine.host_budget.drain_peak(),
            ("degraded",): float(engine.degraded),
        }

    def finalize(self) -> None:
        if hasattr(self, "_metrics"):
            log.info("unloading")
            kept_tensor.cache_clear()
            self._metrics.close()
            self._engine.close()
            log.info("unloaded")
            # Triton 2.51's own code can hang from here on, and the server would wait for ever.
            signal.alarm(EXIT_S)
            self._watchdog.stop()
