"""Looking for Inductor's faults, with the check out of the way: `python -m scripts.sweep`."""

import collections
import gc
import sys
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import click
import torch

from orchestrator import compiler

from . import batches, programs
from .library import Case, Verdict

_FAULTS = ("wrong", "fails", "signal")
_free = click.option("--free", "is_free", is_flag=True, help="Compile with a free first axis, and call it at 1 and 19.")
_journal = click.option(
    "--journal", type=Path, help="A file that lists what was right, so that a second run does only the rest."
)


@click.group()
def main() -> None:
    """Each command prints the cases that are refused or wrong, then the counts. It exits 1 if a library is at fault."""
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)  # Batches are forked.
    compiler.preload()
    gc.freeze()


@main.command()
@click.argument("pattern", default=".*")
@click.option("--modules", is_flag=True, help="Sweep torch's modules in place of its operators.")
@click.option("--dtype", "dtypes", multiple=True, default=["float32", "bfloat16", "int64", "uint8", "bool"])
@click.option("--samples", default=1, help="How many samples of each operator to take.")
@click.option("--seed", default=0, help="Chooses the samples.")
@click.option("--gradients/--no-gradients", default=True, help="For floating-point dtypes.")
@_free
@click.option("--strided", "is_strided", is_flag=True, help="Make the first argument channels-last or transposed.")
@click.option("--uneven", "is_uneven", is_flag=True, help="With --free, free only one argument at a time.")
@click.option("--batch", default=24, help="Cases in one library.")
@click.option("--quick", is_flag=True, help="Pass over a graph if smaller ones make all the same kinds of call.")
@_journal
def operators(
    pattern: str,
    modules: bool,
    dtypes: list[str],
    gradients: bool,
    batch: int,
    journal: Path | None,
    quick: bool,
    **rest: Any,
) -> None:
    """Torch's operators whose names match PATTERN, on ordinary and awkward values."""
    from . import catalogue

    faults = 0
    for name in dtypes:
        dtype = getattr(torch, name)
        choice = catalogue.Choice(pattern, dtype, gradients=gradients and dtype.is_floating_point, **rest)
        cases = (catalogue.module_cases if modules else catalogue.operator_cases)(choice)
        faults += len(_report(name, batches.verdicts(cases, batch, journal, quick)))
    sys.exit(bool(faults))


@main.command("programs")
@click.option("--first", default=0, help="The first seed.")
@click.option("--count", default=200)
@click.option("--gradients", "has_gradients", is_flag=True)
@_free
@click.option("--shrink/--no-shrink", default=True)
@click.option("--batch", default=10, help="Programs in one library.")
@_journal
def random_programs(first: int, count: int, shrink: bool, batch: int, journal: Path | None, **kind: bool) -> None:
    """Random programs. Each one at fault is shrunk and printed."""

    def fail(candidates: list[programs.Program]) -> list[bool]:
        return [verdict.status in _FAULTS for verdict in batches.judged([each.as_case() for each in candidates])]

    cases = (programs.generate(seed, **kind).as_case() for seed in range(first, first + count))
    faulty = _report("programs", batches.verdicts(cases, batch, journal))
    for case in faulty:
        program = programs.generate(int(case.name.split()[1]), **kind)
        print(f"{case.name}:\n{programs.shrink(program, fail) if shrink else program}", flush=True)
    sys.exit(bool(faulty))


def _report(title: str, judged: Iterable[tuple[Case, Verdict]]) -> list[Case]:
    counts: collections.Counter[str] = collections.Counter()
    names, faulty = set(), []
    for case, verdict in judged:
        counts[verdict.status] += 1
        names.add(case.name.partition("[")[0])
        if verdict.detail:
            print(f"{title} {case.name}: {verdict.status}: {verdict.detail}", flush=True)
        if verdict.status in _FAULTS:
            faulty.append(case)
    print(f"{title}: {counts.total()} cases of {len(names)} kinds: {dict(counts.most_common())}", flush=True)
    return faulty


if __name__ == "__main__":
    main()
