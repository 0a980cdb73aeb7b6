"""Offer a server ten times what it can take, from clients of which most leave after a second."""

import argparse
import asyncio
import itertools
import socket
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

import grpc
import numpy as np
import psutil
import tritonclient.http
from tritonclient.grpc import service_pb2

from benchmarks import workloads
from triton_letterbox.deploy.address import Address
from triton_letterbox.deploy.server import Server, safe_flags
from triton_letterbox.modelspec import repository

Send = Callable[[], Awaitable[str]]

_TIMES_CAPACITY = 10
_MOST_AT_ONCE = 20
_LEAVES_AFTER_S, _STAYS_S = 1, 60
_NORMAL = 2  # times the idle server's latency
_RECOVERY_S = 5
_GROWTH = 1.1  # the most by which the last third's memory may pass the middle third's
_DISCARDED = bytearray(1 << 22)
_ANSWERED, _RETRYABLE, _LEFT = "answered", "retryable error", "left"
_GRPC_OUTCOMES = {grpc.StatusCode.OK: _ANSWERED, grpc.StatusCode.UNAVAILABLE: _RETRYABLE}


class Clients:
    """Sends one file in a request for all outputs, and says how the request ended."""

    def __init__(self, address: Address, file: bytes) -> None:
        self._address, row = address, np.frombuffer(file, np.uint8)[None]
        tensor = tritonclient.http.InferInput("image_bytes", list(row.shape), "UINT8")
        body, json_bytes = tritonclient.http.InferenceServerClient.generate_request_body(
            [tensor.set_data_from_numpy(row)]
        )
        self._http = (
            f"POST /v2/models/letterbox/infer HTTP/1.1\r\nHost: {address.host}\r\n"
            f"Connection: close\r\nContent-Length: {len(body)}\r\n"
            f"Inference-Header-Content-Length: {json_bytes}\r\n\r\n"
        ).encode() + body
        request = service_pb2.ModelInferRequest(model_name="letterbox", raw_input_contents=[file])
        request.inputs.add(name="image_bytes", datatype="UINT8", shape=row.shape)
        self._grpc = request.SerializeToString()
        channel = grpc.aio.insecure_channel(
            address.url("grpc").removeprefix("grpc://"), [("grpc.max_receive_message_length", -1)]
        )
        self._infer = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")

    async def http(self) -> str:
        # asyncio's streams would copy every byte, and take the cores from the server.
        loop, address = asyncio.get_running_loop(), self._address
        with socket.socket() as connection:
            connection.setblocking(False)
            await loop.sock_connect(connection, (address.host, address.http_port))
            await loop.sock_sendall(connection, self._http)
            status = (await loop.sock_recv(connection, 12))[9:].decode()
            while await loop.sock_recv_into(connection, _DISCARDED):
                pass
        return {"200": _ANSWERED, "503": _RETRYABLE}.get(status, f"HTTP status {status!r}")

    async def grpc(self) -> str:
        call = self._infer(self._grpc)
        try:
            code = await call.code()
        finally:
            call.cancel()
        return _GRPC_OUTCOMES.get(code, str(code))


async def _outcome(send: Send, patience_s: float) -> str:
    try:
        return await asyncio.wait_for(send(), patience_s)
    except asyncio.TimeoutError:
        return _LEFT if patience_s < _STAYS_S else "no answer"
    except OSError as error:
        return repr(error)


async def _latency_s(send: Send) -> float:
    start = time.monotonic()
    return time.monotonic() - start if await send() == _ANSWERED else float("inf")


async def _capacity(send: Send, seconds: float) -> float:
    """Return the images per second that 32 clients get when each waits for its answers."""
    start = time.monotonic()

    async def client() -> int:
        answered = 0
        while time.monotonic() < start + seconds:
            answered += await send() == _ANSWERED
        return answered

    return sum(await asyncio.gather(*(client() for _ in range(32)))) / (time.monotonic() - start)


