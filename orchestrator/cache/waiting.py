"""Waiting for a lock, local or remote: announced, bounded and timed.

Locks only save work. So one that cannot be had, in time or at all, is a warning, and the caller goes on without it.
"""

import contextlib
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from .. import settings
from ..timing.log import Timer, logger

# Quick polls hand over quickly, but 64 such waiters burn a core that the compile needs. So a waiter sleeps for a share
# of the time that it has waited so far.
_POLL_SHARE = 0.01
_ANNOUNCE_AFTER = 1.0

step_aside: Callable[[], NoReturn] | None = None
"""A worker sets this to exit, and leave its slot to other work, where it would wait for another's compile. It is
forgotten once the process has had a turn itself, since it may then have done work that would be lost."""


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

    def acquire(self, before_waiting: Callable[[], object] = lambda: None) -> bool:
        """Wait for the lock, up to the time-out. False means that the caller goes on without it."""
        timeout = settings.lock_timeout()
        shortest, longest = self.polls
        start = time.monotonic()
        announced = False
        try:
            while not self.try_acquire():
                before_waiting()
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
        global step_aside

        def before_waiting() -> None:
            if step_aside:
                with timer.phase("lock_wait", lock=self.name, acquired=False, stepped_aside=True, **details):
                    pass  # The process exits, so the phase that is open now would never be logged.
                step_aside()

        with contextlib.ExitStack() as stack:
            with timer.phase("lock_wait", lock=self.name, **details) as wait:
                try:
                    wait["acquired"] = self.acquire(before_waiting)
                except Needless:
                    wait.update(acquired=False, needless=True)
                if wait["acquired"]:
                    stack.callback(self.release)
            if wait["acquired"]:
                stack.enter_context(timer.phase("lock_held", lock=self.name, **details))
            try:
                yield
            finally:
                step_aside = None

    def _describe(self) -> str:
        kind, _, digest = self.name.rpartition("-")
        return f"{kind or 'entry'} {digest[:6]}, held by {self.holder() or 'another process'}"
