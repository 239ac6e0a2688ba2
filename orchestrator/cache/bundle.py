"""Bundles: entries and their pointers in one zip file, under the names that they have in a cache.

A bundle is checked as a whole before any of it is published. The remote tier keeps each entry as one too.
"""

import re
import shutil
import zipfile
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import IO

from .. import settings
from ..errors import CacheError, Damaged, UsageError
from ..files import replacing
from ..timing.log import logger
from . import survey
from .store import DIGEST, ENTRY_FILE, FILE_NAME, FORMAT, POINTER_PATH, Cache, Entry, Pointer, read_entry

_MEMBER = f"{FORMAT}/(?:entries/{DIGEST}/{FILE_NAME}|buckets/{POINTER_PATH})"
# What zipfile raises for bytes that are not a whole archive. `RuntimeError` is for a flag that claims encryption.
_UNREADABLE = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError)


def pack(cache: Cache, file: Path, keys: Sequence[str] = ()) -> list[Entry]:
    """Write the entries whose keys begin with `keys` to `file`; with no keys, all that are whole and not private."""
    pointers = survey.by_key(survey.pointers(cache))
    present = sorted(item.path.name for item in survey.entries(cache))
    chosen = dict.fromkeys(_complete(key, present) for key in keys) or present
    packed = []
    with replacing(file) as draft, _create(draft) as archive:
        for key in chosen:
            with cache.using(key):
                if entry := _named(cache, key) if keys else _shareable(cache, key):
                    _add(archive, cache, entry, (Pointer.at(item.path) for item in pointers.get(key, [])))
                    packed.append(entry)
    return packed


def pack_entry(cache: Cache, entry: Entry, file: IO[bytes]) -> None:
    with _create(file) as archive:
        _add(archive, cache, entry, ())


def unpack(cache: Cache, file: Path | IO[bytes], only: str | None = None) -> list[Entry]:
    """Publish what a bundle holds, or raise `CacheError` and publish nothing. With `only`, it must be that entry."""
    cap = settings.max_size()
    try:
        with zipfile.ZipFile(file) as archive:
            _check_listing(archive.infolist(), only, cap)
            with cache.scratch() as scratch:
                for member in archive.infolist():
                    path = scratch / member.filename
                    cache.make_folder(path.parent)
                    with archive.open(member) as source, path.open("wb") as copy:
                        shutil.copyfileobj(source, copy)
                return _publish(cache, scratch / FORMAT)
    except _UNREADABLE as error:
        raise Damaged(f"the bundle is truncated or damaged ({error})") from error


def _complete(prefix: str, present: list[str]) -> str:
    matches = [key for key in present if key.startswith(prefix)] if prefix else []
    if len(matches) != 1:
        raise UsageError(f"{len(matches)} entries have a key that begins with {prefix!r}; see `orchestrate cache ls`")
    return matches[0]


def _named(cache: Cache, key: str) -> Entry:
    if entry := cache.peek(key):
        return entry
    raise CacheError(f"entry {key[:6]} was removed while it was being packed")


def _shareable(cache: Cache, key: str) -> Entry | None:
    try:
        entry = cache.peek(key)
    except Damaged as damage:
        logger.warning("entry %s is left out: %s", key[:6], damage)
        return None
    if entry and entry.private:
        logger.warning("entry %s is left out, since it holds weights; name its key to pack it", key[:6])
        return None
    return entry


def _create(file: Path | IO[bytes]) -> zipfile.ZipFile:
    # Image builders set files' times to 1970, which is before any that zip can hold.
    return zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False)


def _add(archive: zipfile.ZipFile, cache: Cache, entry: Entry, pointers: Iterable[Pointer]) -> None:
    for name in (ENTRY_FILE, *entry.files):
        archive.write(entry.folder / name, (entry.folder / name).relative_to(cache.root))
    for pointer in pointers:
        try:
            archive.writestr(str(pointer.path.relative_to(cache.root)), pointer.content())
        except Damaged as damage:
            logger.warning("a pointer to entry %s is left out: %s", entry.key[:6], damage)


def _check_listing(members: list[zipfile.ZipInfo], only: str | None, cap: int) -> None:
    expected = f"{FORMAT}/entries/{only}/{FILE_NAME}" if only else _MEMBER
    for member in members:
        if not re.fullmatch(expected, member.filename):
            raise Damaged(
                f"the bundle holds {member.filename!r}, which is no part of a {FORMAT} cache or of this entry"
            )
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) or member.header_offset < 0:
            raise Damaged(f"the bundle's record of {member.filename} is damaged")
    # zipfile reads no more of a member than the size that it declares.
    size = sum(member.file_size for member in members)
    if size > cap:
        raise CacheError(f"the bundle holds {size:,} bytes, and the cache {cap:,} at most; see ORCHESTRATE_MAX_SIZE")


def _publish(cache: Cache, staged: Path) -> list[Entry]:
    entries = [read_entry(folder) for folder in sorted(staged.glob("entries/*"))]
    for entry in entries:
        names = {path.name for path in entry.folder.iterdir()}
        if entry.key != entry.folder.name or names != {ENTRY_FILE, *entry.files}:
            raise Damaged(f"the bundle's entry {entry.folder.name[:6]} holds files of another")
    pointers = [Pointer.at(path) for path in staged.glob("buckets/**/*.*")]
    for pointer in pointers:
        pointer.content()

    published = [cache.publish(entry.folder) for entry in entries]
    for pointer in pointers:
        cache.write(cache.home / pointer.path.relative_to(staged), pointer.content())
    return published
