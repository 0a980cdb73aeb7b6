"""Running a command with Docker's default /dev/shm, in a mount namespace of its own."""

import subprocess

import pytest

_MOUNT = 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"'
PREFIX = ["unshare", "--map-root-user", "--mount", "sh", "-c", _MOUNT, "sh"]


def _is_allowed():
    try:
        return subprocess.run([*PREFIX, "true"], capture_output=True).returncode == 0
    except FileNotFoundError:
        return False


needs_a_mount = pytest.mark.skipif(not _is_allowed(), reason="needs a mount namespace")
