"""A Triton model that stands in for a busy detector, and returns the tensor that it was given."""

import time

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    delay_s = 3  # once, so that the tensors waiting for it overflow Triton's CUDA pool

    def execute(self, requests):
        time.sleep(self.delay_s)
        self.delay_s = 0
        return [
            pb_utils.InferenceResponse([pb_utils.Tensor("seen", request.inputs()[0].as_numpy())])
            for request in requests
        ]
