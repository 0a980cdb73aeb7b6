"""Instances that are talking to their server when it dies."""

from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from tritonclient.utils import InferenceServerException

from tests.support import faulty, jpeg
from tests.support.served.harness import add_model, serving, wait_for

# The stub looks for its server every 300 ms, so the last line runs before it has noticed.
LOSES_ITS_SERVER = """
    def execute(self, requests):
        import logging, os, time

        server = os.getppid()
        os.kill(server, 9)
        while os.getppid() == server:
            time.sleep(0.001)
        {}
"""


@pytest.mark.parametrize(
    "statement",
    [
        pytest.param("logging.getLogger('triton_letterbox').info('a'); time.sleep(600)", id="log"),
        pytest.param("return super().execute(requests)", id="metrics"),
        pytest.param("__import__('ctypes').PyDLL(None).sleep(600)", id="GIL"),
    ],
)
def test_a_busy_instance_ends_with_its_server(models, statement):
    add_model(models)
    with (models / "letterbox/1/model.py").open("a") as program:
        program.write(LOSES_ITS_SERVER.format(statement))
    with serving(models) as triton, ThreadPoolExecutor(1) as pool:
        family = psutil.Process(triton.pid).children(recursive=True)
        assert family
        pool.submit(triton.reap)
        with pytest.raises(InferenceServerException):
            triton.infer([jpeg()])
        wait_for(lambda: all(map(faulty.has_ended, family)))
