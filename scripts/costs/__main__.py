"""What the check adds to a compile, and what each cure adds to a call: `python -m scripts.costs`."""

import os
import re
import tempfile
import warnings
from pathlib import Path

import click
import torch

from . import works


@click.group()
def main() -> None:
    """Each command takes a pattern that picks some of its rows."""
    warnings.simplefilter("ignore")
    os.environ.update(TRANSFORMERS_VERBOSITY="error", HF_HUB_DISABLE_PROGRESS_BARS="1")


@main.command("check")
@click.argument("pattern", default="")
def of_check(pattern: str) -> None:
    """Compile each model in a new process with an empty cache, and show the check's part in that."""
    from .check import measure

    for name, make in works.CHECKED.items():
        if re.search(pattern, name):
            print(f"{name}: {works.in_a_child(measure, make)}", flush=True)


@main.command("cures")
@click.argument("pattern", default="")
@click.option("--on", "model_pattern", default="", help="A pattern that picks some of the models.")
@click.option("--keep", type=Path, help="A folder for the libraries, so that a second run only times them.")
@click.option("--seconds", default=4.0, help="How long to time each pair of libraries.")
def of_cures(pattern: str, model_pattern: str, keep: Path | None, seconds: float) -> None:
    """Switch off one cure at a time, and time the libraries whose source that changes."""
    from . import cures

    torch.set_num_threads(1)
    names = [name for name in cures.NAMES if re.search(pattern, name)]
    studies = [(model, make, names) for model, make in works.MODELS.items()]
    studies += [(f"program for {name}", works.PROGRAMS[name], [name]) for name in names if name in works.PROGRAMS]
    with tempfile.TemporaryDirectory() as temporary:
        for title, make, chosen in studies:
            if re.search(model_pattern, title):
                for name, cost in cures.costs(make, chosen, (keep or Path(temporary)) / title, seconds):
                    print(f"{title}: {name}: {cost}", flush=True)


if __name__ == "__main__":
    main()
