"""The cache on disk.

    <root>/v1/entries/<key>/                            an executable's files, and entry.json with their checksums
    <root>/v1/buckets/<bucket>/<target>.<key>.<digest>  a pointer: one way to recognise a call that the entry serves
    <root>/v1/locks/, logs/, scratch/, toolchain/

Everything is built aside and renamed into place, the pointer last, so a reader needs no lock and no write access.
Nothing is synced to disk: what a power cut tears fails its checksum and is rebuilt. The checksums find damage, not
malice; whoever can write here can run code in every reader.
"""

import contextlib
import hashlib
import json
import os
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from .. import settings
from ..errors import CacheError, Damaged

FORMAT = "v1"
ENTRY_FILE = "entry.json"


class Entry(NamedTuple):
    """An executable whose files have passed their checksums."""

    key: str
    folder: Path
    target: str
    compile_time: float
    files: dict[str, str]
    """The SHA-256 of each file, by name."""
    details: dict[str, Any]
    """What its builder wants its loaders to know."""


class Pointer(NamedTuple):
    """Leads from a bucket to an entry. The name alone tells the target and the key."""

    path: Path
    target: str
    key: str

    def read(self) -> Any:
        return read_sealed(self.path)


def digest(value: Any) -> str:
    """A name for anything that JSON can hold. 128 bits rule out an accidental clash."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def seal(value: Any) -> bytes:
    """Two lines of JSON: the SHA-256 of the second, then the value."""
    body = json.dumps(value, separators=(",", ":")).encode()
    return _seal_line(body) + b"\n" + body


def read_sealed(path: Path) -> Any:
    line, _, body = _read(path).partition(b"\n")
    if line != _seal_line(body):
        raise Damaged(f"{path} fails its checksum")
    return json.loads(body)


def read_entry(folder: Path) -> Entry:
    """The entry in `folder`, with every file checked."""
    entry = Entry(folder=folder, **read_sealed(folder / ENTRY_FILE))
    for name, expected in entry.files.items():
        try:
            found = checksum(folder / name)
        except OSError as error:
            raise _unreadable(folder / name, error) from error
        if found != expected:
            raise Damaged(f"{folder / name} fails its checksum")
    return entry


def seal_entry(folder: Path, key: str, target: str, compile_time: float, details: dict[str, Any]) -> None:
    """Make the files in `folder` an entry."""
    files = {path.name: checksum(path) for path in sorted(folder.iterdir())}
    fields = {"key": key, "target": target, "compile_time": compile_time, "files": files, "details": details}
    (folder / ENTRY_FILE).write_bytes(seal(fields))


class Cache:
    """One cache directory. Opening it writes nothing."""

    def __init__(self, root: settings.PathLike | None = None) -> None:
        self.root = settings.cache_dir(root)
        self.home = self.root / FORMAT
        self.entries = self.home / "entries"
        self.buckets = self.home / "buckets"
        self.locks = self.home / "locks"
        self.logs = self.home / "logs"
        self.scratches = self.home / "scratch"
        self.toolchains = self.home / "toolchain"
        # What is made inside takes the root's permissions, so a group that shares the root shares all of it.
        self.folder_mode = self._root_mode(private=not (root or settings.environment("CACHE_DIR")))
        self.file_mode = self.folder_mode & 0o666

    def pointers(self, bucket: str) -> list[Pointer]:
        """The pointers in `bucket`, a relative path of digests, newest first."""
        found = []
        for path in newest_first(self.buckets / bucket):
            if len(fields := path.name.split(".")) == 3:
                found.append(Pointer(path, *fields[:2]))
        return found

    def sub_buckets(self, bucket: str) -> list[str]:
        """The buckets directly inside `bucket`, newest first."""
        return [f"{bucket}/{path.name}" for path in newest_first(self.buckets / bucket)]

    def entry(self, key: str) -> Entry | None:
        """The entry for `key`, or None. Raises `Damaged` if it is there but not whole."""
        folder = self.entries / key
        try:
            entry = read_entry(folder)
        except Damaged:
            if os.path.lexists(folder):
                raise
            return None
        if entry.key != key:
            raise Damaged(f"{folder} holds entry {entry.key}")
        with contextlib.suppress(OSError):
            os.utime(folder)  # Eviction reads this time.
        return entry

    @contextlib.contextmanager
    def scratch(self) -> Iterator[Path]:
        """An empty folder on the cache's file system, removed afterwards."""
        folder = self.make_folder(self.scratches / os.urandom(8).hex())
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def publish(self, folder: Path) -> Entry:
        """Move the sealed entry in `folder`, a scratch folder, into place. A whole one already there is kept."""
        entry = read_entry(folder)
        for path in folder.iterdir():
            path.chmod(self.file_mode)
        home = self.make_folder(self.entries) / entry.key
        for attempts_left in (2, 1, 0):
            try:
                folder.rename(home)
                break
            except OSError:
                try:
                    if rival := self.entry(entry.key):
                        return rival
                except Damaged:
                    self.discard(home)
                if not attempts_left:
                    raise
        return entry._replace(folder=home)

    def point(self, bucket: str, entry: Entry, value: Any) -> Pointer:
        """Add a pointer to `entry` that carries `value`. Adding the same one again only makes it the newest."""
        path = self.buckets / bucket / f"{entry.target}.{entry.key}.{digest(value)}"
        self.write(path, seal(value))
        return Pointer(path, entry.target, entry.key)

    def write(self, path: Path, content: bytes) -> None:
        """Put a whole file at `path`, or nothing."""
        with self.scratch() as scratch:
            draft = scratch / path.name
            draft.write_bytes(content)
            draft.chmod(self.file_mode)
            self.make_folder(path.parent)
            draft.replace(path)

    def discard(self, folder: Path) -> None:
        """Remove a folder so that nobody sees part of it. A process that has its library open is not disturbed."""
        with self.scratch() as scratch, contextlib.suppress(FileNotFoundError):
            folder.rename(scratch / folder.name)

    def make_folder(self, folder: Path) -> Path:
        """Create `folder` and its parents, with the cache's permissions whatever the umask."""
        if not folder.is_dir():
            if folder == self.root:
                folder.parent.mkdir(parents=True, exist_ok=True)
            else:
                self.make_folder(folder.parent)
            with contextlib.suppress(FileExistsError):
                folder.mkdir(self.folder_mode)
                folder.chmod(self.folder_mode)
        return folder

    def _root_mode(self, private: bool) -> int:
        try:
            mode = self.root.stat().st_mode
        except FileNotFoundError:
            return 0o700 if private else 0o755
        except OSError as error:
            raise CacheError(f"the cache {self.root} cannot be opened: {error.strerror}") from error
        if not stat.S_ISDIR(mode):
            raise CacheError(f"the cache {self.root} is not a directory; see ORCHESTRATE_CACHE_DIR")
        if mode & stat.S_IWOTH:
            raise CacheError(
                f"everybody can write to the cache {self.root}, and so run code in this process; "
                "remove that with `chmod o-w`, or share it with a group"
            )
        return mode & 0o777 | stat.S_IRWXU | (stat.S_ISGID if mode & stat.S_IWGRP else 0)


def newest_first(folder: Path) -> list[Path]:
    """What `folder` holds. One that is missing or unreadable holds nothing."""
    found = []
    with contextlib.suppress(OSError), os.scandir(folder) as listing:
        for item in listing:
            with contextlib.suppress(OSError):
                found.append((item.stat().st_mtime_ns, item.name))
    return [folder / name for _, name in sorted(found, reverse=True)]


def _seal_line(body: bytes) -> bytes:
    return b'{"sha256":"%s"}' % hashlib.sha256(body).hexdigest().encode()


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise _unreadable(path, error) from error


def _unreadable(path: Path, error: OSError) -> Damaged:
    return Damaged(f"{path} cannot be read: {error.strerror}")
