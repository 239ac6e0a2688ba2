"""Orchestrate beside its peers: `python -m scripts.benchmark`."""

import compileall
import os
import tempfile
from pathlib import Path

import click
import torch

import orchestrator

from .bench import Row
from .chart import chart
from .sections import SECTIONS, Settings

_MODELS = ("tiny", "minilm", "resnet50", "distilgpt2", "bert")


@click.command()
@click.argument("sections", nargs=-1, type=click.Choice([*SECTIONS]))
@click.option("--model", "models", multiple=True, type=click.Choice(_MODELS), default=_MODELS, help="Default: all.")
@click.option("--repeats", type=click.IntRange(min=1), default=3, help="Processes for each warm figure.")
@click.option("--cold-repeats", type=click.IntRange(min=1), default=1, help="Processes for each figure that compiles.")
@click.option("--chart", "chart_path", type=click.Path(path_type=Path), help="Draw the inference section here, as SVG.")
def main(sections: list[str], models: list[str], repeats: int, cold_repeats: int, chart_path: Path | None) -> None:
    """Run SECTIONS, or all, in fresh processes, and print the medians as a Markdown table."""
    compileall.compile_dir(Path(orchestrator.__file__).parent, quiet=1)
    cpu = next((line for line in Path("/proc/cpuinfo").read_text().splitlines() if "model name" in line), ":")
    print(f"torch {torch.__version__}, {len(os.sched_getaffinity(0))} cores of{cpu.partition(':')[2]}\n")
    print("| Work | Model | Ours | Peer | Theirs | Ratio | Target |\n|---|---|--:|---|--:|--:|---|")
    rows = []
    for name in sections or SECTIONS:
        with tempfile.TemporaryDirectory(prefix="orchestrate-benchmark-") as folder:
            settings = Settings(Path(folder), models, repeats, cold_repeats, hasattr(torch.compiler, "precompile"))
            for row in SECTIONS[name](settings):
                rows.append(row)
                print(_line(row), flush=True)
    if chart_path:
        chart_path.write_text(chart(rows))


def _line(row: Row) -> str:
    def amount(value: float) -> str:
        return f"{value:,.0f} {row.unit}" if value >= 100 else f"{value:.3g} {row.unit}"

    target = "" if row.limit is None else f"{amount(row.limit)}: {'met' if row.is_met else '**missed**'}"
    ratio = f"{row.ratio:.{0 if row.ratio >= 10 else 2}f}x"
    return f"| {row.work} | {row.model} | {amount(row.ours)} | {row.peer} | {amount(row.theirs)} | {ratio} | {target} |"


if __name__ == "__main__":
    main()
