"""Sparing g++ the work that it has done already in this session, as ccache would.

Many tests compile the same small model, each into a cache of its own. Tracing, lowering and the check still run every
time. Only the test's own process is affected, and not one that it starts.
"""

import contextlib
import hashlib
import shutil
from pathlib import Path

import pytest

from orchestrator.compiler.build import toolchain
from orchestrator.files import replacing

_running = toolchain.running


@pytest.fixture(scope="session")
def _outputs(orchestrate_cache):
    """Beside the headers, which all of the session's workers share."""
    folder = orchestrate_cache().toolchains.resolve().with_name("ccache")
    folder.mkdir(exist_ok=True)
    return folder


@pytest.fixture(autouse=True)
def ccache(_outputs, monkeypatch):
    """A file whose tests watch the compiler's commands overrides this fixture."""

    @contextlib.contextmanager
    def running(*commands, **options):
        kept = {_outputs / _key(command): command for command in commands if command[-2] == "-o"}
        known = [command for path, command in kept.items() if path.exists()]
        with _running(*(command for command in commands if command not in known), **options):
            yield
        for path, command in kept.items():
            if command in known:
                shutil.copyfile(path, command[-1])
            else:
                with replacing(path) as draft:
                    shutil.copyfile(command[-1], draft)

    monkeypatch.setattr(toolchain, "running", running)


def _key(command):
    *arguments, output = command

    def meaning(argument):
        """A source or an object counts by its content, and a header by the shared folder that it really is in."""
        if not isinstance(argument, Path):
            return argument
        return argument.read_bytes() if argument.parent == output.parent else argument.resolve()

    return hashlib.sha256(repr([*map(meaning, arguments)]).encode()).hexdigest()
