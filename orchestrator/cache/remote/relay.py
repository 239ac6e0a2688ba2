"""Blobs that another process on this machine answers for: how a worker on a Ray node reaches its caller's cache."""

import contextlib
import os
import pickle
import socket
import socketserver
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

SCHEME = "relay:"
_POLL = 0.1
"""Seconds that the server may take to notice that it should stop."""

Answerer = Callable[[str, tuple[Any, ...]], Any]
"""Takes the name of a method of `Blobs` and its arguments. Returns the result, or the `OSError` to raise."""


class Client:
    """Each call has a connection of its own, so threads and forks need no care."""

    def __init__(self, url: str) -> None:
        self._url = url

    def get(self, name: str) -> bytes | None:
        content: bytes | None = self._ask("get", name)
        return content

    def put(self, name: str, content: bytes) -> None:
        self._ask("put", name, content)

    def create(self, name: str, content: bytes) -> bool:
        return bool(self._ask("create", name, content))

    def delete(self, name: str) -> None:
        self._ask("delete", name)

    def list(self, folder: str) -> list[str]:
        return [*self._ask("list", folder)]

    def _ask(self, method: str, *arguments: object) -> Any:
        with socket.socket(socket.AF_UNIX) as line:
            line.connect(self._url.removeprefix(SCHEME))
            _send(line, (method, arguments))
            answer = _receive(line)
        if isinstance(answer, OSError):
            raise answer
        return answer


@contextlib.contextmanager
def serving(folder: Path, answer: Answerer) -> Iterator[str]:
    """Answer clients until the block ends, on a socket in `folder`, which only this user may enter. Gives its URL."""
    with contextlib.ExitStack() as stack:
        descriptor = os.open(folder, os.O_PATH)
        stack.callback(os.close, descriptor)
        path = f"/proc/{os.getpid()}/fd/{descriptor}/socket"  # A socket's path has 107 bytes at most.
        server = stack.enter_context(socketserver.ThreadingUnixStreamServer(path, _handler(answer)))
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=(_POLL,), name="orchestrate-relay", daemon=True).start()
        stack.callback(server.shutdown)
        yield SCHEME + path


def _handler(answer: Answerer) -> Callable[..., Any]:
    def handle(line: socket.socket, *_: object) -> None:
        with contextlib.suppress(OSError):  # The client was killed.
            _send(line, answer(*_receive(line)))

    return handle


def _send(line: socket.socket, message: object) -> None:
    line.sendall(pickle.dumps(message))


def _receive(line: socket.socket) -> Any:
    try:
        with line.makefile("rb") as stream:
            return pickle.load(stream)
    except EOFError, pickle.UnpicklingError:
        raise ConnectionError("the relay was cut off") from None
