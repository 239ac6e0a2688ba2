"""Waiting for a lock, local or remote: announced, bounded and timed.

Locks only save work. So one that cannot be had, in time or at all, is a warning, and the caller goes on without it.
"""

import contextlib
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from .. import settings
from ..timing.log import Timer, logger

# Quick polls hand over quickly, but 64 such waiters burn a core that the compile needs. So a waiter sleeps for a share
# of the time that it has waited so far.
_POLL_SHARE = 0.01
_ANNOUNCE_AFTER = 1.0

before_first_wait: list[Callable[[], object]] = []
"""Called if this process has to wait for another's compile before it has had a turn itself. Up to then it has done
nothing that would be lost, so a worker can exit here and leave its slot to other work."""


class Needless(Exception):
    """Ends a wait, since what the waiter wanted to build has been published."""


class Exclusive(ABC):
    """Something that one process holds at a time."""

    name: str
    polls: tuple[float, float]
    """The shortest and the longest sleep between two attempts."""

    @abstractmethod
    def try_acquire(self) -> bool:
        """One attempt. False if another process holds it; `OSError`, after a warning, if locking does not work."""

    @abstractmethod
    def release(self) -> None:
        """Never raises."""

    @abstractmethod
    def holder(self) -> str:
        """Who holds it, or nothing if that is unknown."""

    def acquire(self, before_waiting: Sequence[Callable[[], object]] = ()) -> bool:
        """Wait for the lock, up to the time-out. False means that the caller goes on without it."""
        timeout = settings.lock_timeout()
        shortest, longest = self.polls
        start = time.monotonic()
        announced = False
        try:
            while not self.try_acquire():
                for callback in before_waiting:
                    callback()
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
                time.sleep(min(max(waited * _POLL_SHARE, shortest), longest))
        except OSError:
            return False
        return True

    @contextlib.contextmanager
    def held(self, timer: Timer, **details: Any) -> Iterator[None]:
        """Hold the lock, timing the wait and the hold. The log's lines fall inside the hold, so they never mix."""
        with contextlib.ExitStack() as stack:
            with timer.phase("lock_wait", lock=self.name, **details) as wait:
                try:
                    wait["acquired"] = self.acquire(before_first_wait)
                except Needless:
                    wait.update(acquired=False, needless=True)
                if wait["acquired"]:
                    stack.callback(self.release)
            if wait["acquired"]:
                stack.enter_context(timer.phase("lock_held", lock=self.name, **details))
            stack.callback(before_first_wait.clear)
            yield

    def _describe(self) -> str:
        kind, _, digest = self.name.rpartition("-")
        return f"{kind or 'entry'} {digest[:6]}, held by {self.holder() or 'another process'}"
