"""The revision: a digest of the source that decides what a recording means and which library is built from a graph.

It is part of every key, so an entry that other code made is never served, and nobody has to remember to raise it.
"""

import hashlib
import os
from pathlib import Path

FIRST = "1"
"""The revision of the first release, which was a number."""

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
    """This runs in every process, so it works on strings: `Path` objects would double its time."""
    paths = [f"{package}/{name}" for name in _FILES]
    for name in _FOLDERS:
        for folder, inner, files in os.walk(f"{package}/{name}"):
            inner[:] = set(inner) - {"__pycache__"}
            paths += [f"{folder}/{file}" for file in files if file.endswith((".py", ".h"))]
    digest = hashlib.sha256()
    for path in sorted(paths):
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123
            digest.update(file.read())
    return digest.hexdigest()[:12]


REVISION = revision_of(_PACKAGE)
