"""`orchestrate explain`."""

from pathlib import Path
from typing import Any

import click

from ...job import Job
from .. import options
from ..checks import run_checks
from ..selection import selects_jobs


@click.command("explain")
@selects_jobs
@options.common
def command(jobs: list[Job], procs: int | None, cache_dir: Path | None, as_json: bool) -> int:
    """Say whether each job would hit and, if not, what differs from the nearest entry.

    A hit lists the model's parts, and says why any runs plainly. It compiles nothing.
    The jobs are chosen as for `compile`. Exit 1 if any would miss.
    """
    return run_checks("orchestrator.workers.tasks.checks:explain", {}, _describe, jobs, procs, cache_dir, as_json)


def _describe(result: dict[str, Any]) -> list[str]:
    if not result["ok"]:
        return [f"miss: {result['reason']}"]
    return ["hit, in parts" if result["split"] else f"hit, entry {result['key'][:6]}", *result.get("lines", ())]
