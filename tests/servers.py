"""Servers on the loopback interface: HTTP with the faults of a real network, and SeaweedFS's S3."""

import os
import re
import threading
import time
from contextlib import contextmanager, suppress
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple

import pytest


class Served(NamedTuple):
    name: str
    size: int


class _Handler(SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_HEAD(self):
        self._answer(has_body=False)

    def do_GET(self):
        self._answer(has_body=True)

    def _answer(self, has_body):
        server, path = self.server, Path(self.translate_path(self.path))
        server.asked.append((self.path, self.headers))
        fault = server.fault(path.name)
        time.sleep(0.4 if fault == "silent" else server.delay)
        if isinstance(fault, int):
            return self.send_error(fault)
        if not path.is_file():
            return super().do_GET() if has_body else super().do_HEAD()
        content = path.read_bytes()
        wanted = server.sends_ranges and re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if wanted and int(wanted[1]) >= len(content):
            return self.send_error(416)
        self.send_response(206 if wanted else 200)
        if wanted:
            start, size = int(wanted[1]), len(content)
            content = content[start : int(wanted[2]) + 1]
            self.send_header("Content-Range", f"bytes {start}-{start + len(content) - 1}/{size}")
        self.send_header("Content-Length", str(len(content)))
        if server.sends_tags:
            self.send_header("ETag", f'"{path.stat().st_mtime_ns}"')
        self.end_headers()
        if has_body:
            self.close_connection = fault == "dropped"
            server.served.append(Served(path.name, len(content)))
            self.wfile.write(content[: len(content) // 2] if fault == "dropped" else content)

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def log_message(self, *args):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 128
    delay, sends_ranges, sends_tags = 0.0, True, True

    def fault(self, name):
        """A test puts its own here: a status, "silent" or "dropped"."""

    def tar_requests(self):
        return [served.size for served in self.served if served.name.endswith(".tar")]


@contextmanager
def serving(folder):
    with _Server(("127.0.0.1", 0), lambda *args: _Handler(*args, directory=folder)) as server:
        server.url, server.asked, server.served = f"http://127.0.0.1:{server.server_port}", [], []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def running_s3():
    """The options for the server that `.ci/with-s3` starts."""
    if not (endpoint := os.environ.get("VLM_DATA_TEST_S3")):
        pytest.skip("needs an S3 server: run the tests under .ci/with-s3")
    return {"endpoint_url": endpoint, "key": "test-key", "secret": "test-secret"}
