"""The part that a network plays, which decides what messages call it and its settings."""

from collections.abc import Mapping
from typing import NamedTuple

from triton_letterbox.core.settings import SECOND_SETTINGS


class Role(NamedTuple):
    """The detector, or the second model.

    Both are described by settings of the detector's names. `renamed` has what the user calls those.
    """

    noun: str
    renamed: Mapping[str, str]

    def __reduce__(self) -> str:
        """Pickle a role as the name of its constant, since roles are compared by identity."""
        return "DETECTOR" if self is DETECTOR else "SECOND"

    def who(self, name: str) -> str:
        """Return the words for a model in a message, such as "the detector 'yolo'"."""
        return f"the {self.noun} {name!r}"

    def setting(self, name: str) -> str:
        """Return the user's name for a setting, such as second_width for width."""
        return self.renamed.get(name, name)

    def option(self, name: str) -> str:
        """Return the same as an option, such as --second-width."""
        return "--" + self.setting(name).replace("_", "-")


DETECTOR, SECOND = Role("detector", {}), Role("second model", SECOND_SETTINGS)
