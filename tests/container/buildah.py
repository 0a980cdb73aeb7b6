"""Building and running images with buildah, which needs root but no container engine."""

import ast
import json
import os
import ssl
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psutil

# These settings of pip say how this machine reaches its package index.
_NETWORK_SETTINGS = ("index-url", "extra-index-url", "trusted-host", "proxy", "default-timeout")
# A running container has its own processes, and a network that holds nothing but a loopback.
_ISOLATED = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
_ISOLATED += ["sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def output(*words, **options):
    """Run a command, and return what it prints. Its errors go to the test's report."""
    return subprocess.check_output([*map(str, words)], text=True, **options)


@contextmanager
def folder_in_memory():
    """Give a temporary folder on a tmpfs. vfs copies every layer, which takes a disk minutes."""
    assert os.geteuid() == 0, "building an image without an engine needs root"
    with tempfile.TemporaryDirectory(prefix="buildah-") as folder:
        output("mount", "--types=tmpfs", "--options=size=12g,mode=755", "tmpfs", folder)
        try:
            yield Path(folder)
        finally:
            output("umount", "--lazy", folder)


def pip_mounts(folder):
    """Return the options that lend this machine's index and certificates to pip in a container."""
    lines = output(sys.executable, "-m", "pip", "config", "list").splitlines()
    lines.sort(key=lambda line: line.startswith(":env:"))  # a variable overrides the files
    pairs = (line.partition(".")[2].split("=", 1) for line in lines)
    own = {name: " ".join(ast.literal_eval(value).split()) for name, value in pairs}
    settings = {name: own[name] for name in _NETWORK_SETTINGS if name in own}
    settings["compile"] = "no"  # pip would spend much of its time on modules that nothing imports
    mounts = [f"--volume={folder}/pip.conf:/etc/pip.conf:ro"]
    if certificates := own.get("cert") or ssl.get_default_verify_paths().cafile:
        settings["cert"] = "/etc/pip.crt"
        mounts.append(f"--volume={certificates}:/etc/pip.crt:ro")
    text = "".join(f"{name} = {value}\n" for name, value in settings.items())
    (folder / "pip.conf").write_text(f"[global]\n{text}")
    return mounts


class Buildah:
    """buildah, with all its storage in one folder. It never pulls an image."""

    def __init__(self, folder):
        storage = f"--root={folder}/storage", f"--runroot={folder}/run", "--storage-driver=vfs"
        self.words = ["env", f"TMPDIR={folder}", "BUILDAH_ISOLATION=chroot", "buildah", *storage]
        self.pip_mounts = pip_mounts(folder)

    def __call__(self, *arguments):
        return output(*self.words, *arguments).strip()

    def build(self, dockerfile, context, tag, **arguments):
        # Only Docker's format of an image has a health check.
        options = ["--pull-never", "--format=docker", f"--file={dockerfile}", f"--tag={tag}"]
        options += [f"--build-arg={name}={value}" for name, value in arguments.items()]
        subprocess.run([*self.words, "build", *options, *self.pip_mounts, context], check=True)


class Container:
    """A container of an image, whose files are in the folder `root`."""

    def __init__(self, buildah, image):
        self.buildah = buildah
        self.name = buildah("from", "--pull-never", "--shm-size=2g", image)
        self.root = Path(buildah("mount", self.name))

    @property
    def config(self):
        """The image's `Cmd`, `Entrypoint`, `Healthcheck` and so on."""
        return json.loads(self.buildah("inspect", self.name))["Docker"]["config"]

    def command(self, *words, options=()):
        """Return the host's command that runs `words` in here, as the image's user."""
        return [*self.buildah.words, "run", *options, self.name, "--", *map(str, words)]

    def run(self, *words, options=()):
        return output(*self.command(*words, options=options))

    @contextmanager
    def started(self, words):
        """Start `words` behind the image's entrypoint, with no capabilities."""
        command = self.command(*self.config["Entrypoint"], *words, options=["--cap-drop=all"])
        with subprocess.Popen([*_ISOLATED, *command], stdout=subprocess.PIPE, text=True) as process:
            try:
                yield Running(self, process)
            finally:
                process.kill()


class Running:
    """A container that has been started. `process` prints its output, and ends with its status."""

    def __init__(self, container, process):
        self._container, self.process = container, process

    def find(self, name):
        """Return a process whose program has this name."""
        everyone = psutil.Process(self.process.pid).children(recursive=True)
        return next(each for each in everyone if each.name() == name)

    def _enter(self, *namespaces):
        (first,) = psutil.Process(self.process.pid).children()
        return ["nsenter", f"--target={first.pid}", *namespaces]

    def execute(self, words):
        """Run a command as `docker exec` and a probe do, which is without the entrypoint."""
        command = [*self._enter("--net", "--pid", "--mount"), *self._container.command(*words)]
        return subprocess.run(command, stdout=subprocess.PIPE, text=True)

    def from_outside(self, script, folder):
        """Run Python code on the host, in the container's network, and return what it prints."""
        return output(*self._enter("--net"), sys.executable, "-c", script, cwd=folder)
