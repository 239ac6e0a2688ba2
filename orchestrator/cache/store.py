"""The cache on disk.

    <root>/v1/entries/<key>/                            an executable's files, and entry.json with their checksums
    <root>/v1/buckets/<bucket>/<target>.<key>.<digest>  a pointer: one way to recognise a call that the entry serves
    <root>/v1/locks/, logs/, outbox/, scratch/, toolchain/, usage

Everything is built aside and renamed into place, the pointer last, so a reader needs no lock and no write access.
Nothing is synced to disk: what a power cut tears fails its checksum and is rebuilt. The checksums find damage, not
malice; whoever can write here can run code in every reader.
"""

import contextlib
import hashlib
import json
import os
import re
import shutil
import stat
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from .. import settings
from ..errors import CacheError, Damaged, UsageError
from ..files import replacing
from . import pins

FORMAT = "v1"
ENTRY_FILE = "entry.json"

# The names that we make, as patterns. Upkeep deletes no other, and a bundle or a remote can create no other.
DIGEST = "[0-9a-f]{32}"
TARGET = "[A-Za-z0-9_+-]{1,64}"
FILE_NAME = "[A-Za-z0-9_][A-Za-z0-9_.+-]{0,200}"
POINTER_NAME = rf"{TARGET}\.{DIGEST}\.{DIGEST}"
POINTER_PATH = f"(?:{DIGEST}/){{1,8}}{POINTER_NAME}"

_ATTEMPTS = 5
_BLOCK = 1 << 16  # A hit would spend longer on mapping a larger buffer than on hashing a library.


class Removed(OSError):
    """A folder was taken away while it was being written, as by `rm -r` of the cache."""


class Entry(NamedTuple):
    """An executable whose files have passed their checksums."""

    key: str
    folder: Path
    target: str
    compile_time: float
    files: dict[str, str]
    """The SHA-256 of each file, by name."""
    details: dict[str, Any]
    """What its builder wants its loaders to know. `Details.read` makes a record of it."""

    @property
    def private(self) -> bool:
        """It holds weights, and so leaves the machine only when asked for by key."""
        return bool(self.details.get("private"))

    def sealed(self) -> bytes:
        """The content of its `ENTRY_FILE`."""
        return seal({name: value for name, value in self._asdict().items() if name != "folder"})


class Pointer(NamedTuple):
    """Leads from a bucket to an entry. The name alone tells the target and the key."""

    path: Path
    target: str
    key: str

    @classmethod
    def at(cls, path: Path) -> Pointer:
        target, key, _ = path.name.split(".")
        return cls(path, target, key)

    def read(self) -> Any:
        return read_sealed(self.path)

    def content(self) -> bytes:
        """The file's bytes, checked."""
        return self.checked(_read(self.path))

    def checked(self, content: bytes) -> bytes:
        """`content`, if it is what this pointer's name stands for. Another pointer's would lead to the wrong entry."""
        if self.path.name != _pointer_name(self.target, self.key, content):
            raise Damaged(f"pointer {self.path.name} fails its checksum")
        return content


