"""Keeping the parts of a job out of each other's results."""

import fnmatch
import os
from collections.abc import Iterable
from pathlib import Path

from letterbox_client.datasets import WHOLE, Part
from letterbox_client.datasets.listings import names_in
from letterbox_client.datasets.remote import URL
from letterbox_client.datasets.shards import format_by_name
from triton_letterbox.cli.job.layouts import PREVIEWS
from triton_letterbox.cli.job.resuming import stored_manifest


def _reaches(name: str, folder: Path) -> bool:
    """Return whether a path or a glob can stand for the pictures in a real `folder`."""
    steps = Path(os.path.realpath(os.path.expanduser(name))).parts  # noqa: PTH111
    if format_by_name(steps[-1]) and not Path(name).is_dir():
        return False
    for step, actual in zip(steps, folder.parts, strict=False):
        if step == "**":
            return True
        if step != actual and not fnmatch.fnmatchcase(actual, step):
            return False
    return True


def require_its_own_folder(out: Path, part: Part, inputs: Iterable[str]) -> None:
    """Raise ValueError if `out` holds another part, or if the `inputs` reach into it.

    The other parts would then find this one's pictures, and deal the files in another way.
    """
    stored = (stored_manifest(out) or {}).get("facts", {}).get("--shard", str(WHOLE))
    if stored not in (str(WHOLE), str(part)):
        fix = f"give each part its own, as in --out found/{part.number}"
        if not stored.endswith(f"/{part.count}"):
            fix = f"{part.count} parts divide the inputs in another way, so give them new folders"
        raise ValueError(f"{str(out)!r} holds the results of --shard {stored}: {fix}")
    pictures = out.resolve() / PREVIEWS
    for given in (each for each in inputs if not URL.match(each)):
        if any(_reaches(name, pictures) for name in {given, *names_in(given)}):
            raise ValueError(
                f"--out is inside the input {given!r}, where the other parts would take its "
                "pictures for theirs: give a folder outside it"
            )
