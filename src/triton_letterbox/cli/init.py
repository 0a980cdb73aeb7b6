"""Write a model repository."""

import argparse
from pathlib import Path

from triton_letterbox.cli.options import add_settings, chosen_settings
from triton_letterbox.core import parsers
from triton_letterbox.core.settings import DetectSettings
from triton_letterbox.deploy.launch import checked_network, print_report
from triton_letterbox.modelspec import onnx_detector, repository


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options of `init` to its parser."""
    parser.add_argument("directory", metavar="DIR", type=Path, help="a new or existing repository")
    parser.add_argument(
        "--name", help="of the model (default: letterbox; with --detector, detect or ensemble)"
    )
    parser.add_argument(
        "--ensemble",
        action="store_true",
        help="with --detector, write the letterbox model and a plain ensemble in place of detect",
    )
    add_settings(parser, DetectSettings)


def _name(given: str | None, default: str) -> str:
    try:
        return default if given is None else parsers.model_name(given)
    except ValueError as expected:
        raise ValueError(f"--name must be {expected}, not {given!r}") from None


def main(options: argparse.Namespace) -> int:
    """Write the models that the options ask for, and return 0."""
    chosen, folder = chosen_settings(options), options.directory
    if options.ensemble and "detector" not in chosen:
        raise ValueError("--ensemble needs --detector NAME")
    file = onnx_detector.file_for(chosen["detector"], folder) if "detector" in chosen else None
    if options.ensemble and file:
        raise ValueError("an ensemble needs a detector in the repository: leave out --ensemble")
    if file:
        name = _name(options.name, repository.DETECT)
        model = repository.write_onnx(folder, checked_network(file, chosen), name, say=print_report)
    elif options.ensemble:
        model = repository.write_ensemble(folder, chosen, _name(options.name, repository.ENSEMBLE))
    elif "detector" in chosen:
        name = _name(options.name, repository.DETECT)
        model = repository.write_detect(folder, chosen, name, print_report)
    else:
        model = repository.write(folder, chosen, _name(options.name, repository.LETTERBOX))
    print(f"Wrote {str(model)!r}")
    return 0
