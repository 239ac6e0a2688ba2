"""The remote tier: read through to the local cache, written back after a compile.

    v1/entries/<key>.zip             a bundle of one entry
    v1/buckets/<bucket>/<pointer>    as in the local cache
    v1/leases/

What arrives is checked before it is published. No fault of the remote is raised: it is a warning, and then a miss.
What cannot be uploaded waits in the outbox.
"""

import contextlib
import functools
import io
import os
import re
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from ... import settings
from ...errors import CacheError, Damaged
from ...timing.log import Timer, logger
from .. import bundle, outbox, upkeep
from ..store import FORMAT, POINTER_PATH, Cache, Entry, Pointer
from . import lease, relay
from .link import Link, Paused

_PARALLEL_GETS = 8


class Remote:
    """A local cache and the remote behind it. Use it in the process that made it: after a fork, `connect` again."""

    def __init__(self, cache: Cache, link: Link, lease_expiry: float = lease.EXPIRY) -> None:
        self._cache = cache
        self._link = link
        self._lease_expiry = lease_expiry
        link.on_return[cache.root] = self.send_outbox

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
        """Upload the pointer in `bucket` and its entry: now, or else when the remote is back."""
        note = outbox.add(self._cache, self._link.name, bucket, pointer)
        with outbox.claimed(self._cache, note):  # Even without the claim, since the waiters need it before we let go.
            self._upload(pointer, note)

    def send_outbox(self) -> None:
        """Upload what this process or an earlier one could not."""
        with self._link.sending:
            for note in outbox.notes(self._cache, self._link.name):
                if self._link.is_paused():
                    return
                with outbox.claimed(self._cache, note) as pointer:
                    if pointer:
                        self._upload(pointer, note)

    def held(
        self, name: str, timer: Timer, has_news: Callable[[], bool] = lambda: False
    ) -> contextlib.AbstractContextManager[None]:
        """Hold the lease `name` among all machines. Pull again once inside, and push before leaving.

        A waiter for which `has_news` is true once the holder has gone enters without the lease.
        """
        return lease.Lease(self._link, name, self._lease_expiry, has_news).held(timer, remote=True)

    def _upload(self, pointer: Pointer, note: Path) -> None:
        """The entry goes first, and replaces a damaged copy. A private one stays here."""
        should_try_again = False
        with self._tolerating(f"entry {pointer.key[:6]} was not pushed"), self._cache.using(pointer.key):
            entry = self._cache.peek(pointer.key)
            if entry and not entry.private:
                content, packed = pointer.content(), io.BytesIO()
                bundle.pack_entry(self._cache, entry, packed)
                try:
                    self._link.put(_entry_name(entry.key), packed.getvalue())
                    self._link.put(str(pointer.path.relative_to(self._cache.root)), content)
                except Paused:
                    should_try_again = not self._link.is_read_only()
        with contextlib.suppress(OSError):
            if should_try_again:
                os.utime(note, (0, 0))  # The newest note goes first, so this one cannot hold up the others.
            else:
                note.unlink()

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
        except Paused:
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
    from . import cloud  # It needs the extra, which other back ends do not.

    return Link(cloud.open_bucket(url), url)


def _entry_name(key: str) -> str:
    return f"{FORMAT}/entries/{key}.zip"


def is_pointer(name: str) -> bool:
    return bool(re.fullmatch(f"{FORMAT}/buckets/{POINTER_PATH}", name))
