"""Which backend Triton picks for a model, and whether it finds that backend's library."""

from pathlib import Path

from triton_letterbox.modelspec.stored import StoredModel, folders_in

_PROGRAM = "model.py"
_BY_PLATFORM = {
    "tensorflow_savedmodel": "tensorflow",
    "tensorflow_graphdef": "tensorflow",
    "tensorrt_plan": "tensorrt",
    "onnxruntime_onnx": "onnxruntime",
    "pytorch_libtorch": "pytorch",
    "torch_aoti": "pytorch",
}
_BY_FILE = {  # in the order in which Triton looks for them
    "model.savedmodel": "tensorflow",
    "model.graphdef": "tensorflow",
    "model.plan": "tensorrt",
    "model.onnx": "onnxruntime",
    "model.xml": "openvino",
    "model.pt": "pytorch",
    "model.pt2": "pytorch",
    _PROGRAM: "python",
}


def backend_of(model: StoredModel) -> str | None:
    """Return the name of a model's backend, or None for an ensemble or if nothing names one."""
    config = model.config
    if model.is_ensemble:
        return None
    if config.backend or config.platform or config.default_model_filename:
        by_file = _BY_FILE.get(config.default_model_filename)
        return config.backend or _BY_PLATFORM.get(config.platform) or by_file
    # Triton looks only in the folder that sorts first, and then takes the name for MODEL.BACKEND.
    first = folders_in(model.folder)[:1]
    found = (name for file, name in _BY_FILE.items() for each in first if (each / file).exists())
    return next(found, model.name.partition(".")[2] or None)


def is_installed(backend: str, model: StoredModel, directory: Path) -> bool:
    """Return whether a server whose --backend-directory is `directory` can run the model."""
    runtime = model.config.runtime

    def is_found(library: str, *more: Path) -> bool:
        shared = any((each / library).exists() for each in (model.folder, *more))
        own = [(version / library).exists() for version in model.versions()]
        return shared or (bool(own) and all(own))

    if runtime != _PROGRAM and is_found(runtime or f"libtriton_{backend}.so", directory / backend):
        return True
    is_in_python = runtime in ("", _PROGRAM) and (directory / backend / _PROGRAM).exists()
    return is_in_python and is_found(
        "libtriton_python.so", directory / backend, directory / "python"
    )


def missing_programs(model: StoredModel) -> list[str]:
    """Return the Python files that Triton would run and that are not in the model's folder."""
    if backend_of(model) != "python" or model.config.runtime:
        return []
    name = model.config.default_model_filename or _PROGRAM
    return [f"{each.name}/{name}" for each in model.versions() if not (each / name).exists()]
