"""The model with workers that obey faults, and request parameters that break its GPU or code."""

import contextlib
import json
import sys
from pathlib import Path
from unittest import mock

# The test writes these beside the model.
OPTIONS = json.loads(Path(__file__).with_name("options.json").read_text())
sys.path.insert(0, OPTIONS["root"])

from tests.support import emulation, faulty  # noqa: E402
from triton_letterbox.decode.cpu import decoder as cpu  # noqa: E402
from triton_letterbox.decode.nvimgcodec import remote  # noqa: E402
from triton_letterbox.triton import model  # noqa: E402
from triton_letterbox.triton.detect import DetectModel  # noqa: E402
from triton_letterbox.triton.model import LetterboxModel  # noqa: E402


class TritonPythonModel(DetectModel if OPTIONS["detects"] else LetterboxModel):
    def initialize(self, args):
        kind, self._held = OPTIONS["gpu"], contextlib.ExitStack()
        cpu.SERVICE, remote.SERVICE = faulty.CPU, faulty.NVIMGCODEC.get(kind)
        model.PATIENCE_S = OPTIONS["patience_s"] or model.PATIENCE_S
        if kind == "emulated":
            self._held.enter_context(emulation.gpu(kind, shared=True))
            config = json.loads(args["model_config"])
            config["instance_group"][0].update(kind="KIND_GPU", gpus=[0])
            args = {**args, "model_instance_kind": "GPU", "model_config": json.dumps(config)}
        super().initialize(args)

    def execute(self, requests):
        if "lose_the_gpu" in requests[0].parameters():
            emulation.lose_the_gpu()
        with contextlib.ExitStack() as patches:
            if target := json.loads(requests[0].parameters() or "{}").get("raise_in"):
                patches.enter_context(mock.patch(target, side_effect=RuntimeError("a bug")))
            responses = super().execute(requests)
        Path(__file__).with_name("ready.txt").write_text(str(self.is_ready()))
        return responses
