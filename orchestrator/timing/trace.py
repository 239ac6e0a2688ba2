"""The log in the Trace Event Format, which Perfetto and chrome://tracing open."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from .log import Event
from .summary import by_process, microseconds


def write_trace(events: list[Event], path: Path) -> None:
    """`events` are in the order of their start."""
    encode = msgspec.json.Encoder().encode
    with path.open("wb") as file:
        file.write(b'{"displayTimeUnit":"ms","traceEvents":[')
        for number, record in enumerate(_records(events)):
            file.write((b",\n" if number else b"\n") + encode(record))
        file.write(b"\n]}\n")


def _records(events: list[Event]) -> Iterator[dict[str, Any]]:
    # Processes are numbered afresh, since two hosts can use one id.
    for pid, ((host, process), lane) in enumerate(by_process(events).items(), 1):
        yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": f"{host} process {process}"}}
        tracks: list[list[int]] = []
        spans = [(*microseconds(event, events[0].start), event) for event in lane]
        for start, end, event in sorted(spans, key=lambda span: (span[0], -span[1])):
            yield {
                "ph": "X",
                "name": event.phase,
                "pid": pid,
                "tid": _track(tracks, start, end),
                "ts": start,
                "dur": end - start,
                "args": {"job": event.job, "key": event.key, "run": event.run, **event.details},
            }


def _track(tracks: list[list[int]], start: int, end: int) -> int:
    """The first track on which a slice nests, as the format demands. Each track is the ends of its open slices."""
    for number, ends in enumerate(tracks, 1):
        while ends and ends[-1] <= start:
            ends.pop()
        if not ends or end <= ends[-1]:
            ends.append(end)
            return number
    tracks.append([end])
    return len(tracks)
