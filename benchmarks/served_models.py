"""Our Triton model with other work inside it. Imports only inside a Triton server."""

import contextlib
import ctypes
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

from triton_letterbox.core import geometry
from triton_letterbox.core.metadata import BatchMetadata
from triton_letterbox.gpu import cuda
from triton_letterbox.render.outputs import OutputBuffers
from triton_letterbox.triton import allocator
from triton_letterbox.triton.detect import DetectModel
from triton_letterbox.triton.model import LetterboxModel

_MOST_IMAGES = 256


class Ours(LetterboxModel):
    pass


class Detect(DetectModel):
    pass


class Yolo:
    """Answers at once with a raw YOLO tensor in which 100 anchors have found 10 objects."""

    def initialize(self, args: dict[str, str]) -> None:
        random = np.random.default_rng(0)
        output = random.uniform(0, 0.1, (32, 84, 8400)).astype(np.float32)
        output[:, :4] = random.uniform(50, 600, (32, 4, 840)).repeat(10, axis=2)
        output[:, :4] += random.uniform(0, 3, (32, 4, 8400))
        output[:, 4 + np.arange(100) // 20, np.arange(100)] = random.uniform(0.3, 0.9, (32, 100))
        self._on_gpu = args["model_instance_kind"] == "GPU"
        self._output: Any = cuda.load_cupy().asarray(output) if self._on_gpu else output

    def _tensor(self, count: int) -> Any:
        if self._on_gpu:
            return pb_utils.Tensor.from_dlpack("y", self._output[:count].__dlpack__(stream=-1))
        return pb_utils.Tensor("y", self._output[:count])

    def execute(self, requests: list[Any]) -> list[Any]:
        counts = (request.inputs()[0].shape()[0] for request in requests)
        return [pb_utils.InferenceResponse([self._tensor(count)]) for count in counts]


class _Finished(contextlib.AbstractContextManager["_Finished"]):
    """Stands in for the `Submission` of a batch that needs no more work."""

    is_finished = True

    def __init__(self, metadata: BatchMetadata) -> None:
        self._metadata = metadata

    def metadata(self) -> BatchMetadata:
        return self._metadata

    def collect(self, patience_s: float) -> list[int]:
        return []

    def __exit__(self, *exception: object) -> None:
        pass


class NoWork(LetterboxModel):
    """Answers with whatever its buffers hold, and so shows what Triton itself costs."""

    def initialize(self, args: dict[str, str]) -> None:
        super().initialize(args)
        self._blank = geometry.shift_scale_size([geometry.NOWHERE] * _MOST_IMAGES)
        # The files stand for their own plan, so that not even a header is read.
        vars(self._engine).update(plan=lambda files, _: files, submit=self._submit)

    def _submit(self, files: Sequence[memoryview], outputs: OutputBuffers, *_: object) -> _Finished:
        count = len(files)
        return _Finished(
            BatchMetadata(*self._blank, [None] * count, [None] * count, [None] * count)
        )


class NoWorkUntuned(NoWork):
    """Does no work either, but has glibc's defaults, and makes a new tensor for every response."""

    def initialize(self, args: dict[str, str]) -> None:
        allocator.keep_freed_memory = lambda: None
        super().initialize(args)

    def _submit(self, files: Sequence[memoryview], outputs: OutputBuffers, *_: object) -> _Finished:
        if self._engine.gpu:
            self._gpu_outputs._tensors.clear()
        return super()._submit(files, outputs)


class Dali(NoWork):
    """Runs DALI's fastest pipeline, which is not asked for a shift or a scale."""

    THREADS = 4

    def initialize(self, args: dict[str, str]) -> None:
        from benchmarks import dali

        super().initialize(args)
        gpu, batch = self._engine.gpu, json.loads(args["model_config"])["max_batch_size"]
        self._pipeline = dali.served_pipeline(batch, gpu.index if gpu else None, self.THREADS)

    def _submit(self, files: Sequence[memoryview], outputs: OutputBuffers, *_: object) -> _Finished:
        (images,) = self._pipeline.run(files=[np.frombuffer(file, np.uint8) for file in files])
        if self._engine.gpu:
            images.copy_to_external(ctypes.c_void_p(outputs.images.data.ptr))
        else:
            outputs.images[:] = images.as_array()
        return super()._submit(files, outputs)


class DaliOnManyThreads(Dali):
    THREADS = 14
