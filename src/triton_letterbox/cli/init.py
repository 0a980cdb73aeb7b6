"""Write a model repository."""

import argparse
from pathlib import Path

from triton_letterbox.cli.options import add_settings, chosen_settings
from triton_letterbox.triton import repository


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", metavar="DIR", type=Path, help="a new or existing repository")
    add_settings(parser)


def main(options: argparse.Namespace) -> int:
    model = repository.write(options.directory, chosen_settings(options))
    print(f"Wrote {str(model)!r}")
    return 0
