"""A lock among machines that share only the remote. Like every lock here, it saves work and decides nothing.

    v1/leases/<name>/<generation>    the holder, and a nonce that it keeps changing

Whoever created the highest generation holds the lease. A waiter that sees no change for a while creates the next, so
exactly one takes over from a holder that died or froze, and no two machines' clocks are ever compared.

On a slow server, a live holder's renewals come late. The waiter's own requests are as slow, and it goes by those.
"""

import contextlib
import os
import threading
import time
from collections.abc import Callable

from ...timing.log import this_process
from ..blobs import Blobs
from ..store import FORMAT
from ..waiting import Exclusive, Needless

EXPIRY = 6.0
_RENEWALS_IN_AN_EXPIRY = 4


class Lease(Exclusive):
    """For one hold. It leaves the reporting of faults to `blobs`."""

    polls = (0.05, 1.0)

    def __init__(self, blobs: Blobs, name: str, expiry: float, has_news: Callable[[], bool]) -> None:
        self.name = name
        self._blobs = blobs
        self._folder = f"{FORMAT}/leases/{name}"
        self._expiry = expiry
        self._has_news = has_news
        self._has_waited = False
        self._seen: dict[int, bytes | None] = {}
        """What each generation held at the last look, the oldest first."""
        self._seen_at = self._slowest_look = 0.0
        self._released = threading.Event()
        self._keeper: threading.Thread | None = None

    def try_acquire(self) -> bool:
        names = (name.rpartition("/")[2] for name in self._blobs.list(self._folder))
        generations = sorted(int(name) for name in names if name.isdecimal())
        if generations and not self._has_expired(generations):
            self._has_waited = True
            return False
        if self._has_waited and self._has_news():
            raise Needless  # Or a whole fleet would take the lease in turn, each only to find that it need not build.
        ours, signature = max(generations, default=-1) + 1, _signature()
        # A create that is tried again, because its answer was lost, is refused on account of its own first try.
        if not self._blobs.create(self._blob(ours), signature) and self._blobs.get(self._blob(ours)) != signature:
            self._has_waited = True
            return False
        # A renewal that was on its way has had as long to arrive as that create took.
        if any(signed not in (None, self._seen[old]) for old, signed in self._read(generations).items()):
            self._blobs.delete(self._blob(ours))
            self._has_waited = True
            return False
        self._keeper = threading.Thread(
            target=self._keep, args=(ours, generations), name="orchestrate-lease", daemon=True
        )
        self._keeper.start()
        return True

    def release(self) -> None:
        self._released.set()
        if self._keeper:
            self._keeper.join()

    def holder(self) -> str:
        text = (next(reversed(self._seen.values()), None) or b"").partition(b"\n")[0][:100].decode(errors="replace")
        return text if text.isprintable() else ""

    def _has_expired(self, generations: list[int]) -> bool:
        start = time.monotonic()
        seen, now = self._read(generations), time.monotonic()
        self._slowest_look = max(self._slowest_look, now - start)
        if seen != self._seen:
            self._seen, self._seen_at = seen, now
        return now - self._seen_at >= self._expiry + _RENEWALS_IN_AN_EXPIRY * self._slowest_look

    def _read(self, generations: list[int]) -> dict[int, bytes | None]:
        return {generation: self._blobs.get(self._blob(generation)) for generation in generations}

    def _keep(self, ours: int, expired: list[int]) -> None:
        """Renew, and at the end delete. One thread does both, so that no late renewal brings the lease back."""
        while not self._released.wait(self._expiry / _RENEWALS_IN_AN_EXPIRY):
            with contextlib.suppress(OSError):  # The remote may be back before the lease expires.
                self._blobs.put(self._blob(ours), _signature())
        with contextlib.suppress(OSError):
            for generation in (*expired, ours):
                self._blobs.delete(self._blob(generation))

    def _blob(self, generation: int) -> str:
        return f"{self._folder}/{generation}"


def _signature() -> bytes:
    return f"{this_process()}\n{os.urandom(8).hex()}".encode()
