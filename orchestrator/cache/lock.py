"""Locks that save work. Nothing's correctness depends on one, since `flock` can be missing or node-local.

So a lock that cannot be had, in time or at all, is a warning, and the caller goes on without it. Importing filelock
takes longer than a whole hit: import this module only on a miss.
"""

import contextlib
import os
import time
from collections.abc import Iterator

import filelock

from .. import settings
from ..timing.log import HOST, Timer, logger
from .store import Cache

# A poll every 5 ms hands over quickly, but 64 such waiters burn a core that the compile needs. So a waiter sleeps for
# a share of the time that it has waited so far.
_SHORTEST_POLL = 0.005
_LONGEST_POLL = 0.1
_POLL_SHARE = 0.01
_ANNOUNCE_AFTER = 1.0


class Lock:
    """An exclusive lock among the processes and threads that share a cache. It dies with its holder."""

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
        self._cache.make_folder(self._cache.locks)
        try:
            self._lock.acquire(blocking=False)
        except filelock.Timeout:
            return False
        return True

    def acquire(self) -> bool:
        """Wait for the lock, up to the time-out. False means that the caller goes on without it."""
        timeout = settings.lock_timeout()
        start = time.monotonic()
        announced = False
        try:
            while not self.try_acquire():
                waited = time.monotonic() - start
                if waited >= timeout:
                    logger.warning(
                        "waited %.0f s for %s; going on without the lock (see ORCHESTRATE_LOCK_TIMEOUT)",
                        waited,
                        self._describe(),
                    )
                    return False
                if waited >= _ANNOUNCE_AFTER and not announced:
                    logger.warning("waiting for %s", self._describe())
                    announced = True
                time.sleep(min(max(waited * _POLL_SHARE, _SHORTEST_POLL), _LONGEST_POLL))
        except (OSError, NotImplementedError) as error:
            logger.warning("cannot lock %s (%s); going on without the lock", self._path, error)
            return False
        return True

    def release(self) -> None:
        with contextlib.suppress(OSError):
            self._lock.release()

    def _describe(self) -> str:
        holder = ""
        with contextlib.suppress(OSError):
            holder = self._path.read_text(errors="replace")
        return f"entry {self.name[:6]}, held by {holder or 'another process'}"


@contextlib.contextmanager
def held(cache: Cache, name: str, timer: Timer) -> Iterator[None]:
    """Hold the lock `name`, timing the wait and the hold. The log's lines fall inside the hold, so they never mix."""
    lock = Lock(cache, name)
    with timer.phase("lock_wait", lock=name) as wait:
        acquired = wait["acquired"] = lock.acquire()
    if not acquired:
        yield
        return
    try:
        with timer.phase("lock_held", lock=name):
            yield
    finally:
        lock.release()


def _sign(descriptor: int) -> None:
    with contextlib.suppress(OSError):
        os.ftruncate(descriptor, 0)
        os.pwrite(descriptor, f"{HOST} process {os.getpid()}".encode(), 0)
