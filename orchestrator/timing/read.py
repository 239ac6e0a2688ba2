"""Reading the timing log."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from .log import Event

_decode = msgspec.json.Decoder(dict[str, Any]).decode


def events_in(path: Path) -> Iterator[Event]:
    """The events in one file. A line that a crash or a full disk tore is skipped."""
    with contextlib.suppress(FileNotFoundError), path.open("rb") as lines:
        for line in lines:
            with contextlib.suppress(msgspec.DecodeError, TypeError):
                yield Event(**_decode(line))


def read_events(logs: Path) -> list[Event]:
    """The events of every process that logged to the folder `logs`, by their start."""
    return sorted((event for path in logs.glob("*.jsonl") for event in events_in(path)), key=lambda event: event.start)