async def _offer(
    clients: Clients, rate: float, seconds: float, outcomes: Counter[str]
) -> set["asyncio.Task[None]"]:
    """Start requests at a steady rate, however many are unanswered, and return those still open.

    Three in five will leave. Each adds itself to `outcomes` when it ends.
    """
    leaving = [(send, _LEAVES_AFTER_S) for send in (clients.http, clients.grpc, clients.http)]
    kinds = itertools.cycle([*leaving, (clients.http, _STAYS_S), (clients.grpc, _STAYS_S)])

    async def request(send: Send, patience_s: float) -> None:
        outcomes[await _outcome(send, patience_s)] += 1

    running: set[asyncio.Task[None]] = set()
    start, started = time.monotonic(), 0
    while (elapsed := time.monotonic() - start) < seconds:
        # After a stall of this process, it catches up in small steps.
        for kind in itertools.islice(kinds, min(int(elapsed * rate) - started, _MOST_AT_ONCE)):
            running.add(task := asyncio.create_task(request(*kind)))
            task.add_done_callback(running.discard)
            started += 1
        await asyncio.sleep(0.002)
    return running


async def _watch_health(address: Address, verdicts: list[tuple[bool, float]]) -> None:
    ports = f"--http-port={address.http_port}", f"--metrics-port={address.metrics_port}"
    while True:
        start = time.monotonic()
        health = await asyncio.create_subprocess_exec(
            sys.executable, "-m", "triton_letterbox", "health", *ports, stdout=sys.stderr
        )
        verdicts.append((await health.wait() == 0, time.monotonic() - start))
        await asyncio.sleep(5)


async def _watch_memory(pid: int, megabytes: list[int]) -> None:
    """Note each second the resident memory of the server, its instances and their workers."""
    server = psutil.Process(pid)
    while True:
        total = 0
        for process in server, *server.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                total += process.memory_info().rss
        megabytes.append(total >> 20)
        await asyncio.sleep(1)


async def _measure(server: Server, file: bytes, seconds: float) -> bool:
    """Print the figures of one overload, and return whether the server held up."""
    clients = Clients(server.address, file)
    await _capacity(clients.grpc, 3)  # to start the workers
    capacity = await _capacity(clients.grpc, 8)
    idle_s = statistics.median([await _latency_s(clients.grpc) for _ in range(21)])
    verdicts: list[tuple[bool, float]] = []
    megabytes: list[int] = []
    watchers = [
        asyncio.create_task(_watch_health(server.address, verdicts)),
        asyncio.create_task(_watch_memory(server.process.pid, megabytes)),
    ]
    outcomes = Counter[str]()
    running = await _offer(clients, _TIMES_CAPACITY * capacity, seconds, outcomes)
    end = time.monotonic()
    for watcher in watchers:
        watcher.cancel()
    while await _latency_s(clients.grpc) > _NORMAL * idle_s and time.monotonic() < end + _STAYS_S:
        await asyncio.sleep(0.05)
    recovery_s = time.monotonic() - end
    await asyncio.gather(*running)
    peaks = [int(third.max()) for third in np.array_split(megabytes, 3)]
    passes, times = zip(*verdicts, strict=True)
    offered = outcomes.total() / seconds
    checks = {
        f"Offered {offered:,.0f} a second, and it takes {capacity:,.0f}": (
            offered >= 0.95 * _TIMES_CAPACITY * capacity
        ),
        f"Memory was {megabytes[0]:,} MB, and by thirds at most {peaks}": (
            peaks[2] <= _GROWTH * peaks[1]
        ),
        f"`health` passed {sum(passes)} of {len(passes)} times, in at most {max(times):.1f} s": (
            all(passes)
        ),
        f"Requests: {dict(outcomes)}": outcomes.keys() <= {_ANSWERED, _RETRYABLE, _LEFT},
        f"Latency was within {_NORMAL} times its usual {idle_s * 1e3:.0f} ms after "
        f"{recovery_s:.1f} s": recovery_s <= _RECOVERY_S,
    }
    for fact, holds in checks.items():
        print("ok  " if holds else "MISS", fact)
    return all(checks.values())


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.overload", description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder of small JPEG files and a large one")
    parser.add_argument("--workload", choices=workloads.NAMES, default="1080p")
    parser.add_argument("--seconds", type=float, default=120, help="(default: 120)")
    parser.add_argument("--model-repository", type=Path, help="(default: what `init` writes)")
    options = parser.parse_args()
    file = workloads.build(options.photos, [options.workload])[options.workload][0]
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile() as log:
        models = options.model_repository or repository.write(Path(scratch), {}).parent
        flags = [*safe_flags(models), "--exit-timeout-secs=0"]
        with Server(models, Address(), flags, log) as server:
            if not server.wait_until_ready():
                sys.exit("Triton did not start")
            return 0 if asyncio.run(_measure(server, file, options.seconds)) else 1


if __name__ == "__main__":
    sys.exit(main())