def digest(value: Any) -> str:
    """A name for anything that JSON can hold. 128 bits rule out an accidental clash."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def checksum(path: Path) -> str:
    found = hashlib.sha256()
    with path.open("rb", buffering=0) as file:
        while block := file.read(_BLOCK):
            found.update(block)
    return found.hexdigest()


def seal(value: Any) -> bytes:
    """Two lines of JSON: the SHA-256 of the second, then the value."""
    body = json.dumps(value, separators=(",", ":")).encode()
    return _seal_line(body) + b"\n" + body


def read_sealed(path: Path) -> Any:
    line, _, body = _read(path).partition(b"\n")
    if line != _seal_line(body):
        raise Damaged(f"{path} fails its checksum")
    return json.loads(body)


def describe_entry(folder: Path) -> Entry:
    """What the entry in `folder` says of itself. Its files are not checked."""
    try:
        entry = Entry(folder=folder, **read_sealed(folder / ENTRY_FILE))
        # These become parts of paths, and the entry may have come from another machine.
        plain = re.fullmatch(TARGET, entry.target) and not any("/" in name for name in (entry.key, *entry.files.keys()))
    except AttributeError, TypeError, ValueError:
        plain = False
    if not (plain and isinstance(entry.details, dict) and isinstance(entry.compile_time, int | float)):
        raise Damaged(f"{folder / ENTRY_FILE} does not describe an entry")
    return entry


def read_entry(folder: Path) -> Entry:
    """The entry in `folder`, with every file checked."""
    entry = describe_entry(folder)
    for name, expected in entry.files.items():
        if _reading(checksum, folder / name) != expected:
            raise Damaged(f"{folder / name} fails its checksum")
    return entry


def seal_entry(folder: Path, key: str, target: str, compile_time: float, details: dict[str, Any]) -> Entry:
    """Make the files in `folder` an entry."""
    files = _retry(lambda: {path.name: checksum(path) for path in sorted(folder.iterdir())})
    content = Entry(key, folder, target, compile_time, files, details).sealed()
    _retry(lambda: (folder / ENTRY_FILE).write_bytes(content))
    return describe_entry(folder)


class Cache:
    """One cache directory. Opening it writes nothing."""

    def __init__(self, root: settings.PathLike | None = None) -> None:
        self.root = settings.cache_dir(root)
        self.home = self.root / FORMAT
        self.entries = self.home / "entries"
        self.buckets = self.home / "buckets"
        self.locks = self.home / "locks"
        self.logs = self.home / "logs"
        self.outbox = self.home / "outbox"
        self.scratches = self.home / "scratch"
        self.toolchains = self.home / "toolchain"
        self.usage = self.home / "usage"
        # The root alone decides who may read. What is made inside is as writable as the root, so a group that shares
        # the root shares all of it.
        self._root_mode = _root_mode(self.root)
        self.folder_mode = self._root_mode | 0o755
        self.file_mode = self.folder_mode & 0o666

    def pointers(self, bucket: str) -> list[Pointer]:
        """The pointers in `bucket`, a relative path of digests, newest first."""
        return [Pointer.at(path) for path in newest_first(self.buckets / bucket) if path.name.count(".") == 2]

    def sub_buckets(self, bucket: str) -> list[str]:
        """The buckets directly inside `bucket`, newest first."""
        return [f"{bucket}/{path.name}" for path in newest_first(self.buckets / bucket)]

    def entry(self, key: str) -> Entry | None:
        """The entry for `key`, or None, marked as just used. Raises `Damaged` if it is there but not whole."""
        if entry := self.peek(key):
            with contextlib.suppress(OSError):
                os.utime(entry.folder)  # Eviction reads this time.
        return entry

    def peek(self, key: str) -> Entry | None:
        """As `entry`, without counting as a use."""
        # An entry that is evicted and published again while it is read looks damaged, once.
        with contextlib.suppress(Damaged):
            return self._entry(key)
        return self._entry(key)

    def holds(self, entry: Entry) -> bool:
        """Whether `entry` was published here, and not only built."""
        return entry.folder.parent == self.entries

    def using(self, key: str) -> contextlib.AbstractContextManager[bool]:
        """Keep upkeep from removing the entry, between checking it and opening it. Best effort, and never waits."""
        return pins.pinned(self.entries / key)

    @contextlib.contextmanager
    def scratch(self) -> Iterator[Path]:
        """An empty folder on the cache's file system, removed afterwards.

        Upkeep leaves it alone until the block ends, and so too the entry that it has become.
        """
        folder = _retry(lambda: self.make_folder(self._scratch_path()))
        try:
            with pins.pinned(folder) as pinned:
                if pinned:
                    # The suffix promises upkeep that the folder is abandoned as soon as this kernel sees no pin.
                    with contextlib.suppress(OSError):
                        folder = folder.rename(folder.with_suffix(f".{pins.kernel()}"))
                yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def publish(self, folder: Path) -> Entry:
        """Move the sealed entry in `folder`, a scratch folder, into place. A whole one already there is kept."""
        entry = read_entry(folder)
        home = self.entries / entry.key

        def move() -> Entry:
            for path in folder.iterdir():
                path.chmod(self.file_mode)
            self.make_folder(self.entries)
            try:
                folder.rename(home)
            except OSError:
                try:
                    if rival := self.entry(entry.key):
                        return rival
                except Damaged:
                    self.discard(home)
                raise
            return entry._replace(folder=home)

        return _retry(move)

    def point(self, bucket: str, entry: Entry, value: Any) -> Pointer:
        """Add a pointer to `entry` that carries `value`. Adding the same one again only makes it the newest."""
        content = seal(value)
        path = self.buckets / bucket / _pointer_name(entry.target, entry.key, content)
        self.write(path, content)
        return Pointer.at(path)

    def write(self, path: Path, content: bytes) -> None:
        """Put a whole file at `path`, or nothing."""

        def place(scratch: Path) -> None:
            with replacing(path, scratch) as draft:
                draft.write_bytes(content)
                draft.chmod(self.file_mode)
                self.make_folder(path.parent)

        with self.scratch() as scratch:
            _retry(lambda: place(scratch))

    def discard(self, folder: Path) -> None:
        """Remove a folder so that nobody sees part of it. A process that has its library open is not disturbed."""
        # No new folder is made, so this works on a full disk.
        self.make_folder(self.scratches)
        with contextlib.suppress(FileNotFoundError):
            remove(folder.rename(self._scratch_path().with_suffix(f".{pins.kernel()}")))

    def make_folder(self, folder: Path) -> Path:
        """Create `folder` and its parents, with the cache's permissions whatever the umask."""
        if not folder.is_dir():
            self.make_folder(folder.parent)
            # The root, and any folders above it that are missing.
            mode = self._root_mode if self.root.is_relative_to(folder) else self.folder_mode
            with contextlib.suppress(FileExistsError):
                folder.mkdir(mode)
                folder.chmod(mode)
        return folder

    def _entry(self, key: str) -> Entry | None:
        folder = self.entries / key
        try:
            entry = read_entry(folder)
        except Damaged:
            if os.path.lexists(folder):
                raise
            return None
        if entry.key != key:
            raise Damaged(f"{folder} holds entry {entry.key}")
        return entry

    def _scratch_path(self) -> Path:
        return self.scratches / os.urandom(16).hex()


