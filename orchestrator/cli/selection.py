"""The arguments that select jobs, for every command that runs some."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
from msgspec.structs import replace

from ..cache import targets
from ..coordinator import manifest
from ..coordinator.jobs import given
from ..errors import UsageError
from ..job import Job

PROGRAM = "orchestrate.program"
"""Where a command leaves, in its context's `meta`, a program that takes the place of jobs."""
_COUNT = click.IntRange(min=1)


def selects_jobs(function: Callable[..., Any]) -> Callable[..., Any]:
    """Add the arguments that select jobs, and `--procs`. The function receives `jobs`, checked, and `procs`."""

    @click.argument("factories", nargs=-1, metavar="[FACTORY]...")
    @click.option("-f", "--file", type=click.Path(path_type=Path), metavar="MANIFEST", help="Read the jobs from here.")
    @click.option("--demo", is_flag=True, help="Use a few built-in models.")
    @click.option("--procs", type=_COUNT, metavar="N", help="Workers at a time. Default: what cores and memory allow.")
    @click.option("--ranks", type=_COUNT, metavar="N", help="Build every job for each RANK of WORLD_SIZE=N.")
    @click.option("--target", metavar="T", help="The hardware of every job, such as x86-64-v3. Default: the job's own.")
    @functools.wraps(function)
    def with_jobs(
        factories: tuple[str, ...], file: Path | None, demo: bool, ranks: int | None, target: str | None, **rest: Any
    ) -> Any:
        if (program := click.get_current_context().meta.get(PROGRAM)) is not None:
            if not program or factories or file or demo or ranks or target:
                raise UsageError("`--` takes a COMMAND, which chooses its own jobs, ranks and target")
            return function(jobs=[], **rest)
        if target is not None:
            targets.split(target := target.lower())
        selected = _select(factories, file, demo)
        jobs = [replace(job, ranks=ranks or job.ranks, target=target or job.target) for job in selected]
        return function(jobs=jobs, **rest)

    return with_jobs


def _select(factories: tuple[str, ...], file: Path | None, demo: bool) -> list[Job]:
    if sum(map(bool, (factories, file, demo))) > 1:
        raise UsageError("give factories, -f or --demo, and only one of them")
    if factories:
        return given(factories)
    path = manifest.DEMO if demo else file or manifest.find(Path())
    if path is None:
        raise UsageError(
            "no jobs: this folder has no orchestrate.toml, and no [tool.orchestrate] in a pyproject.toml; "
            "name a factory such as models.py:encoder, or try --demo"
        )
    return manifest.read(path)
