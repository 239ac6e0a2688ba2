"""Finding out what a user's program needs compiled, by running it with the plain models."""

import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from .. import settings
from ..cache.store import Cache
from ..errors import UsageError
from ..job import Job, Work


def collect(command: Sequence[str], folder: Path, cache_dir: settings.PathLike | None) -> tuple[int, list[Work]]:
    """Run `command`, which leaves a draft in `folder` for each miss. Returns its exit status, and the work to do."""
    environment = os.environ | {"ORCHESTRATE_COLLECT": str(folder)}
    if cache_dir:
        environment["ORCHESTRATE_CACHE_DIR"] = str(Cache(cache_dir).root)
    try:
        status = subprocess.run(command, env=environment, stdout=sys.stderr).returncode  # Our stdout is for results.
    except OSError as error:
        raise UsageError(f"cannot run {command[0]!r}: {error.strerror}") from None
    paths = sorted((path for path in folder.iterdir() if path.suffix), key=lambda path: path.stat().st_mtime_ns)
    task = "orchestrator.workers.draft:build"
    return status, [
        Work(task, Job(factory="", name=path.name.rsplit(".", 2)[0]), 0, {"path": str(path)}) for path in paths
    ]
