"""Writing a file so that a reader, or a crash, finds it whole or not at all."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(path: Path, staging: Path | None = None) -> Iterator[Path]:
    """A path to write to, which becomes `path` if the block ends well. It lies in `staging`, or else beside `path`."""
    draft = (staging or path.parent) / f".{os.urandom(8).hex()}"
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
