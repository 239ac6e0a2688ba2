"""How many workers this machine can run at once."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

# A worker's share of torch and Inductor, its C++ compilers, and a model of a few hundred million bytes.
MEMORY_PER_WORKER = 1536 << 20


def default_procs() -> int:
    return procs_within(len(os.sched_getaffinity(0)), Path("/proc"), Path("/sys/fs/cgroup"))


def procs_within(cores: float, proc: Path, cgroups: Path) -> int:
    """A worker for each core, as far as the available memory and the limits of this process's cgroups allow."""
    meminfo = (proc / "meminfo").read_text().split()
    memory = int(meminfo[meminfo.index("MemAvailable:") + 1]) << 10
    for group in _groups(proc, cgroups):
        match _numbers(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period]:
                cores = min(cores, quota / period)
        memory = min([memory, *_numbers(group, "memory.max", "memory.high", "memory.limit_in_bytes")])
    return max(1, min(math.ceil(cores), memory // MEMORY_PER_WORKER))


def _groups(proc: Path, cgroups: Path) -> Iterator[Path]:
    """The folders of this process's cgroups, version 1 and 2, and their ancestors, whose limits bind it too.

    In a container the group is often mounted as the root, so only that last ancestor exists.
    """
    with contextlib.suppress(FileNotFoundError):
        for line in (proc / "self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            group = Path(path.lstrip("/"))
            yield from (cgroups / controllers / folder for folder in (group, *group.parents))


def _numbers(group: Path, *files: str) -> list[int]:
    """The numbers in those of `files` that exist. No limit is written `max` or `-1`, and is left out."""
    words = []
    for name in files:
        with contextlib.suppress(OSError):
            words += (group / name).read_text().split()
    return [int(word) for word in words if word.isdecimal()]
