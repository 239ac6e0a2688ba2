"""`orchestrate compile`."""

import contextlib
import json
import sys
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
from rich.cells import cell_len

from ...coordinator.collect import collected
from ...coordinator.compile_all import Result, carry_out, plan
from ...errors import UsageError
from ...job import Job
from .. import options
from ..progress import one_line, print_failures, showing
from ..selection import PROGRAM, selects_jobs

_COLOURS = {"compiled": "yellow", "loaded": "green", "failed": "red"}
_TIMES = {"lock wait": "lock_wait", "lock held": "lock_held", "compile": "compile_time", "load": "load_time"}


class _TakesProgram(click.Command):
    """What follows `--` is a program to run. click itself would take it for more factories."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if "--" in args:
            args, ctx.meta[PROGRAM] = args[: args.index("--")], args[args.index("--") + 1 :]
        return super().parse_args(ctx, args)

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "[-- COMMAND...]"]


@click.command("compile", cls=_TakesProgram)
@selects_jobs
@click.option("--ray", metavar="ADDRESS", help="Run the workers on this Ray cluster, such as auto or host:6379.")
@options.common
def command(jobs: list[Job], procs: int | None, ray: str | None, cache_dir: Path | None, as_json: bool) -> int:
    """Compile models into the cache, in parallel.

    A FACTORY is file.py:function or package.module:function, and returns (model, args), (model, args, kwargs) or an
    orchestrator.Example. With none, the jobs come from orchestrate.toml, or from [tool.orchestrate] in pyproject.toml.

    With `-- COMMAND`, that program runs on its plain models, and then all that it asked for is compiled.
    """
    start = time.monotonic()
    program = click.get_current_context().meta.get(PROGRAM, [])
    if program and ray:
        raise UsageError("--ray takes factories or a manifest, not a COMMAND")
    with collected(program, cache_dir) if program else contextlib.nullcontext((0, plan(jobs))) as (ending, work):
        if ending:
            click.echo(f"orchestrate: {one_line(program[0])} ended with status {ending}", err=True)
        # Ray announces a node's death on stdout, which is for the results.
        with showing(work) as observer, contextlib.redirect_stdout(sys.stderr):
            results = carry_out(work, procs, cache_dir, observer, ray)
    print_failures(work, [result.error for result in results])
    if as_json:
        click.echo(json.dumps({"jobs": [_fields(result) for result in results]}, indent=2))
    elif not results:
        click.echo("nothing to compile: the program had no miss")
    else:
        counts = Counter[str](result.status for result in results)
        summary = ", ".join(f"{counts[status]} {status}" for status in _COLOURS if counts[status])
        click.echo(f"{_table(results)}\n\n{summary} in {time.monotonic() - start:.1f} s")
    return int(bool(ending) or any(result.error for result in results))


def _fields(result: Result) -> dict[str, Any]:
    ending = result.outcome._asdict() if result.outcome else {"status": "failed", "error": result.error}
    return {"name": result.name, "rank": result.rank, **ending}


def _table(results: Sequence[Result]) -> str:
    """Laid out by hand: rich takes a millisecond for each row, and cuts long names to fit."""
    names = [one_line(result.name) for result in results]
    width = max(map(cell_len, ["job", *names]))

    def row(name: str, rank: object, status: str, times: Sequence[str]) -> str:
        status = click.style(status.ljust(8), fg=_COLOURS[status]) if status in _COLOURS else status.ljust(8)
        return "  ".join([name + " " * (width - cell_len(name)), f"{rank:>4}", status, *(f"{t:>9}" for t in times)])

    rows = [click.style(row("job", "rank", "status", list(_TIMES)), bold=True)]
    for name, result in zip(names, results, strict=True):
        seconds = [getattr(result.outcome, field, 0) for field in _TIMES.values()]
        rows.append(row(name, result.rank, result.status, [f"{s:.3f} s" if s else "-" for s in seconds]))
    return "\n".join(rows)
