"""A model that `run` calls on a server."""

import argparse
from collections.abc import Collection, Generator, Iterable, Mapping
from pathlib import Path

from letterbox_client import Record
from letterbox_client.connection import Connection
from letterbox_client.model import Model, Reply
from letterbox_client.results import BATCH_OUTPUTS, detection_outputs, found_in
from triton_letterbox.cli.job import facts
from triton_letterbox.cli.job.model import JobModel, Outcome
from triton_letterbox.cli.options import chosen_settings
from triton_letterbox.core.labels import read_labels
from triton_letterbox.core.settings import DetectSettings
from triton_letterbox.modelspec import onnx_detector
from triton_letterbox.networks import onnx_file


def _facts(
    model: Model, options: argparse.Namespace, overrides: Mapping[str, str]
) -> dict[str, str]:
    """Return what can be seen of a served model. A server at --url does not show its files."""
    settings = model.settings()
    known = {"the model": f"{model.name!r} on a server", **facts.of_settings(settings), **overrides}
    own = {name: text for name, text in model.parameters.items() if name not in known}
    known["the model's other parameters"] = facts.of_parameters(own)
    if not (repository := options.model_repository):
        return known | {"the weights": "behind --url"}
    chosen, others = chosen_settings(options), []
    known["the weights"] = "in a repository"
    for name in chosen.keys() & {"detector", "second_model"}:
        if file := onnx_detector.file_for(chosen[name], repository):
            known[f"the weights of {name}"] = onnx_file.digest_of(onnx_file.read(file).paths)
        else:
            others.append(chosen[name])
    if labels := DetectSettings.parse_one("second_labels", chosen.get("second_labels")):
        known["--second-labels"] = facts.of_names(read_labels(Path(labels)))
    if not model.parameters:  # It is an ensemble, whose steps got the settings.
        known["the settings given"] = facts.of_parameters(chosen)
    return known | facts.of_repository(repository, model.name, others)


def served_model(
    connection: Connection, options: argparse.Namespace, overrides: Mapping[str, str]
) -> JobModel:
    """Return the model that `options` name, to be called with the request parameters `overrides`.

    Raises ServerError if it lacks an output that `run` needs.
    """
    model = connection.model(options.model)
    detects = isinstance(model.settings(), DetectSettings)
    results = detection_outputs(model) if detects else []
    model.require(results if detects else BATCH_OUTPUTS)

    def outcomes(
        records: Iterable[Record], wanted: Collection[str]
    ) -> Generator[list[Outcome], None, None]:
        outputs = [*dict.fromkeys((*results, *wanted))]
        for record, (arrays, error) in connection.ask(model, records, outputs, overrides=overrides):
            reply = Reply({name: arrays[name] for name in results}, error)
            found = found_in(model, reply) if detects and not error else None
            yield [Outcome(record, error, found, {name: arrays[name] for name in wanted})]

    return JobModel(
        model.name,
        model.settings(),
        model.hides_pixels,
        format=model.format if detects else None,
        outputs=model.outputs,
        names={},
        max_bytes=model.max_bytes,
        facts=_facts(model, options, overrides),
        outcomes=outcomes,
    )
