"""Checks of ONNX Runtime, which only a model whose network is an ONNX file needs."""

from collections.abc import Iterator

from triton_letterbox.core.errors import SetupError
from triton_letterbox.deploy.doctor.finding import Finding, from_error, ok, warn
from triton_letterbox.deploy.doctor.packages import version_of
from triton_letterbox.gpu import cuda
from triton_letterbox.networks import onnx_file
from triton_letterbox.networks.session import CUDA, GPU_EXTRAS

_PACKAGES = ("onnxruntime", "onnxruntime-gpu")
_REINSTALL = "uninstall onnxruntime and onnxruntime-gpu, then " + onnx_file.EXTRAS


def check() -> Iterator[Finding]:
    """Yield findings on the installed ONNX Runtime, and on whether it suits this machine."""
    installed = [f"{name} {version}" for name in _PACKAGES if (version := version_of(name))]
    if not installed:
        yield ok("no ONNX Runtime, so serving an ONNX file needs an extra such as `onnx`")
        return
    if len(installed) > 1:
        yield warn(f"{' and '.join(installed)} have overwritten each other's files", _REINSTALL)
        return
    try:
        onnx_file.require("onnx")
        runtime = onnx_file.require("onnxruntime")
        has_cuda = CUDA in runtime.get_available_providers()
    except SetupError as error:
        yield from_error("warn", error)
        return
    if cuda.gpu_count() and not has_cuda:
        yield warn(
            f"{installed[0]} cannot use the GPU, so an ONNX file runs on the CPU", GPU_EXTRAS
        )
    else:
        yield ok(f"{installed[0]}, for {'a GPU or the CPU' if has_cuda else 'the CPU'}")
