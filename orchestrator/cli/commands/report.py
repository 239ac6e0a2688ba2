"""`orchestrate report`: where the time went."""

import json
from pathlib import Path

import click

from ...cache.store import Cache
from ...timing import page
from ...timing.read import of_run, read_events
from ...timing.summary import summarize
from ...timing.tables import overview, tables
from ...timing.trace import write_trace
from ..options import common

_FILE = click.Path(dir_okay=False, path_type=Path)


@click.command("report")
@click.option("--run", metavar="ID|last", help="One run of `orchestrate compile`. Default: the whole cache.")
@click.option("--html", type=_FILE, help="Write a page with a lane for each process.")
@click.option("--trace", type=_FILE, help="Write a trace for Perfetto.")
@common
def command(run: str | None, html: Path | None, trace: Path | None, cache_dir: Path | None, as_json: bool) -> None:
    """Show where the time went: phases, lock waits, the slowest jobs and the time saved."""
    cache = Cache(cache_dir)
    events = read_events(cache.logs)
    if run:
        events = of_run(events, run)
        run = events[0].run
    summary = summarize(events)
    title = f"Run {run}" if run else f"Cache {cache.root}"

    if html:
        html.write_text(page.render(events, summary, title), encoding="utf-8", errors="replace")
    if trace:
        write_trace(events, trace)
    if as_json:
        click.echo(json.dumps({"run": run, **summary}, indent=2))
    else:
        heading = f"{title}\n{overview(summary) if events else 'no events'}"
        click.echo("\n\n".join([heading, *(table.text() for table in tables(summary))]))
