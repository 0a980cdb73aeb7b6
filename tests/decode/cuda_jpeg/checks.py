"""Assertions that the tests of sequential and progressive files share."""

from tests.support import assert_failed_row, assert_row, jpeg

SEQUENTIAL = jpeg(50, 60)


def assert_all_exact(letterbox, files, reference=None):
    batch = letterbox(files)
    for row, file in enumerate(files):
        assert_row(batch, row, reference or file)


def assert_refused(letterbox, files, code, reason="", mate=SEQUENTIAL):
    """The good `mate` on each side must be of their kind, so that it shares their sub-batch."""
    batch = letterbox([mate, *files, mate])
    for row in range(1, len(files) + 1):
        assert_failed_row(batch, row, code)
        assert reason in batch.errors[row].message
    assert_row(batch, 0, mate)
    assert_row(batch, -1, mate)
