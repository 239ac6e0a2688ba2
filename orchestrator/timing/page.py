"""The report as one HTML file that fetches nothing. The lanes are on a canvas, which can take a million bars."""

from html import escape
from importlib import resources
from string import Template
from typing import Any

import msgspec

from .log import Event
from .summary import PHASES, Summary, by_process, microseconds, result
from .tables import Table, overview, tables

_NAMED_JOBS = 3


def render(events: list[Event], summary: Summary, title: str) -> str:
    """`events` are in the order of their start."""
    # No `<` is left in the data, so no job's name can end the script.
    data = msgspec.json.encode(_chart(events)).replace(b"<", rb"\u003c").decode()
    template = Template(resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8"))
    return template.substitute(
        title=escape(title), overview=escape(overview(summary)), tables="".join(map(_table, tables(summary))), data=data
    )


def _chart(events: list[Event]) -> dict[str, Any]:
    """A bar is four numbers: its start, its end, and the indices of its phase and of its note."""
    phases = {phase: index for index, phase in enumerate(PHASES)}
    notes: dict[tuple[str | None, ...], int] = {}
    lanes = []
    for (host, process), lane in by_process(events).items():
        bars: list[int] = []
        results = set()
        for event in lane:
            if event.phase == "outcome" or event.details.get("stepped_aside"):
                results.add(result(event))
                continue
            note = event.job, event.key and event.key[:6], "on the remote" if event.details.get("remote") else None
            bars += microseconds(event, events[0].start)
            bars += phases.setdefault(event.phase, len(phases)), notes.setdefault(note, len(notes))
        jobs = list(dict.fromkeys(event.job for event in lane if event.job))
        name = ", ".join(jobs[:_NAMED_JOBS]) + (", …" if jobs[_NAMED_JOBS:] else "")
        lanes.append({"name": name, "process": f"{host} {process}", "result": ", ".join(sorted(results)), "bars": bars})
    return {"phases": list(phases), "notes": [" · ".join(filter(None, note)) for note in notes], "lanes": lanes}


def _table(table: Table) -> str:
    head = "".join(f"<th>{escape(column)}</th>" for column in table.columns)
    rows = "".join(f"<tr>{''.join(f'<td>{escape(cell)}</td>' for cell in row)}</tr>" for row in table.rows)
    return f"<section><h2>{escape(table.title)}</h2><table><tr>{head}</tr>{rows}</table></section>"
