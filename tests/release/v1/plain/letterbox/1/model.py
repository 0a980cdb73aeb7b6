"""The letterbox model. Its settings are in ../config.pbtxt."""

from triton_letterbox.triton.model import LetterboxModel


class TritonPythonModel(LetterboxModel):
    pass
