"""Targets: the hardware that an executable needs. A library for a newer CPU dies with SIGILL as it is opened.

A target is a CPU level (`x86-64-v3`, `aarch64`), followed for CUDA by a compute capability (`x86-64-v3+sm_90`).
Every decision here is a pure function of a `Host`.
"""

import functools
import os
import re
from pathlib import Path
from typing import NamedTuple

from ..errors import UsageError

# What each level of the x86-64 psABI adds to the one before, by the names in /proc/cpuinfo.
_X86_LEVELS = {
    "x86-64": set(),
    "x86-64-v2": {"cx16", "lahf_lm", "popcnt", "pni", "sse4_1", "sse4_2", "ssse3"},
    "x86-64-v3": {"abm", "avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "movbe", "xsave"},
    "x86-64-v4": {"avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl"},
}
_TARGET = r"(?P<cpu>native|aarch64|x86-64(?:-v[234])?)?(?:(?:^|(?<=.)\+)(?P<gpu>sm_\d{2,3}))?"


class Host(NamedTuple):
    levels: tuple[str, ...]
    """The CPU levels that it runs, lowest first."""
    gpu: str | None = None
    """The compute capability of the device in use, as `sm_90`."""


def cpu_levels(machine: str, flags: set[str]) -> tuple[str, ...]:
    if machine != "x86_64":
        return (machine,)
    levels = []
    for level, needs in _X86_LEVELS.items():
        if not needs <= flags:
            break
        levels.append(level)
    return tuple(levels)


@functools.cache
def this_host() -> Host:
    """This machine's CPU. The caller that has torch fills in the GPU."""
    with Path("/proc/cpuinfo").open() as lines:
        flags = next((line.split() for line in lines if line.startswith("flags")), [])
    return Host(cpu_levels(os.uname().machine, set(flags)))


def split(target: str) -> tuple[str, str | None]:
    """The CPU level and the compute capability that `target` names."""
    if target == "native" or target in (*_X86_LEVELS,):  # The usual ones are spared the compiling of the pattern.
        return target, None
    match = re.fullmatch(_TARGET, target) if isinstance(target, str) and target else None
    if not match:
        raise UsageError(
            f"target {target!r} is unknown; expected native, {', '.join(_X86_LEVELS)} or aarch64, "
            "or a compute capability such as sm_90 or x86-64-v3+sm_90"
        )
    return match["cpu"] or "native", match["gpu"]


def resolve(target: str, host: Host) -> str:
    """`target` with what it leaves open taken from `host`."""
    cpu, gpu = split(target)
    return "+".join(filter(None, (host.levels[-1] if cpu == "native" else cpu, gpu or host.gpu)))


def rank(target: str, host: Host) -> int | None:
    """How well `host` runs a resolved target, higher being better. None if it cannot."""
    cpu, _, gpu = target.partition("+")
    if cpu not in host.levels or (gpu or None) != host.gpu:
        return None
    return host.levels.index(cpu)
