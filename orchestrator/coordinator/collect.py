"""Finding out what a user's program needs compiled, by running it with the plain models."""

import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from .. import settings
from ..cache.store import Cache
from ..errors import UsageError
from ..job import Job, Work


@contextlib.contextmanager
def collected(command: Sequence[str], cache_dir: settings.PathLike | None) -> Iterator[tuple[int, list[Work]]]:
    """Run `command`, which leaves a file for each miss. Gives its exit status, and the work of building those."""
    with tempfile.TemporaryDirectory(prefix="orchestrate-") as folder:
        environment = os.environ | {"ORCHESTRATE_COLLECT": folder}
        if cache_dir:
            environment["ORCHESTRATE_CACHE_DIR"] = str(Cache(cache_dir).root)
        try:
            status = subprocess.run(command, env=environment, stdout=sys.stderr).returncode  # Ours is for results.
        except OSError as error:
            raise UsageError(f"cannot run {command[0]!r}: {error.strerror}") from None
        paths = sorted(Path(folder).glob("[!.]*.*"), key=lambda path: path.stat().st_mtime_ns)
        yield status, [_work(path) for path in paths]


def _work(path: Path) -> Work:
    model = path.name.rsplit(".", 2)[0]
    return Work("orchestrator.workers.tasks.draft:build", Job(factory="", name=model), 0, {"path": str(path)})
