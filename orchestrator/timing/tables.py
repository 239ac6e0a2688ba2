"""Figures in words and tables, the same for the terminal and the page."""

from collections.abc import Sequence
from typing import NamedTuple

from .summary import Span, Summary, Tally


class Table(NamedTuple):
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]

    def text(self) -> str:
        """Aligned columns. A control character in a cell is spelled out, so that no name can steer the terminal."""
        lines = [
            [cell if cell.isprintable() else repr(cell)[1:-1] for cell in row] for row in (self.columns, *self.rows)
        ]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        aligned = ("  ".join(map(str.ljust, line, widths, strict=False)).rstrip() for line in lines)
        return "\n".join(filter(None, (self.title, *aligned)))


def seconds(duration: float) -> str:
    if duration < 1:
        return f"{duration * 1000:.1f} ms"
    if duration < 600:
        return f"{duration:.2f} s"
    return f"{duration / 60:.1f} min" if duration < 7200 else f"{duration / 3600:,.1f} h"


def counted(number: int, one: str, many: str | None = None) -> str:
    return f"{number:,} {one if number == 1 else many or one + 's'}"


def headline(tally: Tally) -> str:
    causes = ", ".join(f"{count:,} {cause}" for cause, count in tally["causes"].items())
    parts = (
        counted(tally["hits"], "hit"),
        counted(tally["misses"], "miss", "misses") + (f" ({causes})" if causes else ""),
        f"{tally['failed']:,} failed" if tally["failed"] else "",
        f"{seconds(tally['saved'])} of compiling saved" if tally["saved"] else "",
    )
    return ", ".join(filter(None, parts))


def overview(summary: Summary) -> str:
    processes = counted(summary["processes"], "process", "processes")
    return f"{processes} over {seconds(summary['elapsed'])}: {headline(summary)}"


def tables(summary: Summary) -> list[Table]:
    phases = [(p["phase"], f"{p['count']:,}", seconds(p["total"]), seconds(p["longest"])) for p in summary["phases"]]
    every = (
        Table("Where the time went", ("phase", "count", "total", "longest"), phases),
        _spans("Longest lock waits", summary["waits"]),
        _spans("Slowest jobs", summary["slowest"]),
    )
    return [table for table in every if table.rows]


def _spans(title: str, spans: list[Span]) -> Table:
    rows = [(s["job"] or "-", f"{s['host']} {s['process']}", seconds(s["duration"]), s["result"]) for s in spans]
    return Table(title, ("job", "process", "time", "result"), rows)
