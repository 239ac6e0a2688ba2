"""The options that every command takes."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from ..timing.log import show_on_stderr


def common(function: Callable[..., Any]) -> Callable[..., Any]:
    """Add `--cache-dir`, `--json` and `-v`. The function receives `cache_dir` and `as_json`."""
    options = (
        click.option("-v", "--verbose", is_flag=True, expose_value=False, callback=_verbose, help="Log to stderr."),
        click.option("--json", "as_json", is_flag=True, help="Print the result as JSON."),
        click.option("--cache-dir", type=click.Path(path_type=Path), help="The cache. Default: ORCHESTRATE_CACHE_DIR."),
    )
    for option in options:
        function = option(function)
    return function


def _verbose(context: click.Context, parameter: click.Parameter, wanted: bool) -> None:
    if wanted:
        os.environ["ORCHESTRATE_LOG"] = "debug"  # For the workers too.
        show_on_stderr("debug")
