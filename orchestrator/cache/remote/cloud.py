"""Blobs in a bucket of S3, Google Cloud Storage or Azure, through obstore, which reads each one's usual variables."""

import contextlib
import math
import os
import re
import time
from collections.abc import Iterator
from datetime import timedelta
from typing import Any, cast

from ...errors import UsageError
from ..blobs import Blobs, Busy, TooLarge
from . import aws

try:
    import obstore.store
    from obstore.exceptions import AlreadyExistsError, PermissionDeniedError, UnauthenticatedError
except ModuleNotFoundError as error:
    raise UsageError("ORCHESTRATE_REMOTE needs obstore; install Orchestrate with its extra: orchestrate[s3]") from error

# Seconds that a server may stay silent. Giving up on one that is only slow costs a compile, and the smallest takes
# about this long. obstore's defaults wait three minutes for a frozen one.
_PATIENCE = 10
# The same for a server that has answered lately, and so is far more likely busy than dead. SeaweedFS, for one, queues
# those who race for one name for seconds, and every writer until it is 15 s old.
_PATIENCE_ONCE_HEARD = 30
_LATELY = 60
# An upload counts as silence, so it gets time for this many bytes a second.
_SLOWEST_UPLOAD = 500_000
_TRY_AGAIN = ("408", "429", "500", "502", "503", "504")
_VARIABLES = {"s3": "AWS_*", "gs": "GOOGLE_*", "az": "AZURE_*"}

_runtime_owner: int | None = None


def open_bucket(url: str) -> Blobs:
    """obstore's threads do not survive a fork: a child that calls it hangs, and can hang its parent. So the child of a
    process that has called it makes its calls in a fresh interpreter.
    """
    global _runtime_owner
    _runtime_owner = _runtime_owner or os.getpid()
    if _runtime_owner == os.getpid():
        return Bucket(url)
    from .forked import BucketInAnotherProcess

    return cast(Blobs, BucketInAnotherProcess(url))


class Bucket:
    """Each request is made once. Trying again is for `Link`, since obstore would also repeat a time-out."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._scheme = url.partition(":")[0]
        self._options: dict[str, Any] | None = None
        self._clients: dict[int, Any] = {}
        """By the seconds for which they wait."""
        self._heard_at = -math.inf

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

    def _writer(self, name: str, size: int) -> contextlib.AbstractContextManager[Any]:
        """A write may be held for long, so a read first shows that the server is not frozen. Any answer shows that."""
        try:
            if not self._has_answered_lately():
                with self._client() as client:
                    client.head(name)
        except TimeoutError:
            raise
        except OSError:
            pass
        return self._client(_PATIENCE_ONCE_HEARD + size // _SLOWEST_UPLOAD)

    def _has_answered_lately(self) -> bool:
        return time.monotonic() - self._heard_at < _LATELY

    @contextlib.contextmanager
    def _client(self, patience: int | None = None) -> Iterator[Any]:
        patience = patience or (_PATIENCE_ONCE_HEARD if self._has_answered_lately() else _PATIENCE)
        if self._options is None:
            self._options = aws.store_options(_PATIENCE) if self._scheme == "s3" else {}
        try:
            if patience not in self._clients:
                self._clients[patience] = self._connect(patience, self._options)
            yield self._clients[patience]
        except KeyboardInterrupt, SystemExit:
            raise
        except BaseException as error:  # A malformed variable makes obstore panic, which is no `Exception`.
            fault = self._without_secrets(error)
            if isinstance(fault, TimeoutError):
                self._heard_at = -math.inf
            raise fault from None
        self._heard_at = time.monotonic()

    def _connect(self, patience: int, options: dict[str, Any]) -> Any:
        client_options: Any = {
            "connect_timeout": timedelta(seconds=_PATIENCE),
            "read_timeout": timedelta(seconds=patience),
            "timeout": timedelta(seconds=patience + 60),
            # Given any options, obstore ignores AWS_ALLOW_HTTP. Only an `http://` endpoint uses this.
            "allow_http": True,
            **(aws.client_options() if self._scheme == "s3" else {}),
        }
        return obstore.store.from_url(
            self._url, client_options=client_options, retry_config={"max_retries": 0}, **options
        )

    def _without_secrets(self, error: BaseException) -> OSError:
        """obstore quotes the endpoint and the server's reply, which can echo keys and tokens. Only known words pass."""
        text = str(error)
        if self._scheme == "s3" and (problem := aws.wrong_region(text, self._options or {}, _PATIENCE)):
            return OSError(problem)
        if status := re.search(r"status code: (\d{3})", text):
            code = re.search(r"<Code>([A-Za-z]+)</Code>", text)
            what = f"HTTP {status[1]} {code[1] if code else ''}".rstrip()
            if isinstance(error, PermissionDeniedError | UnauthenticatedError):
                return PermissionError(what)
            if status[1] == "413" or what.endswith("EntityTooLarge"):
                return TooLarge(what)
            return Busy(what) if status[1] in _TRY_AGAIN else OSError(what)
        if re.search(r"(?i)timed ?out", text):
            return TimeoutError("timed out")
        if re.search(r"(?i)connection ?(reset|closed)|incomplete ?(message|body)|broken ?pipe|UnexpectedEof", text):
            return Busy("connection reset")
        if known := re.search(r"(?i)connection refused|(network|host) is unreachable|dns error|certificate", text):
            return OSError(known[0].lower())
        return OSError(f"{type(error).__name__}; see the {_VARIABLES[self._scheme]} variables")
