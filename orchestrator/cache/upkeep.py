"""Keeping a cache small and whole, while other processes use it. Nothing here waits for them or makes them wait.

What is never removed: a held lock, a live build's scratch folder and headers, a pinned entry, and what is not ours.
"""

import contextlib
import math
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from .. import settings
from ..errors import Damaged
from ..timing.log import logger
from . import pins, survey
from .store import Cache, Pointer, remove
from .survey import Item, size_of

# A full cache is trimmed to this share of its cap, so that the next publish does not have to trim it again.
_HEADROOM = 0.9
# With fewer things than this a survey takes milliseconds. With more, one is trusted for a while, and publishers add to
# its total in the file `usage`.
_FEW = 500
_SURVEY_LASTS = 600.0
# A pointer comes from the remote before its entry does.
_POINTER_GRACE = 60.0
# No build takes this long. It decides only where a pin cannot.
_LONGEST_BUILD = 24 * 3600.0


@dataclass
class Pruned:
    """What was removed, and the bytes that remain."""

    entries: int = 0
    freed: int = 0
    size: int = 0


class Fault(NamedTuple):
    path: Path
    problem: str


def enforce_cap(cache: Cache, keep: str) -> None:
    """Call after publishing the entry `keep`, which survives whatever the cap. A failing disk is only a warning."""
    cap = settings.max_size()
    try:
        if _estimate(cache, added=survey.measure(cache.entries / keep).size) > cap:
            prune(cache, cap, keep=keep, headroom=_HEADROOM, pointer_grace=_POINTER_GRACE)
    except OSError as error:
        logger.warning("cannot keep the cache %s under its cap: %s", cache.root, error)


def prune(
    cache: Cache,
    cap: int,
    *,
    unused_for: float = math.inf,
    keep: str | None = None,
    headroom: float = 1.0,
    pointer_grace: float = 0.0,
) -> Pruned:
    """Remove the debris, what is `unused_for` that many seconds, and then the least recently used down to `cap`."""
    found = survey.survey(cache)
    now = time.time()
    pointers = survey.by_key(found.pointers)
    # An entry goes together with its pointers.
    groups = [[entry, *pointers.pop(entry.path.name, [])] for entry in found.entries if entry.path.name != keep]
    groups += [[item] for item in (*found.toolchains, *found.logs, *found.outbox)]
    dangling = [item for key, items in pointers.items() if key != keep for item in items]
    groups += [[item] for item in dangling if now - item.used < pointer_grace]
    debris = [*found.scratch, *found.locks, *(item for item in dangling if now - item.used >= pointer_grace)]

    pruned = Pruned(size=found.size)

    def evict(group: list[Item]) -> None:
        for item in group:
            if not _remove(cache, item):
                return
            pruned.entries += item.path.parent == cache.entries
            pruned.freed += item.size
            pruned.size -= item.size

    for item in debris:
        evict([item])
    goal = cap * headroom if pruned.size > cap else cap
    # What could never fit goes first, or everything older would go for nothing.
    for group in sorted(groups, key=lambda group: (size_of(group) <= goal, group[0].used)):
        if pruned.size > goal or now - group[0].used >= unused_for:
            evict(group)
    _record(cache, pruned.size, worthwhile=sum(map(len, found)) >= _FEW and pruned.size > 0)
    return pruned


def clear(cache: Cache) -> Pruned:
    """Remove all that is ours and not in use."""
    return prune(cache, 0, unused_for=-math.inf)


def check(cache: Cache, repair: bool = False) -> tuple[int, list[Fault]]:
    """Check every entry and pointer. Gives the number of entries, and the faults, which `repair` removes."""
    entries = survey.entries(cache)
    faults = list(_faults(cache, entries))
    if repair:
        for fault in faults:
            cache.discard(fault.path)
    return len(entries), faults


def _faults(cache: Cache, entries: list[Item]) -> Iterator[Fault]:
    for item in entries:
        try:
            cache.peek(item.path.name)
        except Damaged as damage:
            yield Fault(item.path, str(damage))
    for item in survey.pointers(cache):
        try:
            Pointer.at(item.path).content()
        except Damaged as damage:
            if item.path.exists():
                yield Fault(item.path, str(damage))


def _remove(cache: Cache, item: Item) -> bool:
    """Remove `item` unless it is in use, and say which."""
    path, area = item.path, item.path.parent
    if area in (cache.logs, cache.outbox) or area.is_relative_to(cache.buckets):
        remove(path)
        _remove_empty_buckets(cache, area)
        return True
    with pins.claimed(path) as use:
        if area == cache.locks:
            # Unlinking it while we hold it is safe: filelock gives up a lock whose file has lost its name.
            removable = use == "free"
        elif area == cache.scratches:
            removable = _abandoned(item, use)
        else:
            removable = use != "in use" and not (area == cache.toolchains and _may_be_building_with(cache, path))
        if removable and area in (cache.locks, cache.scratches):
            remove(path)
        elif removable:
            cache.discard(path)
    return removable


def _abandoned(scratch: Item, use: pins.Use) -> bool:
    if use == "free" and scratch.path.suffix == f".{pins.kernel()}":
        return True
    return use != "in use" and time.time() - scratch.used > _LONGEST_BUILD


def _may_be_building_with(cache: Cache, toolchain: Path) -> bool:
    """Builders touch the headers that they use. The debris is gone by now, so a scratch folder or lock is a build."""
    recent = time.time() - survey.measure(toolchain).used < _LONGEST_BUILD
    return recent and bool(survey.scratch(cache) or survey.locks(cache))


def _remove_empty_buckets(cache: Cache, folder: Path) -> None:
    with contextlib.suppress(OSError):
        while cache.buckets in folder.parents:
            folder.rmdir()
            folder = folder.parent


def _unrecorded(cache: Cache) -> int:
    """The few things that are large and come without a publish, and so are measured every time."""
    return size_of(survey.toolchains(cache) + survey.scratch(cache))


def _record(cache: Cache, size: int, worthwhile: bool) -> None:
    """Start `usage` afresh: the time of this survey, then its total. Each publish appends a size."""
    with contextlib.suppress(OSError):
        if worthwhile:
            cache.write(cache.usage, b"%d\n%d\n" % (time.time(), size - _unrecorded(cache)))
        elif _read_usage(cache):
            cache.usage.unlink()


def _read_usage(cache: Cache) -> list[int]:
    try:
        return [int(line) for line in cache.usage.read_bytes().split()]
    except OSError, ValueError:
        return []


def _estimate(cache: Cache, added: int) -> float:
    """The cache's size, less the pointers and logs since the last survey. Infinite if that survey is not recent."""
    numbers = _read_usage(cache)
    if len(numbers) < 2 or not 0 <= time.time() - numbers[0] < _SURVEY_LASTS:
        return math.inf
    try:
        with open(cache.usage, "ab", opener=lambda name, flags: os.open(name, flags & ~os.O_CREAT)) as usage:
            usage.write(b"%d\n" % added)
    except OSError:
        return math.inf
    return sum(numbers[1:]) + added + _unrecorded(cache)
