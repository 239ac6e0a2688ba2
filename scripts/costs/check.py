"""The check's share of one cold compile."""

import os
import tempfile
from collections.abc import Callable
from typing import Any
from unittest import mock

from .works import Work


def measure(make: Callable[[], Work]) -> str:
    """The clock covers the compiler's imports, the trace, the build and the check."""
    work, in_check = make(), [0.0, 0.0]
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, ORCHESTRATE_CACHE_DIR=cache):
        start = _clocks()
        from orchestrator.acquire import build

        def timed_check(*args: Any, check: Any = build.check) -> Any:
            before = _clocks()
            findings.append(check(*args))
            in_check[:] = (sum_ + now - then for sum_, now, then in zip(in_check, _clocks(), before, strict=True))
            return findings[-1]

        findings: list[Any] = []
        with mock.patch.object(build, "check", timed_check):
            work.prepare()
        in_all = [now - then for now, then in zip(_clocks(), start, strict=True)]
    shares = [
        f"{clock} {whole - part:.1f} s + {part:.2f} s ({part / (whole - part):.0%})"
        for clock, whole, part in zip(("CPU", "wall"), in_all, in_check, strict=True)
    ]
    return "; ".join([*shares, *(finding.problem or finding.text for finding in findings)])


def _clocks() -> tuple[float, float]:
    times = os.times()
    return sum(times[:4]), times.elapsed
