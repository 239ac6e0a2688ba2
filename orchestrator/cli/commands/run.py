"""`orchestrate run`."""

import os
from pathlib import Path

import click

from ...cache.store import Cache
from ...errors import UsageError

_STARTUP = Path(__file__).parents[2] / "api" / "startup"


@click.command("run", context_settings={"allow_interspersed_args": False})
@click.option("--cache-dir", type=click.Path(path_type=Path), help="Default: ORCHESTRATE_CACHE_DIR.")
@click.argument("program", nargs=-1, required=True, metavar="-- COMMAND...")
def command(cache_dir: Path | None, program: tuple[str, ...]) -> None:
    """Run an unchanged program, in which torch.compile and Module.compile are Orchestrate's.

    The same goes for the processes that it starts. A call that names another back end stays torch's.
    """
    paths = filter(None, (str(_STARTUP), os.environ.get("PYTHONPATH")))
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    if cache_dir:
        environment["ORCHESTRATE_CACHE_DIR"] = str(Cache(cache_dir).root)
    try:
        os.execvpe(program[0], program, environment)  # The program gets this process, and so its signals.
    except OSError as error:
        raise UsageError(f"cannot run {program[0]!r}: {error.strerror}") from None
