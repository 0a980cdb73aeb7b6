"""A real S3 server behind a proxy that drops connections, and a mock of Google's store."""

import json
import os
import re
import socket
import socketserver
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import parse_qsl, unquote, urlsplit

import psutil

from tests.client.datasets.web_server import serving

KEY, SECRET = "test-key", "test-secret"
_SERVICES = ("master", "volume", "filer", "s3")


def _free_ports(count):
    with ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [each.getsockname()[1] for each in sockets]


@contextmanager
def seaweedfs(folder):
    """Start SeaweedFS, and yield its process and the port at which it will speak S3."""
    keys = [{"accessKey": KEY, "secretKey": SECRET}]
    identity = {"name": "test", "credentials": keys, "actions": ["Admin", "Read", "List", "Write"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    names = [f"{service}.port{kind}" for service in _SERVICES for kind in ("", ".grpc")]
    ports = dict(zip(names, _free_ports(len(names)), strict=True))
    flags = ports | {"ip": "127.0.0.1", "ip.bind": "127.0.0.1", "s3.ip.bind": "127.0.0.1"}
    flags |= {"dir": folder, "master.telemetry": "false", "master.volumeSizeLimitMB": 256}
    flags |= {"s3": "true", "s3.config": "s3.json", "s3.port.iceberg": 0, "volume.max": 200}
    flags |= {"s3.localSocket": "s3.sock", "filer.localSocket": "filer.sock"}
    command = [Path(sys.prefix, "seaweedfs/bin/weed"), "server"]
    command += [f"-{name}={value}" for name, value in flags.items()]
    with (
        (folder / "log").open("w") as log,
        psutil.Popen(command, cwd=folder, stdout=log, stderr=subprocess.STDOUT) as server,
    ):
        try:
            yield server, ports["s3.port"]
        finally:
            sockets = [Path(each.laddr) for each in server.net_connections("unix") if each.laddr]
            server.kill()
            for path in sockets:  # It puts some in /tmp.
                (folder / path).unlink(missing_ok=True)


def s3_environment(url):
    """Static keys and no files of settings, so that boto asks nothing but `url`."""
    return {
        "AWS_ENDPOINT_URL": url,
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }


@contextmanager
def dropping_proxy(port):
    """Yields its state. `cut(request)` gives the bytes of a response to let through, or None.

    A request is the text of its first line and headers. `requests` lists them all.
    """
    state = SimpleNamespace(cut=lambda request: None, requests=[])

    class Handler(socketserver.BaseRequestHandler):
        left = None

        def handle(self):
            with suppress(OSError), socket.create_connection(("127.0.0.1", port)) as server:
                for each in server, self.request:
                    each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(target=self._ask, args=[server], daemon=True).start()
                while data := server.recv(1 << 16):
                    self.request.sendall(data[: self.left])
                    if self.left is not None:
                        self.left -= len(data)
                        if self.left <= 0:
                            return

        def _ask(self, server):
            with suppress(OSError):
                while data := self.request.recv(1 << 16):
                    if data.startswith((b"GET ", b"HEAD ")):
                        state.requests.append(request := data.decode())
                        self.left = state.cut(request)
                    server.sendall(data)
                server.shutdown(socket.SHUT_RDWR)

    with serving(Handler) as state.url:
        yield state


@contextmanager
def google_storage(objects):
    """Serve a bucket's `objects` by Google's JSON API, and yield the environment for gcsfs."""

    def facts(name):
        return {"bucket": "set", "name": name, "size": len(objects[name]), "generation": "1"}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            url = urlsplit(self.path)
            name, query = unquote(url.path.partition("/o/")[2]), dict(parse_qsl(url.query))
            if not name:
                prefix = query.get("prefix", "")
                rests = [each.removeprefix(prefix) for each in objects if each.startswith(prefix)]
                items = [facts(prefix + rest) for rest in rests if "/" not in rest]
                below = {prefix + rest.split("/")[0] + "/" for rest in rests if "/" in rest}
                body = json.dumps({"items": items, "prefixes": sorted(below)}).encode()
            elif name not in objects:
                return self.send_error(404)
            elif query.get("alt") == "media":
                start, last = map(int, re.findall(r"\d+", self.headers["Range"]))
                body = objects[name][start : last + 1]
            else:
                body = json.dumps(facts(name)).encode()
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            return self.wfile.write(body)

        def log_message(self, *arguments):
            pass

    with serving(Handler) as url:
        # Without the last three, gcsfs would ask Google's other services about its surroundings.
        yield {
            "STORAGE_EMULATOR_HOST": url,
            "FSSPEC_GS_TOKEN": "anon",
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
            "GCSFS_NO_TELEMETRY": "true",
            "NO_GCE_CHECK": "true",
        }
