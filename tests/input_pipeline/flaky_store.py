"""A proxy on loopback that makes an emulated object store slow and unreliable."""

import http.client
import itertools
import random
import socket
import struct
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

from tests.input_pipeline.object_stores import Store

FAULTS = (503, 429, "reset", 500, "cut")  # "cut" ends the connection halfway through the answer


class Faults:
    """Change these while the proxy runs."""

    def __init__(self, latency, failure_rate, kinds):
        self.latency, self.failure_rate = latency, failure_rate
        self.requests = []  # the method and path of each, failed ones too
        self._kinds, self._random = itertools.cycle(kinds), random.Random(0)

    def next_fault(self, method, path):
        self.requests.append((method, path))
        return next(self._kinds) if self._random.random() < self.failure_rate else None


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def forward(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault = self.server.faults.next_fault(self.command, self.path)
        time.sleep(self.server.faults.latency)
        if isinstance(fault, int):
            return self.answer(fault, [], b"")
        if fault == "reset" or (fault and self.command != "GET"):
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.close_connection = True
            return None
        upstream = http.client.HTTPConnection(self.server.upstream)
        try:
            headers = {name: x for name, x in self.headers.items() if name.lower() != "expect"}
            upstream.request(self.command, self.path, body, headers)
            response = upstream.getresponse()
            return self.answer(response.status, response.getheaders(), response.read(), is_cut=bool(fault))
        finally:
            upstream.close()

    do_GET = do_HEAD = do_PUT = do_POST = do_PATCH = do_DELETE = forward

    def answer(self, status, headers, content, is_cut=False):
        self.send_response_only(status)
        headers = {name.lower(): value for name, value in headers}
        if self.command != "HEAD":
            headers["content-length"] = len(content)
        for name in headers.keys() - {"connection", "transfer-encoding"}:
            self.send_header(name, headers[name])
        self.end_headers()
        self.wfile.write(content[: len(content) // 2] if is_cut else content)
        self.close_connection = is_cut

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, *_):
        """Clients hang up, as they may."""


@contextmanager
def flaky(store, latency=0.05, failure_rate=0.1, kinds=FAULTS):
    """Yields the store as seen through the proxy, and its `Faults`. A `failure_rate` of 1 is an outage."""
    name = next(name for name in ("AWS_ENDPOINT_URL", "STORAGE_EMULATOR_HOST") if name in store.env)
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.upstream, server.faults = (
            urlsplit(store.env[name]).netloc,
            Faults(latency, failure_rate, kinds),
        )
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield (
                Store(store.url, store.env | {name: f"http://127.0.0.1:{server.server_port}"}),
                server.faults,
            )
        finally:
            server.shutdown()
