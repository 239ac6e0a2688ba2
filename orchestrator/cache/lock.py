"""Locks that save work. Nothing's correctness depends on one, since `flock` can be missing or node-local.

Importing filelock takes longer than a whole hit: import this module only on a miss.
"""

import contextlib
import os

import filelock

from ..timing.log import Timer, logger, this_process
from .store import Cache
from .waiting import Exclusive


class Lock(Exclusive):
    """An exclusive lock among the processes and threads that share a cache. It dies with its holder."""

    polls = (0.005, 0.1)

    def __init__(self, cache: Cache, name: str) -> None:
        self.name = name
        self._cache = cache
        self._path = cache.locks / f"{name}.lock"
        self._lock = filelock.FileLock(
            self._path,
            mode=cache.file_mode,
            thread_local=False,
            fallback_to_soft=False,  # A crash would leave a soft lock held.
            on_acquired=_sign,
        )

    def try_acquire(self) -> bool:
        try:
            self._cache.make_folder(self._cache.locks)
            self._lock.acquire(blocking=False)
        except filelock.Timeout:
            return False
        except OSError as error:
            logger.warning("cannot lock %s (%s); going on without the lock", self._path, error)
            raise
        return True

    def release(self) -> None:
        with contextlib.suppress(OSError):
            self._lock.release()

    def holder(self) -> str:
        try:
            return self._path.read_text(errors="replace")
        except OSError:
            return ""


def held(cache: Cache, name: str, timer: Timer) -> contextlib.AbstractContextManager[None]:
    """Hold the lock `name`, timing the wait and the hold."""
    return Lock(cache, name).held(timer)


def _sign(descriptor: int) -> None:
    with contextlib.suppress(OSError):
        os.ftruncate(descriptor, 0)
        os.pwrite(descriptor, this_process().encode(), 0)
