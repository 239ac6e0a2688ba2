"""Finding and signalling the processes that a script or a test has started, by their ids."""

import contextlib
import math
import os
from collections.abc import Iterable
from pathlib import Path


def descendants(*ancestors: int, generations: float = math.inf) -> list[int]:
    """The children of `ancestors`, their children and so on. Zombies are left out."""
    parents = {}
    for path in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            state, parent = (path / "stat").read_text().rpartition(")")[2].split()[:2]
            if state != "Z":
                parents[int(path.name)] = int(parent)
    found: list[int] = []
    generation = set(ancestors)
    while generations and (generation := {pid for pid, parent in parents.items() if parent in generation}):
        found += sorted(generation)
        generations -= 1
    return found


def command_line(pid: int) -> bytes:
    """Empty if the process has ended."""
    try:
        return Path(f"/proc/{pid}/cmdline").read_bytes().replace(b"\0", b" ")
    except OSError:
        return b""


def send(number: int, pids: Iterable[int]) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)
