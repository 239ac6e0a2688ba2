"""How a process bears a back end's faults: it backs off through throttling, and sits out an outage."""

import contextlib
import math
import random
import threading
import time
from collections.abc import Callable

from ...timing.log import logger
from ..blobs import Blobs, Busy, TooLarge
from ..store import FORMAT

# A throttled call is tried again after a random share of a delay that doubles, so that a fleet spreads out. The longest
# delay stays well under a lease's expiry, or a throttled holder would be taken for dead.
_FIRST_DELAY, _LONGEST_DELAY = 0.05, 1.5
_PERSISTENCE = 10.0
"""Seconds after which a call that is still throttled counts as an outage."""
_PAUSE = 300.0
"""Seconds for which calls leave a failed remote alone, unless it is seen to be back, so that few pay its time-out."""
_FIRST_REST = 1.0
"""Seconds until the first look at a failed remote. This doubles up to `_PAUSE`."""

_random = random.SystemRandom()  # The user may have seeded `random`, and alike on every machine.


class Paused(OSError):
    """The remote failed a moment ago, and the user has been told."""


class Link:
    """A back end, and this process's memory of its faults. After one, calls fail at once until the remote is back."""

    def __init__(self, blobs: Blobs, name: str) -> None:
        self.name = name
        self.on_return: dict[object, Callable[[], object]] = {}
        """What to call, on a thread of this link's, when an outage has ended. Each owner has one key."""
        self.sending = threading.Lock()
        """Held by the thread that sends an outbox. A note's own lock keeps out only other processes."""
        self._blobs = blobs
        self._paused_until = self._read_only_until = 0.0
        self._warned_at = -math.inf
        self._rest = _FIRST_REST
        self._watcher: threading.Thread | None = None
        self._closed = threading.Event()

    def get(self, name: str) -> bytes | None:
        return self._ask(lambda: self._blobs.get(name), write=False)

    def put(self, name: str, content: bytes) -> None:
        self._ask(lambda: self._blobs.put(name, content), write=True)

    def create(self, name: str, content: bytes) -> bool:
        return self._ask(lambda: self._blobs.create(name, content), write=True)

    def delete(self, name: str) -> None:
        self._ask(lambda: self._blobs.delete(name), write=True)

    def list(self, folder: str) -> list[str]:
        return self._ask(lambda: self._blobs.list(folder), write=False)

    def is_paused(self) -> bool:
        return time.monotonic() < self._paused_until

    def is_read_only(self) -> bool:
        """Whether the remote has lately refused a write but answers a read. Wrong credentials fail both."""
        with contextlib.suppress(Paused):
            if self._refuses_writes():
                self.list(f"{FORMAT}/leases")
                return True
        return False

    def _refuses_writes(self) -> bool:
        return time.monotonic() < self._read_only_until

    def close(self) -> None:
        """Stop watching for the end of an outage."""
        self._closed.set()
        if self._watcher and self._watcher.is_alive():
            self._watcher.join()

    def _ask[T](self, call: Callable[[], T], write: bool) -> T:
        if self.is_paused() or (write and self._refuses_writes()):
            raise Paused
        try:
            return _backing_off(call)
        except TooLarge:
            raise
        except OSError as error:
            if write and isinstance(error, PermissionError):
                self._stop_writing(error)
            else:
                self._pause(error)
            raise Paused from None

    def _stop_writing(self, error: OSError) -> None:
        if not self._refuses_writes():  # Another thread may have met the same refusal.
            self._read_only_until = time.monotonic() + _PAUSE
            logger.warning("the remote %s refuses writes (%s); only reading it for %.0f s", self.name, error, _PAUSE)

    def _pause(self, error: OSError) -> None:
        now = time.monotonic()
        self._paused_until, self._read_only_until = now + _PAUSE, 0.0
        # A remote that comes and goes gets one warning, and its rests keep growing.
        is_new = now - self._warned_at >= _PAUSE
        if is_new:
            self._warned_at = now
            logger.warning("the remote %s failed (%s); going on without it until it is back", self.name, error)
        if not (self._watcher and self._watcher.is_alive()):
            self._rest = _FIRST_REST if is_new else self._rest
            self._watcher = threading.Thread(target=self._watch, name="orchestrate-remote", daemon=True)
            with contextlib.suppress(RuntimeError):  # No thread can start once the interpreter is exiting.
                self._watcher.start()

    def _watch(self) -> None:
        """Look at the remote now and then, so that no caller has to wait for a server that may still be silent."""
        while not self._closed.wait(self._rest * _random.uniform(0.5, 1)):
            self._rest = min(2 * self._rest, _PAUSE)
            try:
                self._blobs.list(f"{FORMAT}/leases")
            except OSError:
                continue
            self._paused_until = 0.0
            logger.info("the remote %s is back", self.name)
            for callback in [*self.on_return.values()]:
                callback()
            if not self.is_paused():
                return


def _backing_off[T](call: Callable[[], T]) -> T:
    deadline, delay = time.monotonic() + _PERSISTENCE, _FIRST_DELAY
    while time.monotonic() < deadline:
        with contextlib.suppress(Busy):
            return call()
        time.sleep(_random.uniform(0, delay))
        delay = min(2 * delay, _LONGEST_DELAY)
    return call()
