"""Reading the timing log."""

import contextlib
from collections.abc import Iterator
from operator import attrgetter
from pathlib import Path

import msgspec

from ..errors import UsageError
from .log import Event

# msgspec reads a named tuple from an array, so a line is checked as a struct with the same fields.
_decode = msgspec.json.Decoder(msgspec.defstruct("Line", list(Event.__annotations__.items()), gc=False)).decode


def events_in(path: Path) -> Iterator[Event]:
    """The events in one file. A line that a crash or a full disk tore is skipped."""
    with contextlib.suppress(FileNotFoundError), path.open("rb") as lines:
        for line in lines:
            try:
                yield Event._make(msgspec.structs.astuple(_decode(line)))
            except msgspec.DecodeError, UnicodeDecodeError:
                continue


def read_events(logs: Path) -> list[Event]:
    """The events of every process that logged to the folder `logs`, by their start."""
    return sorted((event for path in logs.glob("*.jsonl") for event in events_in(path)), key=attrgetter("start"))


def of_run(events: list[Event], run: str) -> list[Event]:
    """The events of the run whose id begins with `run`, or of the one that started `"last"`."""
    runs = list(dict.fromkeys(event.run for event in events if event.run))
    if not runs:
        raise UsageError("the log holds no run of `orchestrate compile`; leave out --run to see the whole cache")
    matches = runs[-1:] if run == "last" else [run] if run in runs else [id_ for id_ in runs if id_.startswith(run)]
    if len(matches) != 1:
        raise UsageError(f"{run!r} names {len(matches)} runs; the latest are {', '.join(runs[-5:])}")
    return [event for event in events if event.run == matches[0]]
