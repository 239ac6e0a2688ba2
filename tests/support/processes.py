"""Starting Python processes, and waiting for them."""

import json
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path


def wait_until(condition):
    began = time.monotonic()
    while not (result := condition()):
        waited = time.monotonic() - began
        assert waited < 300  # A background build has a low priority, and other tests keep the cores busy.
        time.sleep(min(0.005 + waited / 50, 0.1))  # Quick looks would take a core from what is waited for.
    return result


def start(script, *arguments, cwd=None, stderr=subprocess.PIPE, **environment):
    """A new Python process. `script` is a file or source text, and can import the tests' modules."""
    program = [script] if isinstance(script, Path) else ["-c", textwrap.dedent(script)]
    path = os.pathsep.join(filter(None, (str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH"))))
    environment = os.environ | {"PYTHONPATH": path} | environment
    pipe = subprocess.PIPE
    command = [sys.executable, *program, *map(str, arguments)]
    return subprocess.Popen(command, cwd=cwd, env=environment, stdin=pipe, stdout=pipe, stderr=stderr, text=True)


def finish(process):
    output, errors = process.communicate(timeout=300)
    assert process.returncode == 0, errors
    return output.strip()


def run(script, *arguments, **options):
    return finish(start(script, *arguments, **options))


_FORKING = """
    import json, os, sys, torch, orchestrator.compiler
    orchestrator.compiler.preload()
    script, argument_lists = sys.argv[1], json.loads(sys.argv[2])
    for arguments in argument_lists:
        if os.fork() == 0:
            sys.argv[1:] = map(str, arguments)
            exec(script, {"__name__": "__main__"})
            sys.stdout.flush()
            os._exit(0)
        assert os.wait()[1] == 0
"""


def run_each(script, *argument_lists, **options):
    """The words that `script` prints, run once with each list. The processes share only their imports of torch."""
    return run(_FORKING, textwrap.dedent(script), json.dumps(argument_lists), **options).split()
