"""Settings as command-line options."""

import argparse
from dataclasses import fields

from triton_letterbox import cuda
from triton_letterbox.settings import Settings


def add_settings(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("settings")
    defaults = Settings()
    for setting in fields(Settings):
        group.add_argument(
            *dict.fromkeys((f"--{setting.name.replace('_', '-')}", f"--{setting.name}")),
            metavar="N" if isinstance(setting.default, int) else "TEXT",
            help=f"{setting.metadata['meaning']} (default: {defaults.text(setting.name)})",
        )


def chosen_settings(options: argparse.Namespace) -> dict[str, str]:
    """The settings that were given. Raises ValueError for a bad one."""
    given = {setting.name: getattr(options, setting.name) for setting in fields(Settings)}
    chosen = {name: value for name, value in given.items() if value is not None}
    Settings.parse(chosen)
    return chosen


def for_this_machine(chosen: dict[str, str]) -> dict[str, str]:
    """Keep Triton from placing the model on a GPU that we cannot use."""
    settings = Settings.parse(chosen)
    if not cuda.wants_gpu(settings):
        return chosen
    with cuda.or_else_the_cpu(settings):
        cuda.Gpu(settings.device_index or 0)
        return chosen
    return {**chosen, "device": "cpu"}
