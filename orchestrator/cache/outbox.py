"""The outbox: a note for each pointer that has yet to reach a remote, so that an outage or a crash only delays it.

    v1/outbox/<digest of the remote's name>.<digest of the pointer's path>    that path

A hit imports this module if a remote is set, so it imports the remote tier only when there is something to send.
"""

import contextlib
import fcntl
import re
import threading
from collections.abc import Iterator
from pathlib import Path

from .. import settings
from .store import POINTER_PATH, Cache, Pointer, digest, newest_first


def add(cache: Cache, remote_name: str, bucket: str, pointer: Pointer) -> Path:
    """Leave a note, if the cache can be written, and give its path."""
    path = f"{bucket}/{pointer.path.name}"
    note = cache.outbox / f"{digest(remote_name)}.{digest(path)}"
    with contextlib.suppress(OSError):
        cache.write(note, path.encode())
    return note


def notes(cache: Cache, remote_name: str) -> list[Path]:
    return [note for note in newest_first(cache.outbox) if note.stem == digest(remote_name)]


@contextlib.contextmanager
def claimed(cache: Cache, note: Path) -> Iterator[Pointer | None]:
    """The pointer that `note` names. None if the note is gone, read-only, or claimed by another process."""
    with contextlib.ExitStack() as stack:
        try:
            file = stack.enter_context(note.open("r+b"))
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # Unlike `flock`, a forked child does not inherit this.
            path = file.read().decode(errors="replace")
            if not re.fullmatch(POINTER_PATH, path):
                path = ""
                note.unlink()
        except OSError:
            path = ""
        yield Pointer.at(cache.buckets / path) if path else None


def send(cache: Cache, *, wait: bool) -> None:
    """Upload what waits for `ORCHESTRATE_REMOTE`. Without `wait`, a thread does it before the process exits."""
    if not (url := settings.environment("REMOTE")) or not notes(cache, url):
        return
    from .remote import connect

    remote = connect(cache)
    assert remote
    if wait:
        remote.send_outbox()
    else:
        with contextlib.suppress(RuntimeError):  # No thread can start once the interpreter is exiting.
            threading.Thread(target=remote.send_outbox, name="orchestrate-outbox", daemon=False).start()
