"""A bucket for a forked process, in which obstore would hang. Run as a program, this file serves one."""

import contextlib
import os
import pickle
import subprocess
import sys
import threading
from typing import Any

from .cloud import Bucket


class BucketInAnotherProcess:
    """Passes each call to a `Bucket` in a process of its own, which ends when this one does."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._turn = threading.Lock()
        self._server: subprocess.Popen[bytes] | None = None

    def __getattr__(self, method: str) -> Any:
        return lambda *arguments: self._call(method, arguments)

    def _call(self, method: str, arguments: tuple[Any, ...]) -> Any:
        with self._turn:
            # Out of `self` during the call, so that an interrupted one's answer is never taken for the next one's.
            server, self._server = self._server or self._start(), None
            assert server.stdin and server.stdout
            try:
                pickle.dump((method, arguments), server.stdin)
                server.stdin.flush()
                answer = pickle.load(server.stdout)
                self._server = server
            except EOFError, pickle.UnpicklingError:
                raise OSError("the process that speaks to it has ended") from None
            finally:
                if not self._server:
                    server.kill()
                    server.wait()
        if isinstance(answer, OSError):
            raise answer
        return answer

    def _start(self) -> subprocess.Popen[bytes]:
        return subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, self._url],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            start_new_session=True,  # Ctrl-C is for its client to handle.
        )


def _serve(bucket: Bucket) -> None:
    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            method, arguments = pickle.load(sys.stdin.buffer)
            try:
                answer = getattr(bucket, method)(*arguments)
            except OSError as error:
                answer = error
            pickle.dump(answer, sys.stdout.buffer)
            sys.stdout.buffer.flush()


if __name__ == "__main__":
    _serve(Bucket(sys.argv[1]))
