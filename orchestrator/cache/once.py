"""Building an entry once for everybody who shares a cache or its remote: lock, lease, build, publish and cap.

A call, a background build and a PopTorch job all go through these steps. Importing the lock takes longer than a whole
hit, so import this module only on a miss.
"""

import contextlib
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..timing.log import Timer, logger
from . import lock, upkeep
from .store import Cache, Entry, Removed, noticing_removal, seal_entry

if TYPE_CHECKING:
    from .remote import Remote


def in_turn[T](
    cache: Cache, remote: Remote | None, name: str, timer: Timer, has_news: Callable[[], bool], work: Callable[[], T]
) -> T | None:
    """Do `work` under the lock and the lease `name`, and then trim the cache, sparing the entry `timer.key`.

    If `has_news` says that another process has published something meanwhile, this gives None instead. The caller
    then looks again with no lock held, so that many waiters load side by side.
    """
    with contextlib.ExitStack() as locks:
        locks.enter_context(lock.held(cache, name, timer))
        if remote and not has_news():
            locks.enter_context(remote.held(name, timer, has_news))
        if has_news():
            return None
        result = work()
    upkeep.enforce_cap(cache, keep=timer.key or "")
    return result


def publish(
    cache: Cache,
    key: str,
    target: str,
    timer: Timer,
    build: Callable[[Path], dict[str, Any]],
    use: Callable[[Entry], object] = lambda entry: None,
) -> Entry:
    """Have `build` write an entry's files into a folder and return its details, and move that into the cache.

    `use` is given the entry before it is published, so that neither a prune nor a full disk can take it from the
    caller, and nothing is published if `use` raises. If publishing fails, the entry that is returned has no files.
    """
    try:
        return _publish(cache, key, target, timer, build, use)
    except Removed:
        logger.warning("the cache %s was removed during a build; building again", cache.root)
        return _publish(cache, key, target, timer, build, use)


def _publish(
    cache: Cache,
    key: str,
    target: str,
    timer: Timer,
    build: Callable[[Path], dict[str, Any]],
    use: Callable[[Entry], object],
) -> Entry:
    with cache.scratch() as folder:
        start = time.perf_counter()
        with noticing_removal(folder):
            with timer.phase("compile") as facts:
                details = build(folder)
                facts.update({name: details[name] for name in ("route", "check", "caution") if name in details})
            entry = seal_entry(folder, key, target, timer.totals["trace"] + time.perf_counter() - start, details)
            use(entry)
        with timer.phase("publish"):
            try:
                return cache.publish(folder)
            except OSError as error:
                logger.warning("cannot publish entry %s in %s: %s", key[:6], cache.root, error)
                return entry


def point(cache: Cache, remote: Remote | None, bucket: str, entry: Entry, value: Any) -> None:
    """Let lookups in `bucket` find the entry from now on, here and on the remote, if it could be published."""
    if not cache.holds(entry):
        return
    try:
        pointer = cache.point(bucket, entry, value)
    except OSError as error:
        logger.info("cannot add a pointer to the cache %s: %s", cache.root, error)
    else:
        if remote:
            remote.push(bucket, pointer)
