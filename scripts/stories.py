"""Doing the same with a model and with its compiled form, and then once more as a restart would."""

import copy
import os
import sys
import tempfile
import traceback
from collections.abc import Callable, Mapping
from typing import Any

import click
import torch
from torch import nn

import orchestrator
from orchestrator.cache.store import Cache
from orchestrator.timing.read import read_events

Story = tuple[nn.Module, Callable[[nn.Module], Any]]
"""A model, and what to do with it or with its compiled form."""


def command_for(stories: Mapping[str, Callable[[], Story]]) -> click.Command:
    @click.command()
    @click.argument("names", nargs=-1, type=click.Choice([*stories]))
    def main(names: list[str]) -> None:
        """Compile each, compare it with eager, and check that a second compiled module traces nothing."""
        _tell({name: stories[name] for name in names or stories})

    return main


def _tell(stories: Mapping[str, Callable[[], Story]]) -> None:
    """Print how each went, and exit 1 if any failed."""
    failed = []
    with tempfile.TemporaryDirectory(prefix="orchestrate-") as folder:
        os.environ.setdefault("ORCHESTRATE_CACHE_DIR", folder)
        for name, make in stories.items():
            try:
                print(f"{name}: {compare(make)}\n", flush=True)
            except Exception:
                failed.append(name)
                print(f"{name}: FAILED\n{traceback.format_exc(-6)}", flush=True)
    sys.exit(bool(failed))


def compare(make: Callable[[], Story]) -> str:
    torch.manual_seed(0)
    model, use = make()
    expected, traces = use(copy.deepcopy(model)), []
    for on_miss in ("compile", "error"):
        fast = orchestrator.compile(copy.deepcopy(model), on_miss=on_miss)
        torch.testing.assert_close(use(fast), expected, atol=1e-3, rtol=1e-3)
        traces.append(sum(event.phase == "trace" for event in read_events(Cache().logs)))
    assert traces[0] == traces[1], f"a restart makes {traces[1] - traces[0]} traces"
    assert fast.outcomes, "nothing is compiled"
    return f"equal to eager, and a restart traces nothing\n{orchestrator.explain(fast)}"
