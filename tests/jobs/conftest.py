import uuid

import pytest

from tests.jobs.object_stores import dropping_proxy, s3_environment, seaweedfs
from tests.support.served.harness import wait_for


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    """The port of a SeaweedFS on loopback, and a file system that writes to it."""
    from s3fs import S3FileSystem

    with seaweedfs(tmp_path_factory.mktemp("seaweedfs")) as (server, port):

        def listening():
            return [each.laddr for each in server.net_connections() if each.status == "LISTEN"]

        wait_for(lambda: ("127.0.0.1", port) in listening())
        assert {address.ip for address in listening()} == {"127.0.0.1"}
        with pytest.MonkeyPatch.context() as patch:
            for name, value in s3_environment(f"http://127.0.0.1:{port}").items():
                patch.setenv(name, value)
            system = S3FileSystem(skip_instance_cache=True)
            system.connect()
        yield port, system


@pytest.fixture
def s3(s3_server, monkeypatch):
    """A new bucket, which this process and its children reach through a `dropping_proxy`.

    It is the proxy's state, with `bucket` as an s3:// URL and `put(files)` for bytes by name.
    """
    (port, system), bucket = s3_server, f"s3://set-{uuid.uuid4().hex}"
    system.mkdir(bucket)
    with dropping_proxy(port) as s3:
        for name, value in s3_environment(s3.url).items():
            monkeypatch.setenv(name, value)
        s3.bucket, s3.system = bucket, system
        s3.put = lambda files: system.pipe({f"{bucket}/{n}": data for n, data in files.items()})
        yield s3
