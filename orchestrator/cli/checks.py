"""What `explain` and `verify` share: run a check on each job, and print what it found."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from ..coordinator import pool
from ..coordinator.jobs import expand
from ..errors import UsageError
from ..job import Job
from .progress import one_line, print_failures, showing


def run_checks(
    task: str,
    arguments: dict[str, Any],
    describe: Callable[[dict[str, Any]], list[str]],
    jobs: list[Job],
    procs: int | None,
    cache_dir: Path | None,
    as_json: bool,
) -> int:
    """`task` returns a dict with `ok`, and `describe` puts one into lines. Returns the exit status."""
    if foreign := [job.name for job in jobs if job.backend == "poptorch"]:
        raise UsageError(f"job {foreign[0]!r} is for PopTorch, which this command cannot run")
    work = expand(jobs, task, arguments)
    with showing(work) as observer:
        replies = pool.run(work, procs=procs, cache_dir=cache_dir, observer=observer)
    print_failures(work, [reply.error for reply in replies])
    results = [
        {"name": piece.job.name, "rank": piece.rank, **(reply.value or {"ok": False, "error": reply.error})}
        for piece, reply in zip(work, replies, strict=True)
    ]
    if as_json:
        click.echo(json.dumps({"jobs": results}, indent=2))
    else:
        for piece, reply in zip(work, replies, strict=True):
            for line in describe(reply.value) if reply.value else ["failed"]:
                click.echo(one_line(f"{piece.label}: {line}"))
    return int(not all(result["ok"] for result in results))
