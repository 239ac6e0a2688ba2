"""The revision: a digest of the source that decides what a recording means and which library is built from a graph.

It is part of every key, so an entry that other code made is never served, and nobody has to remember to raise it.
"""

import hashlib
import os
from pathlib import Path

FIRST = "1"
"""The revision of the first release, which was a number."""

_BLOCK = 1 << 15
_PACKAGE = Path(__file__).parents[1]
# The rest of the package only finds, stores, guards and calls what these have made.
_FOLDERS = ("arguments", "capture", "compat", "compiler")
_FILES = (
    "acquire/autograd.py",
    "acquire/build.py",
    "acquire/draft.py",
    "acquire/executable.py",
    "acquire/gpu.py",
    "acquire/request.py",
    "api/update.py",
    "details.py",
    "notation.py",
)


def revision_of(package: Path) -> str:
    """This runs in every process, so it works on strings: `Path` and file objects would double its time."""
    paths = [f"{package}/{name}" for name in _FILES]
    for name in _FOLDERS:
        paths += _sources_in(f"{package}/{name}")
    digest = hashlib.sha256()
    for path in sorted(paths):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            while block := os.read(descriptor, _BLOCK):
                digest.update(block)
        finally:
            os.close(descriptor)
    return digest.hexdigest()[:12]


def _sources_in(folder: str) -> list[str]:
    paths = []
    for item in [*os.scandir(folder)]:
        if item.name.endswith((".py", ".h")):
            paths.append(item.path)
        elif item.name != "__pycache__" and item.is_dir():
            paths += _sources_in(item.path)
    return paths


REVISION = revision_of(_PACKAGE)
