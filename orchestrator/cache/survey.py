"""What a cache holds: each thing's size and last use. A name that we would not have made is not ours, and not seen."""

import contextlib
import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ..timing import log
from .store import DIGEST, POINTER_NAME, Cache, Pointer


class Item(NamedTuple):
    """A file, or a folder with all that is in it."""

    path: Path
    size: int
    used: float
    """The last change to it or to anything inside, in seconds since the epoch."""


class Survey(NamedTuple):
    entries: list[Item]
    pointers: list[Item]
    toolchains: list[Item]
    logs: list[Item]
    outbox: list[Item]
    locks: list[Item]
    scratch: list[Item]

    @property
    def size(self) -> int:
        return sum(map(size_of, self))


def survey(cache: Cache) -> Survey:
    # Pointers are listed before entries and published after them, so a new pointer never seems to dangle.
    found = pointers(cache)
    return Survey(
        entries(cache),
        found,
        toolchains(cache),
        _items(cache.logs, log.FILE_NAME),
        _items(cache.outbox, rf"{DIGEST}\.{DIGEST}"),
        locks(cache),
        scratch(cache),
    )


def entries(cache: Cache) -> list[Item]:
    return _items(cache.entries, DIGEST)


def pointers(cache: Cache) -> list[Item]:
    return list(_pointers(str(cache.buckets)))


def toolchains(cache: Cache) -> list[Item]:
    # A link leads to headers that other caches use too.
    return [] if cache.toolchains.is_symlink() else _items(cache.toolchains, DIGEST)


def locks(cache: Cache) -> list[Item]:
    return _items(cache.locks, rf"(?:\w+-)?{DIGEST}\.lock")


def scratch(cache: Cache) -> list[Item]:
    return _items(cache.scratches, rf"{DIGEST}(?:\.[0-9a-f]{{8}})?")


def by_key(pointer_items: list[Item]) -> dict[str, list[Item]]:
    """Pointers, by the entry that they lead to."""
    grouped: dict[str, list[Item]] = {}
    for item in pointer_items:
        grouped.setdefault(Pointer.at(item.path).key, []).append(item)
    return grouped


def size_of(items: list[Item]) -> int:
    return sum(item.size for item in items)


def measure(path: Path) -> Item:
    return Item(path, *_measure(str(path)))


def _items(folder: Path, pattern: str) -> list[Item]:
    return [measure(folder / child.name) for child in _children(str(folder)) if re.fullmatch(pattern, child.name)]


def _pointers(bucket: str) -> Iterator[Item]:
    for child in _children(bucket):
        if re.fullmatch(POINTER_NAME, child.name):
            yield measure(Path(child.path))
        elif re.fullmatch(DIGEST, child.name) and not child.is_symlink():
            yield from _pointers(child.path)


def _measure(path: str) -> tuple[int, float]:
    """Links are not followed, and what vanishes meanwhile weighs nothing."""
    try:
        status = os.lstat(path)
    except OSError:
        return 0, 0.0
    if not stat.S_ISDIR(status.st_mode):
        return status.st_size, status.st_mtime
    inside = [(0, status.st_mtime), *(_measure(child.path) for child in _children(path))]
    return sum(size for size, _ in inside), max(used for _, used in inside)


def _children(folder: str) -> list[os.DirEntry[str]]:
    with contextlib.suppress(OSError), os.scandir(folder) as listing:
        return list(listing)
    return []
