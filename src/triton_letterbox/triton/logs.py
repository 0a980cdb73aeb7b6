"""Sending this package's log to Triton's."""

import logging

import triton_python_backend_utils as pb_utils


class _TritonLog(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.ERROR:
            pb_utils.Logger.log_error(self.format(record))
        elif record.levelno >= logging.WARNING:
            pb_utils.Logger.log_warn(self.format(record))
        else:
            pb_utils.Logger.log_info(self.format(record))


def log_to_triton(instance: str) -> None:
    """Make Triton's log the only one, and start each line with the instance's name."""
    handler = _TritonLog()
    handler.setFormatter(logging.Formatter("%(who)s: %(message)s", defaults={"who": instance}))
    package = logging.getLogger("triton_letterbox")
    package.handlers, package.propagate = [handler], False
    package.setLevel(logging.INFO)
