"""A Python model that stands in for Triton's ONNX backend, which the `server` extra lacks.

It completes its configuration as that backend does for a dynamic export, and joins its requests
into one batch. It logs the size of each batch.
"""

import time
from pathlib import Path

import numpy as np
import onnxruntime
import triton_python_backend_utils as pb_utils

FILE = Path(__file__).with_name("export.onnx")


class TritonPythonModel:
    @staticmethod
    def auto_complete_config(config):
        config.add_input({"name": "images", "data_type": "TYPE_FP32", "dims": [3, -1, -1]})
        config.add_output({"name": "output0", "data_type": "TYPE_FP32", "dims": [-1, -1]})
        config.set_max_batch_size(4)
        config.set_dynamic_batching()
        return config

    def initialize(self, args):
        self.session = onnxruntime.InferenceSession(FILE, providers=["CPUExecutionProvider"])

    def execute(self, requests):
        parts = [pb_utils.get_input_tensor_by_name(each, "images").as_numpy() for each in requests]
        (output,) = self.session.run(None, {"images": np.concatenate(parts)})
        with FILE.with_name("sizes.txt").open("a") as log:
            print(len(output), file=log)
        time.sleep(0.05)  # so that other calls queue up, and could be joined
        rows = np.split(output, np.cumsum([len(part) for part in parts])[:-1])
        return [pb_utils.InferenceResponse([pb_utils.Tensor("output0", each)]) for each in rows]
