"""The generated sources of routines, kept beside the precompiled headers. Like those, they depend on no model."""

import contextlib
import os
import time
from collections.abc import Callable
from pathlib import Path

from ...cache.lock import Lock
from ...cache.store import Cache, read_sealed, seal
from ...errors import Damaged
from .lean import Source

_LONGEST_WAIT = 10.0
"""In seconds. A routine takes one or two to generate, so by then its maker must have been stopped."""


def kept(cache: Cache, key: str, generate: Callable[[], Source]) -> Source:
    """The source under `key`. Of the processes that miss it together, one generates it."""
    path = cache.toolchains / key / "routine.json"
    if source := _read(path):
        return source
    if not os.access(cache.home, os.W_OK):
        return generate()
    lock, deadline = Lock(cache, f"routine-{key}"), time.monotonic() + _LONGEST_WAIT
    try:
        with contextlib.suppress(OSError):
            while not lock.try_acquire() and time.monotonic() < deadline:
                time.sleep(0.02)
        if not (source := _read(path)):
            source = generate()
            with contextlib.suppress(OSError):
                cache.write(path, seal(source))
        return source
    finally:
        lock.release()


def _read(path: Path) -> Source | None:
    try:
        source = Source(*read_sealed(path))
    except Damaged:  # It is missing or torn, and is then made anew.
        return None
    with contextlib.suppress(OSError):
        os.utime(path.parent)  # Eviction reads this time.
    return source
