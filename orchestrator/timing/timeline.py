"""Assertions on the timing log. A failure prints the timeline."""

import itertools
from pathlib import Path

from .log import Event
from .read import read_events


class Timeline:
    """What has happened in one cache, in any process. Every question reads the log afresh."""

    def __init__(self, cache_dir: Path, logs: Path) -> None:
        self.cache_dir = cache_dir
        self._logs = logs

    def events(self, phase: str | None = None, *, job: str | None = None) -> list[Event]:
        """The events so far, by their start."""
        return [e for e in read_events(self._logs) if phase in (None, e.phase) and job in (None, e.job)]

    def count(self, status: str, *, job: str | None = None) -> int:
        """How many executables were `"compiled"` or `"loaded"`."""
        return sum(event.details.get("status") == status for event in self.events("outcome", job=job))

    def assert_compiled(self, times: int, *, job: str | None = None) -> None:
        __tracebackhide__ = True
        found = self.count("compiled", job=job)
        self._check(found == times, f"expected {times} compiled, found {found}")

    def assert_compiled_once(self, *, job: str | None = None) -> None:
        __tracebackhide__ = True
        self.assert_compiled(1, job=job)

    def assert_loaded(self, times: int, *, job: str | None = None) -> None:
        __tracebackhide__ = True
        found = self.count("loaded", job=job)
        self._check(found == times, f"expected {times} loaded, found {found}")

    def assert_no_overlapping_holds(self) -> None:
        """No lock was held twice at one time. Across hosts this is only as good as their clocks."""
        __tracebackhide__ = True
        holds = sorted(self.events("lock_held"), key=_lock_of)
        for first, second in itertools.pairwise(holds):
            self._check(
                _lock_of(first) != _lock_of(second) or first.end <= second.start,
                f"processes {first.process} and {second.process} both held lock {first.details['lock'][:6]}",
            )

    def __str__(self) -> str:
        events = sorted(self.events(), key=lambda event: event.end)
        origin = min((event.start for event in events), default=0.0)
        return "\n".join(f"{event.end - origin:9.3f} s  {event.text()}" for event in events) or "(no events)"

    def _check(self, holds: bool, problem: str) -> None:
        __tracebackhide__ = True
        if not holds:
            raise AssertionError(f"{problem}\n\n{self}")


def _lock_of(hold: Event) -> tuple[str, bool]:
    """A lease on the remote is another lock than the local one of the same name."""
    return hold.details["lock"], bool(hold.details.get("remote"))
