"""`orchestrate verify`."""

from pathlib import Path
from typing import Any

import click

from ...job import Job
from .. import options
from ..checks import run_checks
from ..selection import selects_jobs


@click.command("verify")
@selects_jobs
@click.option("--modules", default="", metavar="A,B", help="Compare these layers' outputs too. This compiles.")
@click.option(
    "--tolerance",
    type=click.FloatRange(min=0),
    help="The largest difference allowed, as a share of the largest value. Default: 1e-4, or 3e-2 for 16 bits.",
)
@options.common
def command(
    jobs: list[Job], procs: int | None, modules: str, tolerance: float | None, cache_dir: Path | None, as_json: bool
) -> int:
    """Run each job's cached executable and the plain model, and compare them.

    Both run on the factory's example, and at the ends of each free axis. The jobs are chosen as for `compile`. Exit 1
    on a mismatch, or if a job is not in the cache.
    """
    arguments = {"modules": [name.strip() for name in modules.split(",") if name.strip()], "tolerance": tolerance}
    return run_checks("orchestrator.workers.tasks.checks:verify", arguments, _describe, jobs, procs, cache_dir, as_json)


def _describe(result: dict[str, Any]) -> list[str]:
    return [
        f"{check['at']}: " + (check["problem"] or f"equal (largest difference {check['difference']:.1e})")
        for check in result["checks"]
    ]
