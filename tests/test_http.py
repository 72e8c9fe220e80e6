"""Media over HTTP, from a server on the loopback interface."""

import threading
import time
from collections import Counter
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from clips import write_clip
from support import assert_same_batch, chat, encoded, noise, sample_of

import vlm_data as vd
from vlm_data.media import locate

PICTURE = encoded(noise(56, 56))


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path[1:].partition("?")[0]
        self.server.hits[path] += 1
        first = self.server.hits[path] == 1
        if path == "silent":
            time.sleep(0.6)
        self.send_response({"absent": 404, "down": 503, "busy": 503 if first else 200}.get(path, 200))
        if path not in ("endless", "drip"):
            self.send_header("Content-Length", str(10**12 if path == "huge" else len(PICTURE)))
        with suppress(OSError):
            self.end_headers()
            for _ in range(40 if path in ("endless", "drip") else 1):
                self.wfile.write(PICTURE[:50] if path == "drip" or (path == "dropped" and first) else PICTURE)
                time.sleep(0.05 * (path == "drip"))

    def log_message(self, *args):
        pass


@pytest.fixture
def server(monkeypatch):
    limits = {"HTTP_RETRY_PAUSES": (0, 0), "HTTP_TIMEOUT_SECONDS": 0.4, "HTTP_DEADLINE_SECONDS": 1}
    for name, value in {**limits, "MAX_MEDIA_BYTES": 3 * len(PICTURE)}.items():
        monkeypatch.setattr(locate, name, value)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.hits = Counter()
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


def fetch(processor, server, path):
    url = f"http://me:secret@127.0.0.1:{server.server_port}/{path}?signature=secret"
    return sample_of(processor, chat(({"type": "image_url", "image_url": {"url": url}}, "Q"), "A"))


def test_a_video_is_fetched_once(tiny, server, tmp_path, monkeypatch):
    path = write_clip(tmp_path / "a.mp4")
    monkeypatch.setitem(globals(), "PICTURE", path.read_bytes())
    part = {"type": "video_url", "video_url": {"url": f"http://127.0.0.1:{server.server_port}/a.mp4"}}
    assert_same_batch(tiny(chat((part, "Q"), "A")), tiny(chat("Q", "A"), videos=path))
    assert server.hits == {"a.mp4": 1}


@pytest.mark.parametrize(("path", "requests"), [("fine", 1), ("busy", 2), ("dropped", 2)])
def test_an_image_is_fetched_once_and_passing_faults_are_retried(tiny, server, path, requests):
    batch = vd.Collator(tiny)([fetch(tiny, server, path)])
    assert torch.equal(batch["pixel_values"], tiny.transform(PICTURE)[0])
    assert server.hits[path] == requests


@pytest.mark.parametrize(
    ("path", "cause", "requests"),
    [
        ("absent", "HTTP 404", 1),
        ("down", "HTTP 503", 3),
        ("silent", "Timeout", 3),
        ("huge", "over the limit", 1),
        ("endless", "over the limit", 1),
        ("drip", "not finished", 1),
    ],
)
def test_a_failed_download_is_bounded_and_shows_no_secret(tiny, server, path, cause, requests):
    with pytest.raises(vd.DataError, match=cause) as caught:
        fetch(tiny, server, path)
    assert f"/{path}" in str(caught.value)
    assert "secret" not in str(caught.value)
    assert server.hits[path] == requests
