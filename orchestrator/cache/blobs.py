"""All that the remote tier asks of a back end."""

from typing import Protocol


class TooLarge(OSError):
    """The back end will never take this blob, and is otherwise in order."""


class Busy(OSError):
    """The server throttled the call, or dropped it. The same call is likely to work a moment later."""


class Blobs(Protocol):
    """Bytes under names that have slashes. Each call is atomic, is bounded in time, and may come from any thread.

    A fault is an `OSError`, a passing one `Busy`, and a refusal a `PermissionError`. Their messages are logged, so
    they hold no credential.
    """

    def get(self, name: str) -> bytes | None:
        """None if there is no such blob."""

    def put(self, name: str, content: bytes) -> None:
        """Create or replace."""

    def create(self, name: str, content: bytes) -> bool:
        """Put, unless the blob exists. Among racers, one gets True."""

    def delete(self, name: str) -> None:
        """A blob that is already gone is no fault."""

    def list(self, folder: str) -> list[str]:
        """The full names of the blobs under `folder`, at any depth."""
