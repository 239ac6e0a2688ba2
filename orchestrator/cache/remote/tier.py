"""The remote tier: read through to the local cache, written back after a compile.

    v1/entries/<key>.zip             a bundle of one entry
    v1/buckets/<bucket>/<pointer>    as in the local cache
    v1/leases/

What arrives is checked before it is published. No fault of the remote is raised: it is a warning, and then a miss.
"""

import contextlib
import functools
import io
import os
import re
import threading
import time
from collections.abc import Iterator

from ... import settings
from ...errors import CacheError, Damaged
from ...timing.log import Timer, logger
from .. import bundle, upkeep
from ..blobs import Blobs
from ..store import FORMAT, POINTER_PATH, Cache, Entry, Pointer
from . import lease, relay

# How long a remote that failed is left alone, so that its time-out is paid once and not by every call.
_PAUSE = 300.0
_PARALLEL_GETS = 8


class _Paused(OSError):
    """The remote failed a moment ago, and the user has been told."""


class Link:
    """A back end, and this process's memory of its faults. After one, calls fail at once for a while."""

    def __init__(self, blobs: Blobs, name: str) -> None:
        self.name = name
        self._blobs = blobs
        self._reads_resume = self._writes_resume = 0.0

    def get(self, name: str) -> bytes | None:
        with self._asking(write=False):
            return self._blobs.get(name)

    def put(self, name: str, content: bytes) -> None:
        with self._asking(write=True):
            self._blobs.put(name, content)

    def create(self, name: str, content: bytes) -> bool:
        with self._asking(write=True):
            return self._blobs.create(name, content)

    def delete(self, name: str) -> None:
        with self._asking(write=True):
            self._blobs.delete(name)

    def list(self, folder: str) -> list[str]:
        with self._asking(write=False):
            return self._blobs.list(folder)

    @contextlib.contextmanager
    def _asking(self, write: bool) -> Iterator[None]:
        if self._is_paused(write):
            raise _Paused
        try:
            yield
        except OSError as error:
            if not self._is_paused(write):  # Another thread may have met the same fault.
                self._pause(error, reads_too=not (write and isinstance(error, PermissionError)))
            raise _Paused from None

    def _is_paused(self, write: bool) -> bool:
        return time.monotonic() < (self._writes_resume if write else self._reads_resume)

    def _pause(self, error: OSError, reads_too: bool) -> None:
        self._writes_resume = time.monotonic() + _PAUSE
        if reads_too:
            self._reads_resume = self._writes_resume
            logger.warning("the remote %s failed (%s); going on without it for %.0f s", self.name, error, _PAUSE)
        else:
            logger.warning("the remote %s refuses writes (%s); only reading it for %.0f s", self.name, error, _PAUSE)


class Remote:
    """A local cache and the remote behind it. Use it in the process that made it: after a fork, `connect` again."""

    def __init__(self, cache: Cache, link: Link, lease_expiry: float = lease.EXPIRY) -> None:
        self._cache = cache
        self._link = link
        self._lease_expiry = lease_expiry

    def pull_pointers(self, bucket: str) -> None:
        """Copy the pointers that the local cache lacks, from `bucket` and from the buckets inside it."""
        folder = f"{FORMAT}/buckets/{bucket}"
        with self._tolerating("pointers were not pulled"):
            names = [name for name in self._link.list(folder) if is_pointer(name) and name.startswith(f"{folder}/")]
            # Plain threads, since an executor refuses work once a server's main thread has returned.
            shares = (names[first::_PARALLEL_GETS] for first in range(min(len(names), _PARALLEL_GETS)))
            threads = [threading.Thread(target=self._pull_pointers, args=(share,)) for share in shares]
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()

    def pull_entry(self, key: str) -> Entry | None:
        """Publish the remote's entry for `key` in the local cache, in place of a damaged one if need be."""
        with self._tolerating(f"entry {key[:6]} was not pulled"):
            if (content := self._link.get(_entry_name(key))) is not None:
                entries = bundle.unpack(self._cache, io.BytesIO(content), only=key)
                upkeep.enforce_cap(self._cache, keep=key)
                return next(iter(entries), None)
        return None

    def push(self, bucket: str, pointer: Pointer) -> None:
        """Upload the pointer's entry, which replaces a damaged copy, and then the pointer. A private one stays here."""
        with self._tolerating(f"entry {pointer.key[:6]} was not pushed"), self._cache.using(pointer.key):
            entry = self._cache.peek(pointer.key)
            if entry and not entry.private:
                content, packed = pointer.content(), io.BytesIO()
                bundle.pack_entry(self._cache, entry, packed)
                self._link.put(_entry_name(entry.key), packed.getvalue())
                self._link.put(f"{FORMAT}/buckets/{bucket}/{pointer.path.name}", content)

    def held(self, name: str, timer: Timer) -> contextlib.AbstractContextManager[None]:
        """Hold the lease `name` among all machines. Pull again once inside, and push before leaving."""
        return lease.Lease(self._link, name, self._lease_expiry).held(timer, remote=True)

    def _pull_pointers(self, names: list[str]) -> None:
        for name in names:
            pointer = Pointer.at(self._cache.root / name)
            with contextlib.suppress(Damaged):
                pointer.content()
                continue
            with self._tolerating("a pointer was not pulled"):
                if (content := self._link.get(name)) is not None:
                    self._cache.write(pointer.path, pointer.checked(content))

    @contextlib.contextmanager
    def _tolerating(self, consequence: str) -> Iterator[None]:
        try:
            yield
        except _Paused:
            pass
        except (OSError, CacheError) as error:
            logger.warning("remote %s: %s: %s", self._link.name, consequence, error)


def connect(cache: Cache) -> Remote | None:
    """The remote that `ORCHESTRATE_REMOTE` names, if any. Nothing is sent yet, and calling it again is free."""
    if (url := settings.environment("REMOTE")) and url.startswith(relay.SCHEME):
        return Remote(cache, Link(relay.Client(url), "(the caller's cache)"))
    url = settings.remote()
    return Remote(cache, _link(url, os.getpid())) if url else None


@functools.cache
def _link(url: str, process: int) -> Link:
    """One for each process. A parent's stays here in its forked child, which must not even close those connections."""
    from . import s3  # It needs the extra, which other back ends do not.

    return Link(s3.open_bucket(url), url)


def _entry_name(key: str) -> str:
    return f"{FORMAT}/entries/{key}.zip"


def is_pointer(name: str) -> bool:
    return bool(re.fullmatch(f"{FORMAT}/buckets/{POINTER_PATH}", name))
