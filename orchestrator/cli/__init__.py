"""The `orchestrate` command: parse, call, print.

Results go to stdout, progress and logs to stderr. Exit 0: done; 1: a job or a check failed; 2: bad usage.
"""

import io
import pkgutil
import sys
from importlib import import_module

import click

from ..errors import Error, UsageError
from . import commands


class _Commands(click.Group):
    """Imports a subcommand only when it is asked for."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [module.name for module in pkgutil.iter_modules(commands.__path__)]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        command: click.Command = import_module(f".{cmd_name}", commands.__name__).command
        return command


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="orchestrate")
def orchestrate() -> None:
    """Compile PyTorch models once into a shared cache, from which later processes load them in milliseconds."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # A job's name may have letters that the locale lacks.
    try:
        sys.exit(orchestrate(prog_name="orchestrate", standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(2)
    except click.ClickException as error:
        _fail(error.format_message(), error.exit_code)
    except click.Abort:
        _fail("interrupted", 130)
    except (Error, OSError) as error:
        _fail(str(error), 2 if isinstance(error, UsageError) else 1)


def _fail(message: str, status: int) -> None:
    click.echo(f"orchestrate: {message}", err=True)
    sys.exit(status)
