"""`Letterbox` and `Detector` in the workers of PyTorch's `DataLoader`, and under cloudpickle."""

import os
import pickle
import subprocess
import sys
import uuid
from pathlib import Path

import psutil
import pytest

from tests.pipeline.test_pickling import FILES, each_class, plain, users_folder
from tests.support import ROOT
from tests.support.served.harness import wait_for

__all__ = ["users_folder"]

# It closes nothing, and its persistent workers are still there when it ends.
PROGRAM = """
import os, sys
from torch.utils.data import DataLoader
from tests.pipeline.test_pickling import FILES, detector_on, letterbox_on, plain

class Images:
    def __init__(self, device):
        self.letterbox, self.detector = letterbox_on(device), detector_on(device)

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return os.getpid(), self.letterbox(FILES[index:]), self.detector(FILES[index:])

if __name__ == "__main__":
    device, method, persistent = sys.argv[1:]
    images = Images(device)
    expected = [plain([*images[index][1:]]) for index in range(4)]
    loader = DataLoader(
        images,
        batch_size=None,
        num_workers=2,
        multiprocessing_context=method or None,
        persistent_workers=persistent == "True",
    )
    rows = [row for epoch in range(2) for row in loader]
    assert [plain([*row[1:]]) for row in rows] == expected * 2
    print(len({row[0] for row in rows}))
"""


def running_with(mark):
    """Return the processes that have `mark` in their environment."""
    processes = psutil.process_iter(["environ"])
    return [each for each in processes if mark in (each.info["environ"] or ())]


@pytest.mark.parametrize(
    ("device", "method", "persistent"),
    [
        ("cpu", "", False),
        ("cpu", "", True),
        ("cpu", "spawn", True),
        ("cpu", "forkserver", True),
        pytest.param("cuda", "spawn", True, marks=pytest.mark.gpu),
    ],
)
def test_workers_give_the_same_results_and_leave_nothing_behind(device, method, persistent):
    Path("train.py").write_text(PROGRAM)
    mark = f"TEST_{uuid.uuid4().hex}"
    ended = subprocess.run(
        [sys.executable, "train.py", device, method, str(persistent)],
        env=os.environ | {"PYTHONPATH": str(ROOT), mark: "1"},
        capture_output=True,
        text=True,
        timeout=280,
    )
    assert (ended.returncode, ended.stdout) == (0, "2\n" if persistent else "4\n"), ended.stderr
    assert "Traceback" not in ended.stderr
    wait_for(lambda: not running_with(mark))


@each_class
def test_cloudpickle_carries_one_inside_a_closure(make):
    from ray import cloudpickle  # not before ray_cluster.py has set Ray's environment

    with make("cpu") as original, pickle.loads(cloudpickle.dumps(lambda: original))() as again:
        assert again is not original
        assert plain(again(FILES)) == plain(original(FILES))
