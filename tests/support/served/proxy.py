"""An HTTP proxy before a test's server, which counts requests and can refuse them or speak TLS."""

import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import urllib3

_LENGTH = "Inference-Header-Content-Length"


@contextmanager
def proxy(triton, tls=None):
    """Yields its state. `refuse(body)` gives a status in place of an inference, or None."""
    state = SimpleNamespace(refuse=lambda body: None, delay_s=0, now=0, most=0, calls=[])
    lock = threading.Lock()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if self.path.endswith("/infer"):
                with lock:
                    state.calls.append(SimpleNamespace(time=time.monotonic(), body=body))
                    state.now += 1
                    state.most, status = max(state.most, state.now), state.refuse(body)
                time.sleep(state.delay_s)
                with lock:
                    state.now -= 1
                if status:
                    return self.send_error(status)
            with urllib3.connection_from_url(triton.address.url("http")) as http:
                reply = http.urlopen(self.command, self.path, body, dict(self.headers))
            self.send_response(reply.status)
            self.send_header("Content-Length", str(len(reply.data)))
            if _LENGTH in reply.headers:
                self.send_header(_LENGTH, reply.headers[_LENGTH])
            self.end_headers()
            self.wfile.write(reply.data)

        do_GET = do_POST

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket.listen(64)
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        state.url = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield state
        finally:
            server.shutdown()
