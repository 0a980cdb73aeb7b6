"""Reading a tritonserver's command line, which decides what a model's configuration means."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

_CACHE_FLAGS = ("--cache-config", "--response-cache-byte-size")


def values_of(flag: str, arguments: Sequence[str]) -> list[str]:
    """Return every value that a server's command line gives for `flag`, in order.

    As in getopt_long, a name may be shortened, and its value may be the next argument. The server
    refuses any short name that could mean another flag too.
    """
    values = []
    for argument, following in zip(arguments, [*arguments[1:], ""], strict=False):
        name, equals, value = argument.partition("=")
        if len(name) > len("--p") and flag.startswith(name):
            values.append(value if equals else following)
    return values


def parent_arguments() -> list[str]:
    """Return the command line of this process's parent, which for a model is its server."""
    try:
        return os.fsdecode(Path(f"/proc/{os.getppid()}/cmdline").read_bytes()).split("\0")
    except OSError:
        return []


@dataclass(frozen=True)
class ServerFlags:
    """The arguments of a tritonserver that is running, or is about to start."""

    arguments: Sequence[str] = ()

    @classmethod
    def of_parent(cls) -> "ServerFlags | None":
        """Return the flags of the server that runs this model, or None if they cannot be known.

        A program that embeds Triton sets its options through the API, and not by these flags.
        """
        program, *arguments = parent_arguments() or [""]
        return cls(arguments) if Path(program).name == "tritonserver" else None

    def values(self, *flags: str) -> list[str]:
        """Return every value that is given for any of these flags."""
        return [value for flag in flags for value in values_of(flag, self.arguments)]

    def value(self, flag: str, default: str = "") -> str:
        """Return the value that counts for `flag`, which is the last one."""
        return [default, *self.values(flag)][-1]

    def is_on(self, flag: str, default: bool) -> bool:
        """Return the value of a boolean flag."""
        return self.value(flag, str(default)).lower() in ("true", "on", "1")

    @property
    def config_name(self) -> str:
        """The NAME for which a model's configs/NAME.pbtxt replaces its config.pbtxt, or ""."""
        return self.value("--model-config-name")

    @property
    def has_cache(self) -> bool:
        """Whether the server has a response cache, without which a model's setting is ignored."""
        return bool(self.values(*_CACHE_FLAGS))

    @property
    def repositories(self) -> list[str]:
        """The paths of the model repositories, as they were given."""
        return self.values("--model-repository", "--model-store")

    def asks_to_load(self, model: str) -> bool:
        """Return whether the server loads `model` at its start, other than for an ensemble."""
        is_explicit = self.value("--model-control-mode").lower() == "explicit"
        return not is_explicit or bool({model, "*"} & {*self.values("--load-model")})