@contextlib.contextmanager
def noticing_removal(folder: Path) -> Iterator[None]:
    """Raise `Removed`, in place of the block's own error or success, if `folder` was removed meanwhile.

    A build may fail in any way then, or make the folder again and finish with only some of its files.
    """
    descriptor = os.open(folder, os.O_PATH)  # While this is open, no new folder can get the same inode number.

    def check() -> None:
        with contextlib.suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(descriptor), _retry(folder.stat)):
                return
        raise Removed(f"{folder} was removed during the build")

    try:
        yield
    except Exception:
        check()
        raise
    else:
        check()
    finally:
        os.close(descriptor)


def remove(path: Path) -> None:
    """Delete a file or a folder, which another process may be deleting too. A link is not followed."""
    try:
        path.unlink(missing_ok=True)
    except IsADirectoryError:
        shutil.rmtree(path, ignore_errors=True)


def newest_first(folder: Path) -> list[Path]:
    """What `folder` holds. One that is missing or unreadable holds nothing."""
    found = []
    with contextlib.suppress(OSError), os.scandir(folder) as listing:
        for item in listing:
            with contextlib.suppress(OSError):
                found.append((item.stat().st_mtime_ns, item.name))
    return [folder / name for _, name in sorted(found, reverse=True)]


def _root_mode(root: Path) -> int:
    try:
        mode = _retry(root.stat).st_mode
    except FileNotFoundError:
        with contextlib.suppress(UsageError):
            if root == settings.default_cache_dir():
                return 0o700
        return 0o755
    except OSError as error:
        raise CacheError(f"the cache {root} cannot be opened: {error.strerror}") from error
    if not stat.S_ISDIR(mode):
        raise CacheError(f"the cache {root} is not a directory; see ORCHESTRATE_CACHE_DIR")
    if mode & stat.S_IWOTH:
        raise CacheError(
            f"everybody can write to the cache {root}, and so run code in this process; "
            "remove that with `chmod o-w`, or share it with a group"
        )
    return mode & 0o777 | (stat.S_ISGID if mode & stat.S_IWGRP else 0)


def _pointer_name(target: str, key: str, content: bytes) -> str:
    return f"{target}.{key}.{digest([target, key, hashlib.sha256(content).hexdigest()])}"


def _seal_line(body: bytes) -> bytes:
    return b'{"sha256":"%s"}' % hashlib.sha256(body).hexdigest().encode()


def _read(path: Path) -> bytes:
    return _reading(Path.read_bytes, path)


def _reading[T](read: Callable[[Path], T], path: Path) -> T:
    try:
        return _retry(lambda: read(path))
    except OSError as error:
        raise Damaged(f"{path} cannot be read: {error.strerror}") from error


def _retry[T](action: Callable[[], T]) -> T:
    """Network file systems give a passing ESTALE, EBUSY or ENOENT, and upkeep removes folders that it finds empty."""
    for _ in range(_ATTEMPTS - 1):
        with contextlib.suppress(OSError):
            return action()
    return action()
