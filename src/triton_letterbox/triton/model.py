"""The `letterbox` model of Triton's Python backend. Imports only inside a Triton server."""

import dataclasses
import functools
import json
import logging
import os
import signal
from typing import Any

import numpy as np
import simplejpeg
import triton_python_backend_utils as pb_utils

from triton_letterbox.core.errors import SetupError
from triton_letterbox.core.metadata import Report, joined
from triton_letterbox.core.settings import Settings
from triton_letterbox.gpu import cuda
from triton_letterbox.modelspec.config import ModelConfig, kinds_of
from triton_letterbox.pipeline import memory_split
from triton_letterbox.pipeline.engine import Engine, Meanwhile, OnDelay
from triton_letterbox.pipeline.plan import Plan
from triton_letterbox.render.gpu import kept_bytes
from triton_letterbox.runtime.counters import Key
from triton_letterbox.runtime.share import Share
from triton_letterbox.triton import allocator, regions, workarounds
from triton_letterbox.triton.metrics import Metrics
from triton_letterbox.triton.outputs import GpuOutputs, HostOutputs, Outputs
from triton_letterbox.triton.response_batch import Answers

log = logging.getLogger(__name__)

_EXIT_S = 3  # instances end in turn, and a server that is stopping has 30 s for all


class _TritonLog(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.ERROR:
            pb_utils.Logger.log_error(self.format(record))
        elif record.levelno >= logging.WARNING:
            pb_utils.Logger.log_warn(self.format(record))
        else:
            pb_utils.Logger.log_info(self.format(record))


def _log_to_triton(instance: str) -> None:
    handler = _TritonLog()
    handler.setFormatter(logging.Formatter("%(who)s: %(message)s", defaults={"who": instance}))
    package = logging.getLogger("triton_letterbox")
    package.handlers, package.propagate = [handler], False
    package.setLevel(logging.INFO)


class LetterboxModel:
    _SETTINGS = Settings

    def initialize(self, args: dict[str, str]) -> None:
        _log_to_triton(f"{args['model_name']}/{args['model_instance_name']}")
        try:
            self._start(args)
        except (SetupError, ValueError, MemoryError) as error:
            raise pb_utils.TritonModelException(str(error)) from None

    def _start(self, args: dict[str, str]) -> None:
        regions.unlink_own_region()
        workarounds.check_numpy(pb_utils.Tensor)
        allocator.keep_freed_memory()
        self._config = config = ModelConfig.parse(json.loads(args["model_config"]), self._SETTINGS)
        settings, declared = config.settings, self._configure(args)
        model = {"model": args["model_name"], "version": args["model_version"]}
        share = Share("/".join(model.values()), in_all=len(config.placements))
        device, rows = "cpu", 0
        if args["model_instance_kind"] == "GPU":
            gpu = cuda.Gpu(int(args["model_instance_device_id"]))
            # For good, or calls outside the engine would make a context on GPU 0.
            gpu.cupy.cuda.runtime.setDevice(gpu.index)
            device, here = f"cuda:{gpu.index}", config.placements.count(gpu.index)
            rows = memory_split.output_rows(settings, here, config.max_batch_size, declared)
            outputs = memory_split.output_bytes(settings, rows, declared)
            share = share._replace(on_this_gpu=here, output_bytes=outputs)
        placed = dataclasses.replace(settings, device=device)
        if settings.device not in ("auto", placed.device, placed.device_kind):
            log.warning("device=%s has no effect: instance_group decides", settings.device)
        # Every instance of every model is a child of the server, so they share its decoder slots.
        self._engine = Engine(placed, os.getppid(), share)
        self._host_outputs = HostOutputs(self._engine, declared)
        self._lends_gpu = rows > 0 and self._may_lend_gpu()
        self._kept_bytes = share.output_bytes + kept_bytes(settings) if rows else 0
        if rows:
            self._gpu_outputs = GpuOutputs(self._engine, declared, rows, not self._lends_gpu)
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
        self._metrics.show(self._gauges())
        place = "GPU" if self._lends_gpu else "host"
        log.info("ready on %s, with outputs in %s memory", device, place)

    def _configure(self, args: dict[str, str]) -> frozenset[str]:
        """The kinds of canvases to keep."""
        return kinds_of(self._config.outputs)

    def _may_lend_gpu(self) -> bool:
        return workarounds.outputs_on_gpu(self._config.settings.output_memory)

    def _warm_up(self, on_gpu: bool, kinds: frozenset[str]) -> None:
        sample = simplejpeg.encode_jpeg(np.zeros((48, 64, 3), np.uint8))
        outputs = self._gpu_outputs if on_gpu else self._host_outputs
        plan = self._engine.plan([memoryview(sample)])
        (error,) = self._engine.process(plan, outputs.canvases(1, kinds)).errors
        if error and error.code == "decoder_crashed":
            raise SetupError(error.message)
        self._engine.tally.drain()

    def is_ready(self) -> bool:
        """Triton asks from release 26.03."""
        return not self._engine.degraded

    def execute(self, requests: list[Any]) -> list[Any] | None:
        answers, report = Answers(requests, self._config, self._engine.geometry), None
        try:
            report = self._engine.with_fallback(functools.partial(self._serve, answers))
        except MemoryError:
            log.exception("no memory for a batch")
            answers.refuse("out_of_memory: no room for the batch", "UNAVAILABLE")
        except Exception:  # left to Triton, the client would be shown a traceback
            log.exception("a batch failed")
            answers.refuse("internal error: see the server's log", "INTERNAL")
        self._metrics.count(self._engine, report)
        self._metrics.show(self._gauges())
        return answers.finish()

    def _serve(self, answers: Answers, on_gpu: bool) -> Report:
        outputs = self._outputs_for(answers, on_gpu)
        # A response only points to a GPU tensor, so it can be built while that is being filled.
        build = functools.partial(answers.build, outputs) if self._lends_gpu else None
        send = functools.partial(answers.send_finished, outputs)
        report = self._render(answers, on_gpu, kinds_of(answers.wanted), build, send)
        answers.build(outputs, report)
        return report

    def _outputs_for(self, answers: Answers, on_gpu: bool) -> Outputs:
        fits = on_gpu and len(answers.files) <= self._gpu_outputs.rows
        return self._gpu_outputs if fits else self._host_outputs

    def _render(
        self,
        answers: Answers,
        on_gpu: bool,
        kinds: frozenset[str],
        meanwhile: Meanwhile | None = None,
        on_delay: OnDelay | None = None,
    ) -> Report:
        """Decode the images of all the orders as one batch, into `_outputs_for` them."""
        plan = self._engine.plan(answers.files, answers.counts)
        canvases = self._outputs_for(answers, on_gpu).canvases(len(answers.files), kinds)
        if on_gpu and not canvases.on_gpu:
            return self._in_slices(plan, kinds)
        return self._engine.process(plan, canvases, meanwhile, on_delay)

    def _in_slices(self, plan: Plan, kinds: frozenset[str]) -> Report:
        """Fill the host's outputs from a batch for which the GPU's are too few."""
        reports, rows = [], self._gpu_outputs.rows
        for start in range(0, len(plan.errors), rows):
            part = plan.part(start, start + rows)
            canvases = self._gpu_outputs.canvases(len(part.errors), kinds)
            reports.append(self._engine.process(part, canvases))
            self._host_outputs.copy_in(canvases, start, part.frames, plan.frames)
        return joined(reports, plan.frames)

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
            self._metrics.close()
            self._engine.close()
            log.info("unloaded")
            # Triton 2.51's own code can hang from here on, and the server would wait for ever.
            signal.alarm(_EXIT_S)
