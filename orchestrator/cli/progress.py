"""Showing a run on stderr as it goes: live on a terminal, and a line for each finished job elsewhere."""

import contextlib
import re
import time
from collections.abc import Iterator, Sequence

import click
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Column, Table
from rich.text import Text

from ..coordinator.pool import Observer
from ..job import Reply, Work

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_BESIDE_NAME = 34
"""The cells that the spinner, the longest stage and the time take in a row."""


def printable(text: str) -> str:
    """`text` with what a terminal would obey spelt out, but for tabs and line feeds."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def one_line(text: str) -> str:
    return printable(text).replace("\n", r"\n").replace("\t", r"\t")


@contextlib.contextmanager
def showing(work: Sequence[Work]) -> Iterator[Observer]:
    display = _Display(work, Console(stderr=True))
    live = Live(display, console=display.console, transient=True, refresh_per_second=8, redirect_stdout=False)
    with live if display.console.is_interactive else contextlib.nullcontext():
        yield display
        display.flush()


def print_failures(work: Sequence[Work], errors: Sequence[str | None]) -> None:
    """Name each piece of work that failed. Ranks tend to fail alike, so a traceback is printed once."""
    printed = set()
    for piece, error in zip(work, errors, strict=True):
        if error:
            text = error.partition("\n")[0] if error in printed else error
            click.echo(f"orchestrate: {one_line(piece.label)}: {printable(text)}", err=True)
            printed.add(error)


class _Display(Observer):
    def __init__(self, work: Sequence[Work], console: Console) -> None:
        self.console = console
        self._work = work
        self._start = time.monotonic()
        self._running: dict[int, tuple[str, float]] = {}
        self._done = self._failed = 0
        self._unfinished_line = ""
        self._spinner = Spinner("dots", style="cyan")

    def stage(self, index: int, stage: str) -> None:
        _, start = self._running.get(index, (stage, time.monotonic()))
        self._running[index] = stage, start

    def postponed(self, index: int) -> None:
        self._running.pop(index, None)

    def finished(self, index: int, reply: Reply) -> None:
        self._running.pop(index, None)
        self._done += 1
        self._failed += reply.error is not None
        if not self.console.is_interactive:
            label = one_line(self._work[index].label)
            self._print(f"[{self._done}/{len(self._work)}] {label}: {'failed' if reply.error else 'done'}")

    def printed(self, text: str) -> None:
        *lines, rest = (self._unfinished_line + text).split("\n")
        self._unfinished_line = _as_last_drawn(rest)
        if lines:
            self._print("\n".join(printable(_as_last_drawn(line).rstrip("\r")) for line in lines))

    def flush(self) -> None:
        if self._unfinished_line:
            self.printed("\n")

    def __rich__(self) -> RenderableType:
        now = time.monotonic()
        names = Column(no_wrap=True, max_width=max(10, self.console.width - _BESIDE_NAME))
        rows = Table.grid(Column(), names, Column(style="cyan"), Column(justify="right"), padding=(0, 1))
        # A copy, since rich draws from a thread of its own.
        for index, (stage, start) in list(self._running.items())[: max(1, self.console.height - 3)]:
            rows.add_row(self._spinner, Text(one_line(self._work[index].label)), Text(stage), f"{now - start:.0f} s")
        failed = f", [red]{self._failed} failed[/]" if self._failed else ""
        total = Table.grid(padding=(0, 1))
        total.add_row(
            ProgressBar(len(self._work), self._done, width=30),
            f"{self._done}/{len(self._work)} done{failed}, {now - self._start:.0f} s",
        )
        return Group(rows, total)

    def _print(self, text: str) -> None:
        if self.console.is_interactive:
            self.console.out(text, highlight=False)
        else:
            click.echo(text, err=True)


def _as_last_drawn(line: str) -> str:
    """What is left of a line that a progress bar redraws after each carriage return."""
    return line[line.rstrip("\r").rfind("\r") + 1 :]
