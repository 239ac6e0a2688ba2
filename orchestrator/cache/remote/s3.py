"""Blobs in an S3 bucket, through obstore. Credentials, region and endpoint come from the usual `AWS_*` variables."""

import contextlib
import os
import pickle
import re
import subprocess
import sys
import threading
from collections.abc import Iterator
from datetime import timedelta
from typing import Any, cast

from ...errors import UsageError
from ..blobs import Blobs

try:
    from obstore.exceptions import AlreadyExistsError, PermissionDeniedError, UnauthenticatedError
    from obstore.store import S3Store
except ModuleNotFoundError as error:
    raise UsageError("ORCHESTRATE_REMOTE needs obstore; install Orchestrate with its extra: orchestrate[s3]") from error

# Seconds that a server may stay silent. obstore's defaults wait three minutes for a frozen one.
_PATIENCE = 3
# A healthy server can hold a write much longer: SeaweedFS queues those who race for one name for seconds, and every
# writer until it is 15 s old.
_PATIENCE_WITH_A_WRITE = 20
# An upload counts as silence, so it gets time for this many bytes a second.
_SLOWEST_UPLOAD = 500_000

_runtime_owner: int | None = None


def open_bucket(url: str) -> Blobs:
    """obstore's threads do not survive a fork: a child that calls it hangs, and can hang its parent. So the child of a
    process that has called it makes its calls in a fresh interpreter.
    """
    global _runtime_owner
    _runtime_owner = _runtime_owner or os.getpid()
    return Bucket(url) if _runtime_owner == os.getpid() else cast(Blobs, _Elsewhere(url))


class Bucket:
    def __init__(self, url: str) -> None:
        self._url = url
        self._clients: dict[int, S3Store] = {}

    def get(self, name: str) -> bytes | None:
        with self._client() as client, contextlib.suppress(FileNotFoundError):
            return bytes(client.get(name).bytes())
        return None

    def put(self, name: str, content: bytes) -> None:
        with self._writer(name, len(content)) as client:
            client.put(name, content, use_multipart=False)  # A crash would leave the parts behind.

    def create(self, name: str, content: bytes) -> bool:
        with self._writer(name, len(content)) as client, contextlib.suppress(AlreadyExistsError):
            client.put(name, content, mode="create")
            return True
        return False

    def delete(self, name: str) -> None:
        with self._client() as client, contextlib.suppress(FileNotFoundError):
            client.delete(name)

    def list(self, folder: str) -> list[str]:
        with self._client() as client:
            return [found["path"] for found in client.list(folder).collect()]

    def _writer(self, name: str, size: int) -> contextlib.AbstractContextManager[S3Store]:
        """A patient client, once a read has shown that the server is not frozen."""
        with self._client() as client, contextlib.suppress(FileNotFoundError):
            client.head(name)
        return self._client(_PATIENCE_WITH_A_WRITE + size // _SLOWEST_UPLOAD)

    @contextlib.contextmanager
    def _client(self, patience: int = _PATIENCE) -> Iterator[S3Store]:
        try:
            if patience not in self._clients:
                self._clients[patience] = S3Store.from_url(
                    self._url,
                    client_options={
                        "connect_timeout": timedelta(seconds=_PATIENCE),
                        "read_timeout": timedelta(seconds=patience),
                        "timeout": timedelta(seconds=patience + 60),
                        # Given any options, obstore ignores AWS_ALLOW_HTTP. Only an `http://` endpoint uses this.
                        "allow_http": True,
                    },
                    # A quick failure is tried again, and a time-out is not.
                    retry_config={"max_retries": 3, "retry_timeout": timedelta(seconds=1)},
                )
            yield self._clients[patience]
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # A malformed AWS_* variable makes obstore panic, which is no `Exception`.
            raise _without_secrets(error) from None


def _without_secrets(error: BaseException) -> OSError:
    """obstore quotes the endpoint and the server's reply, which can echo keys and tokens. So only known words pass."""
    text = str(error)
    if status := re.search(r"status code: (\d{3})", text):
        code = re.search(r"<Code>([A-Za-z]+)</Code>", text)
        what = f"HTTP {status[1]} {code[1] if code else ''}".rstrip()
    elif known := re.search(r"(?i)connection refused|connection reset|dns error|certificate|timed ?out", text):
        what = known[0].lower().replace("timedout", "timed out")
    else:
        what = f"{type(error).__name__}; see the AWS_* variables"
    refused = isinstance(error, PermissionDeniedError | UnauthenticatedError)
    return PermissionError(what) if refused else OSError(what)


class _Elsewhere:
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
            except (EOFError, pickle.UnpicklingError):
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
