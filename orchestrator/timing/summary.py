"""Sums over the timing log. Everything here is plain data, which `--json` prints as it is. Times are in seconds."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable
from operator import attrgetter
from typing import TypedDict

from .log import Event

PHASES = ("lookup", "lock_wait", "lock_held", "trace", "compile", "publish", "load")
_LISTED = 10


class Tally(TypedDict):
    hits: int
    """Executables that were loaded, perhaps after waiting for another process's compile."""
    misses: int
    compiled: int
    """The misses that ended in a compile. `on_miss` forbade the others one."""
    failed: int
    causes: dict[str, int]
    """Misses by cause, commonest first."""
    saved: float
    """What the hits' entries took to compile."""


class Phase(TypedDict):
    phase: str
    count: int
    total: float
    longest: float


class Span(TypedDict):
    job: str | None
    key: str | None
    host: str
    process: int
    duration: float
    result: str


class Summary(Tally):
    events: int
    processes: int
    elapsed: float
    phases: list[Phase]
    waits: list[Span]
    """The longest waits for a lock."""
    slowest: list[Span]
    """The longest acquisitions."""


def tally(events: Iterable[Event]) -> Tally:
    outcomes = [event.details for event in events if event.phase == "outcome"]
    statuses = Counter(details.get("status") for details in outcomes)
    causes = Counter(d.get("cause") or "unknown" for d in outcomes if d.get("status") in ("compiled", "missed"))
    return Tally(
        hits=statuses["loaded"],
        misses=causes.total(),
        compiled=statuses["compiled"],
        failed=statuses[None],
        causes=dict(causes.most_common()),
        saved=sum(details.get("saved") or 0.0 for details in outcomes if details.get("status") == "loaded"),
    )


def summarize(events: list[Event]) -> Summary:
    """`events` are in the order of their start."""
    by_phase: dict[str, list[Event]] = defaultdict(list, {phase: [] for phase in PHASES})
    for event in events:
        by_phase[event.phase].append(event)
    outcomes = by_phase.pop("outcome", [])
    return Summary(
        **tally(outcomes),
        events=len(events),
        processes=len(set(map(attrgetter("host", "process"), events))),
        elapsed=max(event.end for event in events) - events[0].start if events else 0.0,
        phases=[_phase(name, found) for name, found in by_phase.items() if found],
        waits=_longest(by_phase["lock_wait"]),
        slowest=_longest(outcomes),
    )


def by_process(events: Iterable[Event]) -> dict[tuple[str, int], list[Event]]:
    """The events of each host and process, in the order that they came."""
    lanes = defaultdict(list)
    for event in events:
        lanes[event.host, event.process].append(event)
    return lanes


def microseconds(event: Event, origin: float) -> tuple[int, int]:
    """The start and the end, counted from `origin`."""
    return round((event.start - origin) * 1e6), round((event.end - origin) * 1e6)


def result(event: Event) -> str:
    """How an outcome or a wait ended, in a word or two."""
    if event.details.get("stepped_aside"):
        return "stepped aside"
    if event.details.get("needless"):
        return "built elsewhere"
    if event.phase == "lock_wait":
        return "acquired" if event.details.get("acquired") else "gave up"
    return str(event.details.get("status") or "failed")


def _phase(name: str, events: list[Event]) -> Phase:
    durations = [event.duration for event in events]
    return Phase(phase=name, count=len(events), total=sum(durations), longest=max(durations))


def _longest(events: list[Event]) -> list[Span]:
    return [
        Span(job=e.job, key=e.key, host=e.host, process=e.process, duration=e.duration, result=result(e))
        for e in heapq.nlargest(_LISTED, events, key=attrgetter("duration"))
    ]
