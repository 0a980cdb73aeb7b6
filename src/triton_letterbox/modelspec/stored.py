"""Reading what the launcher and `doctor` need to know of the models in a repository."""

import contextlib
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tritonclient.grpc import model_config_pb2

from triton_letterbox.core.errors import SetupError
from triton_letterbox.core.settings import Settings, kind_for
from triton_letterbox.modelspec import config, json_model, pbtxt


class StoredModel(NamedTuple):
    """A model's folder, and its ModelConfig message, which is empty if it has no such file."""

    folder: Path
    config: Any

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def is_ensemble(self) -> bool:
        return bool(self.config.platform == "ensemble")

    @property
    def version_folder(self) -> Path:
        """The folder of the last version that Triton loads, where relative paths start."""
        return [self.folder / "1", *self.versions()][-1]

    @property
    def own_network(self) -> Path | None:
        """The ONNX file of a detect model, or None if its detector is another model."""
        path = self.version_folder / pbtxt.parameters(self.config).get("detector", "")
        return path if path.is_file() else None

    @property
    def own_second(self) -> Path | None:
        """The ONNX file of a detect model's second model, or None if that is no file."""
        path = self.version_folder / pbtxt.parameters(self.config).get("second_model", "")
        return path if path.is_file() else None

    @property
    def calls_a_model(self) -> bool:
        """Whether it is a detect model that sends its tensors to another model."""
        return "detector" in self.config.parameters and not self.own_network

    @property
    def may_use_gpu(self) -> bool:
        """Whether its instance groups let Triton place it on a GPU."""
        groups = self.config.instance_group
        return not groups or any(group.kind != group.KIND_CPU for group in groups)

    def settings(self) -> Settings:
        """Return the settings of a letterbox or detect model. Raises ValueError."""
        parameters = pbtxt.parameters(self.config)
        return config.settings_from(parameters, kind_for(parameters), self.version_folder)

    def versions(self) -> list[Path]:
        """Return the folders of the versions that its version_policy has Triton load."""
        folders = (path for path in folders_in(self.folder) if path.name.isdecimal())
        found = sorted(folders, key=lambda path: int(path.name))
        policy = self.config.version_policy
        if policy.HasField("specific"):
            return [path for path in found if int(path.name) in policy.specific.versions]
        return found if policy.HasField("all") else found[-(policy.latest.num_versions or 1) :]


def folders_in(folder: Path) -> list[Path]:
    """Return the folders in `folder`. In a repository, Triton takes each of them for a model."""
    return sorted(path for path in folder.glob("*") if path.is_dir())


def is_ours(model: Path) -> bool:
    """Return whether a model.py in the folder `model` imports our letterbox or detect model."""
    for program in model.glob("*/model.py"):
        with contextlib.suppress(OSError):
            text = program.read_bytes().replace(json_model.IMPORT.encode(), b"")
            if b"from triton_letterbox.triton." in text:
                return True
    return False


def our_models(repository: Path) -> list[str]:
    """Return the sorted names of a repository's letterbox and detect models."""
    return [folder.name for folder in folders_in(repository) if is_ours(folder)]


def models(repositories: Iterable[Path], config_name: str = "") -> list[StoredModel]:
    """Return the models, but for those whose configuration cannot be read. Triton reports them.

    `config_name` is the server's --model-config-name.
    """
    found = []
    for repository in repositories:
        for folder in folders_in(repository):
            with contextlib.suppress(SetupError, OSError):
                has_file = pbtxt.path_of(folder, config_name).exists()
                empty = model_config_pb2.ModelConfig()
                found.append(
                    StoredModel(folder, pbtxt.read(folder, config_name) if has_file else empty)
                )
    return found


def with_steps(names: Iterable[str], among: Sequence[StoredModel]) -> set[str]:
    """Return `names`, and the names of the models that those ensembles contain, at any depth."""
    found, new = set[str](), set(names)
    while new:
        found |= new
        ensembles = (model.config.ensemble_scheduling for model in among if model.name in new)
        new = {step.model_name for each in ensembles for step in each.step} - found
    return found


def any_chain(among: Iterable[StoredModel]) -> bool:
    """Return whether a request may pass from one of the models to another."""
    return any(model.is_ensemble or "detector" in model.config.parameters for model in among)


def gpus_of(group: Any, gpus: int) -> int:
    """Return how many of a server's `gpus` an instance group runs on. It is 0 for the CPU."""
    return 0 if group.kind == group.KIND_CPU else len(group.gpus) or gpus


def _image_bytes(model: StoredModel) -> int:
    """Return the bytes that a model hands Triton for one image, at 4 for each tensor value."""
    stored = pbtxt.parameters(model.config)
    try:
        given = {k: v for k, v in stored.items() if k in {"preprocessor", "width", "height"}}
        canvas = config.settings_from(given, Settings, model.version_folder)
    except ValueError:
        canvas = Settings()
    values = 3 * canvas.width * canvas.height
    sizes = {
        kind: math.prod(dims) if min(dims, default=0) > 0 else values
        for name, (_, dims) in pbtxt.tensors(model.config.output).items()
        if (kind := config.PICTURES.get(name))
    }
    return 4 * sizes.get("images", values * model.calls_a_model) + sizes.get("bgr", 0)


def largest_batch_bytes(among: Iterable[StoredModel], gpu: int) -> int:
    """Return the bytes of the largest full batch of tensors that any model makes on `gpu`."""
    largest = 0
    for model in among:
        groups = model.config.instance_group or [model_config_pb2.ModelInstanceGroup()]
        here = any(g.kind != g.KIND_CPU and (gpu in g.gpus or not g.gpus) for g in groups)
        if here and not model.is_ensemble:
            largest = max(largest, model.config.max_batch_size * _image_bytes(model))
    return largest
