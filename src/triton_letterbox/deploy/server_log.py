"""Picking out of Triton's log what the user of a command needs to see."""

import contextlib
import json
import re
import signal
from collections.abc import Iterator

_MODEL_WARNING = re.compile(r"^W\d{4} .*?\] \"?[\w.+@-]+/[\w.+@-]+: (.*?)\"?$", re.M)
# Triton's other parts also log errors that do not stop it, such as that there is no GPU.
_ERROR = re.compile(r"^E\d{4} \S+ +\d+ (?:model_\w+|main|\w+_server)\.cc:\d+\] (.*)$", re.M)
_SYNTAX_ERROR = re.compile(r"Error parsing text-format [\w.]+: (.*)")
_UNREADABLE = re.compile(r"failed to read text proto from (.*)")
_OF_A_MODEL = re.compile(
    r"(?:failed to load(?: model)?|Poll failed for model directory) '(.*?)'(?: version \d+)?: (.*)",
    re.S,
)
_STATUS = re.compile(r"\A(?:Internal|Invalid argument|Not found|Unavailable|Unsupported|Unknown): ")
_OWN_EXCEPTION = "TritonModelException: "
_ROUTINE = re.compile(r"[IW]\d{4} |[|+]|$")  # the log's other levels, and its tables
_LAST_LINES = 20


def model_warnings(log: str) -> list[str]:
    """Return what the letterbox and detect models warned of, each once."""
    return list(dict.fromkeys(_MODEL_WARNING.findall(log)))


def _unquoted(message: str) -> str:
    """Return a message as it was before Triton wrote it as a JSON string, as new releases do."""
    with contextlib.suppress(ValueError):
        return str(json.loads(message))
    return message


def _reasons(log: str, briefly: bool) -> Iterator[str]:
    # protobuf logs what is wrong with a file, and then Triton logs which file that was.
    mistakes = iter(_SYNTAX_ERROR.findall(log))
    for message in map(_unquoted, _ERROR.findall(log)):
        of_a_model = _OF_A_MODEL.match(message)
        reason = _STATUS.sub("", of_a_model[2] if of_a_model else message)
        reason, _, traceback = reason.partition("\n\nAt:\n")
        if file := _UNREADABLE.match(reason):
            yield f"cannot read {file[1]!r}: {next(mistakes, 'it is no model configuration')}"
        elif briefly or not of_a_model:
            yield re.sub(r"\A\w+(?:Error|Exception): ", "", reason)
        elif reason.startswith(_OWN_EXCEPTION) or not traceback.strip():
            yield f"the model {of_a_model[1]!r}: {reason.removeprefix(_OWN_EXCEPTION)}"
        else:
            yield f"the model {of_a_model[1]!r}: {reason}, at {traceback.splitlines()[0].strip()}"


def why_it_failed(log: str, status: int, briefly: bool = False) -> str:
    """Return why a server with this log and exit status did not start, with a line for each reason.

    With `briefly`, the names of models and of exceptions are left out. After a crash, or if no
    reason is recognised, the last unusual lines of the log follow.
    """
    reasons = list(dict.fromkeys(_reasons(log, briefly)))
    is_explained = reasons and not any("is not healthy" in reason for reason in reasons)
    if status < 0:
        reasons.append(f"it was ended by signal {-status} ({signal.strsignal(-status)})")
    elif is_explained:
        return "\n".join(reasons)
    elif not reasons:
        reasons.append(f"it exited with status {status}")
    unusual = [line for line in log.split("\n") if not _ROUTINE.match(line)]
    return "\n".join([*reasons, *(f"  {line}" for line in unusual[-_LAST_LINES:])])
