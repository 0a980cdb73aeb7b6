"""A web server for a folder, which can lack features and fail in the ways that real ones do."""

import gzip
import hashlib
import os
import re
import threading
from contextlib import contextmanager, suppress
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace


@contextmanager
def serving(handler):
    """Yields the URL of a server on loopback."""

    class Server(ThreadingHTTPServer):
        request_queue_size = 256

        def finish_request(self, *arguments):
            with suppress(ConnectionError):  # A reader hangs up once it has seen enough.
                super().finish_request(*arguments)

    with Server(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextmanager
def web_server(folder):
    """Yields its state. `fault(request)` gives a status, "drop", "cut", "stall" or None.

    A body is cut, or stalls, after `cut_at` bytes.
    """
    state = SimpleNamespace(fault=lambda request: None, cut_at=20_000, requests=[])
    state.has_range = state.has_head = state.has_version = True
    state.compresses, ended = False, threading.Event()

    class Handler(SimpleHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def __init__(self, *arguments):
            super().__init__(*arguments, directory=folder)

        def do_GET(self):
            path = Path(self.translate_path(self.path))
            start = int(re.search(r"\d+", self.headers.get("Range", "0"))[0])
            request = SimpleNamespace(method=self.command, name=path.name, start=start)
            request.target, request.headers = self.path, self.headers
            state.requests.append(request)
            if self.command == "HEAD" and not state.has_head:
                return self.send_error(501)
            if isinstance(fault := state.fault(request), int):
                return self.send_error(fault)
            self.close_connection = bool(fault)
            if fault == "drop":
                return None
            if not os.path.isfile(path):  # noqa: PTH113
                return getattr(super(), f"do_{self.command}")()
            body = self._start(path.read_bytes(), start * state.has_range)
            if self.command == "GET":
                self.wfile.write(body[: state.cut_at if fault else None])
            return fault == "stall" and ended.wait()

        do_HEAD = do_GET

        def _start(self, data, start):
            self.send_response(206 if start else 200)
            if start:
                self.send_header("Content-Range", f"bytes {start}-{len(data) - 1}/{len(data)}")
            if state.has_version:
                self.send_header("ETag", f'"{hashlib.sha256(data).hexdigest()}"')
            if state.compresses:
                self.send_header("Content-Encoding", "gzip")
                data = gzip.compress(data, 1)
            self.send_header("Content-Length", str(len(data) - start))
            self.end_headers()
            return data[start:]

        def log_message(self, *arguments):
            pass

    with serving(Handler) as state.url:
        try:
            yield state
        finally:
            ended.set()
