"""The detect model. Its settings are in ../config.pbtxt."""

from triton_letterbox.triton.detect import DetectModel


class TritonPythonModel(DetectModel):
    pass
