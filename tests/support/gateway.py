"""An HTTP proxy on loopback in front of the tests' S3 server, which answers some requests as a cloud would."""

import contextlib
import http.client
import threading
from collections.abc import Callable, Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import urlsplit


class Answer(NamedTuple):
    status: int
    body: bytes = b""
    headers: tuple[tuple[str, str], ...] = ()


SLOW_DOWN = Answer(503, b"<Error><Code>SlowDown</Code></Error>")


class Request(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def forward(self) -> Answer:
        """The real server's answer. The headers pass as they are, so a signature still holds."""
        with contextlib.closing(http.client.HTTPConnection(self.server.upstream, timeout=60)) as connection:
            connection.request(self.command, self.path, self.body, dict(self.headers))
            reply = connection.getresponse()
            return Answer(reply.status, reply.read(), tuple(reply.getheaders()))

    def do_GET(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if (answer := self.server.answer(self)) is None:
            self.close_connection = True
            return
        self.send_response_only(answer.status)
        for name, value in answer.headers:
            if name.lower() not in ("content-length", "transfer-encoding"):
                self.send_header(name, value)
        self.send_header("Content-Length", len(answer.body))
        self.end_headers()
        self.wfile.write(answer.body * (self.command != "HEAD"))

    do_HEAD = do_PUT = do_POST = do_DELETE = do_GET


class _Server(ThreadingHTTPServer):
    request_queue_size = 256


@contextlib.contextmanager
def gateway(upstream: str, answer: Callable[[Request], Answer | None]) -> Iterator[str]:
    """Gives its own endpoint. Where `answer` returns None, the connection is dropped."""
    with _Server(("127.0.0.1", 0), Request) as server:
        server.upstream, server.answer = urlsplit(upstream).netloc, answer
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
