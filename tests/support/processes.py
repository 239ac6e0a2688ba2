"""Starting Python processes, and waiting for them."""

import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path


def wait_until(condition):
    deadline = time.monotonic() + 300  # A background build has a low priority, and other tests keep the cores busy.
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.005)
    return result


def start(script, *arguments, cwd=None, stderr=subprocess.PIPE, **environment):
    """A new Python process. `script` is a file or source text, and can import the tests' modules."""
    program = [script] if isinstance(script, Path) else ["-c", textwrap.dedent(script)]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])} | environment
    pipe = subprocess.PIPE
    command = [sys.executable, *program, *map(str, arguments)]
    return subprocess.Popen(command, cwd=cwd, env=environment, stdin=pipe, stdout=pipe, stderr=stderr, text=True)


def finish(process):
    output, errors = process.communicate(timeout=300)
    assert process.returncode == 0, errors
    return output.strip()


def run(script, *arguments, **options):
    return finish(start(script, *arguments, **options))
