"""Orchestrate beside its peers: `python -m scripts.benchmark`."""

import compileall
import json
import os
import tempfile
from pathlib import Path
from typing import Any

import click
import torch

import orchestrator

from .bench import Machine, Row, Settings
from .chart import chart
from .models import CALLS
from .sections import SECTIONS

_MODELS = ("tiny", "minilm", "resnet50", "distilgpt2", "bert")
_PATH = click.Path(path_type=Path)


@click.command()
@click.argument("sections", nargs=-1, type=click.Choice([*SECTIONS]))
@click.option("--model", "models", multiple=True, type=click.Choice(_MODELS), default=_MODELS, help="For starts.")
@click.option("--work", "works", multiple=True, type=click.Choice([*CALLS]), default=[*CALLS], help="For calls.")
@click.option("--repeats", type=click.IntRange(min=1), default=3, help="Processes for each warm figure.")
@click.option("--cold-repeats", type=click.IntRange(min=1), default=1, help="Processes for each figure that compiles.")
@click.option("--rounds", type=click.IntRange(min=1), default=5, help="Turns for each side within a process.")
@click.option("--keep", type=_PATH, help="Keep the rows here, and the caches of the sections that time no compile.")
@click.option("--chart", "chart_path", type=_PATH, help="Draw the starts and the calls here, as SVG.")
def main(sections: list[str], keep: Path | None, chart_path: Path | None, **choices: Any) -> None:
    """Run SECTIONS, or all, in fresh processes, and print the medians as a Markdown table."""
    compileall.compile_dir(Path(orchestrator.__file__).parent, quiet=1)
    with tempfile.TemporaryDirectory(prefix="orchestrate-benchmark-") as temporary:
        folder = (keep or Path(temporary)).absolute()
        folder.mkdir(parents=True, exist_ok=True)
        settings = Settings(folder, has_precompile=hasattr(torch.compiler, "precompile"), **choices)
        print(_describe(Machine(folder)), end="\n\n")
        print("| Work | Model | Ours | Peer | Theirs | Ratio | Target |\n|---|---|--:|---|--:|--:|---|")
        for name in sections or SECTIONS:
            for row in SECTIONS[name](settings):
                print(_line(row), flush=True)
                with (folder / "rows.jsonl").open("a") as file:
                    print(json.dumps(row), file=file)
        if chart_path:
            rows = [Row(*json.loads(line)) for line in (folder / "rows.jsonl").read_text().splitlines()]
            chart_path.write_text(chart([*{(row.work, row.model, row.peer): row for row in rows}.values()]))


def _describe(machine: Machine) -> str:
    cpu = next((line for line in Path("/proc/cpuinfo").read_text().splitlines() if "model name" in line), ":")
    cores = f"{len(os.sched_getaffinity(0))} cores of{cpu.partition(':')[2]}"
    limits = ", ".join(f"{value:.0f} {unit}" for unit, value in machine.trial("limits").items())
    return f"torch {torch.__version__}, {cores} with {torch.backends.cpu.get_cpu_capability()}: {limits}"


def _line(row: Row) -> str:
    def amount(value: float) -> str:
        return f"{value:,.0f} {row.unit}" if value >= 100 else f"{value:.3g} {row.unit}"

    target = "" if row.limit is None else f"{amount(row.limit)}: {'met' if row.is_met else '**missed**'}"
    ratio = f"{row.ratio:.{0 if row.ratio >= 10 else 2}f}x"
    return f"| {row.work} | {row.model} | {amount(row.ours)} | {row.peer} | {amount(row.theirs)} | {ratio} | {target} |"


if __name__ == "__main__":
    main()
