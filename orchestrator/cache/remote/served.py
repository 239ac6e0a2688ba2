"""A local cache, served to other machines as their remote tier."""

import contextlib
import io
import os
import re
import threading

from ...errors import Damaged
from .. import bundle, upkeep
from ..store import DIGEST, FORMAT, Cache, Pointer
from .tier import connect, is_pointer

_ENTRY = re.compile(rf"{FORMAT}/entries/({DIGEST})\.zip")
_BUCKET = re.compile(rf"{FORMAT}/buckets/({DIGEST}(?:/{DIGEST})*)")


class Served:
    """The cache as `Blobs`, under the names that `Remote` uses. Leases stay in memory, and private entries at home.

    If the cache has a remote of its own, this reads through to it and writes back, so the others need no credentials.
    """

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._remote = connect(cache)
        self._leases: dict[str, bytes] = {}
        self._creating = threading.Lock()

    def get(self, name: str) -> bytes | None:
        with contextlib.suppress(Damaged):
            if match := _ENTRY.fullmatch(name):
                return self._packed(match[1])
            if is_pointer(name):
                return Pointer.at(self._cache.root / name).content()
        return self._leases.get(name)

    def put(self, name: str, content: bytes) -> None:
        if match := _ENTRY.fullmatch(name):
            bundle.unpack(self._cache, io.BytesIO(content), only=match[1])
            upkeep.enforce_cap(self._cache, keep=match[1])
        elif is_pointer(name):
            pointer = Pointer.at(self._cache.root / name)
            self._cache.write(pointer.path, pointer.checked(content))
            if self._remote:
                self._remote.push(str(pointer.path.parent.relative_to(self._cache.buckets)), pointer)
        else:
            self._leases[name] = content

    def create(self, name: str, content: bytes) -> bool:
        with self._creating:
            if won := name not in self._leases:
                self._leases[name] = content
        return won

    def delete(self, name: str) -> None:
        self._leases.pop(name, None)

    def list(self, folder: str) -> list[str]:
        if not (match := _BUCKET.fullmatch(folder)):
            return [name for name in self._leases.copy() if name.startswith(f"{folder}/")]
        if self._remote:
            self._remote.pull_pointers(match[1])
        root = self._cache.root
        # Unlike `rglob`, `os.walk` passes over a folder that a prune has just removed.
        return [f"{os.path.relpath(at, root)}/{name}" for at, _, names in os.walk(root / folder) for name in names]

    def _packed(self, key: str) -> bytes | None:
        with self._cache.using(key):
            entry = None
            with contextlib.suppress(Damaged):
                entry = self._cache.entry(key)
            entry = entry or (self._remote.pull_entry(key) if self._remote else None)
            if not entry or entry.private:
                return None
            bundle.pack_entry(self._cache, entry, packed := io.BytesIO())
        return packed.getvalue()
