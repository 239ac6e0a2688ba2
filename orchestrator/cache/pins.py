"""Pins tell upkeep that a folder is in use. A pin is a shared `flock`: it never waits, and it dies with its process."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

Use = Literal["free", "in use", "unknown"]


@contextlib.contextmanager
def pinned(folder: Path) -> Iterator[bool]:
    """Keep upkeep away from `folder`, even if it is renamed. Needs no write access. Gives whether that worked."""
    with contextlib.ExitStack() as stack:
        try:
            worked = _flock(stack, folder, os.O_RDONLY, fcntl.LOCK_SH) is not None
        except OSError:
            worked = False
        yield worked


@contextlib.contextmanager
def claimed(path: Path) -> Iterator[Use]:
    """Whether a folder is pinned or a lock file held. One that is free stays so until the block ends."""
    with contextlib.ExitStack() as stack:
        try:
            use = _claim(stack, path)
        except OSError:
            use = "unknown"
        yield use


def kernel() -> str:
    """Names the running kernel. A pin on a network file system shows only to processes under the same one."""
    return Path("/proc/sys/kernel/random/boot_id").read_text()[:8]


def _claim(stack: contextlib.ExitStack, path: Path) -> Use:
    access = os.O_RDONLY if path.is_dir() else os.O_RDWR  # NFS locks a file only if it is open for writing.
    descriptor = _flock(stack, path, access, fcntl.LOCK_EX)
    if descriptor is None or not os.path.samestat(os.fstat(descriptor), path.stat()):
        return "in use"
    # Some file systems grant every lock, and there ours proves nothing.
    return "free" if _flock(stack, path, access, fcntl.LOCK_EX) is None else "unknown"


def _flock(stack: contextlib.ExitStack, path: Path, access: int, kind: int) -> int | None:
    """A descriptor that holds the lock until `stack` closes, or None if another is in the way."""
    descriptor = os.open(path, access | os.O_NONBLOCK)
    stack.callback(os.close, descriptor)
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return None
    return descriptor
